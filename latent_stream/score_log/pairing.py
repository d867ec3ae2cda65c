"""An input lined up with a log, before anything is scored."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from latent_stream.coords import labels
from latent_stream.coords.georeference import grid_mapping_among
from latent_stream.errors import InputError
from latent_stream.inputs.labelled import Inputs
from latent_stream.io.source import Source
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.model.fitted import Model
from latent_stream.score_log.coordinates import Coordinate, leading_coordinates
from latent_stream.score_log.coverage import Coverage
from latent_stream.score_log.placement import Placement, pairing_bytes, place_by_label
from latent_stream.score_log.stored import PublishedLog


@dataclass(frozen=True)
class Pairing:
    """The samples of the new log, and which of them come from the old log and from the input."""

    samples: Coordinates
    """The new log's sample dimensions. Coordinates along the leading one are blank templates."""
    coordinates: dict[str, Coordinate]
    """The values of the coordinates along the leading dimension."""
    placement: Placement
    begin: int
    """The first position of the input that must be scored."""
    covered: dict[str, Any]
    """The entry of that name for the new log's header (see coverage.py)."""
    only_new: bool
    """Whether the samples that have been judged stay as they are, whichever model judged them."""

    @classmethod
    def of(
        cls,
        old: PublishedLog | None,
        inputs: Inputs,
        model: Model,
        model_id: str,
        only_new: bool,
        source: Source | None = None,
    ) -> Pairing:
        """`source` is that of `inputs`. Its files show which labels need not be read again."""
        given, lead = inputs.samples, inputs.matrix.lead
        logged = old.schema.stacker.samples if old else None
        if old:
            _check_same_dimensions(old, given)
        before = old.header["covered"] if old else {}
        is_continued = bool(before.get("label_files") and before["in_a_row"])
        coordinates = leading_coordinates(logged, given, is_continued=is_continued)
        if _has_labels(given):
            coverage = Coverage(inputs, coordinates[lead].given, source, before)
            offset = before.get("offset", 0)
            known = range(offset, offset + coverage.n_known_labels * is_continued)
            what = f"'{lead}' with the log"
            placement = place_by_label(coordinates[lead], before.get("ascending"), known, what)
        else:
            coverage = Coverage(inputs, None, source, before)
            placement = _place_without_labels(old, coverage, model)
        begin = 0
        if old and (only_new or old.header["model_id"] == model_id):
            begin = coverage.n_unchanged()
            begin = begin if placement.has_logged_copies(begin) else 0
        coords = (logged.coords if logged else {}) | given.coords
        if logged and (mapping := grid_mapping_among(logged.coords)):
            coords[mapping] = logged.coords[mapping]  # it says where the log's first cell lies
        coords |= {name: coordinate.template for name, coordinate in coordinates.items()}
        samples = Coordinates(given.sizes | {lead: placement.size}, coords, given.attrs)
        covered = coverage.describe(placement.start)
        covered |= {"ascending": placement.is_ascending, "in_a_row": placement.is_in_a_row}
        return cls(samples, coordinates, placement, begin, covered, only_new)

    @property
    def labels(self) -> Coordinate | None:
        """The labels of the leading dimension, if it has any."""
        return self.coordinates[self.samples.dims[0]] if _has_labels(self.samples) else None


def _has_labels(samples: Coordinates) -> bool:
    return samples.axis(samples.dims[0]) is not None


def most_label_bytes(old: PublishedLog | None, given: Coordinates) -> int:
    """The memory that pairing takes if the labels of the input, the log and Y are all held."""
    n_labels = given.shape[0] + (old.n_positions if old else 0)
    axis = given.axis(given.dims[0])
    return 2 * pairing_bytes(n_labels, np.dtype(int) if axis is None else axis.dtype)


def _place_without_labels(old: PublishedLog | None, coverage: Coverage, model: Model) -> Placement:
    """The input of the last run goes over its logged copy, and any other goes at the end."""
    start = n_logged = old.n_positions if old else 0
    if old and coverage.continues(old, model):
        start = old.header["covered"]["offset"]
    return Placement.in_a_row(start, n_logged, coverage.inputs.samples.shape[0])


def _check_same_dimensions(old: PublishedLog, given: Coordinates) -> None:
    """Refuse an input that differs from the log in more than its positions along the lead."""
    logged, output, lead = old.schema.stacker.samples, old.published.location, given.dims[0]
    if not (
        logged.dims == given.dims
        and _has_labels(logged) == _has_labels(given)
        and len({_reference(logged), _reference(given)} - {None}) < 2
        and _without_lead(logged).has_axes_of(_without_lead(given))
    ):
        raise InputError(
            f"{output} holds scores for other sample dimensions or labels ({logged.sizes}). "
            "Choose another output, or pass --full to discard them."
        )
    if _has_labels(given):  # pairing refuses labels of another kind or calendar
        first_given, first_logged = (side.coords[lead][:1].values for side in (given, logged))
        labels.pair(first_given, first_logged, f"'{lead}' with {output}")


def _reference(samples: Coordinates) -> str | None:
    """The coordinate reference system of samples that are pixels."""
    mapping = grid_mapping_among(samples.coords)
    return mapping and samples.coords[mapping].attrs.get("crs_wkt")


def _without_lead(samples: Coordinates) -> Coordinates:
    return Coordinates({dim: samples.sizes[dim] for dim in samples.dims[1:]}, samples.coords)
