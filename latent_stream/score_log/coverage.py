"""What a log remembers of its latest input, so that the next run can recognise that input.

The entry `covered` of a log's header holds:

- `offset` and `length`: where the input lies along the log's leading dimension.
- `settled`: the number of its positions that are in complete chunks, which an append leaves alone.
- `stamp` and `labels`: hashes of the files and of the labels of those positions.
- `samples`: for an input without labels, a hash of the values at three of its positions.
- `ascending`: whether the log's labels are in order.
- `in_a_row`: whether the log has the input's samples one after another, in the input's order.
- `label_files`: for a long input, what spares the next run most of its labels (see `LabelFiles`).

A log from the first release has only `offset`, `settled` and `stamp`.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from latent_stream.coords.axes import axis_in
from latent_stream.coords.segments import SEGMENT
from latent_stream.inputs.labelled import Inputs
from latent_stream.io.arrays import Stored
from latent_stream.io.source import Source
from latent_stream.matrix.data_matrix import Block
from latent_stream.matrix.field import Region
from latent_stream.model.fitted import Model
from latent_stream.model.samples import Scorer
from latent_stream.score_log.coordinates import Encoded
from latent_stream.score_log.stored import PublishedLog
from latent_stream.storage.state import digest

_COMPARED_CELLS = 2**16
"""The most values of X that are compared at one position. It is a rule of thumb that takes in a
good part of a row of an image, and little memory."""


@dataclass(frozen=True)
class LabelFiles:
    """The complete files of an input's labels. While they stay the same, so do those labels."""

    n_stored: int
    """The number of labels in those files."""
    stamp: str
    length: int
    """A number of the input's first samples, in whole segments, whose labels are in those files."""
    hashed: list[str]
    """What `Coverage._hashed` gives for `length`."""


@dataclass(frozen=True)
class Coverage:
    """Compares an input with the `covered` entry of a log's header, and makes the next entry."""

    inputs: Inputs
    labels: Encoded | None
    """The input's labels along the leading dimension, if it has any."""
    source: Source | None
    covered: dict[str, Any]
    """The last run's entry, which is empty for a new log."""

    def describe(self, offset: int) -> dict[str, Any]:
        """The entry for this input, which begins at `offset` in the log."""
        matrix = self.inputs.matrix
        complete_length, length = matrix.complete_length(), matrix.samples[matrix.lead]
        files = self._label_files(complete_length)
        return {
            "offset": offset,
            "length": length,
            "settled": complete_length,
            "stamp": complete_length and matrix.fingerprint(complete_length),
            "labels": self._hash_of_labels(complete_length),
            "samples": self._hash_of_values(length) if self.labels is None else None,
            "label_files": files and asdict(files),
        }

    @property
    def n_known_labels(self) -> int:
        """How many of the first labels are those of the last run, as their files show."""
        return self._unchanged_label_files.length if self._unchanged_label_files else 0

    def n_unchanged(self) -> int:
        """How many of the input's first positions hold what they held at the last run."""
        if not self._has_same_files:
            return 0
        complete_length = self.covered["settled"]
        has_same_labels = self.covered.get("labels") == self._hash_of_labels(complete_length)
        return complete_length if has_same_labels else 0

    def continues(self, log: PublishedLog, model: Model) -> bool:
        """Whether an input without labels is that of the last run again, perhaps longer.

        In doubt it is not, since a sample that is logged twice does less harm than one overwritten.
        """
        covered = self.covered
        length = covered.get("length", log.n_positions)
        if self._has_same_files:
            return True
        if length > self.inputs.samples.shape[0]:
            return False
        if "samples" not in covered:
            return self._gives_logged_t2(log, model)
        return covered["samples"] is not None and covered["samples"] == self._hash_of_values(length)

    @cached_property
    def _has_same_files(self) -> bool:
        complete_length, fingerprint = self.covered.get("settled", 0), self.covered.get("stamp")
        if not (fingerprint and 0 < complete_length <= self.inputs.samples.shape[0]):
            return False
        return fingerprint == self.inputs.matrix.fingerprint(complete_length)

    def _hash_of_labels(self, stop: int) -> str:
        return digest(sorted(self.inputs.samples.coords), self._hashed(stop))

    def _hashed(self, stop: int) -> list[str]:
        """The hash of the labels before `stop`, if there are any.

        Each segment's hash takes in that of the one before, so it can go on from the last run's.
        """
        known = self._unchanged_label_files
        start, hashed = (known.length, known.hashed) if known and known.length <= stop else (0, [])
        for _, part in () if self.labels is None else self.labels.segments(stop, start):
            hashed = [digest(*hashed, part)]
        return hashed

    @cached_property
    def _unchanged_label_files(self) -> LabelFiles | None:
        """The same files of X also show that the same samples were taken from the store."""
        if not (self.covered.get("label_files") and self._has_same_files):
            return None
        files = LabelFiles(**self.covered["label_files"])
        return files if files.stamp == self._stamp_of_labels(files.n_stored) else None

    def _label_files(self, complete_length: int) -> LabelFiles | None:
        if (stored := self._stored_labels) is None:
            return None
        array, n_given = stored[0], self.inputs.samples.shape[0]
        n_stored = array.complete_length(0)
        # The input's samples are some of the store's, in the store's order.
        length = min(n_given - (array.shape[0] - n_stored), complete_length) // SEGMENT * SEGMENT
        stamp = self._stamp_of_labels(n_stored) if length > 0 else None
        return LabelFiles(n_stored, stamp, length, self._hashed(length)) if stamp else None

    @property
    def _stored_labels(self) -> tuple[Stored, list[Any]] | None:
        """The array that holds the labels, and all that decides what its numbers mean."""
        lead, source = self.inputs.matrix.lead, self.source
        if self.labels is None or source is None or axis_in(source.variables, lead) is None:
            return None
        (array, packing), attrs = source.stored(lead, False), source.variables[lead].attrs
        return array, [packing, attrs.get("units"), attrs.get("calendar"), self.labels.encoding]

    def _stamp_of_labels(self, n_stored: int) -> str | None:
        """A hash of the files of the first stored labels, and of how their numbers are read."""
        if (stored := self._stored_labels) is None or n_stored > stored[0].complete_length(0):
            return None
        files = stored[0].fingerprint(0, n_stored)
        return files and digest(files, stored[1])

    def _compared_regions(self, length: int) -> list[Region]:
        """The first, middle and last of `length` positions, central in the other dimensions."""
        matrix, centre = self.inputs.matrix, {}
        room = max(_COMPARED_CELLS // matrix.width, 1)
        for dim, size in list(matrix.samples.items())[1:]:
            side = min(size, room)
            centre[dim] = slice((size - side) // 2, (size + side) // 2)
            room //= side
        positions = sorted({0, length // 2, length - 1})
        return [{matrix.lead: slice(at, at + 1), **centre} for at in positions]

    def _hash_of_values(self, length: int) -> str | None:
        """A hash that, unlike a fingerprint of files, holds when a store is copied or rewritten.

        It is None where the compared samples could be those of any input.
        """
        blocks = (Block(self.inputs.matrix, region) for region in self._compared_regions(length))
        with self.inputs.naming_cells():
            x = np.concatenate([tile.x for block in blocks for tile in block.tiles()])
        return digest(x) if _are_distinctive(x) else None

    def _gives_logged_t2(self, log: PublishedLog, model: Model) -> bool:
        """The check for a log from the first release, which holds one input but no hash of it."""
        scorer, regions = Scorer(model, only=("t2", "q")), self._compared_regions(log.n_positions)
        with self.inputs.naming_cells():
            t2 = np.concatenate([scorer.score(Block(self.inputs.matrix, r))["t2"] for r in regions])
        logged = np.concatenate([log.result["t2"][tuple(r.values())].values.flat for r in regions])
        return _are_distinctive(t2) and np.allclose(t2, logged, rtol=1e-6, atol=0, equal_nan=True)


def _are_distinctive(samples: np.ndarray) -> bool:
    """Whether the samples are neither all gaps nor all alike, as in a border or an idle plant."""
    are_alike = all(np.array_equal(sample, samples[0], equal_nan=True) for sample in samples)
    return not (np.isnan(samples).all() or (are_alike and len(samples) > 1))
