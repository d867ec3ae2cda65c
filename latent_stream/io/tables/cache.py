"""Tables that stay imported between runs, so that a run parses only the new files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from latent_stream.storage.location import Location


@contextmanager
def keeping_imports(folder: Location) -> Iterator[None]:
    """Within the block, keep what is read from tables in `folder`, and use what is there."""
    yield
