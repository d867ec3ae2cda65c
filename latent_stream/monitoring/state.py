"""What monitoring remembers between runs, in the folder `MODEL.monitor` beside the model."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from latent_stream.errors import InputError
from latent_stream.storage.faults import writing
from latent_stream.storage.location import Location
from latent_stream.storage.publish import hold_lock
from latent_stream.storage.work_folder import WorkFolder


class Message(BaseModel):
    title: str
    body: str
    sent_to: list[int] = []
    """The positions, among the URLs, of those that have got it."""


class Period(BaseModel):
    """The labels of a first and a last sample."""

    first: str | int | float
    last: str | int | float


class Accepted(Period):
    """The samples that a person has declared normal. None before them trains any more."""

    last_episode: int
    """The highest number that an episode had then."""
    data_faults: list[int]
    """The numbers of the data faults that were accepted too."""


class Reported(BaseModel):
    """What was said of an episode or a drift that goes on."""

    cause: str
    excess: float

    def is_overtaken_by(self, now: Reported) -> bool:
        """Whether a second fault has joined it. Growth alone may be the first fault's, and two
        causes of similar size take turns by chance, so it takes both."""
        return now.cause != self.cause and now.excess >= 2 * self.excess


class Reference(BaseModel):
    """The model from which drift is measured. `reference.npz` holds its numbers."""

    model_id: str
    created: str
    settings: str
    """A hash of the settings and the features, without which two models cannot be compared."""
    drift: Reported | None = None


class State(BaseModel):
    """The contents of `state.json`. A later release may add fields, each with a default."""

    n_episodes: int = 0
    n_data_faults: int = 0
    """The highest numbers of the log's events that have been reported."""
    open_episodes: dict[int, Reported] = {}
    unprinted: list[str] = []
    """The events that were found by runs that did not finish."""
    arrivals: list[float] = []
    """The times, in seconds since 1970, of the latest runs that found new samples."""
    is_stale_reported: bool = False
    outbox: list[Message] = []
    """The messages that some URL has not got yet."""
    accepted: Accepted | None = None
    accepted_earlier: list[Accepted] = []
    """What `accept --undo` goes back to, with the latest last."""
    rejected: list[Period] = []
    """The samples that were judged while an acceptance held that has since been undone."""
    reference: Reference | None = None
    n_unfinished_runs: int = 0
    """The runs in a row that began and did not end, this one included."""


@dataclass
class Monitor:
    """The folder, while this run holds its lock."""

    folder: Location
    state: State
    is_new: bool
    """Whether no earlier run has left a state."""

    @property
    def reference_file(self) -> Location:
        return self.folder / "reference.npz"

    @property
    def imports(self) -> Location:
        return self.folder / "imports"

    def save(self) -> None:
        with writing(self.folder):
            (self.folder / "state.json").write_bytes(self.state.model_dump_json(indent=1).encode())


@contextmanager
def monitor_of(model: Location) -> Iterator[Monitor]:
    """Lock the model's folder, so that two runs never report one event, and read its state."""
    folder = model.sibling(f"{model.name}.monitor")
    with hold_lock(WorkFolder.beside(folder), uuid.uuid4().hex[:12]):
        file = folder / "state.json"
        is_new = not file.exists()
        try:
            state = State() if is_new else State.model_validate_json(file.read_bytes())
        except ValidationError:
            raise InputError(
                f"{file} is damaged. Restore it from a copy, or delete it: `run` then forgets its "
                "unsent messages, its reference model and what was accepted as normal."
            ) from None
        yield Monitor(folder, state, is_new)
