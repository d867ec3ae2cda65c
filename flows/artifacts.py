"""What a run shows in Prefect: progress, a summary, its alarms, and an event for automations."""

from __future__ import annotations

import re
from uuid import UUID

from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.events import emit_event

from latent_stream.flows import markdown
from latent_stream.jobs.running import Outcome
from latent_stream.model.alarms import worst_alarms
from latent_stream.model.opening import open_result
from latent_stream.model.summary import component_table, headline, summarise
from latent_stream.monitoring.run import RunOutcome
from latent_stream.storage.location import Location
from latent_stream.storage.redaction import redact
from latent_stream.storage.result_files import holds_result
from latent_stream.storage.state import digest
from latent_stream.terminal import get_logger

log = get_logger(__name__)

ALARM_EVENT = "latent-stream.alarms.raised"
ATTENTION_EVENT = "latent-stream.attention.needed"
_SHOWN_ROWS = 20


class ProgressBar:
    """One progress artifact, which follows the current pass of a job."""

    def __init__(self, job: str) -> None:
        self.job, self.has_failed = job, False
        self.id = create_progress_artifact(0.0, description=f"{job}: starting")

    def show(self, name: str, fraction: float) -> None:
        if self.has_failed or not isinstance(self.id, UUID):
            return
        text = f"{self.job}: {name}, {fraction:.0%}"  # the UI shows only the description
        try:
            update_progress_artifact(self.id, 100 * fraction, description=text)
        except Exception as error:  # an unreachable server must not stop or slow a long pass
            self.has_failed = True
            log.warning("Prefect no longer shows this job's progress: %s", redact(str(error)))


def output_key(output: Location) -> str:
    """A key for the output that is equal in every run, in the characters that Prefect allows."""
    words = re.findall("[a-z0-9]+", output.name.lower().removesuffix(".zarr")[:60])
    return "-".join([*words, digest(str(output))[:6]])


def announce_alarms(outcome: Outcome) -> None:
    """Emit the alarm event, if this run raised any."""
    if not outcome.n_alarms:
        return
    emit_event(
        ALARM_EVENT,
        resource=_resource(outcome),
        payload={
            "output": str(outcome.output),
            "n_alarms": outcome.n_alarms,
            "n_samples": outcome.header.get("n_new_samples", outcome.header["n_samples"]),
        },
    )


def show_events(outcome: RunOutcome) -> None:
    """Log what a scheduled run has to say. If it needs attention, emit that as an event too."""
    for line in outcome.lines:
        (log.warning if outcome.needs_attention else log.info)("%s", line)
    if outcome.needs_attention and outcome.log:
        text = markdown.block(outcome.lines)
        create_markdown_artifact(text, f"{output_key(outcome.log.output)}-events", "Events")
        payload = {"output": str(outcome.log.output), "lines": outcome.lines}
        emit_event(ATTENTION_EVENT, resource=_resource(outcome.log), payload=payload)


def _resource(outcome: Outcome) -> dict[str, str]:
    return {
        "prefect.resource.id": f"latent-stream.output.{output_key(outcome.output)}",
        "prefect.resource.name": outcome.output.name,
        "latent-stream.kind": outcome.header["kind"],
    }


def show_result(outcome: Outcome) -> None:
    """Create the summary artifact, and the one for alarms if this run raised any."""
    key, place = output_key(outcome.output), markdown.code(str(outcome.output))
    parts = [
        f"Wrote {place}." if outcome.changed else f"Nothing has changed: {place} is up to date.",
        markdown.block(headline(outcome.header)),
    ]
    result = open_result(outcome.output) if holds_result(outcome.output) else None
    if result is not None:
        parts.append(markdown.table(component_table(summarise(result))[:_SHOWN_ROWS]))
    create_markdown_artifact("\n\n".join(parts), f"{key}-summary", "Summary")
    if outcome.n_alarms and result is not None:
        worst = worst_alarms(result, _SHOWN_ROWS, outcome.first_new)
        text = f"**{outcome.n_alarms:,} alarm(s)** in {place}. Furthest over a limit:"
        create_markdown_artifact(
            f"{text}\n\n{markdown.table(worst)}", f"{key}-alarms", f"{outcome.n_alarms:,} alarm(s)"
        )
