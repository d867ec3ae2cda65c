"""The plots show the result's numbers, in the right places."""

import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit, fit_store, load, planted, save
from matplotlib.backends.backend_agg import FigureCanvasAgg

from latent_stream.jobs.apply import run_apply
from latent_stream.model.stacker import read_stacker
from latent_stream.report import figures, thinning
from latent_stream.report.maps import map_of
from latent_stream.tuning import tuned

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def field(coords, dims, peak, n=12):
    """Noise, and one strong component at the index `peak`."""
    rng = np.random.default_rng(0)
    values = 0.01 * rng.standard_normal((n, *dims.values()))
    values[(slice(None), *peak)] += 5 * rng.standard_normal(n)
    return xr.DataArray(values, coords, ("time", *dims), name="v")


def reddest(figure):
    """Where the first panel's reddest cell is drawn: in data units, and from its lower left."""
    canvas, ax = FigureCanvasAgg(figure), figure.axes[0]
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3].astype(int)
    points = np.argwhere(np.abs(pixels - [103, 0, 31]).sum(-1) < 12)[:, ::-1]
    centre = points[points[:, 0] < ax.bbox.x1].mean(0) + 0.5
    return [transform.inverted().transform(centre) for transform in (ax.transData, ax.transAxes)]


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def line(ax, label):
    return next(found for found in ax.lines if found.get_label().startswith(label))


@pytest.mark.parametrize("order", [("lat", "lon"), ("lon", "lat"), ("lat", "level", "lon")])
def test_maps_have_north_up_and_cross_the_meridian(order):
    coords = {"level": [200, 500], "lat": [60.0, 50, 40, 30], "lon": [340.0, 350, 0, 10, 20]}
    data = field(coords, {"level": 2, "lat": 4, "lon": 5}, (1, 0, 3))
    data = (data if "level" in order else data.isel(level=1)).transpose("time", *order)
    figure = figures(fit(data, n_components=1))["loadings"]
    place, fraction = reddest(figure)
    np.testing.assert_allclose(place, [370, 60], atol=0.5)
    np.testing.assert_allclose(fraction, [0.7, 0.875], atol=0.02)
    assert ("level=500" in figure.axes[0].get_title("left")) == ("level" in order)


def test_curvilinear_maps_use_their_coordinates_across_the_date_line():
    j, i = np.indices((6, 8))
    north, east = 50.0 - 4 * j + i, (160.0 + 5 * i + j + 180) % 360 - 180
    coords = {"lat": (("j", "i"), north), "lon": (("j", "i"), east)}
    result = fit(field(coords, {"j": 6, "i": 8}, (1, 6)), n_components=1)
    view = map_of(read_stacker(result).features.by_variable["v"]).view
    place = reddest(figures(result)["loadings"])[0]
    np.testing.assert_allclose(place, view.project(52, 191), atol=np.radians(0.5))


def test_stations_are_drawn_at_their_places():
    coords = {"lat": ("station", [10.0, 30, 20]), "lon": ("station", [5.0, 0, 40])}
    result = fit(field(coords, {"station": 3}, (2,)), n_components=1)
    np.testing.assert_allclose(reddest(figures(result)["loadings"])[0], [40, 20], atol=0.5)


def test_depth_runs_down():
    coords = {"depth": ("depth", np.arange(8.0), {"positive": "down"}), "km": np.arange(10.0)}
    result = fit(field(coords, {"depth": 8, "km": 10}, (0, 0)), n_components=1)
    assert reddest(figures(result)["loadings"])[1][1] > 0.9


def test_regression_on_spectra():
    values, wavelength = planted(40, 30), np.linspace(900, 1700, 30)
    x = xr.DataArray(values, {"nm": ("nm", wavelength, {"units": "nm"})}, ("sample", "nm"), "x")
    y = xr.DataArray(values[:, 3] - values[:, 9], dims="sample", name="fat", attrs={"units": "%"})
    result = fit(x, y, method="pls", n_components=3, validation={"folds": 4})
    made = {name: figure.axes[0] for name, figure in figures(result).items()}
    for name in ("loadings", "weights", "coefficients", "vip"):
        expected = result[name].values.reshape(-1, 30)[0]
        np.testing.assert_array_equal(made[name].lines[0].get_data(), [wavelength, expected])
        assert made[name].get_xlabel() == "nm (nm)"
    np.testing.assert_array_equal(line(made["errors"], "cross").get_ydata(), result.rmsecv)
    points = made["predicted_observed"].collections[0].get_offsets()
    np.testing.assert_array_equal(points.T, [y, result.predictions])
    assert made["predicted_observed"].get_title("left") == "fat (%): calibration"


def test_scree_and_rotation_of_several_variables():
    values = planted(50, 6)
    data = xr.Dataset(
        {"flow": ("time", values[:, 0]), "heat": ("time", values[:, 1])}
        | {"profile": (("time", "tray"), values[:, 2:])}
    )
    result = fit(data, x={"variables": list(data)}, n_components=2, rotation="varimax")
    made = figures(result)
    eigenvalues = np.linalg.eigvalsh(np.cov(values.T))[::-1]
    shares, scree = eigenvalues[:2] / eigenvalues.sum(), made["scree"].axes[0]
    np.testing.assert_allclose([bar.get_height() for bar in scree.patches], shares)
    whiskers = np.array(scree.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(np.ptp(whiskers, axis=1) / 2, shares * np.sqrt(2 / 50))
    bars = made["loadings"].axes[1]
    assert ticks(bars.xaxis) == ["flow", "heat"]
    heights = [bar.get_height() for bar in bars.patches]
    assert heights == [result.loadings_flow[1], result.loadings_heat[1]]
    assert {"loadings_profile", "rotated_patterns_profile", "rotated_scores"} <= set(made)


@pytest.mark.parametrize("validation", [None, {"folds": 3}])
def test_confusion(validation):
    values = planted(45, 5)
    names = np.array(["ash", "elm", "oak"], object)[
        np.digitize(values[:, 0], np.sort(values[:, 0])[[9, 24]])
    ]
    classes = xr.DataArray(names, dims="sample", name="wood")
    result = fit(values, classes, method="plsda", n_components=2, validation=validation)
    ax = figures(result)["confusion"].axes[0]
    drawn = np.zeros((3, 3))
    for text in ax.texts:
        drawn[text.get_position()[::-1]] = int(text.get_text())
    counted = pd.crosstab(names, result.predicted_class.values).reindex(columns=ticks(ax.xaxis))
    np.testing.assert_array_equal(drawn, result.confusion if validation else counted.fillna(0))
    assert drawn.sum(1).tolist() == [9, 15, 21]


def test_a_masked_field_as_the_response_and_its_apply_output(tmp_path):
    values = planted(30, 126)
    values[:, 6:18] = np.nan
    data = xr.Dataset(
        {
            "a": (("time", "k"), values[:, :6]),
            "b": (("time", "y", "x"), values[:, 6:].reshape(30, 10, 12)),
        }
    )
    source, model = save(data, tmp_path / "data.zarr"), tmp_path / "model.zarr"
    settings = {"x": {"variables": "a"}, "y": {"variables": "b"}}
    result = fit_store(source, model, **settings, model={"method": "pcr", "n_components": 2})
    made = figures(model)
    drawn = made["skill"].axes[0].collections[0].get_array().filled(np.nan)
    np.testing.assert_array_equal(drawn, result.r2[2])
    assert made["coefficients"].axes[0].get_title("left") == "b[y=1, x=0]"
    run_apply(str(model), source, str(tmp_path / "new.zarr"))
    made = figures(tmp_path / "new.zarr")
    assert set(made) == {"predictions", "scores", "score_scatter", "influence", "control_chart"}
    series = made["predictions"].axes[0].lines[0].get_ydata()
    np.testing.assert_array_equal(series, load(tmp_path / "new.zarr").predictions[:, 1, 0])


@pytest.mark.parametrize("frequency", ["MS", "D"])
def test_model_calendars(frequency):
    time = xr.date_range("2000-02-01", periods=120, freq=frequency, calendar="360_day")
    data = xr.DataArray(planted(120, 3), {"time": time}, ("time", "k"), "v")
    ax = figures(fit(data, n_components=1))["scores"].axes[0]
    if frequency == "MS":
        np.testing.assert_allclose(ax.lines[0].get_xdata(), 2000 + np.arange(1, 121) / 12)
    else:
        assert ticks(ax.xaxis)[:2] == ["2000-02-01", "2000-02-13"]


def test_a_long_series_hides_no_alarm_and_is_read_in_slabs(tmp_path):
    n, faults = 50_001, [0, 12_345, 31_000, 50_000]
    values = np.random.default_rng(0).uniform(-1, 1, (n, 4)) * [9, 5, 0.1, 0.1]
    values[faults, 3] = 1.5
    values[20_000:21_000] = values[12_346] = np.nan
    time = pd.date_range("2020", periods=n, freq="min").values
    source = save(xr.DataArray(values, {"time": time}, ("time", "k"), "v"), tmp_path / "x.zarr")
    settings = {"model": {"n_components": 2}, "limits": {"confidence": 0.999999}}
    result = fit_store(source, tmp_path / "model.zarr", **settings)
    assert np.flatnonzero(result.alarm).tolist() == faults
    with tuned(report_batch_cells=30_000):
        made = figures(tmp_path / "model.zarr")
    chart = made["control_chart"].axes[1]
    np.testing.assert_array_equal(line(chart, "alarm").get_xdata(), time[faults])
    assert len(chart.lines[0].get_xdata()) <= 2 * thinning.N_BINS
    rate = made["control_chart"].axes[2].lines[0].get_ydata()
    expected = pd.Series(100.0 * result.alarm).groupby(np.arange(n) // 51).mean()
    np.testing.assert_allclose(rate, expected)
    assert np.isnan(chart.lines[0].get_ydata()).any()
    assert made["score_scatter"].axes[0].collections[0].get_array().sum() == n - 1001


def test_images_of_samples_hide_no_alarm():
    values = np.random.default_rng(0).uniform(-1, 1, (2, 40, 330, 3)) * [9, 0.1, 0.1]
    values[1, 17, 203, 2] = 1.5
    data = xr.DataArray(values, dims=("day", "y", "x", "band"), name="v")
    result = fit(data, x={"sample_dims": ["day", "y", "x"]}, n_components=1)
    result["sample_q_limit"][:] = 1.0
    made = figures(result)
    excess = made["alarm_map"].axes[1].collections[0].get_array()
    assert np.argwhere(excess > 1).tolist() == [[17, 203 // 4]]
    assert made["scores"].axes[0].collections[0].get_array().shape == (40, 165)
    made["alarm_map"].savefig(io.BytesIO(), dpi=30)


@pytest.mark.parametrize("shape", [(1,), (999,), (4321,), (3, 7, 211)])
@pytest.mark.parametrize("cells", [40, 2**21])
def test_extremes_are_those_of_each_bin(shape, cells):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((*shape, 2))
    values[rng.random(values.shape) < 0.3] = np.nan
    variable = xr.Variable(list("abcd"[: values.ndim]), values)
    with tuned(report_batch_cells=cells):
        found = thinning.extremes(variable, len(shape))
    for series, column in zip(found, values.reshape(-1, 2).T, strict=True):
        known = pd.Series(column).dropna()
        bins = known.groupby(known.index // -(-len(column) // thinning.N_BINS))
        expected = sorted({*bins.idxmin(), *bins.idxmax()})
        assert series.positions[np.isfinite(series.values)].tolist() == expected
        np.testing.assert_array_equal(series.values, column[series.positions])


def painted(figure):
    """The west and east edges of the cells that the first map colours, in rising order."""
    (mesh,) = figure.axes[0].collections
    east, drawn = mesh.get_coordinates()[..., 0], ~np.ma.getmaskarray(mesh.get_array())
    return np.unique(np.column_stack([east[:-1, :-1][drawn], east[:-1, 1:][drawn]]), axis=0)


@pytest.mark.parametrize(
    ("choice", "centres"),
    [
        (slice(-80, 40), range(280, 401, 20)),
        ([0, 20, 320, 340], [-40, -20, 0, 20]),
        ([20, 80, 140], [20, 80, 140]),
        ([slice(0, 20), slice(100, 140)], [0, 20, 100, 120, 140]),
    ],
)
def test_a_map_colours_only_the_selected_cells(choice, centres):
    coords = {"lat": [40.0, 60], "lon": np.arange(0.0, 360, 20)}
    data = field(coords, {"lat": 2, "lon": 18}, (0, 1))
    figure = figures(fit(data, x={"select": {"lon": choice}}, n_components=1))["loadings"]
    np.testing.assert_allclose(painted(figure), np.add.outer(centres, [-10, 10]))


def test_a_box_across_the_seam_of_a_curvilinear_grid_is_one_map():
    j, i = np.indices((4, 18))
    coords = {"lat": (("j", "i"), 10.0 * j + i % 2), "lon": (("j", "i"), 20.0 * i + 1)}
    data = field(coords, {"j": 4, "i": 18}, (0, 1))
    figure = figures(fit(data, x={"select": {"lon": slice(-80, 42)}}, n_components=1))["loadings"]
    np.testing.assert_allclose(painted(figure), np.add.outer(range(-79, 42, 20), [-10, 10]))
