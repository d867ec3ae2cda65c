"""How well gaps are filled, against DINEOF at its best rank, on real data with cells hidden.

python benchmarks/fill_errors.py FOLDER [--masks N] [--only TEXT]

FOLDER holds the public reference data. Each case is fitted with the default settings, and filled
by the `fill` job. The figures are means over the masks, with the worst mask in brackets.
"""

from __future__ import annotations

import argparse
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr

from latent_stream import PCA
from latent_stream.jobs.fill import run_fill

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from clouds import dineof_error, hidden_patches, usable

SHARES = (0.1, 0.3, 0.5, 0.6, 0.7)


def cases(folder: Path) -> Iterator[tuple[str, np.ndarray, tuple[float, ...]]]:
    """A name, the complete data, and the width of the gaps along each of its axes."""

    def values(file: str, name: str) -> np.ndarray:
        return xr.load_dataset(folder / f"{file}.nc")[name].values

    era5 = values("era5_t2m_uk", "t2m")
    yield "OSTIA, cloud", values("ostia_monthly", "surface_temperature"), (0, 3, 6)
    yield "Pacific SST, cloud", values("sst_ndjfm_anom", "sst"), (0, 2, 2)
    yield "ERA5 at half resolution, cloud", era5[::2, ::2, ::2], (0, 2, 2)
    yield "ERA5, small clouds", era5, (0, 2, 2)
    yield "ERA5 at 42 stations, outages", era5[:, ::6, ::8].reshape(len(era5), -1), (8, 0)
    yield "Gasoline, missing bands", values("gasoline", "nir"), (0, 8)


def measure(truth: np.ndarray, hidden: np.ndarray) -> tuple[float, float, float]:
    """The error over DINEOF's, the worst of three eigenvalues, and the 95% interval's coverage."""
    data = xr.DataArray(np.where(hidden, np.nan, truth), dims=("sample", "feature"), name="x")
    model = PCA(3).fit(data)
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{name}" for name in ("model.zarr", "x.nc", "filled.zarr")]
        model.save(paths[0])
        data.to_netcdf(paths[1])
        run_fill(*paths)
        filled = xr.open_zarr(paths[2], chunks=None).load()
    errors = (filled.x.values - truth)[hidden]
    eigenvalues = np.linalg.svdvals(truth - truth.mean(0))[:3] ** 2 / (len(truth) - 1)
    return (
        np.sqrt(np.mean(errors**2)) / dineof_error(truth, hidden),
        100 * np.abs(np.asarray(model.explained_variance_) / eigenvalues - 1).max(),
        100 * np.mean(np.abs(errors) < 1.96 * filled.x_error.values[hidden]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--masks", type=int, default=3)
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print(f"| Data | {' | '.join(f'{share:.0%}' for share in SHARES)} | Eigenvalues | Coverage |")
    for name, data, widths in cases(args.folder):
        if args.only in name:
            found = np.array(
                [
                    [
                        measure(*usable(data, hidden_patches(data.shape, share, widths, seed)))
                        for seed in range(100, 100 + args.masks)
                    ]
                    for share in SHARES
                ]
            )
            cells = [f"{own.mean():.2f} ({own.max():.2f})" for own in found[..., 0]]
            eigenvalues, coverage = found[SHARES.index(0.5), :, 1], found[..., 2]
            cells.append(f"{eigenvalues.mean():.0f}% ({eigenvalues.max():.0f}%)")
            cells.append(f"{coverage.mean():.0f}% ({coverage.min():.0f}%)")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
