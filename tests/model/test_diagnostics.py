"""Control limits, contributions and rotation."""

import fitting
import numpy as np
import pytest
import textbook
from numerics import regression
from scipy import stats
from textbook import assert_close, assert_columns

from latent_stream.config_file import check_config
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.fit import fit_in_memory

CLASSICAL = {"method": "classical"}


def box_limit(q, confidence):
    mean, variance = np.mean(q), np.var(q, ddof=1)
    return variance / (2 * mean) * stats.chi2.ppf(confidence, 2 * mean**2 / variance)


def test_classical_limits_hold_for_fresh_gaussian_data(solver, tmp_path):
    x, n, model = fitting.planted(12_000, 20, noise=0.5), 2000, str(tmp_path / "model")
    source = fitting.save(x[:n], tmp_path / "x")
    result = fitting.fit_store(
        source, model, model={"n_components": 4, "solver": solver}, limits=CLASSICAL
    )
    assert_close(result.t2.mean(), 4 * (n - 1) / n)
    assert_close(result.q_limit, box_limit(result.q.values, 0.95))
    run_apply(model, fitting.save(x[n:], tmp_path / "new"), str(tmp_path / "out"))
    fresh = fitting.load(tmp_path / "out")
    assert_close(fresh.t2_limit, 4 * (n**2 - 1) / (n * (n - 4)) * stats.f.ppf(0.95, 4, n - 4))
    for own in (result, fresh):
        high = own.t2 > own.t2_limit, own.q > own.q_limit
        assert [float(h.mean()) for h in high] == pytest.approx([0.05, 0.05], abs=0.012)
        np.testing.assert_array_equal(own.alarm, high[0] | high[1])


@pytest.mark.parametrize("shape", [(1500, 12), (400, 60), (100, 300)])
def test_the_classical_q_limit_needs_no_scores(solver, shape):
    x, model = fitting.planted(*shape, noise=0.5), {"n_components": 4, "solver": solver}
    config = check_config({"model": model, "limits": CLASSICAL, "output": {"scores": False}})
    result = fit_in_memory(config, fitting.labelled(x))
    scored = fitting.fit(x, **model)
    assert "q" not in result
    assert fitting.header(result)["passes"] == fitting.header(scored)["passes"] - 1
    assert_close(result.q_limit, box_limit(scored.q.values, 0.95), 0.04)


@pytest.mark.parametrize("method", ["pca", "pls"])
def test_the_features_behind_an_alarm(method):
    x, y = regression(300, 15)
    x[40, 6] += 3
    options = {"method": method, "n_components": 4}
    result = fitting.fit(x, None if method == "pca" else y, **options)
    model = textbook.fit(x, y, **options)
    centred, weighted = x - model.x_mean, model.scores / model.scores.var(0, ddof=1)
    projection = model.weights @ np.linalg.inv(model.loadings.T @ model.weights)
    residuals = centred - model.scores @ model.loadings.T
    for name, terms in {"q": residuals**2, "t2": centred * (weighted @ projection.T)}.items():
        high = (result[name] > result[f"sample_{name}_limit"]).values
        order = np.argsort(-terms[high])[:, :3]
        np.testing.assert_array_equal(result[f"{name}_top_features"][high], order)
        shares = np.take_along_axis(terms[high], order, 1) / terms[high].sum(1, keepdims=True)
        assert_close(result[f"{name}_top_shares"][high], shares, 1e-6)
    assert result.alarm[40]
    assert result.q_top_features[40, 0] == 6


@pytest.mark.parametrize("method", ["pca", "pls"])
def test_shares_of_t2_add_up_despite_gaps(method):
    x, y = regression(60, 3)
    x[5], x[5, 1] = x[5] + 20 * (x[5] - x.mean(0)), np.nan
    result = fitting.fit(
        x, None if method == "pca" else y, method=method, n_components=2, missing="nipals"
    )
    model = textbook.fit(x, y, method=method, n_components=2)
    alone = np.where(np.eye(3), x[5], model.x_mean + 0 * x[5])[[0, 2]]
    terms = model.transform(alone) @ (model.scores[5] / (model.scores**2).sum(0))
    assert_close(result.t2_top_shares[5, 0], terms.max() / terms.sum(), 1e-6)


def test_one_gross_outlier_does_not_alarm_every_sample():
    x = fitting.planted(2000, 10, rank=2, noise=0.001)
    x[7, 3] += 10
    result = fitting.fit(x, n_components=2)
    assert result.q[7] > result.q_limit
    assert (result.q > result.q_limit).mean() < 0.05


@pytest.mark.parametrize(("shape", "count"), [((50, 70), 2), ((50, 70), 5), ((36, 12), 12)])
def test_varimax(solver, shape, count):
    x = fitting.planted(*shape, rank=5)
    result = fitting.fit(x, n_components=count, rotation="varimax", solver=solver)
    model = textbook.fit(x, n_components=count)
    expected = textbook.varimax(model.loadings * np.sqrt(model.explained))
    assert_columns(result.rotated_patterns.T, expected)
    assert_close(result.rotated_explained_variance, (expected**2).sum(0))
    assert_close(np.cov(result.rotated_scores.T), np.diag((expected**2).sum(0)))
    rebuilt = result.rotated_scores.values @ result.rotated_loadings.values
    assert_close(rebuilt, model.scores @ model.loadings.T)


def test_varimax_of_many_components_reaches_an_optimum():
    """No small turn of any pair of components raises the criterion."""
    x = np.random.default_rng(0).standard_normal((200, 120))
    rotated = fitting.fit(x, n_components=40, rotation="varimax").rotated_patterns.values.T
    unit = rotated / np.linalg.norm(rotated, axis=1, keepdims=True)
    first, second = (unit[:, side] for side in np.triu_indices(40, 1))

    def criterion(angle):
        c, s = np.cos(angle), np.sin(angle)
        return ((c * first + s * second) ** 2).var(0) + ((c * second - s * first) ** 2).var(0)

    assert (criterion(0) > np.maximum(criterion(1e-5), criterion(-1e-5))).all()
