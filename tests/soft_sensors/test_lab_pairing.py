"""Lab values that are off the grid find their samples."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit, header
from lab import as_array, by_merge_asof, off_the_grid
from plant import readings

from latent_stream import PLS
from latent_stream.config.data import Nearest
from latent_stream.coords.matching import pair_nearest
from latent_stream.errors import InputError

TAGS, QUALITY = readings(3)
NEAREST = {"nearest": "5min"}


def minutes(values):
    return np.datetime64("2025-01-01", "s") + np.array(values, "m8[m]")


def paired(samples, stamps, tolerance="10min", **options):
    sides = (xr.Variable("time", minutes(side)) for side in (samples, stamps))
    return pair_nearest(*sides, "x and y", Nearest(nearest=tolerance), **options).tolist()


def fitted(lab, tags=TAGS, x=None, **y):
    return fit(as_array(tags), as_array(lab), x=x, y=y, method="pls", n_components=2)


@pytest.mark.parametrize("seed", range(10))
def test_nearest_agrees_with_merge_asof(seed):
    rng = np.random.default_rng(seed)
    samples, stamps = (rng.choice(600, n, replace=False) for n in (60, 80))
    rows = pd.Series(np.arange(80), minutes(stamps))
    expected = by_merge_asof(pd.Index(minutes(samples)), rows, "4min")
    assert paired(samples, stamps, "4min") == expected.fillna(-1).tolist()


@pytest.mark.parametrize(
    ("samples", "stamps", "expected"),
    [
        ([0, 10], [5], [0, -1]),  # halfway goes to the earlier sample
        ([0, 30], [10, 41], [0, -1]),  # the tolerance is inclusive
        ([0, 10], [3, 1], [1, -1]),  # the loser does not move on to the next sample
        ([10], [12, 8], [1]),
        ([10], [12, 12], [1]),  # a later row corrects an earlier one
        ([0, 0, 20], [1], [0, -1, -1]),
        (["NaT", 0], ["NaT", 1], [-1, 1]),
    ],
)
def test_ties_and_rivals(samples, stamps, expected):
    assert paired(samples, stamps) == expected


def test_an_empty_row_displaces_no_value():
    lab = QUALITY[::4]
    stamped = lab.set_axis(lab.index + pd.Timedelta("3min"))
    result = fitted(pd.concat([stamped, lab * np.nan]), match=NEAREST)
    np.testing.assert_array_equal(result.observed[::4], lab)


@pytest.mark.parametrize("lead", ["0h", "50min"])
def test_a_fit_with_a_lead_and_lags_equals_one_on_a_merged_table(lead):
    lab, lags = off_the_grid(QUALITY[::3]), {"preprocess": [{"step": "lag", "lags": [0, 1, 2]}]}
    result = fitted(lab, x=lags, match=NEAREST, lead=lead)
    samples = TAGS.index[2:]
    merged = by_merge_asof(samples + pd.Timedelta(lead), lab, "5min").set_axis(samples).dropna()
    np.testing.assert_allclose(result.coefficients, fitted(merged, x=lags).coefficients)
    assert header(result)["n_samples"] == len(merged)
    assert header(result)["n_unpaired_y_samples"] == len(lab) - len(merged) > 0


def test_all_samples_of_an_hour_share_its_lab_value():
    hourly = QUALITY[::4]
    result = fitted(hourly.set_axis(hourly.index + pd.Timedelta("37min"))[::-1], match="hour")
    np.testing.assert_array_equal(result.observed, hourly.repeat(4))


def test_hourly_means_take_one_lab_value_each():
    hourly = QUALITY[::4]
    lab = hourly.set_axis(hourly.index + pd.Timedelta("37min"))
    result = fitted(lab, x={"resample": "h"}, match="hour")
    expected = fitted(hourly, TAGS.resample("h").mean())
    np.testing.assert_allclose(result.coefficients, expected.coefficients)


def test_two_lab_values_in_an_hour_are_refused_with_remedies_that_work():
    with pytest.raises(InputError, match=r"shares its hour.*y\.resample.*nearest"):
        fitted(QUALITY[::2], match="hour")
    result = fitted(QUALITY[::2], match="hour", resample="h")
    np.testing.assert_allclose(result.observed, QUALITY[::2].resample("h").mean().repeat(4))


def test_zones_are_converted_and_a_zone_on_one_side_is_refused(tmp_path):
    lab = off_the_grid(QUALITY[::3])
    tags, zoned = TAGS.tz_localize("UTC"), lab.tz_localize("UTC").tz_convert("Asia/Kolkata")
    model = PLS(2, match=NEAREST)
    np.testing.assert_allclose(model.fit(tags, zoned).coef_, model.fit(TAGS, lab).coef_)
    tags_file, lab_file = str(tmp_path / "tags.csv"), str(tmp_path / "lab.csv")
    tags.to_csv(tags_file)
    zoned.to_csv(lab_file)
    np.testing.assert_allclose(model.fit(tags_file, lab_file).coef_, model.fit(TAGS, lab).coef_)
    lab.to_csv(lab_file)
    with pytest.raises(InputError, match="could be hours apart"):
        model.fit(tags_file, lab_file)


def test_an_estimator_fits_and_scores():
    lab = off_the_grid(QUALITY[::3])
    merged = by_merge_asof(TAGS.index, lab, "5min").dropna()
    model, plain = PLS(2, match=NEAREST).fit(TAGS, lab), PLS(2).fit(TAGS.loc[merged.index], merged)
    np.testing.assert_allclose(model.coef_, plain.coef_)
    assert model.score(TAGS, lab) == pytest.approx(plain.score(TAGS.loc[merged.index], merged))


@pytest.mark.parametrize(
    ("match", "message"),
    [
        ("nearest", "or a tolerance as"),
        ({"nearest": 10}, "or a tolerance as"),
        ({"nearest": "soon"}, "not a duration"),
        ({"nearest": "1 month"}, "no fixed length"),
        ({"nearest": "1min"}, "None is within 1min"),
    ],
)
def test_bad_settings_say_what_to_give(match, message):
    with pytest.raises(InputError, match=message):
        fitted(QUALITY.shift(freq="3min"), match=match)
