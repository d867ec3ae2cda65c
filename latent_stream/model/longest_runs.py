"""How long features repeated a value or were missing in training."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class LongestRuns:
    """The longest runs of training samples, from which the data alarms get their limits."""

    @classmethod
    def read(cls, flat: Callable[[str], np.ndarray | None]) -> LongestRuns | None:
        """From a result's flat variables by name. None if it has not stored them."""
        return None

    def variables(self) -> Iterator[tuple[str, Any]]:
        """The catalogue's variables, with flat values."""
        return iter(())
