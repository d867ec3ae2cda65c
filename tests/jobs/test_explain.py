import json
import shutil

import numpy as np
import pandas as pd
import plant
import pytest
import xarray as xr
from fitting import fit_store, load, planted, save
from grids import command  # noqa: F401
from numpy.testing import assert_allclose

from latent_stream.config_file import load_config
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.explain import explanation
from latent_stream.jobs.fit import run_fit

DAY = 96
TAGS = plant.readings(8)[0]
FAULT = slice(7 * DAY - 10, 7 * DAY + 10)
"""A step in `level` that spans the last two nights."""
TAGS.iloc[FAULT, plant.TAGS.index("level")] -= 4
SETTINGS = {"model": {"n_components": 2}, "limits": {"confidence": 0.999, "consecutive": 3}}


def plain_terms(train, new):
    train, new = np.asarray(train), np.asarray(new)
    _, singular, vt = np.linalg.svd(train - train.mean(0), full_matrices=False)
    x, v, variances = new - train.mean(0), vt[:2].T, singular[:2] ** 2 / (len(train) - 1)
    residuals = x - x @ v @ v.T
    return x * (x @ v / variances @ v.T), residuals * np.abs(residuals)


def explained(*given, **options):
    return json.loads(explanation(*given, as_json=True, **options))


def assert_terms(facts, t2, q, names=tuple(f"reading[tag={tag}]" for tag in plant.TAGS)):
    table = pd.DataFrame(facts["features"]).set_index("feature").loc[list(names)]
    assert facts["n_samples"] == len(q)
    assert_allclose(table.t2, t2.mean(0), atol=1e-7)
    assert_allclose(table.q, q.mean(0), atol=1e-7)
    assert_allclose(table.q_share, np.abs(q).sum(0) / np.abs(q).sum(), atol=1e-7)
    assert_allclose([facts["t2"], facts["q"]], [t2.sum(1).mean(), np.abs(q).sum(1).mean()])


def refit(folder, days, **output):
    select = {"time": {"to": f"2025-01-0{days}"}}
    x = {"store": str(folder / "plant.zarr"), "select": select}
    output["store"] = str(folder / "model.zarr")
    run_fit(load_config({"x": x, "output": output, **SETTINGS}))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Models of 4 and 5 days judge the days up to 7 and day 8. One of 6 days has replaced them."""
    folder = tmp_path_factory.mktemp("site")
    paths = [str(folder / f"{name}.zarr") for name in ("model", "plant", "log")]
    for days, new in ((4, TAGS[: 7 * DAY]), (5, TAGS[7 * DAY :])):
        plant.append(new, folder / "plant.zarr")
        refit(folder, days)
        run_apply(*paths, only_new=True)
    refit(folder, 6)
    return paths


@pytest.mark.parametrize(
    ("at", "rows"),
    [
        ("2025-01-08T01:00", slice(7 * DAY + 4, 7 * DAY + 5)),
        ("08.01.2025 01:00", slice(7 * DAY + 4, 7 * DAY + 5)),
        ("8 Jan 2025 1:00 am", slice(7 * DAY + 4, 7 * DAY + 5)),
        ("2025-01-08T03:00+02:00", slice(7 * DAY + 4, 7 * DAY + 5)),
        ("time=2025-01-08 00:00", slice(7 * DAY, 7 * DAY + 1)),
        ("January 7, 2025", slice(6 * DAY, 7 * DAY)),
        (slice("2025-01-07T23:00", "2025-01-08T00:30"), slice(7 * DAY - 4, 7 * DAY + 3)),
    ],
)
def test_samples_are_named_by_dates_and_explained_by_the_current_model(site, at, rows):
    assert_terms(explained(*site[:2], at), *plain_terms(TAGS[: 6 * DAY], TAGS[rows]))


def test_an_episode_is_explained_by_the_models_that_judged_it(site):
    facts, log = explained(*site[:2], episode=1, log=site[2]), load(site[2])
    rows = np.flatnonzero(log.episode == 1)
    parts = [plain_terms(TAGS[: n * DAY], TAGS.iloc[rows[rows // DAY == n + 2]]) for n in (4, 5)]
    assert_terms(facts, *map(np.vstack, zip(*parts, strict=True)))
    assert_allclose(facts["q_limit"], log.sample_q_limit[rows].mean())
    assert facts["model_ids"] == list(pd.unique(log.model_id.values[rows]))
    assert (facts["statistic"], facts["notes"]) == ("q", [])
    assert facts["features"][0]["feature"] == "reading[tag=level]"
    assert facts["features"][0]["q"] < 0


def test_models_that_are_gone_are_reported(site, tmp_path):
    for path in site[:2]:
        shutil.copytree(path, tmp_path / path.rpartition("/")[2])
    model = str(tmp_path / "model.zarr")
    refit(tmp_path, 3, keep=2)
    facts = explained(model, site[1], slice("2025-01-07", "2025-01-08"), log=site[2])
    assert_terms(facts, *plain_terms(TAGS[: 5 * DAY], TAGS[7 * DAY :]))
    assert facts["notes"][0].startswith("96 sample(s) are left out, because the 1 model(s)")
    with pytest.raises(InputError, match=r"is gone.*--at '2025-01-07T01:00' --to"):
        explanation(model, site[1], "2025-01-07T01:00", log=site[2])


def test_an_input_that_has_lost_or_changed_samples_is_reported(site, tmp_path):
    plant.append(TAGS[7 * DAY :], tmp_path / "short.zarr")
    plant.append(TAGS + 1, tmp_path / "changed.zarr")
    for name, note in (("short", "The input lacks"), ("changed", "the input has changed")):
        facts = explained(site[0], str(tmp_path / f"{name}.zarr"), episode=1, log=site[2])
        assert note in facts["notes"][0]


def test_only_the_chunks_of_those_samples_are_read(site, tmp_path):
    copy = shutil.copytree(site[1], tmp_path / "plant.zarr")
    for day in (0, 1, 2, 3, 4, 5, 7):
        (copy / "reading" / "c" / str(day) / "0").write_bytes(b"damaged")
    assert explained(site[0], str(copy), "2025-01-07")["n_samples"] == DAY


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--at", "2025-01-08T01:07"], "no sample at '2025-01-08T01:07'. Its 'time' runs from"),
        (["--at", "noon"], "no sample at 'noon'"),
        (["--at", "01/08/2025"], "either the day or the month first"),
        (["--episode", "1"], "with --log"),
        (["--episode", "9", "--log", "LOG"], "no episode 9. Its last is number 1"),
        (["--episode", "1", "--to", "2025", "--log", "LOG"], "either --at"),
    ],
)
def test_errors_name_their_cause(site, command, words, cause):  # noqa: F811
    status, _, error = command("explain", *site[:2], *(w.replace("LOG", site[2]) for w in words))
    assert status == 2
    assert cause in error


@pytest.mark.parametrize(
    ("labels", "at"),
    [
        (None, slice("3", "4")),
        (np.arange(40) / 10, slice("0.3", "0.4")),
        (np.array([f"G{i}" for i in range(40)], object), slice("G3", "G4")),
        (
            xr.date_range("2001-02-27", periods=40, calendar="360_day").values,
            slice("2001-02-30", "2001-03-01"),
        ),
    ],
)
def test_other_labels_name_samples_too(tmp_path, labels, at):
    x = planted(40, 4)
    data = xr.DataArray(x, {} if labels is None else {"sample": labels}, ("sample", "f"), "x")
    paths = str(tmp_path / "model.zarr"), save(data, tmp_path / "x.zarr")
    fit_store(*paths[::-1], model={"n_components": 2})
    run_apply(*paths, str(tmp_path / "log.zarr"))
    for log in (None, str(tmp_path / "log.zarr")):
        facts = explained(*paths, at, log=log)
        assert_terms(facts, *plain_terms(x, x[3:5]), [f"x[f={j}]" for j in range(4)])


def test_a_pixel_is_named_along_both_dimensions(tmp_path):
    x = planted(40, 4)
    image = xr.DataArray(x.reshape(5, 8, 4), dims=("row", "col", "f"), name="x")
    paths = str(tmp_path / "model.zarr"), save(image, tmp_path / "x.zarr")
    fit_store(*paths[::-1], x={"sample_dims": ["row", "col"]}, model={"n_components": 2})
    for at, rows in (("row=2, col=3", x[19:20]), ("col=3", x[3::8]), ("2", x[16:24])):
        assert_terms(explained(*paths, at), *plain_terms(x, rows), [f"x[f={j}]" for j in range(4)])


def test_the_table_marks_missing_features_and_shows_names_as_text(tmp_path, command):  # noqa: F811
    tags = TAGS.rename(columns={"level": "le\x1b[2Jvel\nQ is 0"})
    plant.append(tags[: 4 * DAY], tmp_path / "train.zarr")
    plant.append(tags[FAULT].assign(feed=np.nan), tmp_path / "new.zarr")
    fit_store(tmp_path / "train.zarr", tmp_path / "model.zarr", **SETTINGS)
    status, out, _ = command("explain", "model.zarr", "new.zarr", "--at", "2025-01-08T01:00")
    rows = out.partition("feature\n")[2].splitlines()
    assert (status, len(rows)) == (0, 8)
    assert rows[0].endswith(r"reading[tag=le\x1b[2Jvel\nQ is 0]")
    assert float(rows[0].split()[0]) < 0
    assert rows[-1].endswith("reading[tag=feed] (missing)")


def test_an_episode_of_one_unit_leaves_out_the_other_units(tmp_path):
    healthy = plant.readings(8, seed=1)[0]
    coords = {"time": TAGS.index.values, "unit": ["a", "b"], "tag": plant.TAGS}
    data = xr.DataArray(np.stack([healthy, TAGS], 1), coords, name="reading")
    paths = str(tmp_path / "model.zarr"), save(data, tmp_path / "x.zarr"), str(tmp_path / "log")
    x = {"sample_dims": ["time", "unit"], "select": {"time": {"to": "2025-01-04"}}}
    fit_store(paths[1], paths[0], x=x, **SETTINGS)
    run_apply(*paths)
    facts = explained(*paths[:2], episode=1, log=paths[2])
    assert facts["start"] == "time=2025-01-07T21:30, unit=b"
    assert_terms(facts, *plain_terms(data[: 4 * DAY].values.reshape(-1, 8), TAGS[FAULT]))
