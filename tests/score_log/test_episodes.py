"""A log's episodes are those of a plain search of all its samples, however they have arrived."""

import json
import shutil

import numpy as np
import pandas as pd
import plain_episodes
import pytest
import xarray as xr
from fitting import fit_store, header, load
from plant import NOISE, append, readings
from scipy.signal import lfilter

from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.export import export
from latent_stream.linalg.episode_rule import EpisodeRule
from latent_stream.score_log.episodes import read_episodes
from latent_stream.score_log.excursions import Consecutive, Learned

HEALTHY = readings(20)[0]
FAULTS = {"pressure": (100, 180, 12), "level": (400, 450, -15), "inlet": (930, 960, 20)}
"""The first live sample of a step in a tag, the one after its last, and its size over the noise."""
RULES = {"learned": {}, "eight": {"consecutive": 8}}
rules = pytest.mark.parametrize("rule", RULES)


def live():
    tags = HEALTHY[960:].copy()
    for tag, (start, stop, size) in FAULTS.items():
        tags.loc[tags.index[start:stop], tag] += size * NOISE
    return tags


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    append(HEALTHY[:960], folder / "training")
    for name, limits in (RULES | {"other": {"confidence": 0.999}}).items():
        limits = {"confidence": 0.99} | limits
        fit_store(folder / "training", folder / name, model={"n_components": 2}, limits=limits)
    return folder


@pytest.fixture
def judge(tmp_path, models):
    def apply(tags, model):
        shutil.rmtree(tmp_path / "live", ignore_errors=True)
        append(tags, tmp_path / "live")
        run_apply(str(models / model), str(tmp_path / "live"), str(tmp_path / "log.zarr"))
        return load(tmp_path / "log.zarr")

    return apply


def assert_as_a_plain_search(log, tags, model):
    model = load(model)
    excess = np.array([log.t2 / log.sample_t2_limit, log.q / log.sample_q_limit])
    if count := header(model)["config"]["limits"].get("consecutive"):
        expected = plain_episodes.consecutive(excess, count)
    else:
        rule = (model[f"episode_{name}"].values for name in ("level", "usual", "recovery"))
        expected = plain_episodes.learned(excess, *rule)
    episodes = sorted(read_episodes(log), key=lambda episode: episode.positions.start)
    assert [(e.positions[0], e.positions[-1], e.is_open) for e in episodes] == expected
    numbers = np.zeros(len(tags), int)
    for episode, (first, last, _) in zip(episodes, expected, strict=True):
        numbers[first : last + 1] = episode.number
        peak = first + np.nanargmax(excess.max(0)[first : last + 1])
        labels = pd.to_datetime([episode.start, episode.end, episode.peak], format="ISO8601")
        assert list(labels) == list(tags.index[[first, last, peak]])
        assert episode.excess == pytest.approx(excess[:, peak].max())
        assert episode.statistic == "q"
        x, loadings = tags.iloc[peak] - model.x_mean.values, model.loadings.values
        residual = x - x.values @ loadings.T @ loadings
        assert episode.leading[0] == f"reading[tag={residual.abs().idxmax()}]"
        terms = sorted(residual * residual.abs(), key=abs, reverse=True)
        np.testing.assert_allclose(list(episode.contributions.values()), terms, 1e-6)
    np.testing.assert_array_equal(log.episode, numbers)
    return episodes


@pytest.mark.parametrize("count", [None, 1, 4])
@pytest.mark.parametrize("seed", range(4))
def test_a_search_that_stops_and_goes_on_equals_a_plain_one(seed, count):
    rng, n = np.random.default_rng(seed), 12_000
    slow = lfilter([0.3], [1, -0.95], rng.normal(size=(2, n)))
    excess = (0.85 + 0.15 * slow + 0.05 * rng.normal(size=(2, n))) ** 4
    excess[:, rng.random(n) < 0.05] = np.nan
    rule = EpisodeRule(rng.uniform(1, 1.8, 2), np.array([0.3, 0.4]), rng.integers(3, 20, 2))
    state, found = None, []
    for at in np.split(np.arange(n), np.unique(rng.integers(1, n, 60 * seed))):
        search = Consecutive(count, 1, state) if count else Learned(rule, state)
        search.add(at[0], np.zeros(1, int), excess[:, at, None])
        spans = np.sort(search.spans(), order="first")[["first", "last", "is_open"]].tolist()
        found = [own for own in found if not own[2]] + spans
        state = json.loads(json.dumps(search.state()))
    if count:
        assert found == plain_episodes.consecutive(excess, count)
    else:
        assert found == plain_episodes.learned(excess, rule.level, rule.usual, rule.recovery)
    assert len(found) > 10


@rules
def test_an_episode_that_spans_runs_is_one(judge, models, rule):
    """Each input has only the new samples. One ends a sample into a fault, before it is known."""
    tags, start = live(), 0
    for stop in (101, 140, 181, 402, 425, 960):
        log, start = judge(tags[start:stop], rule), stop
        episodes = assert_as_a_plain_search(log, tags[:stop], models / rule)
    assert [episode.number for episode in episodes] == [1, 2, 3]
    for episode, (tag, (start, stop, _)) in zip(episodes, FAULTS.items(), strict=True):
        assert episode.positions == range(start, stop)
        assert episode.leading[0] == f"reading[tag={tag}]"
    assert read_episodes(log, after=1) == episodes[1:]
    assert read_episodes(log, after=3) == episodes[2:]  # it is still open


@rules
def test_a_back_fill_keeps_the_numbers(judge, models, rule):
    """The gaps hide all of the first fault, and the middle of the second."""
    tags = live()
    before = judge(tags.drop(tags.index[np.r_[90:200, 410:440]]), rule)
    assert header(before)["n_episodes"] == 2
    for late in (tags[410:440], tags[90:200]):
        log = judge(late, rule)
    episodes = assert_as_a_plain_search(log, tags, models / rule)
    assert [episode.number for episode in episodes] == [3, 1, 2]


@rules
def test_corrected_samples_join_and_remove_episodes(judge, models, rule):
    tags = live()
    judge(tags, rule)
    tags.loc[tags.index[180:400], "pressure"] += 12 * NOISE
    tags[930:] = HEALTHY[-30:]
    log = judge(tags, rule)
    (episode,) = assert_as_a_plain_search(log, tags, models / rule)
    assert (episode.number, episode.positions) == (1, range(100, 450))
    assert header(log)["n_episodes"] == 3


@pytest.mark.parametrize("later", ["other", "eight"])
def test_scoring_again_with_another_model_finds_no_new_episode(judge, models, later):
    tags = live()
    judge(tags, "learned")
    episodes = assert_as_a_plain_search(judge(tags, later), tags, models / later)
    assert [episode.number for episode in episodes] == [1, 2, 3]


def test_exports_have_the_episodes(judge, tmp_path):
    tags = live()
    log = judge(tags, "learned")
    for name in ("log.csv", "log.xlsx", "log.nc"):
        export(tmp_path / "log.zarr", tmp_path / name)
    export(tmp_path / "log.zarr", tmp_path / "episodes.csv", table="episodes")
    sheets = pd.read_excel(tmp_path / "log.xlsx", sheet_name=None, engine="openpyxl")
    netcdf = xr.load_dataset(tmp_path / "log.nc")
    for samples in (pd.read_csv(tmp_path / "log.csv"), sheets["samples"], netcdf):
        np.testing.assert_array_equal(samples["episode"], log.episode)
    starts = tags.index[[start for start, *_ in FAULTS.values()]]
    for table in (pd.read_csv(tmp_path / "episodes.csv"), sheets["episodes"], netcdf):
        np.testing.assert_array_equal(table["episode_number"], [1, 2, 3])
        np.testing.assert_array_equal(pd.to_datetime(np.array(table["episode_start"])), starts)
        np.testing.assert_allclose(table["episode_excess"], log.episode_excess)
    np.testing.assert_array_equal(netcdf.episode_features, log.episode_features)
    assert list(sheets["episodes"]["episode_features_1"]) == list(log.episode_features.values[:, 0])
