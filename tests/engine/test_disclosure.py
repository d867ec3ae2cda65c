"""A model holds no rows of X: not as they are, and not as a difference of its sums."""

import itertools

import numpy as np
import pytest
from fitting import header
from rig import PLS, afresh, append, assert_same, fitted, series, write

from latent_stream.storage.state import restore

CASES = {
    "a last chunk of one row": (101, [], {}),
    "one row with a gap": (100, [50], {}),
    "gaps in the last chunk": (110, [3, 104, 105], {"model": PLS}),
    "a last row with a gap": (101, [100], {}),
    "dropped gaps": (101, [7, 100], {"model": {"missing": "drop"}}),
    "folds": (113, [9], {"model": PLS, "validation": {"folds": 3, "scheme": "interleaved"}}),
    "leave-one-out": (30, [], {"model": PLS, "validation": {"folds": 30}}),
    "a trend": (101, [], {"x": {"preprocess": [{"step": "detrend"}]}}),
}


def sums_in(model, result):
    """Each (rows, column sums) that a reader of the model can form."""
    n = header(result)["n_samples"]
    sums = [(0, 0), (n, n * result.x_mean.values)]
    for file in (model / "_progress").glob("*.npz"):
        groups = [
            (g.moments.count, g.moments.mean[:12]) for g in restore(file.read_bytes()).values()
        ]
        sums += [(count, count * mean) for count, mean in groups]
        sums.append((sum(c for c, _ in groups), sum(c * mean for c, mean in groups)))
    return sums


def assert_hides(x, model, result):
    for file in (model / "_progress").glob("*.npz"):
        with np.load(file) as arrays:
            numbers = np.concatenate([array.ravel() for array in arrays.values()])
        assert not np.isclose(numbers[:, None], x[:, 0], 1e-12, 0).any()
    for (_, first), (_, second) in itertools.permutations(sums_in(model, result), 2):
        matches = np.isclose(x, first - second, 1e-7, 0)
        assert matches.sum(1).max() < 6


@pytest.mark.parametrize("case", CASES)
def test_no_row_can_be_recovered_and_updates_stay_exact(tmp_path, case):
    n, gappy, settings = CASES[case]
    data, model = series(n + 23), tmp_path / "model.zarr"
    data.x.values[gappy, 4] = np.nan
    source = write(data.isel(time=slice(n)), tmp_path / "in.zarr")
    for start, stop in itertools.pairwise([n, n, n + 1, n + 23]):
        if stop > start:
            append(data.isel(time=slice(start, stop)), source)
        result = fitted(source, model, scores=False, **settings)
        assert_hides(data.x.values[:stop], model, result)
    assert_same(result, afresh(source, scores=False, **settings))


@pytest.mark.parametrize("column", ["w", "y"])
def test_rows_that_do_not_train_hide_no_others(tmp_path, column):
    """All but one of the last rows, and of the rows with gaps, have no weight or else no Y."""
    data, model = series(139), tmp_path / "model.zarr"
    data["w"][:] = 1
    data[column][np.r_[30:50, 101:139]] = {"w": 0, "y": np.nan}[column]
    data.x[30:51, 4] = np.nan
    settings = {"model": PLS, "x": {"sample_weights": "w"}, "scores": False}
    result = fitted(write(data, tmp_path / "in.zarr"), model, **settings)
    assert header(result)["n_samples"] == 81
    assert_hides(data.x.values, model, result)


def test_an_outage_does_not_leave_one_row_to_stand_for_most_columns(tmp_path):
    data, model = series(100), tmp_path / "model.zarr"
    data.x[30:45, 2:] = data.x[50, 0] = np.nan
    result = fitted(write(data, tmp_path / "in.zarr"), model, scores=False)
    totals, summaries = data.x.count("time") * result.x_mean, sums_in(model, result)[2:]
    assert summaries
    for _, sums in summaries:
        assert not np.isclose(totals - sums, data.x[50]).any()


def cross_products_in(model):
    """XᵀY about zero for each saved summary, after that of no rows."""
    found = [0]
    for file in (model / "_progress").glob("*.npz"):
        (moments,) = (group.moments for group in restore(file.read_bytes()).values())
        products = moments.product.matrix + moments.weight * np.outer(moments.mean, moments.mean)
        found.append(products[:12, 12:])
    return found


def test_many_responses_do_not_solve_for_the_last_rows(tmp_path):
    data, model = series(110), tmp_path / "model.zarr"
    y = np.random.default_rng(0).standard_normal((110, 10))
    fitted(write(data.assign(y=(("time", "r"), y)), tmp_path / "in.zarr"), model, model=PLS)
    products = cross_products_in(model)
    assert any(np.allclose(own, data.x.values.T @ y) for own in products)
    for first, second in itertools.permutations(products, 2):
        assert not np.allclose((first - second) @ np.linalg.inv(y[100:]), data.x[100:].T)


@pytest.mark.parametrize("rare", [[50], [5, 25, 45, 65, 115]], ids=["in all", "in the last rows"])
def test_a_rare_class_does_not_single_out_a_row(tmp_path, rare):
    data, model = series(119), tmp_path / "model.zarr"
    classes = np.arange(119) % 2
    classes[rare] = 2
    source = write(data.assign(y=("time", classes)), tmp_path / "in.zarr")
    fitted(source, model, model={"method": "plsda"}, scores=False)
    products = cross_products_in(model)
    assert len(products) == (1 if len(rare) == 1 else 2)
    for first, second in itertools.permutations(products, 2):
        assert not np.allclose((first - second)[:, 2], data.x[rare[-1]])


def test_one_wet_day_in_a_dry_cell_does_not_single_out_a_row(tmp_path):
    data, model = series(119), tmp_path / "model.zarr"
    data.x[:, 3] = 0
    data.x[50, 3] = 7.3
    fitted(write(data, tmp_path / "in.zarr"), model, scores=False)
    for file in (model / "_progress").glob("*.npz"):
        assert all(group.moments.count <= 50 for group in restore(file.read_bytes()).values())


@pytest.mark.parametrize("rows", [1, 20])
def test_a_row_a_night_is_never_a_whole_refit(tmp_path, rows):
    data, model = series(110), tmp_path / "model.zarr"
    source = write(data.isel(time=slice(98)), tmp_path / "in.zarr", rows)
    fitted(source, model, scores=False)
    for night in range(98, 103):
        append(data.isel(time=[night]), source)
        result = fitted(source, model, scores=False)
        assert header(result)["bytes_read"] <= (rows + 8) * 12 * 8
        assert_hides(data.x.values, model, result)


def test_an_update_reads_again_only_the_rows_with_gaps(tmp_path):
    data, model = series(430), tmp_path / "model.zarr"
    data.x.values[[30, 31, 33], [1, 2, 3]] = np.nan
    source = write(data.isel(time=slice(410)), tmp_path / "in.zarr")
    settings = {"scores": False, "model": {"missing": "nipals"}}
    fitted(source, model, **settings)
    append(data.isel(time=slice(410, None)), source)
    result = fitted(source, model, **settings)
    assert header(result)["bytes_read"] == (30 + 4) * 12 * 8
    assert_same(result, afresh(source, **settings))
