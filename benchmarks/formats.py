"""Each format read in place, beside its library's own read, and the opening of a thousand files.

python benchmarks/formats.py [NAME ...]

Every figure is from a fresh process, and is the processor time after the imports. Our read goes
through all of the array in blocks of 16 MiB, as a pass does. It needs the `test` extra.
"""

import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

from measure import measure, ours, print_heading, written_by

TIMES, ROWS, COLUMNS = 240, 361, 720
BANDS, LINES = 64, 1400
BLOCK_BYTES = 2**24


def field(times=TIMES, start="2001", rows=ROWS, columns=COLUMNS):
    import numpy as np
    import xarray as xr

    values = np.random.default_rng(0).standard_normal((times, rows, columns), "f4").round(2)
    coords = {
        "time": xr.date_range(start, periods=times),
        "lat": np.linspace(90, -90, rows),
        "lon": np.arange(columns) / 2,
    }
    return xr.DataArray(values, coords, name="t2m")


def write_netcdf(path):
    encoding = {"t2m": {"zlib": True, "complevel": 1, "chunksizes": (4, ROWS, COLUMNS)}}
    field().to_netcdf(path, encoding=encoding)


def write_grib(path):
    import eccodes

    keys = {"Nj": ROWS, "Ni": COLUMNS, "shortName": "2t", "bitsPerValue": 16}
    keys |= {f"{axis}DirectionIncrementInDegrees": 0.5 for axis in "ij"}
    for name, ends in {"latitude": (90, -90), "longitude": (0, 359.5)}.items():
        keys[f"{name}OfFirstGridPointInDegrees"], keys[f"{name}OfLastGridPointInDegrees"] = ends
    with open(path, "wb") as file:
        for day in field():
            message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
            for key, value in (keys | {"dataDate": int(day.time.dt.strftime("%Y%m%d"))}).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, day.values.ravel())
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)


def write_image(path, **options):
    import numpy as np
    import rasterio

    values = np.random.default_rng(0).integers(0, 1000, (BANDS, LINES, LINES), "i2")
    options |= {"count": BANDS, "height": LINES, "width": LINES, "dtype": "int16"}
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)}
    with rasterio.open(path, "w", **options, **place) as file:
        file.write(values)


def write_references(path):
    from kerchunk.hdf import SingleHdf5ToZarr

    write_netcdf(f"{path}.nc")
    Path(path).write_text(json.dumps(SingleHdf5ToZarr(f"{path}.nc").translate()))


def write_icechunk(path):
    import icechunk

    repository = icechunk.Repository.create(icechunk.local_filesystem_storage(path))
    session = repository.writable_session("main")
    encoding = {"t2m": {"chunks": (4, ROWS, COLUMNS)}}
    field().to_zarr(session.store, consolidated=False, encoding=encoding)
    session.commit("Add a field")


def write_archive(folder):
    """Two variables, five members and a hundred periods, each with its own time units."""
    import xarray as xr

    for start in xr.date_range("2001", periods=100, freq="30D"):
        data = field(30, start, 19, 36)
        for name in ("tas", "psl"):
            for member in range(5):
                dataset = data.to_dataset(name=name).assign_attrs(variant_label=f"r{member}i1p1f1")
                dataset.to_netcdf(f"{folder}/{name}_{member}_{start:%Y%m%d}.nc")


FORMATS = {  # the file, how it is written, and the module and options of the library's own read
    "NetCDF": ("a.nc", write_netcdf, "netCDF4", {"engine": "netcdf4"}),
    "GRIB": ("a.grib", write_grib, "cfgrib", {"engine": "cfgrib", "indexpath": ""}),
    "GeoTIFF": ("a.tif", lambda p: write_image(p, tiled=True, compress="deflate"), "rioxarray", {}),
    "ENVI": ("a.img", lambda p: write_image(p, driver="ENVI", interleave="bil"), "rioxarray", {}),
    "kerchunk": (
        "a.json",
        write_references,
        "kerchunk",
        {"engine": "kerchunk", "open_dataset_options": {"chunks": None}},
    ),
    "Icechunk": ("a", write_icechunk, "icechunk", {"engine": "zarr", "consolidated": False}),
}


def own_read(name, path):
    import xarray as xr

    *_, module, options = FORMATS[name]
    library = sys.modules[module]
    if module == "icechunk":
        repository = library.Repository.open(library.local_filesystem_storage(path))
        path = repository.readonly_session("main").store
    (
        library.open_rasterio(path) if module == "rioxarray" else xr.open_dataset(path, **options)
    ).load()


def our_read(name, path):
    import numpy as np

    from latent_stream.io.opening import open_source

    source = open_source(path)
    (variable,) = source.data_variables
    array, axis = source.stored(variable, False)[0], int(variable == "band_data")
    edges = array.edges[axis]
    step = max(BLOCK_BYTES * array.shape[axis] // source.variables[variable].nbytes, 1)
    cuts = np.union1d(edges[:: max(step // edges[1], 1)], edges[-1]).tolist()
    for cut in map(slice, cuts, cuts[1:]):
        array.read(tuple(cut if i == axis else slice(0, n) for i, n in enumerate(array.shape)))


def timed(read, name, path, report):
    import xarray as xr

    for module in (
        FORMATS[name][2],
        "latent_stream.io.opening",
        "latent_stream.io.zarr_stores",
        "dask.array",
    ):
        importlib.import_module(module)
    xr.backends.list_engines()
    began = time.process_time()
    globals()[read](name, path)
    Path(report).write_text(f"{time.process_time() - began:.2f}")


def main(names):
    print_heading("250 MB in each format", "library s", "ours s", "fit s", "fit peak MiB")
    for name in (name for name in FORMATS if name in names):
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/{FORMATS[name][0]}"
            measure(__file__, "--write", name, path)
            reads = [
                min(written_by(__file__, "--time", read, name, path) for _ in range(3))
                for read in ("own_read", "our_read")
            ]
            settings = {
                "x__store": path,
                "output__store": f"{folder}/m",
                "compute__memory": "1GiB",
            }
            fit = measure(*ours("fit", **settings))
            cost = fit.failure or f"{fit.user + fit.system:.1f} | {fit.peak_mib:.0f}"
            print(f"| {name} | {' | '.join(reads)} | {cost} |", flush=True)
    if "archive" in names:
        print_heading("A thousand NetCDF files", "s", "peak MiB")
        with tempfile.TemporaryDirectory() as folder:
            measure(__file__, "--write", "archive", folder)
            settings = {"x__store": f"{folder}/*.nc", "x__variables": "[tas, psl]"}
            settings |= {"x__sample_dims": "[time, member]", "compute__memory": "1GiB"}
            for command in ("plan", "fit"):
                job = measure(*ours(command, **settings, output__store=f"{folder}/m"))
                cost = job.failure or f"{job.user + job.system:.1f} | {job.peak_mib:.0f}"
                print(f"| {command} | {cost} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--write", name, path]:
            (write_archive if name == "archive" else FORMATS[name][1])(path)
        case ["--time", *arguments]:
            timed(*arguments)
        case names:
            main(names or [*FORMATS, "archive"])
