"""Y as a whole field, with steps and area weights of its own, against xarray and NumPy."""

import fitting
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit_store, header, load, save
from plain_steps import DETREND, MONTH, MSC, SAVGOL, SNV, names, plain_chain, spectra

import latent_stream
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.matrix.data_matrix import Block, DataMatrix
from latent_stream.matrix.field import Field

STEPS, N_TRAINING = [MONTH, DETREND], 48
SETTINGS = {"preprocess": STEPS, "area_weights": "coslat"}


def field(name, n_lat, n_lon, seed):
    """Monthly maps with land, a seasonal cycle, a trend and signals that every field shares."""
    rng, months, size = np.random.default_rng(seed), np.arange(60), n_lat * n_lon
    shared = np.random.default_rng(0).standard_normal((60, 4)) * [8, 5, 3, 2]
    signals = np.column_stack([shared, 9 * np.sin(months * np.pi / 6), months / 4])
    values = signals @ rng.standard_normal((6, size)) + rng.standard_normal((60, size)) + 280
    values[:, rng.random(size) < 0.25] = np.nan
    coords = {
        "time": pd.date_range("2001", periods=60, freq="MS"),
        "lat": np.linspace(-20, 75 + seed, n_lat),
        "lon": np.arange(n_lon) * 10.0 * seed,
    }
    return xr.DataArray(values.reshape(60, n_lat, n_lon), coords, name=name, attrs={"units": "K"})


@pytest.fixture
def fields():
    return field("sst", 9, 10, 1), field("slp", 11, 8, 2)


def prepared(data, training, steps=STEPS):
    """All the samples after steps, weights and centring that `training` taught; 0 on land."""
    values = plain_chain(steps, data, data[training])
    if "lat" in data.dims:
        values = values * np.sqrt(np.cos(np.deg2rad(data.lat.values)))[:, None]
    values = values.reshape(len(data), -1)
    return np.nan_to_num(values - values[training].mean(0))


def by_numpy(method, x, y, training):
    """The scores of all the samples of prepared x and y, for three pairs."""
    if method == "cca":
        sides = [np.linalg.svd(side[training], full_matrices=False) for side in (x, y)]
        a, b = (vt[:5].T / s[:5] for _, s, vt in sides)
    else:
        a, b = np.eye(x.shape[1]), np.eye(y.shape[1])
    left, _, right = np.linalg.svd((x[training] @ a).T @ (y[training] @ b))
    w, c = a @ left[:, :3], b @ right[:3].T
    return x @ w / np.linalg.norm(w, axis=0), y @ c / np.linalg.norm(c, axis=0)


def assert_scores(found, expected, rows):
    """Both sides' scores, up to one sign for each pair."""
    signs = np.sign(np.vecdot(np.asarray(found[0]), expected[0][rows], axis=0))
    for own, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, theirs[rows] * signs, 0, 1e-6 * np.abs(theirs).max())


@pytest.mark.parametrize("method", ["mca", "cca"])
def test_two_masked_fields_in_a_fit_and_in_apply(tmp_path, fields, method, solver):
    old, new = slice(N_TRAINING), slice(N_TRAINING, None)
    expected = by_numpy(method, *(prepared(data, old) for data in fields), old)
    x, y = (save(data[old], tmp_path / data.name, {"time": 10}) for data in fields)
    settings = {"method": method, "n_components": 3, "solver": solver}
    settings |= {"n_pcs": 5} if method == "cca" else {}
    model = str(tmp_path / "model")
    result = fit_store(x, model, x=SETTINGS, y={"store": y, **SETTINGS}, model=settings)
    assert_scores((result.scores, result.y_scores), expected, old)

    slp = fields[1][old]
    np.testing.assert_allclose(result.y_step1_climatology, slp.groupby("time.month").mean(), 1e-12)
    assert result.y_step1_climatology.dims == ("y_step1_group", "lat_y", "lon_y")
    assert result.y_step1_climatology.units == "K"
    weights = (0 * slp[0] + np.cos(np.deg2rad(slp.lat))) ** 0.5
    np.testing.assert_allclose(result.y_area_weight, weights, 1e-12)

    x, y = (save(data[new], tmp_path / f"new-{data.name}") for data in fields)
    run_apply(model, x, str(tmp_path / "scores"), y=y)
    applied = load(tmp_path / "scores")
    assert_scores((applied.scores, applied.y_scores), expected, new)


def test_an_estimator_before_and_after_saving(tmp_path, fields):
    old, new = slice(N_TRAINING), slice(N_TRAINING, None)
    expected = by_numpy("mca", *(prepared(data, old) for data in fields), old)
    of_y = {"y_preprocess": ["climatology", "detrend"], "y_area_weights": "coslat"}
    model = latent_stream.MCA(3, **SETTINGS, **of_y).fit(*(data[old] for data in fields))
    model.save(tmp_path / "model")
    loaded = latent_stream.load(tmp_path / "model")
    assert loaded.y_area_weights == "coslat"
    assert [step["step"] for step in loaded.y_preprocess] == of_y["y_preprocess"]
    for own in (model, loaded):
        assert_scores(own.transform_pair(*(data[new] for data in fields)), expected, new)


@pytest.mark.parametrize("missing", ["error", "drop"])
def test_both_sides_learn_from_the_samples_that_train(fields, solver, missing):
    x, y = fields
    x[3] = y[20] = np.nan
    left_out = [3, 20]
    if missing == "drop":
        x[30, 1:3] = y[41, 1:3] = np.nan
        left_out += [30, 41]
    training = np.delete(np.arange(60), left_out)
    expected = by_numpy("mca", prepared(x, training), prepared(y, training), training)
    settings = {"method": "mca", "n_components": 3, "solver": solver, "missing": missing}
    result = fitting.fit(x, y, x=SETTINGS, y=SETTINGS, **settings)
    assert_scores((result.scores[training], result.y_scores[training]), expected, training)


@pytest.mark.parametrize("steps", [[SNV], [SAVGOL, MSC, DETREND]], ids=names)
def test_steps_over_whole_rows_of_y_alone(steps, solver):
    x, y, rows = spectra(30, 40), spectra(30, 50).rename("y") ** 2, slice(None)
    expected = by_numpy("mca", prepared(x, rows, []), prepared(y, rows, steps), rows)
    result = fitting.fit(x, y, y={"preprocess": steps}, method="mca", n_components=3, solver=solver)
    assert_scores((result.scores, result.y_scores), expected, rows)


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_the_steps_of_y_add_no_pass_to_those_of_x(fields, solver):
    settings = {"method": "mca", "n_components": 3, "solver": solver}
    alone, both = (fitting.fit(*fields, x=SETTINGS, y=y, **settings) for y in ({}, SETTINGS))
    assert header(both)["passes"] == header(alone)["passes"]


def test_cell_areas_from_the_store_of_y_are_watched(tmp_path, fields):
    x, y = fields
    areas = (y.lat + 30 + y.lon).rename("area")
    store, output = save(x, tmp_path / "x"), tmp_path / "model"
    for own in (areas, areas**2):
        of_y = {"variables": "slp", "area_weights": "area"}
        of_y["store"] = save(xr.merge([y, own]), tmp_path / "y", mode="w")
        result = fit_store(store, output, y=of_y, model={"method": "mca", "n_components": 2})
        np.testing.assert_allclose(result.y_area_weight, (0 * y[0] + own) ** 0.5, 1e-12)


def test_cell_areas_beside_the_y_of_an_estimator(fields):
    x, y = fields
    areas = y.lat + 30 + y.lon
    for given in (y.assign_coords(area=areas), y.to_dataset().assign(area=areas)):
        result = latent_stream.MCA(2, y_area_weights="area").fit(x, given).result_
        np.testing.assert_allclose(result.y_area_weight, (0 * y[0] + areas) ** 0.5, 1e-12)


def test_the_steps_of_y_only_judge_new_samples_that_come_with_y(fields):
    x, y = (data[data.time.dt.month < 12] for data in fields)
    model = latent_stream.MCA(2, y_preprocess=["climatology", "detrend"]).fit(x, y)
    no_leap = [data.convert_calendar("noleap") for data in (x, y)]
    np.testing.assert_allclose(model.transform(no_leap[0]), model.transform(x))
    assert np.isfinite(model.transform(fields[0])).all()
    with pytest.raises(InputError, match="no month 12"):
        model.transform_pair(*fields)
    with pytest.raises(InputError, match="calendar"):
        model.transform_pair(*no_leap)


def test_a_masked_y_is_not_searched_for_gaps(fields):
    x, y = (Field.of(data.name, data.values, data.dims, {"time": 60}) for data in fields)
    (tile,) = Block(DataMatrix({"time": 60}, (x,), (y,)), {}).tiles()
    np.testing.assert_array_equal(tile.mask, np.append(*(data[0].isnull() for data in fields)))


@pytest.mark.parametrize("key", SETTINGS)
def test_classes_take_none_of_them(fields, key):
    with pytest.raises(InputError, match=f"takes no y.{key}"):
        fitting.fit(*fields, y={key: SETTINGS[key]}, method="plsda")
