"""Stratified folds, and replicates that stay in one fold."""

import fitting
import numpy as np
import pandas as pd
import pytest
import textbook
import xarray as xr
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import KFold, StratifiedKFold
from textbook import assert_close

from latent_stream import PLS
from latent_stream.cli import main
from latent_stream.config_file import check_config
from latent_stream.errors import InputError
from latent_stream.inputs.assembly import training_inputs
from latent_stream.io.opening import open_source

schemes = pytest.mark.parametrize(
    "validation",
    [{"folds": 5, "scheme": scheme} for scheme in ("consecutive", "interleaved", "random")]
    + [{"folds": "loo"}],
    ids=["consecutive", "interleaved", "random", "loo"],
)


def inputs_of(data, y=None, *, method="pls", dims=None, match="exact", **validation):
    sections = {"x": {"variables": "x", "sample_dims": dims}, "model": {"method": method}}
    sections |= {"y": {"variables": "y", "match": match}, "validation": validation}
    y_source = None if y is None else open_source(y, dims)
    return training_inputs(check_config(sections), open_source(data, dims), y_source)


def folds_of(*data, **settings):
    return inputs_of(*data, **settings).folds.codes.read({})[:, 0]


def table(y, **labels):
    variables = {"x": (("sample", "feature"), np.zeros((len(y), 1))), "y": ("sample", y)}
    return xr.Dataset(variables, {name: ("sample", own) for name, own in labels.items()})


def assert_same_division(one, other):
    np.testing.assert_array_equal(pd.factorize(one)[0], pd.factorize(other)[0])


def assert_whole(groups, folds):
    assert pd.Series(folds).groupby(np.asarray(groups)).nunique().max() == 1


def split_numbers(splitter, classes):
    folds = np.empty(len(classes), int)
    for fold, (_, test) in enumerate(splitter.split(classes, classes)):
        folds[test] = fold
    return folds


def replicates(n=20, scans=3):
    """Specimens whose scans are nearly alike, and whose lab values have errors of their own."""
    generator, specimen = np.random.default_rng(0), np.repeat(np.arange(n), scans)
    x = fitting.planted(n, 60, noise=0.5)
    y = x[:, 0] + generator.standard_normal(n)
    return x[specimen] + 0.01 * generator.standard_normal((n * scans, 60)), y[specimen], specimen


def test_sorted_classes_are_all_found():
    classes = np.repeat(np.arange(10), 6)
    x = 8 * np.eye(30)[classes] + 0.3 * np.random.default_rng(0).standard_normal((60, 30))
    result = fitting.fit(x, classes, method="plsda", validation={"choose": "one-sigma"})
    np.testing.assert_array_equal(result.confusion, 6 * np.eye(10))


@pytest.mark.parametrize("count", [3, 10])
def test_consecutive_folds_are_those_of_scikit_learn(count):
    classes = np.random.default_rng(1).choice(4, 157, p=[0.1, 0.5, 0.25, 0.15])
    folds = folds_of(table(classes), method="plsda", folds=count)
    np.testing.assert_array_equal(folds, split_numbers(StratifiedKFold(count), classes))
    data = table(classes, id=np.arange(157) // 2)
    folds = folds_of(data, method="plsda", folds=count, stratify=False, groups="none")
    np.testing.assert_array_equal(folds, split_numbers(KFold(count), classes))


@schemes
@pytest.mark.parametrize("sizes", [[10, 7, 5], [2, 2, 3]])
def test_classes_and_replicates_together(validation, sizes):
    generator = np.random.default_rng(2)
    of_specimens = np.repeat([3.0, 1, 2], sizes)
    specimen = np.repeat(np.arange(sum(sizes)), generator.integers(2, 5, sum(sizes)))
    specimen = generator.permutation(specimen)
    classes = np.append(np.nan, of_specimens[specimen[1:]])
    folds = folds_of(table(classes, Sample_ID=specimen), method="plsda", **validation)
    assert folds[0] == -1
    assert_whole(specimen[1:], folds[1:])
    shares = pd.crosstab(folds[1:], classes[1:], specimen[1:], aggfunc="nunique").fillna(0)
    assert len(shares) == (sum(sizes) if validation["folds"] == "loo" else 5)
    assert (shares.max() - shares.min() <= 1).all()


@schemes
def test_the_error_is_that_of_new_specimens(validation):
    x, y, specimen = replicates()
    data = fitting.labelled(x).assign_coords(sample=[f"G{n}" for n in specimen])
    options = {"method": "pls", "n_components": 8}
    result = fitting.fit(data, y, validation=validation, **options)
    assert_whole(specimen, result.fold.values)
    expected = textbook.cross_validate(x, y[:, None], result.fold.values, **options)[0]
    assert_close(result.rmsecv, expected.squeeze())
    if validation.get("scheme") != "consecutive":
        split = fitting.fit(data, y, validation=validation | {"groups": "none"}, **options)
        assert split.rmsecv[-1] < result.rmsecv[-1] / 3


@pytest.mark.parametrize("name", ["ID", "sample", "Sample name", "wine"])
def test_the_id_column_of_an_imported_table(tmp_path, name):
    x, y, specimen = replicates()
    frame = pd.DataFrame(x, columns=range(1000, 1060)).assign(y=y, scan=np.arange(60) % 3)
    frame.insert(0, name, [f"W{n}" for n in specimen])
    frame.to_csv(tmp_path / "scans.csv", index=False)
    assert not main(["import", f"{tmp_path}/scans.csv", "-o", f"{tmp_path}/x.zarr", "--y", "y"])
    assert_same_division(folds_of(str(tmp_path / "x.zarr"), folds="loo"), specimen)


def test_labels_that_are_no_sample_ids_leave_the_folds_alone():
    classes, rows = np.repeat([0, 1, 2], 8), np.arange(24)
    labels = {"class_id": classes, "scan_id": rows % 3, "site": rows // 4, "id": np.full(24, "")}
    assert inputs_of(table(classes, **labels), method="plsda").groups() is None
    assert inputs_of(table(rows / 7, **labels)).groups() is None
    groups = inputs_of(table(classes, tree_id=rows // 2, **labels), method="plsda").groups()
    np.testing.assert_array_equal(groups.of(rows), rows // 2)


def test_a_data_frame_names_its_groups():
    x, y, specimen = replicates()
    frame = pd.DataFrame(x).rename(columns=str).assign(pair=specimen // 2)
    model = PLS(2, folds="loo", groups="pair").fit(frame, y)
    assert_same_division(model.result_.fold.values, specimen // 2)
    assert model.coef_.shape == (1, 60)


@schemes
@pytest.mark.parametrize("method", ["pls", "plsda"])
@pytest.mark.parametrize("dims", [["plant", "row", "column"], ["row", "plant", "column"]])
def test_the_pixels_of_a_specimen_share_its_fold(validation, method, dims):
    x = np.random.default_rng(3).standard_normal((12, 4, 3, 5))
    data = xr.Dataset({"x": (("plant", "row", "column", "band"), x)})
    data["y"] = "plant", np.arange(12) % 2
    settings = {"x": {"variables": "x", "sample_dims": dims}, "y": {"variables": "y"}}
    folds = fitting.fit(data, method=method, n_components=2, validation=validation, **settings).fold
    assert (folds == folds.isel(row=0, column=0)).all()
    assert len(np.unique(folds)) == (12 if validation["folds"] == "loo" else 5)


def test_a_map_of_specimens_in_one_image():
    specimen = np.arange(6)[:, None] // 3 * 4 + np.arange(8) // 2
    data = xr.Dataset({"x": (("row", "column", "band"), np.zeros((6, 8, 1)))})
    data["y"] = ("row", "column"), specimen / 3
    data.coords["specimen"] = ("column", "row"), specimen.T
    assert_same_division(folds_of(data, dims=["row", "column"], folds="loo"), specimen.ravel())


@pytest.mark.parametrize("method", ["pls", "plsda"])
@pytest.mark.parametrize("dims", [["time", "member"], ["member", "time"]])
def test_days_that_pair_with_one_month(method, dims):
    days = pd.date_range("2001", "2001-08-31")
    x = xr.DataArray(np.zeros((len(days), 2, 1)), {"time": days}, ("time", "member", "f"), "x")
    months = {"time": pd.date_range("2001-02", periods=7, freq="MS")}
    y = xr.DataArray(np.arange(14).reshape(7, 2) % 3, months, ("time", "member"), "y")
    month, member = (a.transpose(*dims) for a in xr.broadcast(x.time.dt.month, x.member))
    settings = {"method": method, "dims": dims, "match": "month", "folds": "loo"}
    for own, record in ((y, month * 2 + member), (y.isel(member=0), month)):
        expected = record.where(month > 1, -1).values.ravel()
        assert_same_division(folds_of(x, own, **settings), expected)


def test_very_many_samples_are_grouped_through_every_id_that_connects_them():
    n, generator = 300_000, np.random.default_rng(4)
    ids = generator.integers(2 * n, size=(2, n))
    groups = inputs_of(table(np.arange(n) / 3, sample=ids[0], subject=ids[1])).groups()
    nodes = (ids + n * np.array([[1], [3]])).ravel()
    graph = coo_array((np.ones(2 * n), (np.tile(np.arange(n), 2), nodes)), (5 * n, 5 * n))
    expected = pd.factorize(connected_components(graph, directed=False)[1][:n])[0]
    np.testing.assert_array_equal(groups.of(np.arange(n)), expected)


def test_the_folds_of_millions_of_pixels_are_held_by_specimen():
    data = xr.Dataset({"x": (("pixel", "plant", "band"), np.broadcast_to(0.0, (10**6, 6, 1)))})
    data["y"] = "plant", np.arange(6.0)
    codes = inputs_of(data, dims=["pixel", "plant"], folds=3).folds.codes
    assert codes.nbytes == 6
    np.testing.assert_array_equal(codes.read({"pixel": slice(7, 9)})[:, 0], [0, 0, 1, 1, 2, 2] * 2)


def test_too_few_groups():
    assert inputs_of(table(np.arange(24.0), id=np.arange(24) // 6)).folds.count == 4
    one_for_each_class = table(np.arange(24) // 6, id=np.arange(24) // 6)
    with pytest.raises(InputError, match=r'4 group.*"none"'):
        inputs_of(one_for_each_class, method="plsda")
    assert inputs_of(one_for_each_class, method="plsda", groups="none").folds.count == 10
