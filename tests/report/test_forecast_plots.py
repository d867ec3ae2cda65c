"""The lines and maps of a forecast's report, against the data that they show."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.signal import lfilter

from latent_stream import PLS
from latent_stream.report import figures, write_report


def seasonal_field(n_lon):
    noise = np.random.default_rng(0).normal(size=(72, 3, n_lon))
    values = lfilter([1], [1, -0.9], noise, axis=0) + 5 * np.sin(np.c_[:72] * np.pi / 6)[..., None]
    coords = {"time": pd.date_range("2001", periods=72, freq="MS"), "lat": [0.0, 30.0, 60.0]}
    return xr.DataArray(values, coords | {"lon": np.arange(n_lon) * 5.0}, name="t")


@pytest.mark.parametrize("n_lon", [1, 40], ids=["responses", "area mean"])
def test_the_hindcast_shows_anomalies_at_their_valid_times(n_lon):
    field = seasonal_field(n_lon)
    of_y = {"y_lead": 2, "y_preprocess": ["climatology"], "y_area_weights": "coslat"}
    result = PLS(2, folds=3, **of_y).fit(field, field).result_
    later = field[2:].groupby("time.month")
    normal = later.mean().sel(month=field.time[2:].dt.month).values
    shown = {"observed": field.values[2:], "model": result.cv_predictions.values[:-2]}
    lines = {line.get_label(): line for line in figures(result)["hindcast"].axes[0].lines}
    areas = np.cos(np.deg2rad(field.lat.values)) if n_lon > 1 else [1, 0, 0]
    for label, values in shown.items():
        expected = np.average((values - normal).mean(2), 1, areas)
        np.testing.assert_allclose(lines[label].get_ydata()[:-2], expected, atol=1e-9)
    np.testing.assert_array_equal(lines["model"].get_xdata(), result.valid_time)
    observed, persisted = (lines[label].get_ydata() for label in ("observed", "persistence"))
    np.testing.assert_array_equal(persisted[2:], observed[:-2])


def test_a_leak_is_told_beside_the_skill(tmp_path):
    field = seasonal_field(1)
    result = PLS(1, y_lead=1, folds=24, scheme="interleaved").fit(field, field).result_
    write_report(result, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "cross-validated Q², may be too high" in page
    assert "climatology and persistence. The cross-validated skill may be too high" in page
