"""The processor time of reading tables, beside each library's own read.

python benchmarks/tables.py FOLDER writes about 400 MB there. Writing the workbook needs openpyxl.
"""

import gc
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet
import python_calamine

from latent_stream.importing.files import import_files
from latent_stream.io.opening import open_source


def seconds(action):
    """The least of three runs, with the time of child processes."""
    found = []
    for _ in range(3):
        gc.collect()  # so that no run pays for deleting the copy of the last
        start = sum(os.times()[:4])
        action()
        found.append(sum(os.times()[:4]) - start)
    return min(found)


def read_sheet(file):
    return (
        python_calamine.load_workbook(file)
        .get_sheet_by_index(0, load_merged_cells=False)
        .to_python()
    )


def read_long(file):
    return pd.read_csv(file).pivot(index="time", columns="tag", values="value")


def time_shapes(folder, spectra, times):
    """The shapes that need an option, and so only `import` reads."""
    axis = pd.Index(400 + np.arange(2000), name="wavelength")
    sideways = pd.DataFrame(np.resize(spectra, (2000, 2000)), axis, spectra.index[:2000])
    sideways.to_csv(folder / "sideways.csv")
    scans = [folder / f"scan-{name}.csv" for name in sideways.columns[:1000]]
    for file, name in zip(scans, sideways.columns, strict=False):
        sideways[name].rename("absorbance").to_csv(file)
    readings = spectra.iloc[:20_000, :50].set_axis(times[:20_000]).add_prefix("TI")
    readings.rename_axis(columns="tag").stack().rename("value").to_csv(folder / "long.csv")
    shapes = {
        "sideways.csv": ([folder / "sideways.csv"], pyarrow.csv.read_csv, {"transpose": True}),
        "scan-*.csv": (scans, pd.read_csv, {"transpose": True}),
        "long.csv": ([folder / "long.csv"], read_long, {"long": ["tag", "value"]}),
    }
    for name, (files, read, options) in shapes.items():
        library = seconds(partial(read_each, read, files))
        ours = seconds(partial(import_files, files, folder / "out.zarr", **options))
        print(f"{name}: {library:.2f} - {ours:.2f}")


def read_each(read, files):
    return [read(file) for file in files]


def main(folder):
    random = np.random.default_rng(0)
    ids = pd.Index([f"S{n}" for n in range(40_000)], name="id")
    spectra = pd.DataFrame(random.normal(size=(len(ids), 300)).round(5), ids)
    spectra.columns = [str(900 + 2 * n) for n in range(300)]
    times = pd.date_range("2020", periods=2_000_000, freq="s", name="time")
    tall = pd.DataFrame(random.normal(size=(len(times), 2)).round(3), times, ["a", "b"])
    tables = {
        "spectra.csv": (spectra.to_csv, pyarrow.csv.read_csv),
        "tall.csv": (tall.to_csv, pyarrow.csv.read_csv),
        "spectra.parquet": (spectra.to_parquet, pyarrow.parquet.read_table),
        "spectra.xlsx": (spectra[:6000].to_excel, read_sheet),
    }
    print("file: the library, as a store, import")
    for name, (write, read) in tables.items():
        if not (file := folder / name).exists():
            write(file)
        actions = read, open_source, partial(import_files, output=folder / "out.zarr")
        print(f"{name}:", *(f"{seconds(partial(action, str(file))):.2f}" for action in actions))
    time_shapes(folder, spectra, times)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
