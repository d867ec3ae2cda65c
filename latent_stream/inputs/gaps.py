"""What a fit does about scattered gaps: it fills them, skips them, drops their rows or refuses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from latent_stream.config import Config
from latent_stream.errors import InputError
from latent_stream.inputs.labelled import Inputs
from latent_stream.preprocessing.fill import fill_of
from latent_stream.preprocessing.steps import Side, Step


@dataclass(frozen=True)
class Counts:
    """Who trained the model, and who did not."""

    n_samples: int
    weight: float
    n_empty: int = 0
    n_without_y: int = 0
    n_zero_weight: int = 0
    n_gappy: int = 0
    """Samples with scattered gaps, whether they trained or were dropped."""
    n_gaps: int = 0
    first_gap: tuple[int, int] | None = None
    gap_spans: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), int), compare=False)
    """The first and the last number of runs of rows. Both have gaps, and no row outside them."""


@dataclass(eq=False)
class GapsFound(Exception):
    """The data has gaps that must be filled before the solver can go on."""

    sides: list[Side]
    steps: tuple[Step, ...]
    """The steps as they were fitted."""
    counts: Counts
    n_observed: np.ndarray
    """(p + m,): the number of each column's observed cells."""
    first_pass: Any = None
    """What the solver has read, if it can go on from that once the gaps are filled."""


def check_gaps(
    inputs: Inputs, config: Config, steps: tuple[Step, ...], counts: Counts, n_observed: np.ndarray
) -> None:
    """Raise `GapsFound` for gaps that the settings fill, and an error for those they refuse.

    Responses are not filled, since a regression would then learn from guesses. NIPALS skips them.
    """
    settings = config.model
    if not counts.first_gap or settings.drops_gaps:
        return
    if settings.missing == "impute":
        of_x, of_y = np.split(
            (n_observed > 0) & (n_observed < counts.n_samples), [inputs.features.size]
        )
        has_gaps: dict[Side, bool] = {
            "x": bool(of_x.any()),
            "y": bool(of_y.any()) and settings.takes("y_field"),
        }
        if sides := [side for side in has_gaps if has_gaps[side] and not fill_of(steps, side)]:
            raise GapsFound(sides, steps, counts, n_observed)
    if not settings.skips_gaps:
        choices = '"drop"' if settings.missing == "impute" else '"impute" or "drop"'
        raise InputError(
            f"The data has {counts.n_gaps:,} scattered gap(s); the first is "
            f"{inputs.describe(*counts.first_gap)}. Fill them, or set model.missing to {choices}."
        )
