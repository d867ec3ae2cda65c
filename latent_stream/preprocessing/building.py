"""The table of all steps, and the way from `preprocess` settings to a sequence of steps.

To add a step, write its file, give it a config class, and enter it in `STEPS`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from latent_stream import config
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.field import Field
from latent_stream.matrix.lead import at_valid_time
from latent_stream.preprocessing.climatology import Climatology
from latent_stream.preprocessing.detrend import Detrend
from latent_stream.preprocessing.fill import Fill
from latent_stream.preprocessing.logarithm import Logarithm
from latent_stream.preprocessing.msc import Msc
from latent_stream.preprocessing.savgol import Savgol
from latent_stream.preprocessing.snv import Snv
from latent_stream.preprocessing.spectral_baseline import SpectralBaseline
from latent_stream.preprocessing.steps import PREFIXES, Side, Step

STEPS: dict[str, type[Step]] = {
    step.kind: step
    for step in (Climatology, Detrend, Snv, Msc, Savgol, SpectralBaseline, Logarithm, Fill)
}


def build_steps(settings: config.Config, features: Columns, responses: Columns) -> tuple[Step, ...]:
    """X's unfitted steps, named "step1", "step2" and so on, and then Y's, from "y_step1"."""
    of_y = settings.y.preprocess if settings.y else []
    return (*_built(settings.x.preprocess, features, "x"), *_built(of_y, responses, "y"))


def _built(entries: Sequence[config.Step], columns: Columns, side: Side) -> Iterator[Step]:
    for number, entry in enumerate(entries, 1):
        name = f"{PREFIXES[side]}step{number}"
        if not isinstance(entry, config.Lag):  # inputs/lags.py has taken that one
            yield replace(STEPS[entry.step].from_config(entry, name, columns), side=side)


def step_times(steps: Sequence[Step], samples: Coordinates) -> dict[str, Field]:
    """The extras that a data matrix over these samples must carry for the steps."""
    sides = {"x": samples, "y": at_valid_time(samples)}
    found = {step.name: step.times(sides[step.side]) for step in steps}
    return {name: times for name, times in found.items() if times is not None}


def for_times(steps: Sequence[Step], times: Mapping[str, Field]) -> tuple[Step, ...]:
    """The steps adapted to the `step_times` of the training samples."""
    return tuple(step.for_times(times[step.name]) if step.name in times else step for step in steps)
