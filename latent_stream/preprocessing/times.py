"""Finding the time of each sample, for the steps that depend on it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from latent_stream.coords import labels
from latent_stream.coords.periods import period_name
from latent_stream.coords.segments import mapped
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Coordinates, is_derived
from latent_stream.matrix.field import Field


def time_coordinate(
    kind: str, wanted: str | None, samples: Coordinates, *, allow_numbers: bool = False
) -> str:
    """The name of the coordinate that a step of this kind takes for time.

    Unless one is `wanted`, dates come before numbers, and a dimension's labels before others.
    """
    coords = {name: coord for name, coord in samples.coords.items() if coord.ndim}
    coords = {
        n: c for n, c in coords.items() if n not in map(period_name, coords) and not is_derived(c)
    }
    dated = [name for name, coord in coords.items() if labels.is_time(coord)]
    numeric = [name for name, coord in coords.items() if coord.dtype.kind in "iuf"]
    usable = dated + numeric if allow_numbers else dated
    if wanted is not None:
        found = [name for name in usable if name == wanted]
    else:
        found = [name for name in dated if name in samples.dims] or dated
        found = found or [name for name in usable if name in samples.dims]
    if len(found) != 1:
        raise InputError(
            f"{kind} needs one time coordinate over the samples"
            f"{f' ({wanted!r} is not one)' if wanted else ''}; the candidates are: "
            f"{', '.join(usable) or 'none'}. Name one with the step's `time`, or remove the step."
        )
    return found[0]


def time_values(
    kind: str,
    name: str,
    samples: Coordinates,
    as_numbers: Callable[[np.ndarray], np.ndarray],
    *,
    by_bounds: bool = False,
) -> Field:
    """The coordinate `name` as one number for each sample. No sample may lack its time."""

    def convert(times: np.ndarray) -> np.ndarray:
        numbers = as_numbers(times)
        if np.isnan(numbers).any():
            raise InputError(f"{kind} needs a time for every sample; '{name}' has gaps.")
        return numbers

    coord = samples.period(name) if by_bounds else samples.coords[name]
    return Field.of(name, mapped(convert, coord), tuple(map(str, coord.dims)), samples.sizes)
