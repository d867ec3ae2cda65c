"""The three flows. Their parameters are plain values, so a deployment can store them."""

from collections.abc import Callable
from typing import Any, TypeVar

from prefect import flow
from prefect.logging import get_run_logger

from latent_stream.config import Compute, Config
from latent_stream.config_file import check_config, load_config
from latent_stream.flows.artifacts import show_events
from latent_stream.flows.logs import forwarding_logs
from latent_stream.flows.privacy import RunError, reveal, stand_in
from latent_stream.flows.stages import TaskRunner
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.fit import run_fit
from latent_stream.jobs.running import Outcome
from latent_stream.monitoring.run import run_monitoring
from latent_stream.storage.faults import is_transient
from latent_stream.storage.redaction import show_traceback
from latent_stream.version import VERSION

T = TypeVar("T")


@flow(name="latent-stream-fit", version=VERSION, persist_result=False)
def fit_flow(
    config: str | None = None, overrides: list[str] | None = None, full: bool = False
) -> Outcome:
    """Fit the model that a config file describes.

    Args:
        config: Path of the TOML file.
        overrides: Settings such as `model.n_components=5`.
        full: Ignore saved progress.
    """
    return _in_run(lambda: _fit(_load(config, overrides), full))


@flow(name="latent-stream-apply", version=VERSION, persist_result=False)
def apply_flow(
    model: str,
    input: str | list[str],
    output: str,
    y: str | list[str] | None = None,
    compute: dict[str, Any] | None = None,
    full: bool = False,
    baseline: str = "training",
) -> Outcome:
    """Score the samples of the input, and add them to the log in the output.

    Args:
        model: The result store of a fit.
        input: The store to score, or a list of files and globs.
        output: Where its scores, predictions and alarms go.
        y: The true responses, for test-set errors.
        compute: Keys of the config's `[compute]` section.
        full: Start the output afresh.
        baseline: `own` takes the climatology and trend from the input.
    """

    def apply() -> Outcome:
        values = {k: reveal(v) if isinstance(v, str) else v for k, v in (compute or {}).items()}
        resources = check_config({"compute": values}).compute
        stores = reveal(model), reveal(input), reveal(output)
        return _apply(stores, y and reveal(y), resources, full, baseline)

    return _in_run(apply)


@flow(name="latent-stream-scheduled", version=VERSION, persist_result=False)
def scheduled_flow(
    config: str, overrides: list[str] | None = None, full: bool = False
) -> list[Outcome]:
    """Judge the new samples of the config's `[apply]` input, report, and then refit.

    Args:
        config: Path of the TOML file, which each run reads afresh.
        overrides: Settings such as `model.n_components=5`.
        full: Refit without saved progress. The log stays.
    """

    def monitor() -> list[Outcome]:
        outcome = run_monitoring(
            _load(config, overrides), full=full, launch=lambda name, job: TaskRunner(name).run(job)
        )
        show_events(outcome)
        return [outcome.model, *filter(None, [outcome.log])]

    return _in_run(monitor)


def _in_run(action: Callable[[], T]) -> T:
    """Call `action` with its log lines shown in the run, and its errors freed of credentials."""
    try:
        with forwarding_logs():
            return action()
    except Exception as error:
        safe = stand_in(error)
        if isinstance(safe, RunError) and not (isinstance(error, OSError) or is_transient(error)):
            get_run_logger().error("%s", show_traceback(error))
    raise safe


def _load(config: str | None, overrides: list[str] | None) -> Config:
    return load_config(config and reveal(config), [reveal(text) for text in overrides or ()])


def _fit(config: Config, full: bool) -> Outcome:
    return TaskRunner("fit").run(lambda runner: run_fit(config, full=full, runner=runner))


def _apply(
    stores: tuple[str, str | list[str], str],
    y: str | list[str] | None,
    compute: Compute,
    full: bool,
    baseline: str,
) -> Outcome:
    return TaskRunner("apply").run(
        lambda runner: run_apply(
            *stores, y=y, compute=compute, full=full, baseline=baseline, runner=runner
        )
    )
