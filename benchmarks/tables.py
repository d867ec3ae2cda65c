"""The processor time of reading tables, beside each library's own read.

python benchmarks/tables.py FOLDER writes about 300 MB there. Writing the workbook needs openpyxl.
"""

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


if __name__ == "__main__":
    main(Path(sys.argv[1]))
