"""`model.positive` fixes the signs at a place."""

import fitting
import numpy as np
import pytest
import xarray as xr

from latent_stream import PCA, load
from latent_stream.errors import InputError

LAT, LON = np.array([50.0, 40, 30]), np.arange(0, 360, 60.0)
VALUES = fitting.planted(40, 18, rank=5)
FIELD = xr.DataArray(
    VALUES.reshape(40, 3, 6), {"latitude": LAT, "longitude": LON}, ("time", "latitude", "longitude")
).rename("z")


def assert_positive_at(result, column, values=VALUES):
    """The loadings are NumPy's, with the signs that make this column's positive."""
    expected = np.linalg.svd(values - values.mean(0), full_matrices=False)[2][:4]
    expected *= np.sign(expected[:, [column]])
    np.testing.assert_allclose(result.loadings.values.reshape(4, -1), expected, atol=1e-6)
    np.testing.assert_allclose(result.scores, (values - values.mean(0)) @ expected.T, atol=1e-5)


@pytest.mark.parametrize("solver", ["covariance", "gram", "stream"])
@pytest.mark.parametrize(("lon", "column"), [(-50, 11), (350, 6), (130, 8)])
def test_the_nearest_cell_modulo_360(solver, lon, column):
    model = PCA(4, solver=solver, positive={"lat": 38, "lon": lon})
    assert_positive_at(model.fit(FIELD).result_, column)


def test_a_curvilinear_grid_with_levels():
    north, east = np.array([[60, 62, 64], [70, 72, 74.0]]), np.array([[170, 180, -170.0]] * 2)
    coords = {
        "level": ["a", "b", "c"],
        "nav_lat": (("j", "i"), north),
        "nav_lon": (("j", "i"), east),
    }
    data = xr.DataArray(VALUES.reshape(40, 3, 2, 3), coords, ("time", "level", "j", "i"))
    for place in ({"lat": 73, "lon": 191}, {"j": 1, "i": 2}):
        assert_positive_at(PCA(4, positive=place | {"level": "b"}).fit(data).result_, 11)


def test_one_of_several_variables():
    data = xr.Dataset({"z": FIELD, "t": FIELD.shift(time=1, fill_value=7.0)})
    place = {"latitude": 30, "longitude": 60}
    result = PCA(4, variables=["z", "t"], positive=place | {"variable": "t"}).fit(data).result_
    assert (result.loadings_t.sel(place) > 0).all()
    with pytest.raises(InputError, match="'variable', with one of: z, t"):
        PCA(4, variables=["z", "t"], positive=place).fit(data)


@pytest.mark.parametrize("method", ["pcr", "pls", "mca", "cca"])
def test_other_methods_keep_their_fit(method):
    y, place = fitting.planted(40, 5, seed=1), {"feature": 3}
    plain = fitting.fit(VALUES, y, method=method, n_components=3)
    result = fitting.fit(VALUES, y, method=method, n_components=3, positive=place)
    signs = np.sign(plain.loadings[:, 3])
    for name in ("loadings", "scores", "y_loadings"):
        xr.testing.assert_allclose(result[name], plain[name] * signs)


def test_it_wins_over_the_replaced_model_and_holds_after_rotation(tmp_path):
    source, model = (
        fitting.save(FIELD, tmp_path / "x.zarr"),
        {"n_components": 4, "rotation": "varimax"},
    )
    for lon in LON:
        place = {"latitude": 50.0, "longitude": float(lon)}
        result = fitting.fit_store(source, tmp_path / "m.zarr", model=model | {"positive": place})
        assert_positive_at(result, int(lon // 60))
        assert (result.rotated_loadings.sel(place) > 0).all()
        rebuilt = xr.dot(result.rotated_scores, result.rotated_loadings, dim="component")
        xr.testing.assert_allclose(rebuilt, xr.dot(result.scores, result.loadings, dim="component"))
    assert (result.component_drift < 1e-4).all()
    assert load(tmp_path / "m.zarr").positive == place


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"lat": 50, "lon": 0}, r"z\[latitude=50.0, longitude=0.0\], which is masked"),
        ({"lat": 40, "lon": 0}, "constant"),
        ({"lat": -38, "lon": 0}, "outside the features. The nearest is latitude = 30"),
        ({"lat": 40}, "give a label for 'longitude' too"),
        ({"depth": 40}, "coordinates: latitude, longitude"),
        ({"lat": [30, 40], "lon": 0}, "one number for 'latitude'"),
    ],
)
def test_places_that_fix_no_sign(place, message):
    data = FIELD.copy()
    data[:, 0, 0], data[:, 1, 0] = np.nan, 3
    with pytest.raises(InputError, match=message):
        PCA(2, positive=place).fit(data)
