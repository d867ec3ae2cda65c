"""Held-out predictions and their correlation with Y, against scikit-learn."""

import fitting
import numpy as np
import pytest
from numerics import change_plan, regression, with_gaps
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from textbook import assert_close


def check(result, x, y):
    reference = make_pipeline(PCA(result.sizes["component"], svd_solver="full"), LinearRegression())
    expected = cross_val_predict(reference, x, y, cv=PredefinedSplit(result.fold.values))
    assert_close(result.cv_predictions, expected, 1e-6)
    correlations = [np.corrcoef(pair)[0, 1] for pair in zip(y.T, expected.T, strict=True)]
    assert_close(result.cv_correlation, correlations, 1e-6)


@pytest.mark.parametrize("shape", [(40, 9), (20, 45)], ids=["tall", "wide"])
@pytest.mark.parametrize("choose", [None, "one-sigma"])
def test_predictions_are_those_of_the_kept_count(solver, shape, choose, tune):
    tune(block_bytes=2500)
    x, y = regression(*shape, 2)
    validation = {"folds": 4, "scheme": "random", "choose": choose}
    result = fitting.fit(
        x, y + 1e6, validation=validation, solver=solver, method="pcr", n_components=8
    )
    check(result, x, y + 1e6)


def test_predictions_written_block_by_block(solver, tmp_path, tune):
    tune(block_bytes=2500, gathered_bytes=0)
    change_plan(tune, batch=2)
    x, y = regression(60, 9, 3)
    data = fitting.labelled(x).to_dataset().assign(y=(("sample", "response"), y))
    result = fitting.fit_store(
        fitting.save(data, tmp_path / "in.zarr", {"sample": 7}),
        tmp_path / "out.zarr",
        y={"variables": "y"},
        model={"method": "pcr", "n_components": 3, "solver": solver},
        validation={"folds": 5},
    )
    check(result, x, y)


@pytest.mark.parametrize("missing", ["impute", "nipals", "drop"])
def test_predictions_give_the_rmsecv_with_gaps_and_weights(solver, missing):
    x, y = regression(40, 9, 2)
    weights, y = np.linspace(0, 3, 40), with_gaps(y, 3)
    data = fitting.labelled(with_gaps(x, 6)).to_dataset().assign(w=("sample", weights))
    settings = {"method": "pls", "n_components": 3, "missing": missing, "solver": solver}
    result = fitting.fit(data, y, x={"sample_weights": "w"}, validation={"folds": 4}, **settings)
    assert result.cv_predictions[0].isnull().all()
    squares = ((result.cv_predictions - y) ** 2).weighted(data.w).mean("sample")
    assert_close(result.rmsecv[-1], np.sqrt(squares), 1e-6)


def test_the_correlation_stays_where_the_predictions_do_not_fit(tune):
    x, y = regression(30, 5)
    settings = {"validation": {"folds": 3}, "method": "pls", "n_components": 2}
    whole = fitting.fit(x, y, **settings)
    change_plan(tune, keeps_fold_models=False)
    result = fitting.fit(x, y, **settings)
    assert "cv_predictions" not in result
    assert "`cv_predictions` is left out" in fitting.header(result)["notes"][0]
    assert_close(result.cv_correlation, whole.cv_correlation)
