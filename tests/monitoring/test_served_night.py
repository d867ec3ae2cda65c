"""One night with a step fault and a dead tag, as a run that `serve` starts."""

import re

import numpy as np
from fitting import header, load
from plant import NOISE, readings
from prefect_server import COMMAND, Api, environment, eventually, free_port, running

from latent_stream.cli import main

JOB = """
x = { store = "export/*.csv", scale = "std" }
model = { n_components = 2 }
limits = { confidence = 0.99 }
output = { store = "model.zarr", scores = false }
apply = { input = "export/*.csv", output = "log.zarr" }
notify = { env = "PLANT_ALERTS" }
schedule = { cron = "0 3 29 2 *" }
"""
DAY = 96


def test_a_served_night_judges_tells_and_then_learns(tmp_path, alerts):
    (config := tmp_path / "plant.toml").write_text(JOB)
    (export := tmp_path / "export").mkdir()
    tags, _ = readings(21, DAY)
    tags[:-DAY].to_csv(export / "history.csv")
    assert main(["run", str(config), "-q"]) == 0
    judge = header(load(tmp_path / "model.zarr"))["model_id"]
    tags.loc["2025-01-21 06:00":"2025-01-21 11:45", "cooling"] = np.nan
    tags.loc["2025-01-21 18:00":, "pressure"] += 10 * NOISE
    tags[-DAY:].to_csv(export / "night.csv")

    (home := tmp_path / "home").mkdir()
    env = environment(
        home,
        PREFECT_SERVER_API_PORT=str(free_port()),
        PREFECT_SERVER_API_AUTH_STRING="me:mine",
        PREFECT_RUNNER_POLL_FREQUENCY="1",
    )
    with running([*COMMAND, "serve", str(config)], env, home / "serve.log") as process:
        found = eventually(
            lambda: re.search(r"UI: (\S+)", (home / "serve.log").read_text()), process
        )
        api = Api(f"{found[1]}/api", home, ("me", "mine"))
        (deployment,) = eventually(lambda: api.find("deployments"), process)
        run = api.send("POST", f"deployments/{deployment['id']}/create_flow_run", {}).json()

        def final_state():
            state = api.send("GET", f"flow_runs/{run['id']}").json()["state_type"]
            return state not in ("SCHEDULED", "PENDING", "RUNNING") and state

        assert eventually(final_state, process) == "COMPLETED"
        attention = {"event": {"name": ["latent-stream.attention.needed"]}}
        (event,) = eventually(lambda: api.find("events", filter=attention)["events"], process)

    episode, fault = (message["message"] for message in alerts.take())
    assert episode.startswith("Episode 1 since 2025-01-21T18")
    assert fault.startswith("Data alarm from 2025-01-21T06")
    assert event["payload"]["lines"][:2] == [episode, fault]
    night = load(tmp_path / "log.zarr").isel(sample=slice(-DAY, None))
    assert set(night.model_id.values) == {judge}
    assert night.episode[-24:].all()
    assert header(load(tmp_path / "model.zarr"))["n_left_out_samples"] >= 48
    stored = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(secret in content for content in stored for secret in (b"hunter2", b"s3cret"))
