"""Pareto scaling against the textbook fit."""

import fitting
import numpy as np
import pytest
import textbook
from textbook import assert_close, assert_model

from latent_stream import PCA


@pytest.mark.parametrize("p", [12, 70])
def test_the_fit_and_each_fold_divide_by_the_root_of_the_deviation(solver, p):
    values = fitting.planted(36, p + 2, noise=0.5) * np.geomspace(0.1, 100, p + 2)
    x, y, options = values[:, :p], values[:, p:], {"method": "pls", "n_components": 3}
    pareto, folds = {"scale": "pareto"}, {"folds": 3}
    result = fitting.fit(x, y, x=pareto, y=pareto, validation=folds, solver=solver, **options)
    options |= {"scale": "pareto", "y_scale": "pareto"}
    assert_close(result.x_scale, np.sqrt(x.std(0, ddof=1)))
    assert_model(result, textbook.fit(x, y, **options))
    assert_close(result.rmsecv, textbook.cross_validate(x, y, np.arange(36) // 12, **options)[0])


def test_the_limits_hold_for_new_samples():
    x = fitting.planted(2100, 30) * np.geomspace(1, 100, 30)
    judged = PCA(4, scale="pareto").fit(x[:100]).monitor(x[100:])
    assert 0.01 < (judged.q > judged.q_limit).mean() < 0.1
