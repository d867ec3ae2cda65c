"""What a job needs of a table that is given in place of a store."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from latent_stream.config import Config
    from latent_stream.io.source import Source


@dataclass(frozen=True)
class Wanted:
    """A table has no variables of its own, so a job's settings or its model give the columns roles.

    By default the numeric columns are `x(sample, feature)`, as `import` writes them.
    """

    columns: tuple[str, ...] = ()
    """Columns that are each a variable of that name."""
    matrix: tuple[str, str] | None = ("x", "feature")
    """The variable and the dimension for the other numeric columns, or None to leave them out."""
    features: Collection[Any] = ()
    """A model's labels along that dimension. Other numeric columns are then left out."""
    labels: tuple[str, ...] = ()
    """Columns that are not features, if the table has them, such as weights and groups."""
    is_y: bool = False
    x: Source | None = None
    """For a table of responses, the source whose samples it is to be paired with."""
    by_time: bool = False
    """Whether times label the samples even where the table has sample ids."""
    memory: int | None = None
    """The budget in bytes, if the user gave one."""

    @classmethod
    def as_x(cls, config: Config, *, holds_y: bool) -> Wanted:
        """`holds_y` says that the responses are in the same table."""
        names, y = config.x.variables or ["x"], (config.y and config.y.variables) or []
        return cls(
            columns=tuple(name for name in [*names, *y * holds_y] if name != "x"),
            matrix=("x", "feature") if "x" in names else None,
            labels=(*config.helper_variables, *y),
            memory=config.compute.memory,
        )

    @classmethod
    def as_y(cls, names: list[str] | None, x: Source | None, memory: int | None = None) -> Wanted:
        """With no `names`, one column keeps its name, and several are `y(sample, response)`."""
        matrix = ("y", "response") if not names else ("x", "feature") if "x" in names else None
        columns = tuple(name for name in names or () if name != "x")
        return cls(columns, matrix, is_y=True, x=x, memory=memory)
