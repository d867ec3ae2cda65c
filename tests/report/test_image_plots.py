"""The maps of classes and predictions show the result's pixels, in the right places."""

import numpy as np
import pytest
import xarray as xr
from fitting import fit

from latent_stream.report import class_plots, image_plots
from latent_stream.report.subject import Subject

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def scene(sizes, n_classes=3):
    rng = np.random.default_rng(0)
    kind = rng.integers(n_classes, size=tuple(sizes.values()))
    x = rng.standard_normal((*kind.shape, 4)) + 2 * rng.standard_normal((n_classes, 4))[kind]
    x[..., 0, 0, :] = np.nan
    return xr.DataArray(x, dims=(*sizes, "band"), name="v"), xr.DataArray(
        kind, dims=tuple(sizes), name="kind"
    )


def drawn(make, result):
    (plot,) = make(Subject.of(result))
    maps = {ax.get_title("left"): ax.collections[0].get_array() for ax in plot.figure.axes}
    return plot.caption, {title: np.ma.filled(v, np.nan) for title, v in maps.items()}


@pytest.mark.parametrize("sizes", [{"y": 9, "x": 7}, {"x": 602, "y": 8}, {"t": 3, "y": 9, "x": 7}])
def test_class_maps(sizes, tune):
    x, kind = scene(sizes)
    result = fit(
        x, kind.where(kind.y > 1), x={"sample_dims": list(sizes)}, method="plsda", n_components=2
    )
    shown = result.isel(t=-1, x=slice(0, None, 1 + sizes["x"] // 300), missing_dims="ignore")
    shown = shown.transpose("y", "x", ...)
    tune(report_batch_cells=500)
    caption, maps = drawn(image_plots.class_map, result)
    predicted, given, probability, unlike = maps.values()
    is_scored = shown.q.notnull()
    np.testing.assert_array_equal(predicted, shown.predicted_class.where(is_scored))
    np.testing.assert_array_equal(given, shown.observed.dot(shown["class"]))
    np.testing.assert_array_equal(probability, shown.probabilities.max("class"))
    np.testing.assert_array_equal(unlike, shown.unlike_any_class.where(is_scored))
    assert ("The maps are at t" in caption) == ("t" in sizes)
    for name, values in drawn(image_plots.prediction_maps, result)[1].items():
        np.testing.assert_array_equal(values, shown.predictions.sel({"class": int(name)}))


@pytest.mark.parametrize("method", ["pls", "pcr"])
def test_maps_of_responses(method):
    x, _ = scene({"y": 9, "x": 7})
    y = x[..., :2].rename("content").rename(band="part").assign_coords(part=["clay", "sand"])
    result = fit(x, y, x={"sample_dims": ["y", "x"]}, method=method, n_components=2)
    _, maps = drawn(image_plots.prediction_maps, result)
    np.testing.assert_array_equal(np.stack(list(maps.values()), -1), result.predictions)
    assert not list(image_plots.class_map(Subject.of(result)))


def test_places_are_coloured_by_class():
    x, kind = (v[1] for v in scene({"y": 2, "site": 40}))
    x = x.assign_coords(lat=("site", np.linspace(40, 50, 40)), lon=("site", np.arange(40.0) % 9))
    result = fit(x, kind, x={"sample_dims": ["site"]}, method="plsda", n_components=2)
    (plot,) = image_plots.class_map(Subject.of(result))
    points = next(c for c in plot.figure.axes[0].collections if c.get_array() is not None)
    np.testing.assert_array_equal(points.get_array(), result.predicted_class)


def test_of_many_classes_the_least_sensitive_get_bars():
    x, kind = scene({"y": 30, "x": 20}, 40)
    settings = {"x": {"sample_dims": ["y", "x"]}, "validation": {"folds": 2}}
    result = fit(x, kind, **settings, method="plsda", n_components=4)
    (plot,) = class_plots.sensitivity(Subject.of(result))
    first, second = ([bar.get_width() / 100 for bar in ax.patches] for ax in plot.figure.axes)
    shown = [int(label.get_text().split()[0]) for label in plot.figure.axes[0].get_yticklabels()]
    np.testing.assert_allclose(sorted(first), np.sort(result.sensitivity)[:30])
    np.testing.assert_allclose(second, result.specificity[shown])
    assert "too many for a legend" in drawn(image_plots.class_map, result)[0]
