"""The peak memory of fresh processes, against the plan's figure and the budget."""

import sys

import pytest
from measured_jobs import Job, draw, run, write_data

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")

FOLDS = {"validation.folds": 5}


def assert_fits(job, found):
    assert found.needed is None
    assert found.peak <= found.budget
    # The plan leaves out the samples with gaps, which take what it does not need.
    assert job.gaps or job.cloud or job.way == "estimator" or found.peak <= found.planned
    assert not found.tuned_allocator or job.way in ("command", "plan")


@pytest.mark.parametrize("seed", [112, 113, 114])
def test_a_drawn_job_fits_the_budget_that_its_refusal_names(tmp_path, seed):
    job = draw(seed)
    config = write_data(job, tmp_path)
    assert_fits(job, run(job, config, run(job, config, 100).needed))


@pytest.mark.parametrize(
    ("job", "budget"),
    [
        (Job(4_000, 20, "plsda", 10, responses=1000, settings=FOLDS), 400),
        (Job(200_000_000, 1, "pls", 1, chunk_cells=2**20, way="plan", settings=FOLDS), 330),
        (Job(100, 50, responses=100_000, second_field=True), 400),
    ],
    ids=["classes", "folds", "second field"],
)
def test_a_long_side_stays_inside_a_small_budget(tmp_path, job, budget):
    assert_fits(job, run(job, write_data(job, tmp_path), budget))


@pytest.mark.parametrize(("method", "budget"), [("mca", 560), ("pls", 700)])
def test_two_fields_in_dual_form_stay_inside_the_plan(tmp_path, method, budget):
    """Arrays of samples × samples take nearly all of the memory here."""
    settings = {"model.solver": "gram", "compute.threads": 1}
    job = Job(2_000, 2_100, method, 2, responses=2_100, settings=settings)
    assert_fits(job, run(job, write_data(job, tmp_path), budget))


def test_folds_with_a_gram_matrix_each_stay_inside_the_plan(tmp_path):
    settings = {"model.solver": "gram", "x.scale": "std", "validation.folds": 6}
    job = Job(1_200, 14_000, "pls", 2, chunk_cells=2**19, settings=settings)
    assert_fits(job, run(job, write_data(job, tmp_path), 400))


def refused_and_then_fitted(job, config, budget):
    refused = run(job, config, budget)
    assert refused.peak <= budget < refused.needed
    assert_fits(job, run(job, config, refused.needed))


def test_a_cloudy_field_fits_the_budget_that_its_refusal_names(tmp_path):
    job = Job(100, 30_000, components=3, cloud=0.5)
    refused_and_then_fitted(job, write_data(job, tmp_path), 220)


def test_labels_are_refused_before_they_are_loaded(tmp_path):
    job = Job(300_000, 2, "pls", 1, labels="text", y_apart="shuffled", way="python")
    refused_and_then_fitted(job, write_data(job, tmp_path), 240)


def test_a_variance_fraction_of_a_flat_spectrum_and_a_small_model_in_its_place(tmp_path):
    job = Job(150, 40_000, components=0.95, rank=0)
    config = write_data(job, tmp_path)
    refused_and_then_fitted(job, config, 400)
    assert_fits(job, run(job, config | {"model.n_components": 2}, 330))


def test_resampling_fits_the_budget_that_its_refusal_names(tmp_path):
    job = Job(200, 40_000, settings={"significance.bootstrap": 100, "x.scale": "std"})
    config = write_data(job, tmp_path)
    assert_fits(job, run(job, config, run(job, config, 100).needed))
