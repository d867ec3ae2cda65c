"""Results written in format version 1 go on working. Never regenerate the fixtures."""

import shutil
from pathlib import Path

import numpy as np
import xarray as xr
from fitting import header, load, save
from scipy import stats

from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.reconstruct import run_reconstruct
from latent_stream.report import figures

FIXTURE = Path(__file__).parents[1] / "fixtures" / "model-format-1.zip"


def weather(months):
    """The fixture is PLS at full rank on months 0 to 23: scaled, weighted and detrended."""
    values = 10 + np.sin(np.outer(months, np.arange(1, 7) ** 0.5)) + 0.05 * months[:, None]
    return xr.Dataset(
        {
            "sst": (("time", "lat", "lon"), values[:, :4].reshape(-1, 2, 2)),
            "wind": (("time", "site"), values[:, 4:]),
        },
        {
            "time": (np.datetime64("2001-01") + months.astype("m8[M]")).astype("M8[ns]"),
            "lat": [0.0, 45.0],
            "lon": [10, 20],
            "site": ["north", "south"],
        },
    )


def test_a_version_1_model_predicts_and_rebuilds(tmp_path):
    model, scores, rebuilt = (str(tmp_path / name) for name in "abc")
    shutil.unpack_archive(FIXTURE, model)
    assert header(load(model))["format_version"] == 1
    run_apply(model, save(weather(np.arange(24, 27)), tmp_path / "new"), scores)
    least_squares = [4.41509287967, 4.89287319398, 5.77924191486]
    np.testing.assert_allclose(load(scores).predictions, least_squares, rtol=1e-9)
    run_reconstruct(model, rebuilt)
    xr.testing.assert_allclose(load(rebuilt), weather(np.arange(24)))


def test_a_version_1_log_keeps_its_samples(tmp_path):
    """The fixture holds the months 24, 25, 28, 26 and 29, in that order."""
    model, log = str(tmp_path / "model"), str(tmp_path / "log")
    shutil.unpack_archive(FIXTURE, model)
    shutil.unpack_archive(FIXTURE.with_name("log-format-1.zip"), log)
    before = load(log)
    assert "control_chart" in figures(log)
    run_apply(model, save(weather(np.array([27, 30])), tmp_path / "new"), log)
    after = load(log)
    np.testing.assert_array_equal(after.time, weather(np.arange(24, 31)).time)
    xr.testing.assert_equal(after[list(before.variables)].sel(time=before.time), before)
    assert set(after.model_id.values) == {header(before)["model_id"]}
    # Only the new samples get an interval. At full rank it is that of least squares.
    error = load(model).rmse[-1].item() * np.sqrt(24 / 17 * (1 + 1 / 24 + after.t2 / 23))
    expected = (after.predictions + stats.t.ppf(0.975, 17) * error).where(
        ~after.time.isin(before.time)
    )
    np.testing.assert_allclose(after.prediction_upper, expected)
    np.testing.assert_array_equal(after.first_alarm, after.alarm)
    np.testing.assert_array_equal(after.sample_q_limit, before.q_limit)
