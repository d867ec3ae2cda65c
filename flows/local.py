"""Run one flow for a command with `--prefect`, on the configured server or a temporary one."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from latent_stream.config import Compute
from latent_stream.config_file import load_config
from latent_stream.flows.privacy import conceal, original
from latent_stream.flows.server import prefect_server

if TYPE_CHECKING:
    from latent_stream.jobs.running import Outcome


def fit_as_flow(
    config: str | os.PathLike[str] | None, overrides: Sequence[str] = (), *, full: bool = False
) -> Outcome:
    """What `run_fit` does, as a flow run."""
    # The config is checked first: a mistyped key might hold a secret, which Prefect would store.
    load_config(config, overrides)
    path = None if config is None else os.path.abspath(config)
    return _run("fit_flow", config=path, overrides=[conceal(text) for text in overrides], full=full)


def apply_as_flow(
    model: str,
    source: str | list[str],
    output: str,
    *,
    y: str | list[str] | None = None,
    compute: Compute | None = None,
    full: bool = False,
    baseline: str = "training",
) -> Outcome:
    """What `run_apply` does, as a flow run."""
    values = (compute or Compute()).model_dump(mode="json", exclude_none=True)
    return _run(
        "apply_flow",
        model=conceal(model),
        input=conceal(source),
        output=conceal(output),
        y=y and conceal(y),
        compute={k: conceal(v) if isinstance(v, str) else v for k, v in values.items()},
        full=full,
        baseline=baseline,
    )


def _run(name: str, **parameters: Any) -> Outcome:
    """Run the flow of this name. If it fails, raise the job's own error and not its stand-in."""
    with prefect_server(temporary=True) as server:
        from latent_stream.flows import jobs  # this takes seconds, in which the server starts

        _quieten_prefect()
        server.wait()
        try:
            return getattr(jobs, name)(**parameters)
        except Exception as error:
            failure = original(error)
        raise failure


def _quieten_prefect() -> None:
    """Keep Prefect's log lines off the console. They are still stored with the run."""
    from prefect.logging.handlers import PrefectConsoleHandler

    root = logging.getLogger()
    for handler in [h for h in root.handlers if isinstance(h, PrefectConsoleHandler)]:
        root.removeHandler(handler)
