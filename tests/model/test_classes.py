"""Class probabilities, `unlike_any_class`, sensitivity and specificity."""

import numpy as np
import pytest
import xarray as xr
from fitting import fit_store, header, load, save
from scipy import special
from sklearn import datasets, metrics
from sklearn.model_selection import cross_val_score

from latent_stream import PLSDA
from latent_stream import load as load_model
from latent_stream.config_file import load_config
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.fit import run_fit

CORNERS = np.array([[0, 0], [3, 0], [1.5, 2.6]])


def blobs(n, p=6, size=1.0, shares=(0.5, 0.3, 0.2), seed=0):
    """Normal classes at the corners of a triangle, and their probabilities by Bayes' rule."""
    rng = np.random.default_rng(seed)
    y, x = rng.choice(3, n, p=shares), rng.standard_normal((n, p))
    x[:, :2] += size * CORNERS[y]
    squares = ((x[:, None, :2] - size * CORNERS) ** 2).sum(2)
    return x, y, special.softmax(np.log(shares) - squares / 2, axis=1)


def store(path, x, y, chunk=100, start=0, **options):
    data = {"x": (("sample", "feature"), x), "kind": ("sample", y)}
    data = xr.Dataset(data, {"sample": start + np.arange(len(x))})
    return save(data, path, {"sample": chunk}, **options)


def fit_classes(source, output, count=2, **sections):
    sections |= {"model": {"method": "plsda", "n_components": count}}
    return fit_store(source, output, y={"variables": ["kind"]}, **sections)


@pytest.mark.parametrize("rows", ["all", "a sample"])
def test_probabilities_are_those_of_bayes_rule(solver, rows, tune):
    n = 3000 if rows == "a sample" and solver != "gram" else 600
    tune(sample_rows=1100)
    (x, y, _), (new, _, expected) = blobs(n), blobs(2000, seed=1)
    model = PLSDA(2, solver=solver).fit(x, y)
    found = model.predict_proba(new)
    assert np.abs(found - expected).mean() < 0.02
    np.testing.assert_allclose(found.sum(1), 1, rtol=1e-12)
    np.testing.assert_array_equal(found.argmax(1), model.predict(new))
    np.testing.assert_allclose(model.result_.probabilities, model.predict_proba(x), atol=1e-9)
    assert 0.02 < model.monitor(new).unlike_any_class.mean() < 0.07


@pytest.mark.parametrize("scores", [True, False])
def test_classical_limits_leave_the_probabilities_as_they_are(scores):
    x, y, _ = blobs(200)
    model = PLSDA(2, limits_method="classical", scores=scores).fit(x, y)
    np.testing.assert_allclose(model.predict_proba(x), PLSDA(2).fit(x, y).predict_proba(x))


def test_wide_noise_gives_no_confidence(solver):
    x, y = np.random.default_rng(0).standard_normal((440, 600)), np.arange(440) // 20 % 2
    model = PLSDA(3, solver=solver).fit(x[:40], y[:40])
    assert model.score(x[:40], y[:40]) == 1
    assert metrics.log_loss(y[40:], model.predict_proba(x[40:])) < np.log(2) + 0.06
    assert model.result_.unlike_any_class.mean() <= 0.1


@pytest.mark.parametrize("order", ["named", "in a row", "copies", "by session, of a sample"])
def test_replicates_of_noise_give_no_confidence(order, tune):
    rng, count = np.random.default_rng(0), 400 if "session" in order else 30
    specimen = np.tile(np.arange(count), 3) if order != "in a row" else np.arange(count).repeat(3)
    x = rng.standard_normal((count, 600))[specimen] + 0.1 * rng.standard_normal((3 * count, 600))
    x = x[specimen] if order == "copies" else x
    coords = {} if order in ("in a row", "copies") else {"specimen": ("sample", specimen)}
    tune(sample_rows=1100)
    model = PLSDA(5, solver="stream" if "session" in order else "auto")
    model.fit(xr.DataArray(x, coords, ("sample", "feature")), specimen % 2)
    found = model.predict_proba(rng.standard_normal((400, 600)))
    assert metrics.log_loss(np.arange(400) % 2, found) < np.log(2) + 0.1


def test_mayonnaise_is_classed_with_confidence(reference):
    data = reference("mayonnaise")
    train, test = (data.isel(sample=data.train.values == own) for own in (1, 0))
    found = PLSDA(20).fit(train.nir, train.oil_type).predict_proba(test.nir)
    assert found.dims == ("sample", "class")
    assert found.sel({"class": test.oil_type}).min() > 0.5
    assert found.sel({"class": test.oil_type}).mean() > 0.9


def test_scikit_learn_scores_the_probabilities_of_a_data_frame():
    x, y = datasets.load_breast_cancer(return_X_y=True, as_frame=True)
    scores = cross_val_score(PLSDA(5, scale="std"), x, y, cv=2, scoring="neg_log_loss")
    assert scores.min() > -0.15


def test_classes_in_sorted_order_are_all_held_out():
    rng, y = np.random.default_rng(0), np.arange(10).repeat(6)
    centres = 5 * rng.standard_normal((10, 30))
    model = PLSDA(9).fit(centres[y] + rng.standard_normal((60, 30)), y)
    new = centres[y] + rng.standard_normal((60, 30))
    assert model.predict_proba(new)[np.arange(60), y].min() > 0.9
    assert model.monitor(new).unlike_any_class.mean() < 0.15
    assert model.monitor(5 * rng.standard_normal((20, 30))).unlike_any_class.all()


def test_a_sample_between_the_classes_is_unlike_any_but_raises_no_alarm(solver):
    x, y, _ = blobs(300, size=4)
    model, new = PLSDA(3, solver=solver).fit(x, y), np.zeros((6, 6))
    new[:3, :2], new[3, :2], new[4, 5], new[5] = 4 * CORNERS, 4 * CORNERS.mean(0), 10, np.nan
    found = model.monitor(new)
    np.testing.assert_array_equal(found.unlike_any_class, [0, 0, 0, 1, 1, 0])
    assert not found.alarm[3]
    assert np.isnan(model.predict_proba(new)[5]).all()


def test_a_class_that_the_predictions_mask_keeps_its_probability_and_is_noted():
    y = np.arange(300) % 3
    x = np.random.default_rng(0).standard_normal((300, 3)) + 10 * y[:, None]
    model = PLSDA(1).fit(x, y)
    assert (model.predict(x)[y == 1] != 1).mean() > 0.9
    assert model.predict_proba(x)[y == 1, 1].min() > 0.45
    assert "would allow 100%" in header(model.result_)["notes"][0]


def test_a_class_of_one_sample_is_not_ruled_out():
    x, y = np.random.default_rng(0).standard_normal((200, 40)), np.arange(200) == 0
    model = PLSDA(3, balance=True).fit(x[:100], y[:100])
    assert model.predict_proba(x[100:])[:, 1].min() > 0.1


@pytest.mark.parametrize("limits", ["held-out", "classical"])
def test_narrowed_rows_calibrate_beside_a_class_without_weight(limits, tune):
    (x, y, _), (new, true, _) = blobs(700, 60), blobs(1000, 60, seed=1)
    tune(sample_rows=100)
    model = PLSDA(2, solver="stream", limits_method=limits, scores=False).fit(x, y, y != 1)
    found = model.predict_proba(new[true != 1])
    assert found[:, 1].max() < 0.01
    accuracy = (found.argmax(1) == true[true != 1]).mean()
    assert found.max(1).mean() == pytest.approx(accuracy, abs=0.04)


def test_a_class_of_wide_spread_has_limits_of_its_own():
    rng, y = np.random.default_rng(0), (np.arange(4000) % 10 == 0).astype(int)
    x = rng.standard_normal((4000, 5)) * (1 + 2 * y[:, None]) + 10 * y[:, None]
    marked = PLSDA(2).fit(x[:1000], y[:1000]).monitor(x[1000:]).unlike_any_class.values
    assert marked[y[1000:] == 1].mean() < 0.12


def test_a_few_labelled_pixels_all_calibrate(tune):
    x, y, _ = blobs(20_000)
    labels = np.where(np.arange(20_000) % 100 == 0, y, np.nan)
    tune(sample_rows=1000, gathered_bytes=0)
    expected = PLSDA(2).fit(x[::100], y[::100]).predict_proba(x)
    np.testing.assert_allclose(PLSDA(2).fit(x, labels).result_.probabilities, expected, atol=1e-6)


def test_the_jobs_agree_with_the_estimator_and_with_scikit_learn(tmp_path, tune):
    x, y = datasets.load_wine(return_X_y=True)
    y, model, log = np.array(["a", "b", "c"])[y], str(tmp_path / "model"), str(tmp_path / "log")
    tune(gathered_bytes=0, block_bytes=2000)
    train, test = (store(tmp_path / f"x{i}", x[i::2], y[i::2], 20) for i in (0, 1))
    result = fit_classes(train, model, validation={"folds": 5})
    run_apply(model, test, log, y=test)
    estimator, applied = PLSDA(2).fit(x[::2], y[::2]), load(log)
    held_out = result["class"].values[result.cv_predictions.argmax("class")]
    for own, start, predicted in ((result, 0, held_out), (applied, 1, applied.predicted_class)):
        rows, true = x[start::2], y[start::2]
        np.testing.assert_allclose(own.probabilities, estimator.predict_proba(rows), atol=1e-6)
        marked = estimator.monitor(rows).unlike_any_class
        np.testing.assert_array_equal(own.unlike_any_class, marked)
        tn, fp, fn, tp = (
            metrics.multilabel_confusion_matrix(true, list(map(str, np.array(predicted))))
            .reshape(3, 4)
            .T
        )
        np.testing.assert_allclose(own.sensitivity, tp / (tp + fn))
        np.testing.assert_allclose(own.specificity, tn / (tn + fp))
        assert fp.any()


def test_a_model_without_a_calibration_applies_and_its_log_grows(tmp_path):
    x, y, _ = blobs(120)
    model, log = str(tmp_path / "model"), str(tmp_path / "log")
    earlier = PLSDA(2).fit(x, y)
    added = [name for name in earlier.result_.data_vars if name.startswith("class_")]
    earlier.result_ = earlier.result_.drop_vars([*added, "probabilities", "unlike_any_class"])
    earlier.save(model)
    with pytest.raises(InputError, match=r"earlier version.*Fit it again"):
        load_model(model).predict_proba(x)
    run_apply(model, store(tmp_path / "first", x[:50], y[:50]), log)
    assert "probabilities" not in load(log)

    later = PLSDA(2).fit(x, y)
    later.save(str(tmp_path / "later"))
    run_apply(str(tmp_path / "later"), store(tmp_path / "next", x[50:], y[50:], start=50), log)
    found = load(log)
    np.testing.assert_array_equal(found.predicted_class, later.predict(x))
    assert found.probabilities[:50].isnull().all()
    np.testing.assert_allclose(found.probabilities[50:], later.predict_proba(x[50:]))


@pytest.mark.parametrize("limits", ["held-out", "classical"])
def test_an_update_keeps_the_calibration_until_the_samples_double(tmp_path, limits):
    x, y, _ = blobs(5000)
    config = {
        "x": {"store": str(tmp_path / "x")},
        "y": {"variables": ["kind"]},
        "model": {"method": "plsda", "n_components": 2},
        "limits": {"method": limits},
        "output": {"store": str(tmp_path / "model"), "scores": False},
    }

    def updated(start, stop):
        options = {"append_dim": "sample"} if start else {}
        store(tmp_path / "x", x[start:stop], y[start:stop], start=start, **options)
        run_fit(load_config(config))
        return load(tmp_path / "model")

    first, second, third = updated(0, 2000), updated(2000, 2100), updated(2100, 5000)
    assert header(second)["bytes_read"] < header(first)["bytes_read"] / 4
    assert second.class_slope == first.class_slope != third.class_slope
