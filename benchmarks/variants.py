"""Stores in the shapes and encodings that users bring.

python benchmarks/variants.py FOLDER NAME writes FOLDER/NAME.zarr (or NAME.nc, and so on).
python benchmarks/variants.py FOLDER MODEL FILE writes how well a model recovers what was planted.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr
import zarr
from stores import SHAPES, Shape, planted_parts, write_store

MEDIUM = Shape(400_000, 300, (20_000, 300))
PACKING = {"scale_factor": 0.25, "add_offset": 280.0, "_FillValue": -32768}


def packed(path, shape):
    write_store(
        path, shape, dtype="i2", attrs=PACKING, change=lambda v: np.rint((v - 280) * 4).astype("i2")
    )


def masked(block):
    block[:, 40:130] = np.nan
    return block


def with_gaps(path, shape, count):
    write_store(path, shape)
    x, rng = zarr.open_array(f"{path}/x"), np.random.default_rng(2)
    x.vindex[rng.integers(shape.n, size=count), rng.integers(shape.p, size=count)] = np.nan


def labelled(path):
    """An hourly series with weights and classes, and the same features as three variables."""
    write_store(path, MEDIUM)
    data = xr.open_zarr(path)
    time = xr.date_range("1980", periods=MEDIUM.n, freq="h")
    extras = xr.Dataset(
        {
            "weight": ("sample", np.random.default_rng(3).uniform(0.5, 2, MEDIUM.n)),
            "kind": ("sample", np.digitize(data.y[:, 0], [-3, 0, 3])),
            **{f"x{i}": (("sample", "band"), data.x.data[:, i::3]) for i in range(3)},
        },
        {"time": ("sample", time), "feature": np.arange(MEDIUM.p) * 2.0 + 900},
    )
    extras.to_zarr(path, mode="a")


def climate(path, periods=3650, freq="D", chunk=73):
    """A field on a 1° grid, with an annual cycle, a red spectrum and land."""
    rng = np.random.default_rng(4)
    time = xr.date_range("2000", periods=periods, freq=freq, calendar="noleap")
    grid = {"lat": np.arange(-89.5, 90), "lon": np.arange(0.5, 360)}
    scores = rng.standard_normal((len(time), 200), "f4") / np.arange(1, 201, dtype="f4") ** 0.7
    scores[:, 0] += 5 * np.sin(2 * np.pi * time.dayofyear / 365)
    values = (scores @ rng.standard_normal((200, 180 * 360), "f4")).reshape(-1, 180, 360)
    values += 285 + rng.standard_normal(values.shape, "f4") / 3
    values[:, 30:150, 40:130] = values[:, 60:160, 200:290] = np.nan
    index = scores[:, 1:30] @ rng.standard_normal(29) + rng.standard_normal(len(time)) / 10
    data = xr.Dataset(
        {"x": (("time", *grid), values), "y": ("time", index)}, {"time": time, **grid}
    )
    data.to_zarr(path, mode="w", encoding={"x": {"chunks": (chunk, 180, 360)}})


def spectra(path):
    """An image of smooth, overlapping bands with little noise, so badly conditioned."""
    rng, bands = np.random.default_rng(5), np.linspace(900, 1700, 256)
    peaks = np.exp(-(((bands - rng.uniform(900, 1700, (15, 1))) / 90) ** 2))
    amounts = rng.gamma(4, 0.05, (1000, 600, 15))
    values = amounts @ peaks + 1e-4 * rng.standard_normal((1000, 600, 256))
    data = xr.Dataset(
        {
            "x": (("row", "column", "band"), values.astype("f4")),
            "y": (("row", "column"), amounts[..., 0]),
        },
        {"band": bands},
    )
    data.to_zarr(path, mode="w", encoding={"x": {"chunks": (128, 128, 256)}})


def netcdf(path):
    write_store(path, MEDIUM)
    data = xr.open_zarr(path).drop_encoding().load()
    data.to_netcdf(path.with_suffix(".nc"), encoding={"x": {"chunksizes": MEDIUM.chunks}})


def table(path, suffix):
    """A historian's export: a time and 300 readings with three decimals, 100,000 times."""
    import pandas as pd

    scores, patterns = planted_parts(100_000, MEDIUM.p)
    frame = pd.DataFrame((280 + scores @ patterns).astype("f8").round(3)).add_prefix("tag")
    frame.insert(0, "time", pd.date_range("2020", periods=len(frame), freq="min"))
    getattr(frame, f"to_{suffix}")(path.with_suffix(f".{suffix}"), index=False)


def rechunked(chunks, shape=MEDIUM, **options):
    return partial(write_store, shape=Shape(shape.n, shape.p, chunks), **options)


WRITERS = {
    "medium": labelled,
    "packed": partial(packed, shape=MEDIUM),
    "float64": rechunked(MEDIUM.chunks, dtype="f8"),
    "blosc": rechunked(
        MEDIUM.chunks, compressors=zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    ),
    "uncompressed": rechunked(MEDIUM.chunks, compressors=None),
    "tiny-chunks": rechunked((100, 100)),
    "one-chunk": rechunked((MEDIUM.n, MEDIUM.p)),
    "by-column": rechunked((MEDIUM.n, 10)),
    "shards": rechunked((2_000, 300), shards=(100_000, 300)),
    "masked": rechunked(MEDIUM.chunks, change=masked),
    "climate": climate,
    "monthly": partial(climate, periods=480, freq="MS", chunk=12),
    "spectra": spectra,
    "netcdf": netcdf,
    "csv": partial(table, suffix="csv"),
    "parquet": partial(table, suffix="parquet"),
    "flat": rechunked((200, 8_000), Shape(8_000, 8_000, (0, 0)), sizes=np.float32([3])),
    "tall-gaps": partial(with_gaps, shape=SHAPES["tall"], count=10),
    "wide-gaps": partial(with_gaps, shape=SHAPES["wide"], count=10),
    "square-gaps": partial(with_gaps, shape=SHAPES["square"], count=10),
    "many-gaps": partial(with_gaps, shape=MEDIUM, count=20_000),
    "wide-by-column": rechunked((2_000, 4_000), SHAPES["wide"]),
    "30000-square": partial(write_store, shape=Shape(30_000, 30_000, (1_000, 3_000))),
    "5000000-tall": partial(write_store, shape=Shape(5_000_000, 200, (40_000, 200))),
    "tenth-of-huge": partial(packed, shape=Shape(1_600_000, 500, (16_000, 500))),
    "huge": partial(packed, shape=Shape(16_000_000, 500, (16_000, 500))),
}


def recovery(model_path):
    """How near a PCA is to the planted covariance: least cosine, worst eigenvalue error."""
    model = xr.open_zarr(model_path)
    header, count = model.attrs["latent_stream"], model.sizes["component"]
    scores, patterns = planted_parts(header["n_samples"], header["n_features"])
    factor = np.linalg.cholesky(np.cov(scores, rowvar=False)).T @ patterns
    _, singular, vectors = np.linalg.svd(factor, full_matrices=False)
    cosines = np.abs(np.vecdot(vectors[:count], model.loadings.values))
    errors = np.abs(model.explained_variance.values / (singular[:count] ** 2 + 1) - 1)
    return f"cosines from {cosines.min():.6f}, eigenvalues within {errors.max():.0e}"


if __name__ == "__main__":
    folder, name = Path(sys.argv[1]), sys.argv[2]
    warnings.simplefilter("ignore")
    if name in WRITERS:
        WRITERS[name](folder / f"{name}.zarr")
        (folder / f"{name}.done").touch()
    else:
        Path(sys.argv[3]).write_text(recovery(folder / name))
