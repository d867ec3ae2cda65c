"""A full disk, a file system without locks and bad credentials each get one clear message."""

import errno
import itertools
import os
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
import pytest
from fitting import save
from grids import command, grid  # noqa: F401

from latent_stream.importing.files import import_files
from latent_stream.io.tables.parsing import parquet

FIT = ["fit", "--set=x.store=in", "--set=model.n_components=2"]
COMMANDS = {
    "fit": lambda out: [*FIT, "--full", f"--set=output.store={out}"],
    "apply": lambda out: ["apply", "model", "in", out, "--full"],
    "reconstruct": lambda out: ["reconstruct", "model", out],
    "report": lambda out: ["report", "model", "-o", out],
    "import": lambda out: ["import", "in.csv", "-o", out],
}


@pytest.fixture
def run(command, tmp_path):  # noqa: F811
    save(grid(), tmp_path / "in")
    (tmp_path / "in.csv").write_text("a,b\n1,2\n3,5\n")
    assert command(*COMMANDS["fit"]("model"))[0] == 0
    return command


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def contents(path):
    return {file: file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()}


@pytest.mark.parametrize(
    ("name", "code"), list(zip(COMMANDS, itertools.cycle([errno.ENOSPC, errno.EDQUOT])))
)
def test_a_full_disk_names_the_output_and_spares_the_last_one(
    run, tmp_path, monkeypatch, name, code
):
    words = COMMANDS[name]("out.html")
    assert run(*words)[0] == 0
    before = contents(tmp_path / "out.html")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing(code))  # the last step in writing any file
        status, _, err = run(*words, *(["--n-components=1"] if name == "reconstruct" else []))
    assert status == 1
    assert f"error: There is no room to write {tmp_path / 'out.html'} ({os.strerror(code)})" in err
    assert "Traceback" not in err
    assert contents(tmp_path / "out.html") == before
    assert run(*words)[0] == 0


def test_a_full_disk_in_the_demo(command, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(os, "replace", failing(errno.ENOSPC))
    status, _, err = command("demo", "demo")
    assert status == 1
    assert f"no room to write {tmp_path / 'demo' / 'sst.zarr'}" in err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_not_blamed_on_a_parquet_file(tmp_path, monkeypatch):
    table = pd.DataFrame(np.ones((300, parquet.SLAB_COLUMNS + 1))).add_prefix("c")
    table.to_parquet(tmp_path / "in.parquet")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(OSError, match=f"no room to write {tmp_path / 'out'}") as caught:
        import_files(tmp_path / "in.parquet", tmp_path / "out", block_bytes=1)
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
def test_a_file_system_without_locks(run, tmp_path, monkeypatch, code):
    before = contents(tmp_path / "model")
    monkeypatch.setattr("fcntl.flock", failing(code))
    status, _, err = run(*COMMANDS["fit"]("model"))
    assert status == 1
    assert err.startswith(f"error: Cannot lock {tmp_path}")
    assert os.strerror(code) in err
    assert contents(tmp_path / "model") == before


def test_publishing_is_imported_without_fcntl():
    code = "import sys; sys.modules['fcntl'] = None; import filelock, latent_stream.storage.publish"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture(params=["none", "half", "profile", "wrong"])
def bad_credentials(request, s3_url, monkeypatch):
    from moto.core import enable_iam_authentication
    from s3fs import S3FileSystem

    if request.param != "wrong":
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    if request.param in ("none", "profile"):
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    if request.param == "profile":
        monkeypatch.setenv("AWS_PROFILE", "absent")
    S3FileSystem.clear_instance_cache()
    with enable_iam_authentication():  # the server then knows no key
        yield
    S3FileSystem.clear_instance_cache()


@pytest.mark.usefixtures("bad_credentials")
def test_bad_credentials(run, s3_url):
    url = f"{s3_url}/store"
    reading = [
        ["plan", f"--set=x.store={url}"],
        ["apply", "model", url, "out"],
        ["info", url],
        ["import", url, "-o", "out"],
    ]
    for words in (*reading, *(make(url) for make in COMMANDS.values())):
        status, _, err = run(*words)
        assert status == 2, err
        assert f"error: Access to {url} is denied" in err
        assert "AWS_ACCESS_KEY_ID" in err
        assert "Traceback" not in err
