"""Run configs on their cron schedules."""

from __future__ import annotations

import asyncio
import os
import zoneinfo
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING

from prefect.schedules import Schedule as PrefectSchedule
from prefect.settings import get_current_settings

from latent_stream.config import Schedule
from latent_stream.config_file import load_config
from latent_stream.engine.heap import HEAP_ENVIRONMENT
from latent_stream.errors import InputError
from latent_stream.flows import access
from latent_stream.flows.logs import kept_from_root_logger
from latent_stream.flows.privacy import conceal
from latent_stream.flows.schedule_runner import run_until_stopped
from latent_stream.flows.server import Server, prefect_server
from latent_stream.monitoring.notify import Recipients
from latent_stream.storage.location import Location
from latent_stream.terminal import get_logger, print_lines

if TYPE_CHECKING:
    from prefect.deployments.runner import RunnerDeployment

log = get_logger(__name__)

_BARRED_FROM_NAMES = "%&<>"
"""Prefect does not allow these characters in the name of a deployment."""


@dataclass(frozen=True)
class _Job:
    """A config file that has been checked for serving."""

    path: Path
    schedule: PrefectSchedule
    next_run: datetime
    outputs: tuple[Location, ...]

    @property
    def name(self) -> str:
        return self.path.stem


def serve_configs(paths: Sequence[str], overrides: Sequence[str] = ()) -> None:
    """Serve one deployment of the scheduled flow per config, until Ctrl-C or SIGTERM."""
    jobs = [_read_job(Path(os.path.abspath(path)), overrides) for path in paths]
    _refuse_clashes(jobs)
    concealed = [conceal(text) for text in overrides]
    with prefect_server(temporary=False) as server, kept_from_root_logger():
        deployments = [_deployment(job, concealed) for job in jobs]
        server.wait()
        for deployment in deployments:
            _refuse_takeover(deployment)
        server.stop.interrupts = False  # from here on, the schedules must be paused before the end
        _greet(jobs, server)
        os.environ.update(HEAP_ENVIRONMENT)  # for the process that Prefect starts for each run
        run_until_stopped(deployments, server.stop)


def _greet(jobs: Sequence[_Job], server: Server) -> None:
    for job in jobs:
        print_lines(f"Serving {job.name}: '{job.schedule.cron}', next at {job.next_run}")
    print(f"Prefect's UI: {get_current_settings().ui_url}")
    if server.login_file:
        print(
            f"Log in as {access.USER}: paste the whole line ({access.USER}:PASSWORD) "
            f"from {server.login_file}"
        )
    print("Ctrl-C stops it.", flush=True)


def _read_job(path: Path, overrides: Sequence[str]) -> _Job:
    config = load_config(path, overrides)
    if config.schedule is None:
        raise InputError(f'{path} has no [schedule]. Add one, with a line like cron = "0 3 * * *".')
    if config.x.store is None or config.output.store is None:
        raise InputError(
            f"{path} must name its input and its result: set x.store and output.store."
        )
    if config.notify:
        Recipients(config.notify)  # refuses a variable that is not set, before the first night
    if set(path.stem) & set(_BARRED_FROM_NAMES):
        raise InputError(
            f"{path} names its deployment, so rename it without any of {_BARRED_FROM_NAMES}."
        )
    stores = [config.output.store, *([config.apply.output] if config.apply else [])]
    outputs = tuple(Location.parse(store).resolve() for store in stores)
    return _Job(path, *_checked_schedule(path, config.schedule), outputs)


def _checked_schedule(path: Path, given: Schedule) -> tuple[PrefectSchedule, datetime]:
    """Prefect's form of the schedule, and its next run time as the server will compute it."""
    from prefect.server.schemas.schedules import CronSchedule

    if given.timezone not in zoneinfo.available_timezones():
        raise InputError(
            f"{path}: schedule.timezone = {given.timezone!r} is unknown. "
            "Give an IANA name, such as UTC or Europe/Oslo."
        )
    now = datetime.now(zoneinfo.ZoneInfo(given.timezone))
    try:
        schedule = PrefectSchedule(cron=given.cron, timezone=given.timezone, active=True)
        cron = CronSchedule(cron=given.cron, timezone=given.timezone)
        (next_run,) = asyncio.run(cron.get_dates(n=1, start=now))
        return schedule, next_run
    except ValueError:
        raise InputError(
            f"{path}: schedule.cron = {given.cron!r} is not valid, or never fires. Give the "
            'minute, hour, day, month and weekday, such as "0 3 * * *" for 03:00 every day.'
        ) from None


def _refuse_clashes(jobs: Sequence[_Job]) -> None:
    """Refuse two configs with one name, and an output that is or lies inside another."""
    for first, second in permutations(jobs, 2):
        if first.name == second.name:
            raise InputError(
                f"{first.path} and {second.path} would both be the deployment '{first.name}'. "
                "Rename one of the files."
            )
    written = [(job.path, output) for job in jobs for output in job.outputs]
    for (path, output), (other_path, other) in permutations(written, 2):
        if f"{other}/".startswith(f"{output}/"):
            raise InputError(
                f"The output {output} of {path} clashes with the output {other} of {other_path}. "
                "Give each a store of its own."
            )


def _deployment(job: _Job, overrides: list[str]) -> RunnerDeployment:
    from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
    from prefect.deployments.runner import RunnerDeployment
    from prefect.types.entrypoint import EntrypointType

    from latent_stream.flows.jobs import scheduled_flow

    return RunnerDeployment.from_flow(
        scheduled_flow,
        name=job.name,
        schedule=job.schedule,
        paused=False,
        parameters={"config": str(job.path), "overrides": overrides},
        concurrency_limit=ConcurrencyLimitConfig(
            limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
        ),
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _refuse_takeover(deployment: RunnerDeployment) -> None:
    """Refuse a name that another config is scheduled under, since Prefect would replace that."""
    from prefect.client.orchestration import get_client
    from prefect.exceptions import ObjectNotFound

    with get_client(sync_client=True) as client:
        try:
            known = client.read_deployment_by_name(deployment.full_name)
        except ObjectNotFound:
            return
    ours, theirs = deployment.parameters["config"], known.parameters.get("config")
    if theirs != ours and not known.paused and any(s.active for s in known.schedules):
        raise InputError(
            f"The deployment '{deployment.name}' is already scheduled for {theirs}. "
            f"Rename {ours}, or pause or delete that deployment in Prefect."
        )
