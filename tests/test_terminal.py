"""Control characters in names and cells are shown as text, through every outlet."""

import logging
import pickle
import shlex
import sys
import unicodedata
from pathlib import Path

import pytest
from fitting import save
from grids import command, grid  # noqa: F401

import latent_stream
from latent_stream.cli import main
from latent_stream.engine.progress import Meter
from latent_stream.errors import InputError
from latent_stream.importing.files import import_files
from latent_stream.storage.redaction import show_traceback
from latent_stream.terminal import printable

NAME = "é温\x1b[2J\x07\x7f\x9b\u202e\r\nforged"
SHOWN = r"é温\x1b[2J\x07\x7f\x9b\u202e\r\nforged"


@pytest.fixture
def run(command):  # noqa: F811
    def run(*words, **settings):
        status, out, err = command(*words, **settings)
        for line in (out + err).split("\n"):
            assert line.isprintable()
            assert not line.startswith("forged")
        return status, out + err

    return run


def test_exactly_the_controls_are_escaped():
    embeddings = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    for character in map(chr, range(0x10000)):
        is_control = (
            unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
            or unicodedata.bidirectional(character) in embeddings
            or character in "\N{ARABIC LETTER MARK}\N{LEFT-TO-RIGHT MARK}\N{RIGHT-TO-LEFT MARK}"
        )
        assert (printable(character) != character) == is_control
    assert printable(NAME) == printable(SHOWN) == SHOWN


def test_an_error_from_python(tmp_path):
    source = save(grid().drop_vars("time").rename(time=NAME), tmp_path / "in")
    with pytest.raises(InputError) as caught:
        latent_stream.fit({"x": {"store": source}})
    assert SHOWN in str(caught.value)
    assert SHOWN in str(pickle.loads(pickle.dumps(caught.value)))


def test_a_traceback_keeps_its_frames_and_shows_a_library_message_as_one_line():
    with pytest.raises(RuntimeError) as caught:
        raise RuntimeError(NAME) from OSError(NAME)
    lines = show_traceback(caught.value).split("\n")
    assert (lines[0], lines[-1]) == (f"OSError: {SHOWN}", f"RuntimeError: {SHOWN}")
    assert "    raise RuntimeError(NAME) from OSError(NAME)" in lines


def test_log_lines_from_python(tmp_path, caplog):
    caplog.set_level(logging.INFO, "latent_stream")
    (file := tmp_path / f"{NAME}.csv").write_text("a,b\n1,2\n3\n4,5\n")
    import_files(file, tmp_path / "out", ragged="skip")
    assert sum(SHOWN in message for message in caplog.messages) >= 2
    assert all(message.isprintable() for message in caplog.messages)


@pytest.mark.parametrize("flag", ["-q", "-v"])
def test_names_in_a_store_and_in_a_config(run, tmp_path, flag):
    save(grid().rename(NAME).rename(lat=f"y{NAME}"), tmp_path / "in")
    job = {"x__store": "in", "output__store": NAME, "model__n_components": 2}
    for words in (["fit"], ["fit"]):  # written, then up to date
        status, text = run(*words, flag, **job)
        assert (status, SHOWN in text) == (0, True)
    for words in (["info", NAME], ["report", NAME, "-o", f"{NAME}.html"]):
        assert run(*words, flag)[0] == 0
    for wrong in ({"x__variables": "other"}, {"x__select__depth": 1}, {f"x__{NAME}": 1}):
        status, text = run("plan", flag, **job, **wrong)
        assert status == 2
        assert SHOWN in text or "depth" in text


def test_an_import_and_the_command_that_it_suggests(run, tmp_path):
    rows = "".join(f"{n % 3}.5,{n * n}.5,{n % 5}.5\n" for n in range(12))
    (tmp_path / f"{NAME}.csv").write_text(f"Title\na\x1b[2J,b,y\x9b\u202e\n{rows}Bad \x1b[H,1,2\n")
    status, text = run("import", f"{NAME}.csv", "-o", "in", "--y", "y\x9b\u202e")
    assert (status, SHOWN in text) == (0, True)
    suggested = next(line for line in text.split("\n") if "latent-stream fit" in line)
    assert run(*shlex.split(suggested)[1:], model__n_components=1)[0] == 0


def test_a_surplus_argument(capsys):
    with pytest.raises(SystemExit):
        main(["info", "a", NAME])
    assert SHOWN in capsys.readouterr().err


def test_a_progress_bar(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "latent_stream")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    meter = Meter(NAME, 10)
    assert str(meter.bar).startswith(SHOWN)
    meter.close()


def test_every_module_logs_through_get_logger():
    root = Path(__file__).parents[1]
    files = [
        file for folder in ("latent_stream", "flows") for file in (root / folder).rglob("*.py")
    ]
    plain = [file.name for file in files if "getLogger(__name__)" in file.read_text("utf-8")]
    assert files
    assert not plain, "Use latent_stream.terminal.get_logger, which escapes control characters."
