"""The planner's choices for real shapes, and its figures against measured runs."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
import zarr
from fitting import header, load, planted

from latent_stream.config_file import load_config
from latent_stream.errors import InputError
from latent_stream.jobs.fit import plan_fit

MIB = 2**20
DIMS = ("sample", "feature")


def empty_store(path, shape, chunks):
    """Metadata alone, so that a plan which read any data would find none."""
    group = zarr.open_group(path, mode="w")
    group.create_array("x", shape=shape, chunks=chunks, dtype="f4", dimension_names=DIMS)
    group.create_array(
        "y", shape=shape[:1], chunks=chunks[:1], dtype="f4", dimension_names=DIMS[:1]
    )
    return str(path)


@pytest.fixture
def plan(monkeypatch):
    """Plans as a fresh process would, whatever the tests have left in this one's memory."""
    monkeypatch.setattr(
        "psutil.Process.memory_info", lambda _: type("Info", (), {"rss": 160 * MIB})
    )

    def planned(store, memory="1GiB", limits="held-out", x=None, validation=None, **model):
        values = {
            "x": {"store": store, "variables": "x"} | (x or {}),
            "model": model,
            "limits": {"method": limits},
        }
        values |= {"validation": validation} if validation else {}
        values |= {"compute": {"memory": memory, "threads": 2}, "output": {"scores": False}}
        return plan_fit(load_config(values | ({"y": {}} if model.get("method") == "pls" else {})))

    return planned


@pytest.mark.parametrize(
    ("shape", "chunks", "solver"),
    [
        ((1_000_000, 500), (16_000, 500), "covariance"),
        ((5_000_000, 200), (40_000, 200), "covariance"),
        ((500, 1_000_000), (500, 10_000), "gram"),
        ((30_000, 30_000), (1_000, 3_000), "stream"),
        ((60, 401), (60, 401), "gram"),
    ],
)
def test_choice_for_real_shapes(plan, tmp_path, shape, chunks, solver):
    found = plan(empty_store(tmp_path / "x.zarr", shape, chunks), memory="2GiB")
    assert found["solver"] == solver
    assert found["peak_memory"] <= 2048 * MIB
    assert all(other in found["reason"] for other in {"covariance", "gram", "stream"} - {solver})


def test_tall_data_is_read_once(plan, tmp_path):
    found = plan(empty_store(tmp_path / "x.zarr", (1_000_000, 500), (16_000, 500)), method="pls")
    assert (found["passes"], found["bytes_to_read"]) == (1, 1_000_000 * 501 * 4)


@pytest.mark.parametrize("memory", ["880MiB", "930MiB", "1GiB"])
def test_a_tight_budget_gives_up_other_room_before_it_copies(plan, tmp_path, memory):
    store = empty_store(tmp_path / "x.zarr", (2_000, 200_000), (40, 200_000))
    found = plan(store, memory, "classical")
    assert (found["threads"], found["scratch_bytes"]) == (2, 0)
    held_out = plan(store, memory)
    assert (held_out["threads"], held_out["passes"]) == (2, found["passes"])


@pytest.fixture
def daily_field(tmp_path):
    """The metadata of the benchmarks' field."""
    store = empty_store(tmp_path / "x.zarr", (2_920, 115_200), (60, 115_200))
    times = xr.Dataset(coords={"sample": xr.date_range("2000", periods=2_920)})
    times.to_zarr(store, mode="a", consolidated=False)
    return store


def test_a_pls_of_a_field_takes_the_gram_matrix(plan, daily_field):
    assert plan(daily_field, method="pls", n_components=10)["solver"] == "gram"


def test_the_scaled_folds_of_a_field_share_their_reads(plan, daily_field):
    x = {"scale": "std", "preprocess": [{"step": "climatology", "by": "month"}]}
    found = plan(daily_field, x=x, method="pls", n_components=10, validation={"folds": 10})
    assert (found["solver"], found["scratch_bytes"]) == ("gram", 0)
    assert found["passes"] <= 20


def test_memory_does_not_follow_the_samples(plan, tmp_path):
    stores = [empty_store(tmp_path / f"{n}.zarr", (n, 500), (16_000, 500)) for n in (10**6, 10**9)]
    assert len({plan(store)["peak_memory"] for store in stores}) == 1


def test_a_refusal_names_a_budget_that_works(plan, tmp_path):
    store = empty_store(tmp_path / "x.zarr", (1_000_000, 500), (1_000_000, 500))
    with pytest.raises(InputError, match=r"compute\.memory") as refusal:
        plan(store)
    needed = re.search(r"needs about (\d+MiB)", str(refusal.value))[1]
    assert plan(store, memory=needed)["solver"] == "covariance"


def test_a_fraction_is_refused_with_the_budget_for_the_most_it_can_take(plan, tmp_path):
    store = empty_store(tmp_path / "x.zarr", (1_001, 200_000), (1_001, 2_000))
    with pytest.raises(InputError, match="up to 500 components") as refusal:
        plan(store, "200MiB", n_components=0.5)
    most, few = re.findall(r"\d+MiB", str(refusal.value))
    assert plan(store, most, n_components=500)["solver"] == "gram"
    assert plan(store, few, n_components=0.5)["solver"] == "gram"


_RUN = """
import json, sys
from latent_stream.config_file import load_config
from latent_stream.jobs.fit import plan_fit, run_fit
from latent_stream.tuning import tuned
config = load_config(json.loads(sys.argv[1]))
plan = plan_fit(config)
# The run has less memory left when it plans, and the passes of the gram solver depend on that.
with tuned(revise_plan=lambda own: plan.update(passes=own.passes) or own):
    run_fit(config)
peak = [line for line in open("/proc/self/status") if line.startswith("VmHWM")][0]
print(json.dumps(plan | {"measured": 1024 * int(peak.split()[1])}))
"""


def measured(store, output, memory, **model):
    values = {"x": {"store": store}, "model": {"n_components": 3, **model}}
    values |= {"compute": {"memory": memory, "threads": 2}, "output": {"store": str(output)}}
    return json.loads(subprocess.check_output([sys.executable, "-c", _RUN, json.dumps(values)]))


def repeating_store(path, tile, repeats, chunks):
    """Large when decoded, and quick to make: one chunk file, linked again and again."""
    shape = np.multiply(tile.shape, repeats).tolist()
    array = zarr.open_group(path, mode="w").create_array(
        "x", shape=shape, chunks=chunks, dtype="f4", dimension_names=DIMS, compressors=None
    )
    array[: len(tile), : tile.shape[1]] = tile
    grid = np.floor_divide(tile.shape, chunks)
    for index in np.ndindex(*(grid * repeats)):
        file, first = (path / "x/c" / f"{i}/{j}" for i, j in (index, np.mod(index, grid)))
        if file != first:
            file.parent.mkdir(exist_ok=True)
            file.hardlink_to(first)
    return str(path)


needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


@needs_proc
def test_a_store_of_eight_budgets_stays_inside_it_and_flat(tmp_path):
    tile, peaks = planted(10_000, 100).astype("f4"), []
    for repeats in (100, 900):
        store = repeating_store(tmp_path / f"{repeats}.zarr", tile, (repeats, 1), tile.shape)
        run = measured(store, tmp_path / f"{repeats}-model.zarr", "420MiB")
        assert run["measured"] <= run["peak_memory"] <= 420 * MIB
        peaks.append(run["measured"])
    assert tile.nbytes * repeats > 8 * 420 * MIB
    assert peaks[1] < 1.1 * peaks[0]
    result = xr.open_zarr(tmp_path / "900-model.zarr")
    assert header(result)["passes"] == run["passes"] == 2
    exact = np.linalg.eigvalsh(np.cov(tile, rowvar=False, ddof=0))[::-1][:3]
    np.testing.assert_allclose(result.explained_variance, exact / (1 - 1 / 9_000_000), rtol=1e-6)
    np.testing.assert_allclose(result.scores[-10_000:], result.scores[:10_000], atol=1e-9)


@needs_proc
@pytest.mark.parametrize("solver", ["gram", "stream"])
@pytest.mark.parametrize("chunks", [(20, 50_000), (400, 2_500)], ids=["by-rows", "by-columns"])
def test_wide_data_stays_inside_the_plan(tmp_path, solver, chunks):
    tile = planted(400, 50_000, rank=3).astype("f4")
    store = repeating_store(tmp_path / "x.zarr", tile, (1, 4), chunks)
    run = measured(store, tmp_path / "model.zarr", "700MiB", solver=solver)
    assert run["peak_memory"] / 2 < run["measured"] <= run["peak_memory"] <= 700 * MIB
    result = load(tmp_path / "model.zarr")
    assert abs(header(result)["passes"] - run["passes"]) <= (0 if solver == "gram" else 3)
    centred = tile - tile.mean(0, dtype="f8")
    exact = 4 * np.linalg.eigvalsh(centred @ centred.T)[::-1][:3] / 399
    np.testing.assert_allclose(result.explained_variance, exact, rtol=1e-7)
