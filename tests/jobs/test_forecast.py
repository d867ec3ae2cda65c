"""Leads, lags and Y's own steps, against data that xarray has shifted and scikit-learn fitted."""

import fitting
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.decomposition import PCA as ReferencePCA
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from textbook import assert_close

import latent_stream
from latent_stream import PCA, PCR, PLSDA
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply

LAGS = [0, 1, 3]
LAG_STEP = {"step": "lag", "lags": LAGS}


def record(n=72, p=5, times=None, seed=0):
    rng = np.random.default_rng(seed)
    times = pd.date_range("2001", periods=n, freq="MS") if times is None else times
    x = fitting.planted(n, p, seed=seed)
    y = np.roll(x[:, :3], 2, 0) + rng.normal(size=(n, 3)) + 20 + 4 * np.sin(np.c_[:n] * np.pi / 6)
    variables = {"x": (("time", "site"), x), "y": (("time", "lat"), y, {"units": "K"})}
    return xr.Dataset(variables, {"time": times, "lat": [0.0, 60.0, 90.0]})


def with_past(x):
    copies = [x.shift(time=lag) for lag in LAGS]
    return xr.concat(copies, pd.Index(LAGS, name="lag")).transpose("time", ...).dropna("time")


def flat(x):
    return x.values.reshape(len(x), -1)


def pcr(x, y):
    return make_pipeline(ReferencePCA(3, svd_solver="full"), LinearRegression()).fit(flat(x), y)


def forecast(x, y, train, new, valid_months):
    """PCR on the anomalies of the later `y`, with their climatology added back."""
    months = valid_months.sel(time=train)
    normal = y.sel(time=train).groupby(months).mean()
    anomalies = y.sel(time=train) - normal.sel(month=months)
    predicted = pcr(x.sel(time=train), anomalies.values).predict(flat(x.sel(time=new)))
    return predicted + normal.sel(month=valid_months.sel(time=new)).values


@pytest.mark.parametrize("p", [5, 30], ids=["tall", "wide"])
def test_a_forecast_inside_folds_and_past_the_end_of_y(solver, p, tmp_path, tune):
    tune(block_bytes=2500)
    data = record(p=p)
    result = fitting.fit_store(
        store := fitting.save(data, tmp_path / "in.zarr", {"time": 5}),
        tmp_path / "model.zarr",
        x={"variables": "x", "preprocess": [LAG_STEP]},
        y={"variables": "y", "lead": 2, "area_weights": "coslat"}
        | {"preprocess": [{"step": "climatology"}]},
        model={"method": "pcr", "n_components": 3, "solver": solver},
        validation={"folds": 3},
    )
    x, y = with_past(data.x), data.y.shift(time=-2)
    months, known = (data.time.dt.month + 1) % 12 + 1, x.time[:-2]
    np.testing.assert_array_equal(result.time, x.time)
    np.testing.assert_array_equal(result.valid_time[:-2], data.time[5:])
    assert result.loadings.dims == ("component", "lag", "site")
    assert_close(result.observed[:-2], y.sel(time=known))
    assert_close(result.predictions[:-2], forecast(x, y, known, known, months), 1e-6)
    folds = result.fold.values[:-2]
    held_out = [forecast(x, y, known[folds != k], known[folds == k], months) for k in (1, 2, 3)]
    assert_close(result.cv_predictions[:-2], np.vstack(held_out), 1e-6)
    for errors, name in (("rmse", "predictions"), ("rmsecv", "cv_predictions")):
        assert_close(result[errors][-1], ((result[name] - y) ** 2).mean("time") ** 0.5, 1e-6)
    anomalies = y.sel(time=known).groupby(months.sel(time=known)).map(lambda v: v - v.mean("time"))
    earlier = anomalies.shift(time=2)
    assert_close(result.persistence_rmse, ((anomalies - earlier) ** 2).mean("time") ** 0.5, 1e-6)
    assert_close(result.persistence_correlation, xr.corr(anomalies, earlier, "time"), 1e-6)

    run_apply(str(tmp_path / "model.zarr"), store, str(tmp_path / "log.zarr"), y=store)
    log = fitting.load(tmp_path / "log.zarr")
    assert_close(log.predictions, forecast(x, y, known, x.time, months), 1e-6)
    assert log.valid_time[-1] == np.datetime64("2007-02")
    for name in ("observed", "rmse", "r2"):
        np.testing.assert_allclose(log[name], result[name], 1e-6, 1e-9)


def test_later_values_of_y_reach_the_forecasts_that_are_logged(tmp_path):
    data, model, log = record(), str(tmp_path / "model.zarr"), str(tmp_path / "log.zarr")
    PCR(3, y_lead="2 months", preprocess=[LAG_STEP]).fit(data.x[:48], data.y[:48]).save(model)
    for name, times in (("a", slice(45, 60)), ("b", slice(57, 72))):
        store = fitting.save(data.isel(time=times), tmp_path / f"{name}.zarr")
        run_apply(model, store, log, y=store)
    np.testing.assert_array_equal(fitting.load(log).observed, data.y.shift(time=-2)[48:])


@pytest.mark.parametrize("freq", ["MS", "ME", "6h"])
def test_samples_after_a_hole_are_left_out(freq):
    data = record(times=pd.date_range("2001", periods=72, freq=freq))
    broken = data.drop_isel(time=[20, 21, 40])
    whole = broken.reindex(time=data.time)
    model = PCR(3, y_lead=1, preprocess=[LAG_STEP]).fit(broken.x, broken.y)
    x = with_past(whole.x)
    x_known, y_known = xr.align(x, whole.y.shift(time=-1).dropna("time"))
    predicted = model.predict(broken.x)
    np.testing.assert_array_equal(predicted.time, x.time)
    np.testing.assert_array_equal(predicted.valid_time, x.indexes["time"].shift(1, freq))
    assert_close(predicted, pcr(x_known, y_known.values).predict(flat(x)), 1e-6)


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_stamps_in_the_middle_of_months(calendar):
    edges = xr.date_range("2001", periods=73, freq="MS", calendar=calendar)
    data = record(times=edges[:-1] + (edges[1:] - edges[:-1]) / 2)
    result = PCR(3, y_lead=3).fit(data.x, data.y).result_
    np.testing.assert_array_equal(result.observed, data.y.shift(time=-3))
    np.testing.assert_array_equal(result.valid_time[:-3], data.time[3:])


def test_stamps_that_wander():
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(0, 5, 72), "s")
    data = record(times=pd.date_range("2001", periods=72, freq="min") + jitter)
    result = PCR(3, y_lead=2, preprocess=[LAG_STEP]).fit(data.x, data.y).result_
    np.testing.assert_array_equal(result.observed, data.y.shift(time=-2)[3:])


@pytest.mark.parametrize("resample", [None, "QS-DEC"])
def test_months_are_chosen_after_the_lags_and_the_lead(resample):
    data = record(144)
    season = {"select": {"time": {"months": [9, 10, 11]}}, "resample": resample}
    model = PCR(3, y_lead=1, y_resample=resample, preprocess=[LAG_STEP], **season)
    model.fit(data.x, data.y)
    if resample:
        data = data.resample(time=resample).mean().isel(time=slice(1, -1))
    x = with_past(data.x)
    x, y = xr.align(x[x.time.dt.month.isin([9, 10, 11])], data.y.shift(time=-1).dropna("time"))
    fitted = model.result_.predictions.dropna("time")
    assert_close(fitted, pcr(x, y.values).predict(flat(x)), 1e-6)


def test_arrays_go_by_position_and_keep_their_rows():
    data = record()
    model = PCR(3, y_lead=2, preprocess=[LAG_STEP]).fit(data.x.values, data.y.values)
    x, y = with_past(data.x), data.y.values[5:]
    predicted, reference = model.predict(data.x.values), pcr(x[:-2], y)
    assert np.isnan(predicted[:3]).all()
    assert_close(predicted[3:], reference.predict(flat(x)), 1e-6)
    assert_close(model.score(data.x.values, data.y.values), reference.score(flat(x[:-2]), y), 1e-6)


def test_a_field_forecasts_its_masked_self(solver):
    field = record(p=100).x.assign_coords(site=range(100), sea=("site", np.arange(100) % 10 > 0))
    of_y = {"y_mask": "sea", "y_exclude": {"site": [1, 2]}, "y_preprocess": ["climatology"]}
    model = PCR(3, y_lead=2, folds=3, buffer=4, solver=solver, **of_y).fit(field, field)
    y, months = field.shift(time=-2)[:, field.sea][:, 2:], field.time.dt.month
    expected = forecast(field, y, field.time[28:70], field.time[:24], months)
    assert_close(model.result_.cv_predictions[:24], expected, 1e-6)


def test_the_logarithm_of_y_is_undone(tmp_path):
    data = record()
    model = PCR(3, y_preprocess=["log"]).fit(data.x, data.y)
    expected = 10 ** pcr(data.x, np.log10(data.y)).predict(flat(data.x))
    assert_close(model.predict(data.x), expected, 1e-6)
    model.save(path := str(tmp_path / "model.zarr"))
    store = fitting.save(data, tmp_path / "in.zarr")
    run_apply(path, store, str(tmp_path / "log.zarr"), y=store)
    assert_close(fitting.load(tmp_path / "log.zarr").rmse, model.result_.rmse, 1e-6)


def test_each_lag_of_a_spectrum_is_corrected_alone():
    x = record().x
    normalised = (x - x.mean("site")) / x.std("site", ddof=1)
    expected = ReferencePCA(2, svd_solver="full").fit(flat(with_past(normalised)))
    model = PCA(2, preprocess=["snv", LAG_STEP]).fit(x)
    assert_close(model.explained_variance_, expected.explained_variance_, 1e-6)


def test_lags_read_each_chunk_once_and_are_not_stored(tmp_path, tune):
    tune(block_bytes=600)
    x, reads = record().x, []

    def counted(chunk):
        reads.append(len(chunk))
        return chunk

    lazy = x.copy(data=x.chunk(time=8).data.map_blocks(counted, meta=np.zeros((0, 0))))
    settings = {"scores": False, "limits_method": "classical", "solver": "covariance", "threads": 1}
    PCA(2, preprocess=[LAG_STEP], **settings).fit(lazy).save(tmp_path / "model.zarr")
    assert sum(reads) == len(x)
    with pytest.raises(InputError, match="full past"):
        latent_stream.load(tmp_path / "model.zarr").transform(x[-3:])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"y_lead": -1}, "whole number from 0"),
        ({"y_lead": "3"}, "not a duration"),
        ({"y_lead": 100}, "no label of 'time' is on both sides"),
        ({"y_preprocess": [LAG_STEP]}, "use y.lead"),
        ({"y_preprocess": ["snv"]}, "cannot undo snv"),
        ({"preprocess": [{"step": "lag", "lags": [1, 1]}]}, "each lag once"),
    ],
)
def test_refusals(settings, message):
    data = record()
    with pytest.raises(InputError, match=message):
        PCR(2, **settings).fit(data.x, data.y)


@pytest.mark.parametrize(("lags", "lead"), [([0, 1], 0), ([], 2), ([0, 1], 2)])
@pytest.mark.parametrize("container", [lambda a: a, xr.DataArray.to_pandas, np.asarray])
def test_the_accuracy_of_classes_that_are_forecast(lags, lead, container):
    data = record()
    classes = xr.where(data.y[:, 0].drop_vars("lat") > data.y[:, 0].median(), "high", "low")
    steps = [{"step": "lag", "lags": lags}] if lags else []
    model = PLSDA(2, preprocess=steps, y_lead=lead).fit(container(data.x), container(classes))
    classes[30] = "new"
    first, stop = max(lags, default=0), len(classes) - lead
    predicted = np.asarray(model.predict(container(data.x)))[first - len(classes) :]
    expected = np.mean(predicted[: stop - first] == classes.values[first + lead :])
    assert model.score(container(data.x), container(classes)) == pytest.approx(expected)


def test_a_lead_in_weeks():
    data = record(times=pd.date_range("2001", periods=72))
    result = PCR(2, y_lead="2 weeks").fit(data.x, data.y).result_
    np.testing.assert_array_equal(result.observed, data.y.shift(time=-14))


@pytest.mark.parametrize(
    ("scheme", "message"), [("forward", "begins in 2005"), ("consecutive", "in one fold alone")]
)
def test_folds_that_leave_no_base_period_to_train_on(scheme, message):
    data, step = record(), {"step": "climatology", "from": "2005", "to": "2006"}
    with pytest.raises(InputError, match=message):
        PCR(2, preprocess=[step], folds=3, scheme=scheme).fit(data.x, data.y)


@pytest.mark.parametrize("balance", [False, True])
def test_classes_in_chosen_months_are_those_of_the_same_samples_alone(balance):
    data, months = record(n=144), [11, 12, 1, 2, 3]
    data["y"] = xr.where(data.x[:, 0] > data.x[:, 0].quantile(0.7).item(), "high", "low")
    data["y"][:8] = ""
    options = {"method": "plsda", "n_components": 2, "validation": {"folds": 3}}
    options["y"] = {"variables": "y", "balance": balance}
    result = fitting.fit(data, x={"select": {"time": {"months": months}}}, **options)
    expected = fitting.fit(data.isel(time=data.time.dt.month.isin(months)), **options)
    for name in ("coefficients", "cv_predictions", "probabilities"):
        np.testing.assert_allclose(result[name], expected[name], atol=1e-9)


@pytest.mark.parametrize(("n", "freq"), [(132, "MS"), (1461, "D")])
def test_a_first_forward_fold_must_have_seen_the_cycle(n, freq):
    data = record(n, times=pd.date_range("2001", periods=n, freq=freq))
    model = PCR(2, preprocess=["climatology"], scheme="forward")
    with pytest.raises(InputError, match="too few to learn the climatology"):
        model.fit(data.x, data.y)
    assert model.set_params(folds=2).fit(data.x, data.y).result_.rmsecv.notnull().all()
