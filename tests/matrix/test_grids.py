"""The same axis in two spellings, a variable's own coordinates, and cell areas."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit, load, planted
from grids import assert_pca, command, grid, least_squares, series  # noqa: F401

from latent_stream import PCA
from latent_stream.errors import InputError

THIRDS, TENTHS = 4000 + np.arange(12) * 10 / 3, 50 + np.arange(12) / 10
CIRCLE = np.arange(12) * 30 + 0.1


def along(labels, name="band", **attrs):
    values = planted(10, len(labels))
    return xr.DataArray(values, {name: (name, labels, attrs)}, ("sample", name), "v")


@pytest.mark.parametrize(
    ("trained", "new"),
    [
        (along(TENTHS), along(TENTHS.astype("f4").astype("f8"))),
        (along(TENTHS), along(np.float32(50) + np.arange(12, dtype="f4") * np.float32(0.1))),
        (along(THIRDS), along(THIRDS.round(1))),
        (along(THIRDS.round(2).astype("f4")), along(THIRDS)),
        (along(THIRDS), along([f"{label:g}" for label in THIRDS])),
        (along([str(i) for i in range(900, 912)]), along(np.arange(900.0, 912))),
        (along(np.arange(12, dtype="u1")), along(np.arange(12, dtype="f4"))),
        (along(TENTHS, "lat"), along(TENTHS, "latitude")),
        (along(TENTHS, "lat", units="degrees"), along(TENTHS, "yt_ocean", units="degrees_N")),
        (along(TENTHS, "level", units="millibars"), along(TENTHS, "pressure_level", units="hPa")),
        (along(THIRDS, "Wavelength", units="nm"), along(THIRDS, "wl", units="nanometers")),
        (along(CIRCLE, "lon"), along(((CIRCLE + 180) % 360 - 180).astype("f4"), "longitude")),
        (along(CIRCLE.astype("f4"), "lon"), along(CIRCLE - 360, "lon")),
        (along(np.arange(0, 360, 30), "lon"), along(np.r_[0:180:30, -180:0:30], "lon")),
    ],
)
def test_the_same_axis_pairs(trained, new):
    model = PCA(2).fit(trained)
    np.testing.assert_allclose(model.transform(new[:, ::-1]), model.result_.scores, atol=1e-9)


@pytest.mark.parametrize(
    ("trained", "new"),
    [
        (along(TENTHS), along(TENTHS + 0.004)),
        (along(THIRDS), along(THIRDS + 0.01)),
        (along(THIRDS), along(THIRDS * 1.0001)),
        (along(np.arange(900, 924, 2)), along(np.arange(900, 924, 2) + 0.3)),
        (along(np.arange(12) * 10), along(np.arange(12) * 10.04)),
        (along(THIRDS, units="nm"), along(THIRDS, units="cm-1")),
        (along(THIRDS, "wavelength"), along(THIRDS, "wavenumber")),
        (along(TENTHS, "lat"), along(TENTHS, "lon")),
        (along(TENTHS, "lat"), along(TENTHS, "lat", standard_name="grid_latitude")),
        (along(TENTHS, "lat"), along(TENTHS, "rlat", standard_name="grid_latitude")),
        (along(CIRCLE, "depth"), along(CIRCLE - 360, "depth")),
        (along(CIRCLE, "lon"), along(CIRCLE - 15, "lon")),
    ],
)
def test_a_different_axis_never_pairs(trained, new):
    with pytest.raises(InputError, match=r"Cannot pair|lacks|needs the dimension"):
        PCA(2).fit(trained).transform(new)


def test_a_selected_level_is_found_under_another_name():
    data = xr.concat([grid(), grid(seed=1)], pd.Index([500, 850], name="level"))
    model = PCA(2, select={"level": 850}).fit(data)
    new = data.rename(level="pressure_level", time="valid_time")
    np.testing.assert_allclose(model.transform(new), model.result_.scores, atol=1e-9)


def test_times_that_differ_by_rounding_pair():
    x = grid(20, 2, 2, freq="h")
    days = ("time", (np.arange(20) / 24).round(6), {"units": "days since 2001-01-01"})
    result = fit(x, series(x).assign_coords(time=days), method="pls", n_components=4)
    np.testing.assert_allclose(result.predictions, least_squares(x, series(x)))


def staggered(skew=0.0):
    """Two variables, each with a 2-D latitude of its own. `skew` makes the grid curvilinear."""
    j, i = np.indices((3, 4))
    values = grid().drop_vars(["lat", "lon"]).rename(lat="j", lon="i")
    data = xr.Dataset(
        {
            "ULAT": (("j", "i"), 80 - 40.0 * j + skew * i, {"units": "degrees_north"}),
            "TLAT": (("j", "i"), 40.0 * j + skew * i, {"units": "degrees_north"}),
            "TEMP": values.assign_attrs(coordinates="TLAT"),
            "UVEL": (values**2).assign_attrs(coordinates="ULAT"),
        }
    )
    return data, 1e9 + 1e9 * np.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize("opened", [False, True])
def test_each_variable_has_its_own_latitude(tmp_path, opened):
    data, _ = staggered()
    data.to_netcdf(given := str(tmp_path / "in.nc"))
    given = xr.load_dataset(given) if opened else given
    x = {"variables": ["TEMP", "UVEL"], "area_weights": "coslat", "select": {"lat": slice(0, 50)}}
    pairs = ((data.TEMP, data.TLAT), (data.UVEL, data.ULAT))
    parts = [(v * np.cos(np.deg2rad(lat)) ** 0.5).values[:, lat.values < 50] for v, lat in pairs]
    assert_pca(fit(given, x=x, n_components=2), np.hstack(parts))


def test_a_curvilinear_grid_gets_true_areas_or_a_refusal(command, tmp_path):  # noqa: F811
    data, area = staggered(skew=1)
    expected, x = data.TEMP.values * np.sqrt(area), {"variables": "TEMP"}
    with pytest.raises(InputError, match=r'irregular grid.*x\.area_weights.*store = "FILE"'):
        fit(data, x=x | {"area_weights": "coslat"})
    data.TEMP.attrs["cell_measures"] = "area: areacello volume: volcello"
    whole = data.assign(areacello=(("j", "i"), area))
    for setting in ("coslat", "cell_measures"):
        assert_pca(fit(whole, x=x | {"area_weights": setting}, n_components=2), expected)
        with pytest.raises(InputError, match='variable = "areacello"'):
            fit(data, x=x | {"area_weights": setting})

    (folder := tmp_path / "job").mkdir()
    data.to_netcdf(folder / "in.nc")
    areas = whole[["areacello", "TLAT"]].set_coords("TLAT").rename(j="nj", i="ni")
    areas.to_netcdf(folder / "areas.nc")
    (folder / "job.toml").write_text(
        'model.n_components = 2\noutput.store = "model"\n[x]\nstore = "in.nc"\nvariables = "TEMP"\n'
        'area_weights = { store = "areas.nc", variable = "areacello" }\nselect.i = { from = 1 }'
    )
    assert command("fit", "job/job.toml")[0] == 0
    assert_pca(load(folder / "model"), expected[..., 1:])
    areas.isel(nj=slice(None, None, -1)).to_netcdf(tmp_path / "other.nc")
    status, _, error = command("fit", "job/job.toml", x__area_weights='{ store = "other.nc" }')
    assert status != 0
    assert "The coordinate 'TLAT' of 'areacello' is not" in error


def test_an_axis_that_is_finer_in_the_tropics_counts_by_width():
    edges = 60 * np.sinh(np.linspace(-2, 2, 41)) / np.sinh(2)
    data = grid(lat=40, lon=1).assign_coords(lat=(edges[1:] + edges[:-1]) / 2)
    shares = fit(data, x={"area_weights": "coslat"}, n_components=2).area_weight.values[:, 0] ** 2
    areas = np.diff(np.sin(np.deg2rad(edges)))
    np.testing.assert_allclose(shares / shares.sum(), areas / areas.sum(), rtol=0.06)


def test_coslat_on_lists_of_places_and_rotated_poles():
    data, x = grid(), {"area_weights": "coslat"}
    expected = data * np.cos(np.deg2rad(data.lat)) ** 0.5
    flat = data.stack(cell=("lat", "lon")).reset_index("cell")
    assert_pca(fit(flat, x=x, n_components=2), expected)
    with pytest.raises(InputError, match="irregular grid"):
        fit(flat.assign_coords(lat=flat.lat + np.arange(12) ** 0.5), x=x)
    rotated = data.rename(lat="rlat", lon="rlon")
    rotated = rotated.assign_coords(lat=rotated.rlat / 2 + rotated.rlon / 4)
    rotated["rlat"] = rotated.rlat.assign_attrs(standard_name="grid_latitude", units="degrees")
    assert_pca(fit(rotated, x=x, n_components=2), expected)
