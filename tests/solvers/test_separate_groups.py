"""Groups of samples that share no observed feature are refused, with a remedy that works."""

import re
import tomllib

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit, header, planted, save
from scipy.sparse import block_array, csr_array
from scipy.sparse.csgraph import connected_components

from latent_stream.errors import InputError
from latent_stream.linalg import linked_columns

POLICIES = ["impute", "nipals"]
TIMES = pd.date_range("2024-01-01", periods=40)


def expver():
    values = np.repeat(planted(40, 12, 2).reshape(40, 1, 3, 4), 2, axis=1)
    values[:30, 1] = values[30:, 0] = np.nan
    coords = {"time": TIMES, "expver": [1, 5]}
    return xr.DataArray(values, coords, ("time", "expver", "lat", "lon"), "t2m"), {}


def instruments():
    values = planted(40, 7, 2)
    values[::2, :4] = values[1::2, 4:] = np.nan
    return xr.DataArray(values, {"time": TIMES, "tag": [*"abcdefg"]}, name="x"), {}


def variables():
    values = instruments()[0]
    data = xr.Dataset({"old": values[:, :4], "new": values[:, 4:].rename(tag="channel")})
    return data, {"variables": ["old", "new"]}


def stations():
    values = planted(120, 9, 2).reshape(3, 40, 9)
    values[:2, :, 5:] = values[2, :, :5] = np.nan
    data = xr.DataArray(values, {"station": ["A", "B", "C"]}, ("station", "time", "tag"), "x")
    return data, {"sample_dims": ["station", "time"]}


def eras():
    values = planted(40, 90, 2)
    values[:25, 50:] = values[25:, :50] = np.nan
    return xr.DataArray(values, {"time": TIMES}, ("time", "pixel"), "x"), {}


@pytest.mark.parametrize("missing", POLICIES)
@pytest.mark.parametrize(
    ("case", "named", "sizes"),
    [
        (expver, "dimension 'expver'", [30, 40]),
        (instruments, "dimension 'tag'", [20]),
        (variables, "both 'old' and 'new'", [20]),
        (stations, "dimension 'station'", [80]),
        (eras, "dimension 'time'", [25]),
    ],
)
def test_the_refusal_names_the_split_and_its_remedies_work(case, named, sizes, missing):
    data, x = case()
    with pytest.raises(InputError, match=f"2 groups that share no observed.*{named}") as refusal:
        fit(data, x=x, n_components=2, missing=missing)
    remedies = re.findall(r"x\.[\w.]+ = [\[{].*?[\]}]", str(refusal.value))
    results = [fit(data, x=x | tomllib.loads(r)["x"], n_components=2) for r in remedies]
    assert [header(result)["n_samples"] for result in results] == sizes


@pytest.mark.parametrize("missing", POLICIES)
def test_one_linking_sample_decides_with_every_solver_and_in_chunks(tmp_path, solver, missing):
    data = eras()[0]
    y = data[:, 0].copy(data=planted(40, 90, 2)[:, 0]).rename("y")
    settings = {"method": "pls", "n_components": 1, "solver": solver, "missing": missing}
    with pytest.raises(InputError, match="share no observed feature"):
        fit(save(data, tmp_path / "x.zarr", {"time": 3}), y, validation={"folds": 2}, **settings)
    data[30, 1:] = planted(40, 90, 2)[30, 1:]
    assert header(fit(data, y, **settings))["n_samples"] == 40


def test_a_sample_of_weight_zero_links_nothing():
    data = instruments()[0]
    data[0] = 1.0
    data = data.assign_coords(w=("time", np.arange(40.0)))
    with pytest.raises(InputError, match="share no observed feature"):
        fit(data, x={"sample_weights": "w"}, n_components=1)


def test_data_with_a_complete_row_or_column_pays_no_pass():
    def passes(values):
        return header(fit(values, n_components=1, solver="covariance", missing="nipals"))["passes"]

    values = planted(60, 6, 1)
    gappy = np.where((np.arange(60)[:, None] + np.arange(6)) % 3 > 0, np.nan, values)
    with_row, with_column = gappy.copy(), gappy.copy()
    with_row[0], with_column[:, 0] = values[0], values[:, 0]
    assert passes(with_row) == passes(with_column) == passes(values)


def test_with_a_fill_the_check_adds_no_pass():
    values = planted(60, 30, 2)
    cloudy = np.where(np.random.default_rng(0).random(values.shape) < 0.7, np.nan, values)
    with_row = np.vstack([values[:1], cloudy[1:]])
    first, second = (fit(x, n_components=2, solver="covariance") for x in (cloudy, with_row))
    assert header(first)["passes"] == header(second)["passes"]


def test_a_second_field_is_checked_before_it_is_filled():
    y = expver()[0]
    x = xr.DataArray(planted(40, 5), {"time": TIMES}, ("time", "tag"), "x")
    with pytest.raises(InputError, match=r"y\.select\.expver = \[1\]"):
        fit(x, y, method="mca", n_components=1)
    result = fit(x, y, y={"select": {"expver": [1]}}, method="mca", n_components=1)
    assert header(result)["n_samples"] == 30


@pytest.mark.parametrize("seed", range(20))
def test_the_groups_are_the_connected_components_however_the_rows_arrive(seed):
    rng = np.random.default_rng(seed)
    observed = rng.random((50, 40)) < rng.uniform(0.005, 0.06)
    halves = [np.full(40, -1), np.full(40, -1)]
    for i, tile in enumerate(np.array_split(observed, rng.integers(1, 20))):
        halves[i % 2] = linked_columns.with_rows(halves[i % 2], tile)
    graph = block_array([[None, csr_array(observed.T)], [csr_array(observed), None]])
    labels = connected_components(graph)[1][:40]
    expected = np.where(observed.any(0), (labels[:, None] == labels).argmax(1), -1)
    np.testing.assert_array_equal(linked_columns.merged(*halves), expected)
