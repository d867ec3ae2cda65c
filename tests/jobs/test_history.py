"""A store keeps its earlier models, says what changed, and brings any of them back."""

import itertools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from fitting import header, load, save
from grids import command  # noqa: F401
from rig import PLS, afresh, assert_same, job, series, write

import latent_stream
from latent_stream.errors import BusyError, DamagedError, InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.fit import run_fit
from latent_stream.jobs.history import listing, restore
from latent_stream.model.history import open_model_by_id
from latent_stream.storage.location import Location
from latent_stream.storage.publish import claim
from latent_stream.storage.state import restore as read_summary

DATA = series(200)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "model-format-1.zip"


def refit(folder, model, n=None, keep=7, data=DATA, **settings):
    """Fit the first `n` samples, or else the input as it is."""
    source = str(folder / "in.zarr")
    if n is not None:
        write(data.isel(time=slice(n)), source)
    config = job(source, model, **({"scores": True} | settings.pop("job", {})), model=settings)
    output = config.output.model_copy(update={"keep": keep})
    return run_fit(config.model_copy(update={"output": output}))


def models(store):
    return json.loads(listing(store, as_json=True))


def sizes(store):
    return [model["n_samples"] for model in models(store)]


def files_in(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.fixture(scope="module")
def _three_fits(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("history"), []
    for n, settings in ((60, PLS), (100, PLS), (140, PLS | {"n_components": 2})):
        refit(folder, folder / "model.zarr", n, **settings)
        results.append(load(folder / "model.zarr"))
    return folder, results


@pytest.fixture
def results(_three_fits):
    """Of PLS on 60 and on 100 samples, and with fewer components on 140."""
    return _three_fits[1]


@pytest.fixture
def store(_three_fits, tmp_path):
    shutil.copytree(_three_fits[0], tmp_path, dirs_exist_ok=True)
    return tmp_path / "model.zarr"


def assert_is_model_of(kept, result):
    xr.testing.assert_equal(kept, result.drop_dims("time"))
    assert header(kept)["model_id"] == header(result)["model_id"]


def test_earlier_models_stay_without_their_samples(store, results, tmp_path):
    listed = models(store)
    assert [m["run_id"] for m in listed] == [header(r)["run_id"] for r in results[::-1]]
    assert [m["current"] for m in listed] == [True, False, False]
    for model, result in zip(listed[1:], results[1::-1], strict=True):
        assert Path(model["store"]).parent == store / "_history"
        assert_is_model_of(load(model["store"]), result)
        assert not {"time", "scores", "observed", "_progress"} & set(os.listdir(model["store"]))
        found, _ = open_model_by_id(Location.parse(store), model["model_id"])
        np.testing.assert_array_equal(found.x.mean, result.x_mean)
    assert open_model_by_id(Location.parse(store), "0" * 32) is None
    assert_same(load(store), afresh(tmp_path / "in.zarr", model=PLS | {"n_components": 2}))
    xr.testing.assert_identical(xr.open_zarr(store, consolidated=False).load(), results[2])
    assert "_history" not in xr.open_datatree(store, engine="zarr").children
    latent_stream.export(store, tmp_path / "model.nc")
    assert sizes(tmp_path / "model.nc") == [140]
    assert set(os.listdir(tmp_path)) == {"in.zarr", "model.zarr", "model.nc"}


def test_the_list_says_what_changed(store, results, command):  # noqa: F811
    latest, _, first = models(store)
    changes, x = latest["changes"], DATA.x.values
    assert first["changes"] is None
    assert changes["settings"] == {"model.n_components": {"from": 3, "to": 2}}
    assert changes["n_samples"] == {"from": 100, "to": 140}
    assert changes["q_limit"] == {"from": results[1].q_limit, "to": results[2].q_limit}
    shift = x[:140].mean(0) - x[:100].mean(0)
    spread = np.sqrt(x[:140].var(0, ddof=1).sum())
    assert changes["mean_shift"] == pytest.approx(np.linalg.norm(shift) / spread)
    assert changes["most_moved_feature"] == f"x[f={10 * abs(shift).argmax()}]"
    cosines = abs((results[1].weights[:2].values * results[2].weights.values).sum(1))
    np.testing.assert_allclose(changes["component_drift"], np.degrees(np.arccos(cosines)))

    status, text, _ = command("history", store)
    rows = [line.split() for line in text.splitlines() if not line.startswith(" ")][1:]
    assert (status, [row[0] for row in rows]) == (0, [m["run_id"][:8] for m in models(store)])
    assert rows[0][4:] == ["pls", "140", "12", "2", "current"]
    assert "model.n_components: 3 → 2\n    samples 100 → 140, components 3 → 2, T²" in text


def test_the_list_shows_no_secret_and_no_escape(tmp_path):
    name, store = "tag\x1b[2J\n", tmp_path / "model.zarr"
    for n, tags in ((40, ["a", "b", name]), (80, ["a", "b", name]), (120, ["a", "b", "c"])):
        x = xr.DataArray(DATA.x.values[:n, :3] + np.array([0, 0, n]), {"f": tags}, ("time", "f"))
        model = latent_stream.PCA(1).fit(x)
        model.result_.attrs["latent_stream"]["config"]["x"]["store"] = (
            f"https://me:hunter2@127.0.0.1/{n}\x1b.zarr?token=hunter2"
        )
        model.save(store)
    for text in (listing(store), listing(store, as_json=True)):
        assert "hunter2" not in text
        assert "\x1b" not in text
        assert "127.0.0.1/80" in text
    assert r"most in x[f=tag\x1b[2J\n]" in listing(store).replace("'", "")
    assert [m["changes"]["same_features"] for m in models(store)[:2]] == [False, True]


def test_only_a_fit_that_changes_the_model_adds_an_entry(store, tmp_path):
    def inodes():
        return {f: f.stat().st_ino for f in store.glob("_history/*/**/*") if f.is_file()}

    settings = PLS | {"n_components": 2}
    before = inodes()
    assert refit(tmp_path, store, 140, **settings).changed  # the same values, written again
    assert not refit(tmp_path, store, **settings).changed
    assert sizes(store) == [140, 100, 60]
    loadings = (store / "loadings/c/0/0").stat().st_ino
    refit(tmp_path, store, 180, **settings)
    assert sizes(store) == [180, 140, 100, 60]
    assert before.items() <= inodes().items()
    assert loadings in inodes().values()


def test_keep_limits_the_history(store, tmp_path):
    refit(tmp_path, store, 180, keep=2)
    assert sizes(store) == [180, 140, 100]
    refit(tmp_path, store, keep=1)
    assert sizes(store) == [180, 140]
    assert len(list(store.glob("_history/*/"))) == 1
    refit(tmp_path, store, keep=0)
    assert not (store / "_history").exists()
    refit(tmp_path, store, 200, keep=0)
    assert sizes(store) == [200]
    assert not (store / "_history").exists()


def test_a_restored_model_works_as_it_did(store, results, tmp_path, command):  # noqa: F811
    ids = [header(result)["run_id"] for result in results]
    status, text, _ = command("history", store, "--restore", ids[0][:6])
    assert status == 0
    assert header(results[0])["model_id"] in text
    assert [model["run_id"] for model in models(store)] == [ids[0], ids[2], ids[1]]
    assert_is_model_of(load(store), results[0])
    assert_is_model_of(load(models(store)[1]["store"]), results[2])
    assert not restore(store, ids[0]).changed

    run_apply(str(store), str(tmp_path / "in.zarr"), log := str(tmp_path / "log.zarr"))
    np.testing.assert_allclose(load(log).predictions[:60], results[0].predictions)
    assert set(load(log).model_id.values) == {header(results[0])["model_id"]}
    np.testing.assert_allclose(
        latent_stream.load(store).predict(DATA.x[:60]), results[0].predictions
    )
    assert command("info", store)[0] == command("report", store, "-o", "report.html")[0] == 0

    restore(store, header(results[2])["model_id"])
    settings = PLS | {"n_components": 2}
    assert refit(tmp_path, store, **settings).changed  # its scores are written again
    assert_same(load(store), results[2])
    assert sizes(store) == [140, 60, 100]


def test_a_restore_that_cannot_be_done_changes_nothing(store, results, tmp_path):
    before, ids = files_in(store), [header(result)["run_id"] for result in results]
    for given in ("nothing", "", "../in.zarr"):
        with pytest.raises(InputError, match="keeps no model") as caught:
            restore(store, given)
        assert all(run_id[:8] in str(caught.value) for run_id in ids)
    with claim(Location.parse(store), [], "model"), pytest.raises(BusyError):
        restore(store, ids[0])
    with pytest.raises(InputError, match="no latent-stream result"):
        restore(tmp_path / "in.zarr", ids[0])
    assert files_in(store) == before


def test_an_ambiguous_id_is_refused(store):
    root = store / "_history/zarr.json"
    metadata = json.loads(root.read_text())
    for digit, model in zip("12", metadata["attributes"]["models"], strict=True):
        model["model_id"] = "abcdef" + digit
    root.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="several models"):
        restore(store, "abcdef")


def rot(file):
    """Flip a bit, and leave the file's size and date as they were."""
    content, status = bytearray(file.read_bytes()), file.stat()
    content[-1] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("key", "damage"), [("loadings/c/0/0", Path.unlink), ("vip/c/0", rot), ("", shutil.rmtree)]
)
def test_a_damaged_earlier_model_harms_no_other(store, results, tmp_path, key, damage):
    run_id = header(results[1])["run_id"]
    damage(store / "_history" / run_id / key)
    latent_stream.load(store)
    refit(tmp_path, store, 180)
    assert [bool(m["damage"]) for m in models(store)] == [False, False, damage is not rot, False]
    with pytest.raises(DamagedError, match=key or "missing"):
        restore(store, run_id)
    assert sizes(store) == [180, 140, 100, 60]


def test_a_damaged_list_is_made_again_and_a_deleted_history_is_no_damage(store, tmp_path):
    root = store / "_history/zarr.json"
    root.write_text(root.read_text().replace(models(store)[1]["run_id"], "../../in.zarr"))
    refit(tmp_path, store, 180)
    assert sorted(sizes(store)) == [60, 100, 140, 180]
    shutil.rmtree(store / "_history")
    assert not refit(tmp_path, store).changed
    assert sizes(store) == [180]


@pytest.mark.parametrize(
    ("key", "after"),
    [("zarr.json", [100, 60]), ("x_mean/c/0", [100, 60]), ("scores/c/0/0", [100, 140, 60])],
)
def test_a_damaged_current_model_is_replaced_by_an_earlier_one(store, results, key, after):
    (store / key).unlink()
    assert "damaged" in listing(store)
    restore(store, header(results[1])["run_id"])
    assert sizes(store) == after
    assert "damaged" not in listing(store)


def test_a_model_of_the_first_release_is_kept(tmp_path):
    shutil.unpack_archive(FIXTURE, store := tmp_path / "model.zarr")
    first = load(store)
    refit(tmp_path, store, 60)
    assert models(store)[0]["changes"]["settings"]["limits.method"]["from"] == "classical"
    restore(store, header(first)["run_id"])
    assert_is_model_of(load(store), first)
    np.testing.assert_array_equal(latent_stream.load(store).result_.intercept, first.intercept)


def test_an_estimator_saves_as_a_fit_does(tmp_path):
    store, x = tmp_path / "model.zarr", DATA.x.values
    for n in (40, 80, 80, 120):
        latent_stream.PCA(2).fit(x[:n]).save(store)
    assert sizes(store) == [120, 80, 40]
    save(load(store), copy := tmp_path / "by xarray", consolidated=False)
    latent_stream.PCA(2, keep=1).fit(x).save(store)
    assert sizes(store) == [200, 120]
    assert sizes(copy) == [120]


def sums_in(store):
    """The column sums that someone who is sent the store can form."""
    for path in store.rglob("x_mean"):
        n = zarr.open_group(path.parent, mode="r").attrs["latent_stream"]["n_samples"]
        yield n * zarr.open_array(path, mode="r")[:]
    for file in store.glob("_progress/*.npz"):
        for group in read_summary(file.read_bytes()).values():
            yield group.moments.count * group.moments.mean[:12]


def test_a_row_a_night_keeps_every_model_and_gives_no_row_away(tmp_path):
    """The summary of 100 rows, which the fit of 110 saves, is one row short of a kept model."""
    store, x = tmp_path / "model.zarr", DATA.x.values
    for n in (60, 100, 101, 110, 111):
        refit(tmp_path, store, n)
        store.chmod(0o700)
        for first, second in itertools.permutations(sums_in(store), 2):
            assert not np.isclose(x, first - second).all(1).any()
    assert sizes(store) == [111, 110, 101, 100, 60]
    beside = tmp_path / "model.zarr.history"
    assert [Path(m["store"]).parent for m in models(store)[1:]] == [beside] * 3 + [
        store / "_history"
    ]
    assert beside.stat().st_mode & 0o777 == 0o700

    restore(store, models(store)[1]["run_id"])
    np.testing.assert_allclose(load(store).x_mean, x[:110].mean(0))
    assert sizes(store) == [110, 111, 101, 100, 60]
    assert sorted(s[0] for s in sums_in(store)) == pytest.approx(
        [x[:60, 0].sum(), x[:110, 0].sum()]
    )
    assert len(os.listdir(beside)) == 3
    shutil.copytree(store, sent := tmp_path / "sent.zarr")
    assert [bool(m["damage"]) for m in models(sent)] == [False, True, True, True, False]
    refit(tmp_path, store, 200, keep=1)
    assert not beside.exists()


def test_models_of_equal_size_or_with_a_rare_class_give_no_row_away(tmp_path):
    def is_in_store(*fitted):
        store = tmp_path / f"{len(os.listdir(tmp_path))}.zarr"
        for model in fitted:
            model.save(store)
        return Path(models(store)[1]["store"]).is_relative_to(store)

    x, classes = DATA.x.values, np.arange(200) % 2
    first = latent_stream.PCA(2).fit(x[:100])
    assert not is_in_store(first, latent_stream.PCA(2).fit(x[1:101]))
    assert is_in_store(first, latent_stream.PCA(2).fit(series(100, seed=3).x.values))
    assert is_in_store(first, latent_stream.PCA(3, scale="std").fit(x[:100]))
    classes[[*range(10), 120, 150, 160, 170]] = 2
    first = latent_stream.PLSDA(2).fit(x[:100], classes[:100])
    assert not is_in_store(first, latent_stream.PLSDA(2).fit(x[:140], classes[:140]))
    assert is_in_store(first, latent_stream.PLSDA(2).fit(x, classes))


class Killed(BaseException):
    pass


def kill_at(patch, target, names, step):
    """From the nth call of these functions on, nothing changes any more. Returns the counter."""
    calls = itertools.count()

    def dying(function):
        def call(*args, **options):
            if next(calls) >= step:
                raise Killed
            return function(*args, **options)

        return call

    for name in names:
        patch.setattr(target, name, dying(getattr(target, name)))
    return calls


def test_a_restore_that_is_killed_loses_nothing(store, results, tmp_path):
    run_id = header(results[0])["run_id"]
    steps = [(["link"], 0), (["link"], 100), (["replace"], 3), (["rename"], 0), (["rename"], 1)]
    for number, (at, step) in enumerate([*steps, (["rmdir"], 5)]):
        shutil.copytree(store, copy := tmp_path / f"{number}.zarr")
        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            kill_at(patch, os, at, step)
            restore(copy, run_id)
        assert copy.exists() != ((at, step) == (["rename"], 1))
        if copy.exists():
            assert sizes(copy) in ([140, 100, 60], [60, 140, 100])
        restore(copy, run_id)
        assert [(m["n_samples"], m["damage"]) for m in models(copy)] == [
            (n, None) for n in (60, 140, 100)
        ]


def test_history_on_s3(tmp_path, s3_url):
    store, results = Location.parse(f"{s3_url}/model.zarr"), []
    for n in (60, 100, 101):
        refit(tmp_path, store.url, n, keep=2, job={"scores": False})
        results.append(load(store.url))
        if n == 100:
            first = store / "_history" / header(results[0])["run_id"]
            dates = dict(first.files())
    assert dict(first.files()) == dates
    assert store.sibling("model.zarr.history").names() == {header(results[1])["run_id"]}

    run_id, copy = header(results[1])["run_id"], store.fs.cp_file

    def die_in_the_swap(source, target):
        if target.endswith("/model.zarr/loadings/zarr.json"):
            kill_at(patch, store.fs, ["pipe_file", "cp_file", "rm_file"], 0)
            raise Killed
        copy(source, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(store.fs, "cp_file", die_in_the_swap)
        restore(store.url, run_id)
    (store.sibling(".model.zarr.latent-stream") / "lock").remove()  # or its lease must run out
    restore(store.url, run_id)
    xr.testing.assert_equal(load(store.url), results[1])
    listed = [(model["n_samples"], model["damage"]) for model in models(store.url)]
    assert listed == [(100, None), (101, None), (60, None)]
