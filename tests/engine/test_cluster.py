"""The same results from worker processes on loopback."""

import collections
import pickle
import time

import dask
import numpy as np
import psutil
import pytest
from fitting import load
from rig import PLS, Meddler, afresh, assert_same, fitted, forbid_reading, series, stored, write

from latent_stream.config import Compute
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.reconstruct import run_reconstruct

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        memory_limit="2GiB",
    ) as cluster:
        yield cluster


@pytest.fixture
def remote(cluster):
    return {"scheduler": cluster.scheduler_address}


@pytest.fixture(autouse=True)
def many_blocks(tune):
    tune(block_bytes=1, gathered_bytes=0)


@pytest.fixture
def source(tmp_path):
    data = series(90)
    data.x.values[:, 4] = np.nan
    return write(data, tmp_path / "in.zarr", x={"chunks": (20, 4)})


def test_every_solver_through_the_scheduler(tmp_path, source, remote, solver):
    settings = {"model": {**PLS, "solver": solver}, "validation": {"folds": 2}}
    local = afresh(source, **settings)
    assert_same(fitted(source, tmp_path / "remote.zarr", compute=remote, **settings), local)


def test_a_second_field_through_the_scheduler(tmp_path, remote):
    data = series(90).cumsum("time").assign_coords(series(90).coords)
    source = write(data, tmp_path / "in.zarr", x={"chunks": (5, 4)})
    settings = {"model": {"n_components": 2}, "y": {"variables": "y"}}
    result = fitted(source, tmp_path / "remote.zarr", compute=remote, **settings)
    assert "y_p_value" in result
    assert_same(result, afresh(source, **settings))


def test_every_job_through_an_active_client(tmp_path, source, cluster, monkeypatch):
    def jobs(folder):
        model, scores, rebuilt = (str(folder / f"{name}.zarr") for name in "msr")
        fitted(source, model, compute={}, model={"solver": "stream"})
        run_apply(model, source, scores, compute=Compute())
        run_reconstruct(model, rebuilt)
        return map(load, (model, scores, rebuilt))

    local = list(jobs(tmp_path / "local"))
    forbid_reading(monkeypatch, source)  # only the workers can still read
    with distributed.Client(cluster):
        for result, expected in zip(jobs(tmp_path / "remote"), local, strict=True):
            assert_same(result, expected)


@pytest.mark.parametrize("fault", ["infinite", "damaged"])
def test_errors_arrive_as_they_do_without_a_cluster(tmp_path, source, remote, fault):
    if fault == "infinite":
        stored(source)[70, 2] = np.inf
    else:
        (tmp_path / "in.zarr/x/c/3/1").write_bytes(b"torn")
    messages = []
    for compute in (None, remote):
        with pytest.raises(InputError, match=fault) as caught:
            fitted(source, tmp_path / "out.zarr", compute=compute)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]


def test_the_graph_does_not_grow_with_the_data(tmp_path, remote, monkeypatch, tune):
    graphs, get = [], distributed.Client.get

    def watched(self, graph, *keys, **options):
        graphs[-1].append((len(graph), len(pickle.dumps(graph))))
        return get(self, graph, *keys, **options)

    monkeypatch.setattr(distributed.Client, "get", watched)
    tune(block_bytes=2**16, batch_seconds=1e-9)
    settings = {"model": PLS, "x": {"sample_weights": "w"}, "scores": False}
    for n in (5_000, 20_000):
        graphs.append([])
        source = write(series(n), tmp_path / f"{n}.zarr", 1000)
        fitted(source, tmp_path / f"model{n}.zarr", compute=remote, **settings)
    (small_tasks, small_bytes), (tasks, size) = (np.max(sizes, axis=0) for sizes in graphs)
    assert tasks == small_tasks == 4
    assert size < 1.25 * small_bytes


def test_every_worker_gets_its_share_of_every_batch(tmp_path, cluster, remote):
    source = write(series(160), tmp_path / "in.zarr", 10)
    with distributed.Client(cluster) as client, distributed.get_task_stream(client) as stream:
        fitted(source, tmp_path / "out.zarr", compute=remote, model={"solver": "stream"})
    batchs = collections.defaultdict(set)
    for task in stream.data:
        batchs[task["key"][0]].add(task["worker"])
    assert len(batchs) > 3
    assert {len(workers) for workers in batchs.values()} == {2}


def test_a_worker_killed_in_the_middle_of_a_batch(tmp_path, cluster, remote, monkeypatch, tune):
    source = write(series(90), tmp_path / "in.zarr", 10)
    local, get = afresh(source, model=PLS), distributed.Client.get
    workers = {
        nanny.worker_address: psutil.Process(nanny.pid) for nanny in cluster.workers.values()
    }
    killed = []

    def kill_once_submitted(self, *graph, **options):
        monkeypatch.setattr(distributed.Client, "get", get)
        for worker in workers.values():
            worker.suspend()
        try:
            futures = get(self, *graph, **options)
            while not (busy := [name for name, tasks in self.processing().items() if tasks]):
                time.sleep(0.01)
            killed.append(workers.pop(busy[0]))
            killed[0].kill()
        finally:
            for worker in workers.values():
                worker.resume()
        return futures

    def arm():
        monkeypatch.setattr(distributed.Client, "get", kill_once_submitted)

    tune(batch_seconds=1e-9)
    meddler = Meddler(arm, "scores")
    result = fitted(source, tmp_path / "remote.zarr", compute=remote, model=PLS, runner=meddler)
    assert not killed[0].is_running()
    assert_same(result, local)


@pytest.fixture
def empty_cluster():
    with distributed.LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        memory_limit="4GiB",
    ) as cluster:
        yield cluster


def scale_to_zero(cluster):
    cluster.scale(0)
    while cluster.scheduler.workers:
        time.sleep(0.01)


def test_an_adaptive_cluster_scales_up_from_no_workers(tmp_path, source, empty_cluster):
    empty_cluster.adapt(minimum=0, maximum=2, interval="50ms")
    remote = {"scheduler": empty_cluster.scheduler_address}
    idle = Meddler(lambda: scale_to_zero(empty_cluster), "scores")
    result = fitted(source, tmp_path / "out.zarr", compute=remote, model=PLS, runner=idle)
    assert_same(result, afresh(source, model=PLS))


@pytest.mark.parametrize("workers_at_first", [0, 1])
def test_a_cluster_left_without_workers_is_named(
    tmp_path, source, empty_cluster, caplog, workers_at_first
):
    empty_cluster.scale(workers_at_first)
    while len(empty_cluster.scheduler.workers) < workers_at_first:
        time.sleep(0.01)
    remote = {"scheduler": empty_cluster.scheduler_address}
    loss = Meddler(lambda: scale_to_zero(empty_cluster), "scores")
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "200ms"}),
        pytest.raises(ConnectionError, match=f"{remote['scheduler']} has had no workers"),
    ):
        fitted(source, tmp_path / "out.zarr", compute=remote, model=PLS, runner=loss)
    assert "has no workers. Waiting" in caplog.text
    assert not (tmp_path / "out.zarr").exists()
