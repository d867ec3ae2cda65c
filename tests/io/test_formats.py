"""GRIB, GeoTIFF, ENVI, kerchunk and Icechunk, each written by its own library."""

import json
import os
import pickle
import subprocess
import sys

import eccodes
import icechunk
import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray
from fitting import fit, fit_store, load, planted, save
from fsspec.implementations.reference import LazyReferenceMapper
from grids import assert_pca, command, grid, least_squares, matrix, small_blocks  # noqa: F401
from kerchunk.combine import MultiZarrToZarr
from kerchunk.hdf import SingleHdf5ToZarr
from rasterio.transform import Affine

from latent_stream import PCA
from latent_stream.errors import InputError
from latent_stream.importing.files import import_files
from latent_stream.io.opening import open_source

pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore::PendingDeprecationWarning"
)
THREADS = {"threads": 4}
PLACE = Affine(30, 0, 500_000, 0, -30, 4_000_000)


def weather(n=12, seed=0):
    """Whole numbers, which GRIB's packing keeps exactly."""
    return np.round(grid(n, seed=seed, freq="6h") * 100)


def write_grib(path, field, edition=2, steps=(0,), **keys):
    """Append a message for each time. Several `steps` make them the steps of fewer forecasts."""
    sides = {
        "Nj": 3,
        "Ni": 4,
        "iDirectionIncrementInDegrees": 10,
        "jDirectionIncrementInDegrees": 10,
    }
    for name, ends in {"latitude": (20, 0), "longitude": (0, 30)}.items():
        sides[f"{name}OfFirstGridPointInDegrees"], sides[f"{name}OfLastGridPointInDegrees"] = ends
    with open(path, "ab") as file:
        for i, values in enumerate(field):
            step = steps[i % len(steps)]
            start = pd.Timestamp(values.time.item()) - pd.Timedelta(hours=step)
            times = {"dataDate": int(f"{start:%Y%m%d}"), "dataTime": start.hour * 100, "step": step}
            message = eccodes.codes_grib_new_from_samples(f"regular_ll_sfc_grib{edition}")
            for key, value in (
                sides | times | {"bitmapPresent": 1, "shortName": "2t"} | keys
            ).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, values.fillna(9999).values.ravel())
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)
    return str(path)


@pytest.mark.parametrize("edition", [1, 2])
@pytest.mark.usefixtures("small_blocks")
def test_grib_files_of_several_periods(tmp_path, edition, solver):
    data = weather()
    data[:, 0, 0] = np.nan
    for name, part in {"b": data[:6], "a": data[6:11], "c": data[11:]}.items():
        write_grib(tmp_path / name, part, edition)
    result = fit(str(tmp_path / "*"), n_components=2, solver=solver, compute=THREADS)
    assert_pca(result, matrix(data)[:, 1:])
    np.testing.assert_array_equal(result.time, data.time)
    assert result.loadings.latitude.values.tolist() == [20, 10, 0]
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "c"]


def test_grib_variables_at_other_levels_and_steps_in_one_file(tmp_path):
    parts = [weather(seed=seed) for seed in range(5)]
    file = write_grib(tmp_path / "all.grib", parts[0])
    write_grib(file, parts[1], shortName="10u")
    write_grib(file, parts[2], steps=(6, 12), shortName="msl")
    for level, part in zip((850, 500), parts[3:], strict=True):
        write_grib(file, part, shortName="t", typeOfLevel="isobaricInhPa", level=level)
    x = {"variables": ["t2m", "u10", "msl", "t"], "preprocess": [{"step": "detrend"}]}
    rows = np.hstack([matrix(part) for part in parts])
    assert_pca(fit(file, x=x, n_components=2), rows - least_squares(np.arange(12), rows))
    assert os.listdir(tmp_path) == ["all.grib"]


def test_grib_members_in_a_file_each(tmp_path):
    members = [weather(seed=seed) for seed in range(3)]
    for number, member in enumerate(members):
        write_grib(
            tmp_path / f"{number}.grib", member, productDefinitionTemplateNumber=1, number=number
        )
    result = fit(str(tmp_path / "*.grib"), x={"sample_dims": ["number", "time"]}, n_components=2)
    assert_pca(result, np.concatenate(members))


def test_a_grib_file_for_each_forecast(tmp_path, caplog):
    data = weather()
    for day in (0, 1, 2, 2):
        write_grib(tmp_path / f"{day}.grib", data[4 * day : 4 * day + 4], steps=(6, 12, 18, 24))
    result = fit(str(tmp_path / "*.grib"), n_components=2)
    assert_pca(result, data.values.reshape(3, -1))
    assert "4 message(s)" in caplog.text
    result = fit(str(tmp_path / "*.grib"), x={"sample_dims": ["time", "step"]}, n_components=2)
    assert_pca(result, data)
    np.testing.assert_array_equal(result.valid_time.values.ravel(), data.time)


def cube(seed=0, bands=5):
    """Counts with the shape (band, y, x)."""
    return (
        np.round(planted(20 * 18, bands, seed=seed) * 100 + 2000)
        .T.reshape(bands, 20, 18)
        .astype("i2")
    )


def pixels(values):
    return values.reshape(len(values), -1).T


def write_image(path, values, driver="GTiff", described=None, **options):
    sizes = dict(zip(("count", "height", "width"), values.shape, strict=True))
    options = {"crs": "EPSG:32633", "transform": PLACE} | options
    with rasterio.open(path, "w", driver=driver, dtype=values.dtype, **sizes, **options) as file:
        file.write(values)
        if described:
            described(file)
    return str(path)


@pytest.mark.parametrize(
    "options",
    [
        {"interleave": "band"},
        {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "lzw"},
    ],
)
@pytest.mark.usefixtures("small_blocks")
def test_the_pixels_of_a_geotiff_are_its_samples(tmp_path, options, solver):
    values = cube()
    values[:, 0, :3] = -1

    def described(file):
        file.scales, file.descriptions = [0.5] * 5, ["blue", "green", "red", "nir", "swir"]

    image = write_image(tmp_path / "a.tif", values, described=described, nodata=-1, **options)
    result = fit(image, n_components=2, solver=solver, compute=THREADS)
    assert_pca(result, pixels(values)[3:] * 0.5)
    assert result.scores.dims == ("y", "x", "component")
    assert result.band_name.values.tolist()[2] == "red"
    assert os.listdir(tmp_path) == ["a.tif"]


def test_a_mask_and_a_scale_for_each_band(tmp_path):
    values, scales, is_kept = cube(), np.arange(1, 6) / 10, np.arange(360).reshape(20, 18) > 6

    def described(file):
        file.scales, file.offsets = scales, -scales
        file.write_mask(is_kept)

    result = fit(write_image(tmp_path / "a.tif", values, described=described), n_components=2)
    expected = (pixels(values) * scales - scales)[7:]
    assert_pca(result, expected)
    np.testing.assert_allclose(result.x_mean, expected.mean(0))


@pytest.mark.parametrize(
    ("interleave", "given"), [("bsq", "a.img"), ("bil", "a.hdr"), ("bip", "a.*")]
)
def test_the_wavelengths_of_an_envi_cube_are_its_features(tmp_path, interleave, given):
    def described(file):
        file.update_tags(
            ns="ENVI", wavelength="{400,450,500,550,600}", wavelength_units="Nanometers"
        )

    values = cube()
    plain = {"crs": None, "transform": None, "interleave": interleave}
    write_image(tmp_path / "a.img", values, "ENVI", described, **plain)
    (tmp_path / "a.img.aux.xml").unlink(missing_ok=True)
    x = {"select": {"wavelength": {"from": 450, "to": 550}}}
    result = fit(str(tmp_path / given), x=x, n_components=2)
    assert_pca(result, pixels(values[1:4]))
    assert result.loadings.wavelength.values.tolist() == [450, 500, 550]
    assert result.wavelength.attrs["units"] == "nm"
    assert sorted(os.listdir(tmp_path)) == ["a.hdr", "a.img"]


def test_a_file_for_each_band_and_tile_and_one_for_the_response(tmp_path):
    values, y = cube(bands=3), cube(seed=1, bands=1)
    for band, top in np.ndindex(3, 2):
        tile, place = (
            values[[band], 10 * top : 10 * top + 10],
            PLACE * Affine.translation(0, 10 * top),
        )
        write_image(tmp_path / f"B{band}_{1 - top}.tif", tile, transform=place)
    response = write_image(tmp_path / "biomass.tif", y)
    result = fit(str(tmp_path / "B?_*.tif"), response, method="pls", n_components=3)
    expected = least_squares(pixels(values), y.ravel())
    np.testing.assert_allclose(result.predictions, expected.reshape(20, 18))
    assert result.predictions.rio.transform() == PLACE


def test_images_of_one_place_are_pooled_if_the_user_says_so(tmp_path):
    for seed in range(2):
        write_image(tmp_path / f"{seed}.tif", cube(seed))
    with pytest.raises(InputError, match=r'\["image", "y", "x"\]'):
        fit(str(tmp_path / "*.tif"))
    result = fit(str(tmp_path / "*.tif"), x={"sample_dims": ["image", "y", "x"]}, n_components=2)
    assert_pca(result, np.vstack([pixels(cube(seed)) for seed in range(2)]))
    write_image(tmp_path / "1.tif", cube(), crs="EPSG:32634")
    with pytest.raises(InputError, match="'spatial_ref' differs"):
        fit(str(tmp_path / "*.tif"), x={"sample_dims": ["image", "y", "x"]})


def test_an_imported_image_gives_the_same_fit(tmp_path):
    summary = import_files(write_image(tmp_path / "a.tif", cube()), tmp_path / "a.zarr")
    assert (summary.counts, summary.notes) == ({"n_samples": 360, "n_features": 5}, [])
    result = fit(str(tmp_path / "a.zarr"), n_components=2)
    assert_pca(result, pixels(cube()))
    assert_placed(result.scores, 32633, PLACE)


def assert_placed(variable, epsg, place):
    """As a GIS would find it, from the attributes alone."""
    assert variable.attrs["grid_mapping"] == "spatial_ref"
    assert variable.rio.crs.to_epsg() == epsg
    stated = Affine.from_gdal(*map(float, variable.spatial_ref.attrs["GeoTransform"].split()))
    assert stated.almost_equals(place)


@pytest.mark.parametrize("place", [PLACE, PLACE * Affine.rotation(20)])
def test_an_image_keeps_its_reference_in_every_result(command, place):  # noqa: F811
    write_image("a.tif", cube(), transform=place)
    other = Affine.translation(-90_000, 600) * place
    write_image("b.tif", cube(1)[:, :9], transform=other, crs="EPSG:32634")
    cropped = {"x__select__x": f"{{from={500_090 if place == PLACE else 3}}}"}
    assert (
        command("fit", x__store="a.tif", output__store="m.zarr", model__n_components=2, **cropped)[
            0
        ]
        == 0
    )
    assert command("apply", "m.zarr", "b.tif", "log.zarr")[0] == 0
    assert command("reconstruct", "m.zarr", "r.zarr")[0] == 0
    for variable in (load("m.zarr").scores, load("m.zarr").t2, load("r.zarr").band_data):
        assert_placed(variable, 32633, place * Affine.translation(3, 0))
    assert_placed(load("log.zarr").scores, 32634, other)
    assert "grid_mapping" not in load("m.zarr").loadings.attrs
    write_image("b.tif", cube(1)[:, :9], transform=other, crs="EPSG:32635")
    assert "Choose another output" in command("apply", "m.zarr", "b.tif", "log.zarr")[2]


def test_an_image_that_rioxarray_opened_keeps_its_reference_in_python(tmp_path):
    image = rioxarray.open_rasterio(write_image(tmp_path / "a.tif", cube()))
    model = PCA(2).fit(image)
    scores = model.transform(image)
    for variable in (scores, model.inverse_transform(scores)):
        assert_placed(variable, 32633, PLACE)


def test_maps_of_a_projected_field_keep_its_reference(tmp_path):
    coords = {"y": 3_999_985.0 - 30 * np.arange(3), "x": 500_015.0 + 30 * np.arange(4)}
    data = grid().rename(lat="y", lon="x").assign_coords(coords).to_dataset()
    data.rio.write_crs(32633).rio.write_transform(PLACE).to_netcdf(tmp_path / "in.nc")
    result = fit_store(tmp_path / "in.nc", tmp_path / "out", model={"n_components": 2})
    assert_placed(result.loadings, 32633, PLACE)
    assert "grid_mapping" not in result.scores.attrs


@pytest.mark.parametrize("name", ["a.grib", "a.tif", "a.img"])
def test_a_truncated_file_is_refused(tmp_path, name):
    file = tmp_path / name
    if name == "a.grib":
        write_grib(file, weather())
    else:
        write_image(file, cube(), "ENVI" if name == "a.img" else "GTiff")
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(InputError, match=name):
        fit(str(file))


def references(folder, data):
    """One set of references to two NetCDF files."""
    found = []
    for i, part in enumerate((data[:12], data[12:])):
        encoding = {
            "sst": {"zlib": True, "chunksizes": (6, 3, 4)},
            "time": {"units": "days since 2001-01-01"},
        }
        part.to_netcdf(folder / f"{i}.nc", encoding=encoding)
        found.append(SingleHdf5ToZarr(str(folder / f"{i}.nc"), inline_threshold=0).translate())
    return MultiZarrToZarr(found, concat_dims="time", identical_dims=["lat", "lon"]).translate()


@pytest.mark.parametrize("given", ["{}/r.json", "reference://::{}/r.json", "{}/r.parq"])
def test_kerchunk_references(tmp_path, given):
    found = references(tmp_path, grid())
    (tmp_path / "r.json").write_text(json.dumps(found))
    table = LazyReferenceMapper.create(str(tmp_path / "r.parq"), engine="pyarrow")
    for key, value in sorted(found["refs"].items()):  # an array's metadata comes before its chunks
        table[key] = value
    table.flush()
    result = fit(given.format(tmp_path), n_components=2, compute=THREADS)
    assert_pca(result, grid())
    np.testing.assert_array_equal(result.time, grid().time)
    sent = pickle.loads(pickle.dumps(open_source(given.format(tmp_path)).dataset))
    np.testing.assert_array_equal(sent.sst, grid())
    (tmp_path / "1.nc").unlink()
    with pytest.raises(InputError, match=r"1\.nc"):
        fit(given.format(tmp_path))


def test_a_store_behind_a_cache(s3_url):
    save(grid(), f"{s3_url}/in.zarr", {"time": 6})
    assert_pca(fit(f"simplecache::{s3_url}/in.zarr", n_components=2), grid())


def commit(repository, data, **options):
    session = repository.writable_session("main")
    data.to_zarr(session.store, consolidated=False, **options)
    session.commit("Add samples")


def test_an_icechunk_repository_is_read_at_its_latest_commit(command):  # noqa: F811
    repository = icechunk.Repository.create(icechunk.local_filesystem_storage("data"))
    job = {"x__store": "data", "output__store": "m.zarr", "model__n_components": 2}
    commit(repository, grid()[:12])
    assert command("fit", **job)[0] == 0
    assert "Nothing has changed" in command("fit", **job)[1]
    commit(repository, grid()[12:], append_dim="time")
    assert command("fit", **job)[0] == 0
    assert_pca(load("m.zarr"), grid())


def test_an_icechunk_repository_on_s3(s3_url):
    bucket, _, prefix = s3_url.removeprefix("s3://").partition("/")
    place = {"bucket": bucket, "prefix": f"{prefix}/data".lstrip("/")}
    local = {
        "endpoint_url": os.environ["AWS_ENDPOINT_URL"],
        "allow_http": True,
        "force_path_style": True,
    }
    storage = icechunk.s3_storage(**place, **local, region="us-east-1", from_env=True)
    commit(icechunk.Repository.create(storage), grid())
    assert_pca(fit(f"{s3_url}/data", n_components=2), grid())


def test_the_extras_are_loaded_only_when_needed_and_named_when_absent(tmp_path):
    grid().to_netcdf(tmp_path / "in.nc")
    write_grib(tmp_path / "grib", weather(2))
    write_image(tmp_path / "raster", cube())
    commit(
        icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path / "icechunk"))),
        grid(),
    )
    script = """
import sys
from latent_stream.cli import main

def fit(store):
    return main(["fit", "--set", f"x.store={store}", "--set", "output.store=out"])

libraries = ["cfgrib", "eccodes", "icechunk", "rasterio", "rioxarray"]
assert fit("in.nc") == 0 and not sys.modules.keys() & libraries
sys.modules.update(dict.fromkeys(libraries))
assert [fit(store) for store in ("grib", "raster", "icechunk")] == [2, 2, 2]
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    for extra in ("grib", "raster", "icechunk"):
        assert f"needs the '{extra}' extra" in run.stderr
