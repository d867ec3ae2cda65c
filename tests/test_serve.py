"""What `serve` refuses, and the servers that commands start for themselves."""

import os
import re
import signal
import subprocess

import httpx
import psutil
import pytest
from jobs import load, planted, save
from prefect_server import COMMAND, PATIENCE, Api, environment, eventually, free_port, running

from latent_stream.cli import main

JOB = 'x.store = "x.zarr"\nmodel.n_components = 2\noutput.store = "model.zarr"\n'
DAILY = JOB + 'schedule.cron = "0 3 * * *"\n'


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": JOB}, r"has no \[schedule\]"),
        ({"a": JOB + 'schedule.cron = "nightly"'}, "'nightly' is not valid"),
        ({"a": JOB + 'schedule.cron = "0 3 30 2 *"'}, "never fires"),
        ({"a": DAILY + 'schedule.timezone = "Oslo"'}, "'Oslo' is unknown"),
        ({"a": 'schedule.cron = "0 3 * * *"'}, "set x.store"),
        ({"R&D": DAILY}, "rename it"),
        ({"one/a": DAILY, "two/a": DAILY}, "both be the deployment 'a'"),
        ({"a": DAILY, "b": DAILY}, "clashes"),
        ({"a": DAILY + 'apply = { input = "i", output = "model.zarr/in" }'}, "clashes"),
    ],
)
def test_serve_refuses_up_front(tmp_path, capsys, monkeypatch, files, message):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    monkeypatch.setattr("latent_stream.flows.serving.prefect_server", None)
    paths = [tmp_path / f"{name}.toml" for name in files]
    for path, text in zip(paths, files.values(), strict=True):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    assert main(["serve", *map(str, paths)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


def run(arguments, env):
    return subprocess.run(
        [*COMMAND, *arguments], env=env, capture_output=True, text=True, timeout=PATIENCE
    )


def test_a_configured_server_that_is_away_is_one_message(tmp_path):
    (tmp_path / "job.toml").write_text(JOB)
    url = f"http://127.0.0.1:{free_port()}/api"
    env = environment(tmp_path, PREFECT_API_URL=url, PREFECT_CLIENT_MAX_RETRIES="0")
    done = run(["fit", str(tmp_path / "job.toml"), "--prefect"], env)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert f"{url} does not answer" in line


def test_history_outlives_a_temporary_server_and_serve_leaves_no_process(tmp_path):
    save(planted(100, 6), tmp_path / "x.zarr")
    (config := tmp_path / "job.toml").write_text(DAILY)
    env = environment(tmp_path / "home", PREFECT_SERVER_API_PORT=str(free_port()))
    done = run(["fit", str(config), "--prefect", "-q"], env)
    assert (done.returncode, done.stderr) == (0, "")
    assert load(tmp_path / "model.zarr").scores.shape == (100, 2)

    log = tmp_path / "serve.log"
    with running([*COMMAND, "serve", str(config)], env, log) as process:
        address = eventually(lambda: re.search(r"UI: (\S+)\n", log.read_text()), process)[1]
        assert address == f"http://127.0.0.1:{env['PREFECT_SERVER_API_PORT']}"
        api = Api(f"{address}/api", None)
        fitted = api.last_run()
        assert fitted["state_type"] == "COMPLETED"
        assert [t["state_type"] for t in api.of_run("task_runs", fitted)] == ["COMPLETED"] * 6
        assert "Finished in state" in api.of_run("logs", fitted)[-1]["message"]
        assert len(api.alarm_events(fitted)) == 1

        eventually(lambda: [d for d in api.find("deployments") if d["status"] == "READY"], process)
        with httpx.Client(base_url=address, trust_env=False, timeout=120) as client:
            assert "<html" in client.get("/").text
            foreign = client.get("/api/health", headers={"Origin": "http://example.invalid"})
            assert "access-control-allow-origin" not in foreign.headers
            assert client.get("/api/health", headers={"Host": "example.invalid"}).is_client_error
        (server,) = [c for c in psutil.Process(process.pid).children() if "full" in c.cmdline()]
        assert server.environ()["PREFECT_SERVER_ANALYTICS_ENABLED"] == "false"
        assert server.environ()["DO_NOT_TRACK"] == "1"
        os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
        assert process.wait(PATIENCE) == 0
    assert not server.is_running()
    assert "Traceback" not in log.read_text()


def test_the_server_ends_with_a_killed_command(tmp_path):
    (config := tmp_path / "job.toml").write_text(DAILY)
    with running([*COMMAND, "serve", str(config)], environment(tmp_path), tmp_path / "log") as cli:

        def servers():
            return [c for c in psutil.Process(cli.pid).children() if "full" in c.cmdline()]

        (server,) = eventually(servers, cli)
        cli.kill()

    def ended():
        try:
            return server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert eventually(ended)
