"""Result stores: what xarray finds in them, and what `apply` and `reconstruct` make of them."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit_store, header, load, planted, save
from grids import grid, matrix, series, small_blocks  # noqa: F401

from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.reconstruct import run_reconstruct
from latent_stream.model.opening import open_model, open_result
from latent_stream.storage.location import Location


class Job:
    def __init__(self, folder):
        self.folder, self.model, self.count = folder, str(folder / "model"), 0

    def saved(self, data):
        self.count += 1
        return save(data, self.folder / f"in{self.count}")

    def fit(self, data, x=None, y=None, validation=None, **model):
        sections = {"x": x or {}, "y": y, "validation": validation}
        sections["model"] = {"n_components": 3, **model}
        return fit_store(self.saved(data), self.model, **sections)

    def apply(self, data, y=None):
        source, y = self.saved(data), None if y is None else self.saved(y)
        run_apply(self.model, source, f"{source}-out", y=y)
        return load(f"{source}-out")

    def reconstruct(self, count=None):
        run_reconstruct(self.model, str(self.folder / "rebuilt"), n_components=count)
        return load(self.folder / "rebuilt")


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A PLS model of two years, its result, and a third year."""
    job, x = Job(tmp_path_factory.mktemp("fitted")), grid(36)
    data = xr.merge([x, series(x)])
    result = job.fit(data.isel(time=slice(24)), y={"variables": "soi"}, method="pls")
    return job, result, data.isel(time=slice(24, None))


def assert_same_samples(applied, result):
    for name in {"scores", "predictions", "t2", "q", "rotated_scores"} & set(result.data_vars):
        xr.testing.assert_allclose(applied[name], result[name], rtol=1e-6, atol=1e-8)


def everything():
    x = grid(36, 2, 5)
    x[:, 0, 0] = np.nan
    other = grid(36, 2, 5, seed=3)
    kind = ("time", np.array(["a", "b", "c"] * 12, object))
    parts = [x, other.rename("slp"), series(other), series(other, "nao", 2)]
    return xr.merge(parts).assign(kind=kind)


def steps(*names):
    return {"variables": "slp", "preprocess": [{"step": name} for name in names]}


@pytest.mark.parametrize(
    "options",
    [
        {"x": {"variables": ["sst", "slp"], "scale": "block"}, "rotation": "varimax"},
        {
            "x": {"variables": ["sst", "nao"], "area_weights": "coslat"},
            "method": "pcr",
            "y": {"variables": "soi"},
        },
        {
            "x": {"variables": "sst", "scale": "std"},
            "method": "pls",
            "y": {"variables": ["soi", "nao"], "scale": "std"},
        },
        {"x": {"variables": "slp"}, "method": "pls", "y": {"variables": ["sst", "soi"]}},
        {
            "x": {"variables": "slp"},
            "method": "plsda",
            "y": {"variables": "kind"},
            "validation": {"folds": 4, "choose": "min"},
        },
        {"x": steps("climatology", "detrend")},
        {"x": steps("msc", "snv")},
        {
            "x": {
                "variables": "slp",
                "preprocess": [{"step": "savgol", "window": 3, "polyorder": 1, "dim": "lon"}],
            }
        },
    ],
)
def test_a_stored_model_scores_as_the_one_fitted(job, options):
    result = job.fit(everything(), **options)
    applied = job.apply(everything())
    assert_same_samples(applied, result)
    if "predicted_class" in result:
        xr.testing.assert_equal(applied.predicted_class, result.predicted_class)
    model = open_model(Location.parse(job.model))[0]
    assert model.config.model.method == header(result)["method"]


def awkward():
    x, days = grid(), xr.date_range("2001-02-20", periods=24, calendar="360_day")
    square = np.arange(12.0).reshape(3, 4)
    odd = {"n": np.int16(3), "range": np.array([1.5, np.nan]), "flag": True, "tree": {"a": [1]}}
    return {
        "no coordinates": x.drop_vars(list(x.coords)),
        "360-day calendar": x.assign_coords(time=days),
        "2-D positions": x.drop_vars(["lat", "lon"])
        .rename(lat="j", lon="i")
        .assign_coords(lat=(("j", "i"), square), lon=(("i", "j"), square.T)),
        "month": x.assign_coords(month=x.time.dt.month, height=2.0),
        "text": x.assign_coords(lon=list("abcé"), time=[f"s{i}" for i in range(24)]),
        "durations": x.assign_coords(lon=pd.to_timedelta(range(4), "h")),
        "numbers in days": x.assign_coords(lon=("lon", [1, 2, 3, 4], {"units": "days"})),
        "booleans": x.assign_coords(wet=("lon", [True, False, True, True])),
        "odd attributes": x.assign_attrs(odd).assign_coords(lon=x.lon.assign_attrs(odd)),
        "repeated labels": x.assign_coords(time=[1, 2] * 12),
        "fine times": x.assign_coords(
            time=x.time.astype("M8[ns]") + np.arange(24).astype("m8[ns]")
        ),
    }


@pytest.mark.parametrize("case", awkward())
def test_coordinates_come_back_as_they_were(job, case):
    data = awkward()[case]
    result, given = job.fit(data), load(job.folder / "in1")
    for output in (result, job.reconstruct()):
        for name in given.coords:
            xr.testing.assert_identical(output[name].variable, given[name].variable)
            assert name in output.coords
    assert_same_samples(job.apply(data), result)


def test_time_units_that_xarray_cannot_decode(job):
    data = grid().assign_coords(time=("time", range(24), {"units": "cycles since 1960-01-01"}))
    result = job.fit(data)
    np.testing.assert_array_equal(result.time, range(24))
    assert result.time.attrs == {"time_units": "cycles since 1960-01-01"}


@pytest.mark.parametrize(
    "name", ["component", "rank", "q", "response", "class", "loadings_sst", "step1_term"]
)
def test_names_that_clash_with_ours(job, name):
    data = everything().rename(lon=name)
    x = {"variables": ["sst", "slp"], "preprocess": [{"step": "detrend"}]}
    result = job.fit(data, x=x, y={"variables": "kind"}, method="plsda")
    assert result.loadings_sst.dims == ("component", "lat", f"{name}_x")
    assert_same_samples(job.apply(data), result)
    assert job.reconstruct().sst.dims == ("time", "lat", name)


@pytest.mark.usefixtures("small_blocks")
def test_two_sample_dimensions(job):
    data = xr.DataArray(planted(24, 4).reshape(6, 4, 4), dims=("run", "component", "band"))
    data = data.assign_coords(component=list("abcd")).rename("x")
    result = job.fit(data, x={"sample_dims": ["run", "component"]}, n_components=4)
    assert result.scores.dims == ("run", "component_x", "component")
    assert_same_samples(job.apply(data.T), result)
    xr.testing.assert_allclose(job.reconstruct().x, data)


def test_round_trip_with_the_poles(job, solver):
    data = (grid() + 280).assign_coords(lat=np.array([-90, 0, 90], "f4"))
    data = xr.concat([data, (grid(seed=1)[:, :1] + 280).assign_coords(lat=np.float32([45]))], "lat")
    result = job.fit(data, x={"area_weights": "coslat"}, n_components=16, solver=solver)
    assert not any(result[name].isnull().any() for name in ("loadings", "patterns", "scores"))
    assert_same_samples(job.apply(data), result)
    rebuilt = job.reconstruct().sst
    xr.testing.assert_allclose(rebuilt[:, [1, 3]], data[:, [1, 3]], rtol=1e-8)
    assert abs(rebuilt - data).max() < 3 * data.std("time").max()
    assert rebuilt.attrs["units"] == "K"


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x.transpose("lon", "time", "lat")[..., ::-1],
        lambda x: x.reindex(lon=[-5, *x.lon.values, 99], fill_value=1e9),
        lambda x: x.assign_coords(lat=x.lat.astype("f4"), lon=x.lon.astype("f4")),
        lambda x: x.rename("temperature"),
        lambda x: x.convert_calendar("noleap"),
        lambda x: x[:1],
    ],
)
def test_new_data_pairs_by_label(fitted, change):
    job, result, new = fitted
    given = change(new.sst)
    applied = job.apply(given)
    expected = matrix(new.sst) @ result.coefficients.values.ravel() + result.intercept.values
    np.testing.assert_allclose(applied.predictions, expected[: given.time.size])
    np.testing.assert_array_equal(applied.time, given.time)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:, 1:], "lacks 1 of the model's labels of 'lat', such as -60.1"),
        (lambda x: x.assign_coords(lon=x.lon + 1), "no label of 'lon'"),
        (lambda x: x.drop_vars("lat").rename(lat="y"), "needs the dimension 'lat'"),
        (lambda x: x[0], "no dimension left"),
        (lambda x: x[:0], "empty"),
        (lambda x: x[:, [0, 0, 1, 2]], "more than once"),
        (lambda x: x.assign_attrs(units="degC"), "'K'.*'degC'"),
    ],
)
def test_new_data_that_does_not_fit_is_refused(fitted, change, message):
    job, _, new = fitted
    with pytest.raises(InputError, match=message):
        job.apply(change(new.sst))


@pytest.mark.parametrize(
    ("trained", "same", "other"),
    [("K", "kelvin", "degC"), ("degC", "degrees_Celsius", "C"), ("mm s**-1", "mm s-1", "Mm s-1")],
)
def test_units_may_be_spelled_another_way(job, trained, same, other):
    result = job.fit(grid().assign_attrs(units=trained))
    applied = job.apply(grid().assign_attrs(units=same))
    np.testing.assert_allclose(applied.scores, result.scores, atol=1e-10)
    with pytest.raises(InputError, match="Convert it"):
        job.apply(grid().assign_attrs(units=other))


def test_new_data_is_selected_like_the_training_data(job):
    data = grid()
    select = {"lat": 0, "lon": {"from": 5}, "time": "2001"}
    result = job.fit(data, x={"select": select})
    for given in (data, data[:, 1]):
        np.testing.assert_allclose(job.apply(given).scores[:12], result.scores, atol=1e-10)
    with pytest.raises(InputError, match="'lat'"):
        job.apply(data[:, 0])


def test_test_set_errors(fitted):
    job, _, new = fitted
    applied = job.apply(new.sst, new.soi[:1:-1])
    errors = (applied.predictions - new.soi)[2:]
    np.testing.assert_allclose(applied.rmse[-1], np.sqrt((errors**2).mean()))
    np.testing.assert_allclose(applied.r2[-1], 1 - (errors**2).mean() / new.soi[2:].var())


def test_test_set_classes(job):
    data = everything()
    job.fit(data, x={"variables": "slp"}, y={"variables": "kind"}, method="plsda")
    applied = job.apply(data.slp, data.kind[::-1])
    expected = [
        [((data.kind == a) & (applied.predicted_class == b)).sum() for b in "abc"] for a in "abc"
    ]
    np.testing.assert_array_equal(applied.confusion, expected)


@pytest.mark.usefixtures("small_blocks")
def test_reconstruct_from_fewer_components(job):
    data = everything()[["sst", "slp"]]
    job.fit(data, x={"variables": ["sst", "slp"], "scale": "std"}, n_components=4)
    rows = np.hstack([matrix(data.sst)[:, 1:], matrix(data.slp)])
    mean, scale = rows.mean(0), rows.std(0, ddof=1)
    u, s, vt = np.linalg.svd((rows - mean) / scale, full_matrices=False)
    rebuilt = job.reconstruct(2)
    found = np.hstack([matrix(rebuilt.sst)[:, 1:], matrix(rebuilt.slp)])
    np.testing.assert_allclose(found, (u * s)[:, :2] @ vt[:2] * scale + mean)
    assert rebuilt.sst[:, 0, 0].isnull().all()
    with pytest.raises(InputError, match="outside 1 to 4"):
        job.reconstruct(5)


def test_reconstruct_undoes_climatology_and_trend(job):
    data = grid(48, 2, 2).rename("slp")
    job.fit(data, x=steps("climatology", "detrend"), n_components=4)
    xr.testing.assert_allclose(job.reconstruct().slp, data)


def test_reconstruct_fills_gaps_but_not_empty_samples(job):
    truth = grid(200).copy(data=planted(200, 12, rank=2, noise=0).reshape(200, 3, 4))
    data = truth.astype("f4")
    data[3, 1, 1] = data[9] = np.nan
    job.fit(data, n_components=2)
    rebuilt = job.reconstruct().sst
    assert rebuilt.dtype == "f4"
    assert abs(rebuilt[3, 1, 1] - truth[3, 1, 1]) < 0.1 * truth[:, 1, 1].std()
    assert rebuilt[9].isnull().all()


def test_a_newer_format_is_refused(job):
    job.fit(grid())
    root = job.folder / "model/zarr.json"
    document = json.loads(root.read_text())
    document["attributes"]["latent_stream"]["format_version"] += 1
    root.write_text(json.dumps(document))
    with pytest.raises(InputError, match="Upgrade"):
        open_result(job.model)


@pytest.mark.parametrize("lost", ["x_mean/c/0/0", "loadings/c/0/0/0", "x_scale/c/0/0", "q_limit/c"])
def test_a_model_that_lost_a_file_is_refused(job, lost):
    job.fit(grid())
    (job.folder / "model" / lost).unlink()
    with pytest.raises(InputError, match="damaged"):
        job.apply(grid())
