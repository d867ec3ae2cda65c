import numpy as np
import plant
import pytest
from fitting import fit_store, load, save
from matplotlib.dates import date2num
from numpy.testing import assert_allclose

from latent_stream.jobs.apply import run_apply
from latent_stream.report import figures, write_report
from latent_stream.report.events import LogEvents
from latent_stream.report.soft_sensor_plots import running_error
from latent_stream.report.subject import Subject
from latent_stream.score_log.episodes import Episode

DAY, NAME = 1440, "<b>$le_vel$</b>"
STEPS = {"steam": (slice(2000, 2004), 5), NAME: (slice(4000, 4300), -4)}
DEAD = slice(3000, 3200)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Three days of minutes with two steps and a dead tag. A second model judges the last day."""
    folder = tmp_path_factory.mktemp("plant")
    tags, quality = plant.readings(3, DAY)
    tags = tags.rename(columns={"level": NAME})
    for tag, (rows, size) in STEPS.items():
        tags.loc[tags.index[rows], tag] += size
    tags.loc[tags.index[DEAD], "flow"] = np.nan
    paths = [str(folder / f"{name}.zarr") for name in ("model", "plant", "log")]
    lab = save(quality[::60].to_xarray(), folder / "lab.zarr")
    for new, end in ((tags[: 2 * DAY], "2025-01-01T20"), (tags[2 * DAY :], "2025-01-01T23")):
        plant.append(new, folder / "plant.zarr", DAY)
        fit_store(
            paths[1],
            paths[0],
            x={"select": {"time": {"to": end}}},
            y={"store": save(quality.to_xarray(), folder / "all.zarr", mode="w")},
            model={"method": "pcr", "n_components": 2},
            limits={"confidence": 0.999, "consecutive": 4},
        )
        run_apply(*paths, y=lab, only_new=True)
    return paths[2]


@pytest.fixture(scope="module")
def plots(log):
    return figures(log)


def spans(shapes):
    return [(path.vertices[:, 0].min(), path.vertices[:, 0].max()) for path in shapes.get_paths()]


def test_the_chart_marks_each_event_at_its_time(log, plots):
    result = load(log)
    days, (t2, q, strip) = date2num(result.time.values), plots["control_chart"].axes
    episodes = [days[result.episode == number][[0, -1]] for number in (1, 2)]
    changes, faults, marked = strip.collections
    assert_allclose(spans(changes), [days[[2 * DAY] * 2]], rtol=1e-12)
    assert_allclose(spans(faults), [days[result.data_alarm][[0, -1]]], rtol=1e-12)
    for shapes in (marked, t2.collections[0], q.collections[0]):
        assert_allclose(spans(shapes), episodes, rtol=1e-12)
        assert shapes.get_linewidth()[0] >= 1  # four minutes are narrower than a pixel
    assert_allclose(episodes[0], days[[2000, 2003]], atol=2 / DAY, rtol=0)
    assert sorted(text.get_text() for text in strip.texts) == ["1", "2"]


def test_each_episode_has_a_plot_led_by_its_tag_and_its_sign(plots):
    leaders = [
        (ax.get_yticklabels()[0].get_text(), np.sign(ax.patches[0].get_width()))
        for ax in plots["contributions"].axes
    ]
    assert leaders == [(NAME.replace("$", r"\$"), -1), ("steam", 1)]


def test_the_running_error_is_that_of_the_last_30_lab_values(log, tune):
    tune(report_batch_cells=1000)
    result = load(log)
    errors = (result.predictions - result.observed).dropna("time").values
    recent = [errors[max(i - 29, 0) : i + 1] for i in range(len(errors))]
    (plot,) = running_error(Subject.of(log))
    _, rmse, bias, _ = plot.figure.axes[0].lines
    assert_allclose(rmse.get_ydata(), [np.sqrt(np.mean(own**2)) for own in recent])
    assert_allclose(bias.get_ydata(), [own.mean() for own in recent])
    assert_allclose(rmse.get_ydata()[-1], result.recent_rmse)


def test_the_page_begins_with_the_events_and_shows_names_as_text(log, tmp_path):
    write_report(log, tmp_path / "log.html")
    page = (tmp_path / "log.html").read_text()
    chart, episodes, faults = page.split("<section")[1:4]
    assert "T² and Q" in chart
    assert "&lt;b&gt;$le_vel$&lt;/b&gt;" in episodes
    assert "<b>" not in page
    assert all(text in faults for text in ("dead", "flow", "2025-01-03T02:00"))


def test_of_many_episodes_the_latest_and_the_largest_are_chosen():
    excess = [2, 9, 3, 8, 4, 1.5, 1.2]
    events = LogEvents(
        [
            Episode(i + 1, range(i, i + 1), "", "", "", "q", size, False, (), {})
            for i, size in enumerate(excess)
        ]
    )
    assert [episode.number for episode in events.chosen_episodes(4)] == [7, 6, 4, 2]
    assert "Of 7 episodes" in events.choice_note(4)
    assert len(events.chosen_episodes(7)) == 7
    assert not events.choice_note(7)


def test_samples_that_share_a_lab_value_count_as_one_in_the_running_error(tmp_path, tune):
    tags, quality = plant.readings(3)
    plant.append(tags, tmp_path / "plant.zarr")
    paths = [str(tmp_path / f"{name}.zarr") for name in ("model", "plant", "log")]
    y = {"store": save(quality.resample("h").mean().to_xarray(), tmp_path / "lab.zarr")}
    fit_store(*paths[1::-1], y=y | {"match": "hour"}, model={"method": "pcr", "n_components": 2})
    run_apply(*paths, y=y["store"])
    tune(report_batch_cells=200)  # 50 samples, so that a batch ends inside an hour
    result = load(paths[2])
    squares = ((result.predictions - result.observed).values.reshape(-1, 4) ** 2).mean(1)
    (plot,) = running_error(Subject.of(paths[2]))
    x, rmse = plot.figure.axes[0].lines[1].get_data()
    expected = [np.sqrt(squares[max(i - 29, 0) : i + 1].mean()) for i in range(len(squares))]
    assert_allclose(rmse[np.isin(x, result.time[3::4])], expected)
    assert_allclose(rmse[-1], result.recent_rmse)
