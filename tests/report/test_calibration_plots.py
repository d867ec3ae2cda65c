"""The plots of a calibration name the right samples, and colour them by their labels."""

import html
import re
import tomllib

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit, fit_store, load, planted, save

from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.report import calibration_plots, figures, sample_plots, write_report
from latent_stream.report.subject import Subject

ODD_NAME = '<b>"$\\frac$'


def samples(n):
    """Sample 5 has a wrong lab value, and sample 9 a spike that spoils its prediction."""
    x = planted(n, 8, rank=2)
    y = x[:, :4].sum(1) + np.random.default_rng(1).uniform(-0.3, 0.3, n)
    y[5] += 6
    x[9, 7] += 3
    coords = {"batch": ("sample", np.array(["_a", "b"] * (n // 2), object))}
    coords["day"] = "sample", pd.date_range("2020", periods=n, freq="5D" if n < 100 else "h")
    return xr.Dataset({"x": (("sample", "band"), x), "fat": ("sample", y)}, coords)


def panels(maker, result, **options):
    return next(maker(Subject.of(result, **options))).figure.axes


def names(ax):
    return [text.get_text() for text in ax.texts if hasattr(text, "xy")]


def test_three_sets_of_predictions_with_the_outlier_named(tmp_path):
    labels = [ODD_NAME if i == 5 else f"s{i}" for i in range(50)]
    data, (model, log) = samples(50).assign_coords(sample=labels), (tmp_path / n for n in "ml")
    train, test = (
        save(data.isel(sample=s), tmp_path / n) for n, s in (("a", np.s_[:40]), ("b", np.s_[40:]))
    )
    settings = {"y": {"variables": "fat"}, "model": {"method": "pls", "n_components": 2}}
    result = fit_store(train, model, validation={"folds": 5}, **settings)
    run_apply(str(model), test, str(log), y=test)
    sets = result.predictions, result.cv_predictions, load(log).predictions
    axes = panels(calibration_plots.predicted_against_observed, model, test=log)
    residuals = panels(calibration_plots.y_residuals, model, test=log)
    for ax, below, predicted in zip(axes, residuals, sets, strict=True):
        measured = data.fat.sel(sample=predicted.sample)
        np.testing.assert_allclose(ax.collections[0].get_offsets().T, [measured, predicted])
        np.testing.assert_allclose(below.collections[0].get_offsets()[:, 1], predicted - measured)
    assert [len(names(ax)) for ax in axes] == [2, 2, 0]
    assert names(panels(sample_plots.influence, model)[0])[0] == "s9"

    write_report(model, tmp_path / "page.html", test=log, colour_by="batch")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    line = html.unescape(re.search(r"<code>(exclude\..*?)</code>", page)[1])
    assert tomllib.loads(line) == {"exclude": {"sample": [ODD_NAME, "s9"]}}
    with pytest.raises(InputError, match="apply --y"):
        figures(model, test=model)


def test_outliers_are_named_among_many_samples_by_their_place_in_the_input():
    data, exclude = samples(6000), {"exclude": {"sample": [0, 1]}}
    result = fit(data.x, data.fat, x=exclude, method="pls", n_components=2)
    assert names(panels(calibration_plots.y_residuals, result)[0]) == ["5", "9"]
    ax = panels(sample_plots.influence, result)[0]
    assert names(ax)[0] == "9"
    assert ax.collections[0].get_array().sum() == 5998


def test_scores_are_coloured_by_a_label():
    data = samples(30)
    result = fit(data.x, data.fat, method="pls", n_components=2)

    def coloured(name):
        return panels(sample_plots.score_scatter, result, colour_by=name)[0]

    ax = coloured("batch")
    assert [text.get_text().strip() for text in ax.get_legend().get_texts()] == ["_a", "b"]
    np.testing.assert_allclose(ax.collections[1].get_offsets(), result.scores[1::2])
    np.testing.assert_allclose(coloured("fat").collections[0].get_array(), data.fat)
    np.testing.assert_allclose(coloured("day").collections[0].get_array(), np.arange(30))
    assert [len(own.get_offsets()) for own in coloured("day.month").collections] == [7, 5, 7, 6, 5]
    with pytest.raises(InputError, match=r"no label 'tank'.* batch, day, fat"):
        coloured("tank")
