"""The page: offline, small, safe with users' text, and careful where it is written."""

import base64
import io
from html.parser import HTMLParser

import matplotlib
import matplotlib.image
import numpy as np
import pytest
import xarray as xr
from fitting import fit, planted, save
from matplotlib.figure import Figure
from matplotlib.text import Text

from latent_stream.cli import main
from latent_stream.config_file import load_config
from latent_stream.errors import InputError
from latent_stream.jobs.fit import run_fit
from latent_stream.report import figures, write_report
from latent_stream.tuning import tuned

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    @property
    def images(self):
        sources = (link.partition(",")[2] for link in self.links if link.startswith("data:"))
        return [base64.b64decode(source) for source in sources]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A folder with an input, and a small model of it."""
    folder, values = tmp_path_factory.mktemp("report"), planted(30, 5)
    values[:, 2] = np.nan
    source = save(values, folder / "x.zarr")
    output = {"store": str(folder / "model.zarr"), "scores": False}
    run_fit(load_config({"x": {"store": source}, "model": {"n_components": 1}, "output": output}))
    return folder


def test_the_command_writes_one_offline_page(stored, tmp_path):
    output = tmp_path / "new" / "page.html"
    assert main(["report", str(stored / "model.zarr"), "-o", str(output)]) == 0
    made = Page(output)
    assert all(link.startswith(("data:image/png", "#")) for link in made.links)
    assert not made.tags & {"script", "link", "iframe"}
    assert len(made.images) == 2
    assert all(matplotlib.image.imread(io.BytesIO(image)).std() > 0.05 for image in made.images)
    for fact in ("Masked features1", "model.n_components1", "output.scores is false", "x.zarr"):
        assert fact in made.text
    assert list(output.parent.iterdir()) == [output]


def test_matplotlib_is_left_as_it_was(stored):
    before = dict.copy(matplotlib.rcParams)
    made = figures(stored / "model.zarr")
    assert dict.copy(matplotlib.rcParams) == before
    assert all(figure.canvas.manager is None for figure in made.values())


def test_users_text_stays_text(tmp_path):
    odd = [
        "<script>alert(1)</script>",
        r"$\frac$ cost",
        r"a\$b$ {{ 7*7 }}",
        "温度\n\x00" + "x" * 999,
    ]
    values = planted(60, 4, rank=1)
    values[7, 0] += 40
    coords = {"sample": [f'"><img src=x{i}> $^$' for i in range(60)], "<b>$_$": odd}
    x = xr.DataArray(values, coords, name="<i>", attrs={"units": "$^^$</td>", "long_name": odd[0]})
    y = xr.DataArray(values[:, 1], {"sample": x["sample"]}, name="$_$", attrs={"units": "<u>$"})
    result = fit(x, y, method="pls", n_components=1)
    write_report(result, tmp_path / "page.html")
    made = Page(tmp_path / "page.html")
    assert not made.tags & {"script", "b", "i", "u"}
    assert all(link.startswith(("data:", "#")) for link in made.links)
    assert odd[0] in made.text
    assert '"><img src=x7> $^$' in made.text
    texts = figures(result)["loadings"].findobj(Text)
    drawn = dict(text._preprocess_math(text.get_text()) for text in texts)
    assert drawn[odd[1]] is drawn[odd[2]] is False


def test_plots_that_compress_badly_keep_to_the_allowance(tmp_path):
    noise = np.random.default_rng(0).standard_normal((4, 150, 150))
    result = fit(xr.DataArray(noise, dims=("time", "y", "x"), name="v"), n_components=1)
    result = result.drop_vars(["scores", "t2", "alarm"])
    with tuned(report_image_bytes=80_000):
        write_report(result, tmp_path / "page.html")
    images = Page(tmp_path / "page.html").images
    assert images[-1][8:12] == b"WEBP"
    assert sum(map(len, images)) <= 80_000


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("model.zarr", "not an HTML page"),
        ("x.zarr/zarr.json", "not an HTML page"),
        ("data.nc", "not an HTML page"),
        ("data.nc/page.html", "below the file"),
        ("x.zarr/page.html", "inside the store"),
        ("model.zarr/new/page.html", "inside the store"),
        ("link/page.html", "inside the store"),
    ],
)
def test_never_written_over_or_into_data(stored, output, cause):
    (stored / "data.nc").write_text("mine")
    if not (stored / "link").exists():
        (stored / "link").symlink_to(stored / "x.zarr" / "x")
    before = {path: path.stat().st_mtime_ns for path in stored.rglob("*")}
    with pytest.raises(InputError, match=cause):
        write_report(stored / "model.zarr", stored / output)
    assert {path: path.stat().st_mtime_ns for path in stored.rglob("*")} == before


def test_a_failure_keeps_the_earlier_page(stored, tmp_path, monkeypatch):
    output = tmp_path / "page.html"
    output.write_text("earlier")
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_report(stored / "model.zarr", output)
    assert output.read_text() == "earlier"


def test_what_is_no_result_is_refused(stored, tmp_path):
    for wrong in (stored / "x.zarr", xr.Dataset({"x": ("sample", [1.0])})):
        with pytest.raises(InputError, match="result"):
            write_report(wrong, tmp_path / "page.html")
    assert not list(tmp_path.iterdir())


def winters():
    """Forty winters of a field, with one extreme of its leading pattern in January 1998."""
    scores = np.random.default_rng(0).normal(size=40)
    scores[27] = 6
    values = np.outer(scores, np.arange(1, 7)) + 0.1 * planted(40, 6, rank=1)
    time = np.arange("1971-01", "2011-01", 12, "M8[M]").astype("M8[s]")
    coords = {"time": time, "lat": [-5.0, 5], "lon": [200.0, 220, 240]}
    return xr.DataArray(values.reshape(40, 2, 3), coords, name="sst")


def test_an_index_is_standardised_and_its_peak_is_dated():
    result = fit(winters(), n_components=1)
    ax, scores = figures(result)["indices"].axes[0], result.scores.values[:, 0]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), scores / scores.std(ddof=1))
    assert ax.texts[0].get_text() == "1998-01"


@pytest.mark.parametrize(
    ("settings", "options", "has_alarms"),
    [
        ([], [], False),
        ([], ["--alarms"], True),
        (["schedule.cron='0 2 * * *'"], [], True),
        (["limits.confidence=0.99"], ["--no-alarms"], False),
    ],
)
def test_an_index_has_no_alarms_and_monitoring_keeps_them(tmp_path, settings, options, has_alarms):
    job = {"x": {"store": save(winters(), tmp_path / "x.zarr")}, "model": {"n_components": 1}}
    model = run_fit(load_config(job | {"output": {"store": str(tmp_path / "m.zarr")}}, settings))
    assert model.n_alarms
    assert main(["report", model.output.url, "-o", str(tmp_path / "page.html"), *options]) == 0
    text = Page(tmp_path / "page.html").text
    assert ("Every alarm" in text, "Indices" in text) == (has_alarms, not has_alarms)
