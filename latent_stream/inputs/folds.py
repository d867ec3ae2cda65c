"""Which cross-validation fold each sample belongs to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.config import Groups, Validation
from latent_stream.coords.headroom import reserve
from latent_stream.coords.labels import is_time
from latent_stream.coords.segments import SEGMENT, distinct, mapped, numbered, segments
from latent_stream.coords.timeline import check_rising
from latent_stream.errors import InputError
from latent_stream.inputs.buffers import Runs, barred_folds, training_sizes
from latent_stream.inputs.groups import SampleGroups, group_labels
from latent_stream.inputs.leakage import (
    autocorrelation,
    future_notes,
    leak_note,
    may_leak,
    unknown_yet,
)
from latent_stream.io.arrays import Indicators, MemoryArray, Selection, Stored, selected_shape
from latent_stream.io.packing import Packing
from latent_stream.matrix.chunk_grid import cut
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.data_matrix import FOLD, WEIGHT, Block, DataMatrix, flat_positions
from latent_stream.matrix.field import Field, Indexer
from latent_stream.matrix.selection import Selected
from latent_stream.preprocessing.steps import Extras, Step
from latent_stream.storage.state import digest
from latent_stream.terminal import get_logger

log = get_logger(__name__)

MAX_FOLDS = 100_000
_MAX_GROUPS = 10 * MAX_FOLDS
"""Groups without a usable sample make no fold, so this many are counted before giving up."""
_EXTRA_COLUMNS = 7
"""An allowance, in float64 values per row, for a block's extras, row numbers and temporaries."""
_MAX_HELD_SAMPLES = 2**22
"""Past this many samples, folds that follow from a sample's position are computed when read.

Up to it they are held, which takes a few MiB. The fingerprint of held folds covers only the old
samples, so saved moments stay valid when an appended sample lacks its response.
"""


@dataclass(frozen=True)
class Folds:
    """A division of the samples into `count` folds."""

    codes: Field
    """Each sample's fold, counted from 0, or −1 if it is in none."""
    count: int
    barred: dict[str, Field] = field(default_factory=dict)
    """The extras that say which other folds a sample may not train, if there are any such."""
    buffer: int | str = 0
    """The buffer, with a count in the place of "auto"."""
    notes: tuple[str, ...] = ()
    """What a reader of the errors should know about the folds."""

    @property
    def extras(self) -> dict[str, Field]:
        return {FOLD: self.codes, **self.barred}


class _FoldsByPosition(Stored):
    """Consecutive or interleaved folds as an array that takes no memory. All samples train."""

    in_memory = True

    def __init__(self, shape: tuple[int, ...], count: int, scheme: str) -> None:
        self.shape, self.count, self.scheme = shape, count, scheme
        self.dtype, self.edges = np.min_scalar_type(-count), (None,) * len(shape)

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The folds of the samples at these flat positions."""
        if self.scheme == "interleaved":
            return (positions % self.count).astype(self.dtype)
        # The first `longer` folds have one sample more than the others.
        size, longer = divmod(int(np.prod(self.shape)), self.count)
        return np.maximum(positions // (size + 1), (positions - longer) // size).astype(self.dtype)

    def read(self, selection: Selection) -> np.ndarray:
        sizes = {str(axis): size for axis, size in enumerate(self.shape)}
        region = {str(axis): part for axis, part in enumerate(selection) if isinstance(part, slice)}
        return self.at(flat_positions(sizes, region)).reshape(selected_shape(selection))

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        # Appending samples leaves the interleaved folds of the old ones as they are.
        is_open_ended = self.scheme == "interleaved"
        return digest(self.scheme, self.count, self.shape[is_open_ended:])


def assign_folds(
    settings: Validation,
    matrix: DataMatrix,
    selected: Selected,
    samples: Coordinates,
    find_groups: Callable[[], SampleGroups | None],
    steps: Sequence[Step],
) -> Folds:
    """Divide into folds the samples that have a response and a weight above zero.

    Each group of replicates goes into one fold, and each fold gets its share of every class.
    """
    folds, has_classes = settings.folds, any(isinstance(f.array, Indicators) for f in matrix.y)
    is_forward = settings.scheme == "forward"
    if is_forward and isinstance(folds, int):  # one more part comes first, and only trains
        settings = settings.model_copy(update={"folds": (folds := folds + 1)})
    strata = _strata(matrix, has_classes and settings.stratify and not settings.follows_time)
    n = sum(int(np.count_nonzero(part >= 0)) for _, part in segments(strata))
    codes: xr.Variable | None = None
    if isinstance(folds, Groups):
        codes, count = _by_variable(folds.by, strata, selected, samples)
    elif groups := find_groups() or _time_steps(settings, samples):
        codes, count = _by_groups(groups, strata, n, settings)
    else:
        count = n if folds == "loo" else folds
        if count > n:
            raise InputError(
                f"validation.folds = {count} is more than the {n} samples that have a response. "
                'Use fewer folds, or "loo".'
            )
        _check_count(count)
        follows_position = settings.scheme != "random" and not strata.flags.writeable
        if settings.follows_time or not (follows_position and n > _MAX_HELD_SAMPLES):
            codes = xr.Variable(samples.dims, _deal(strata, count, settings).reshape(samples.shape))
    if n - _largest_fold(codes, count, n, samples) < 2:
        raise InputError(
            "A fold leaves fewer than two samples to train on. Use more folds or data."
        )
    if codes is not None and settings.follows_time:
        return _in_time(settings, codes, count, matrix, samples, steps)
    array: Stored = _FoldsByPosition(samples.shape, count, settings.scheme)
    array, dims = (array, samples.dims) if codes is None else (MemoryArray(codes.data), codes.dims)
    indexers: dict[str, Indexer] = dict(zip(map(str, dims), map(range, array.shape), strict=True))
    found = Folds(Field(FOLD, array, Packing(), indexers, samples.sizes, ()), count)
    return replace(found, notes=_leak_notes(found, matrix, samples, steps))


def _time_steps(settings: Validation, samples: Coordinates) -> SampleGroups | None:
    """The samples of each time step as a group, where there are several and time matters."""
    if len(samples.dims) == 1 or not settings.follows_time:
        return None
    dim, length = samples.time_dim, samples.sizes[samples.time_dim]
    return SampleGroups(xr.Variable(dim, np.arange(length)), length, samples.sizes)


def _in_time(
    settings: Validation,
    codes: xr.Variable,
    count: int,
    matrix: DataMatrix,
    samples: Coordinates,
    steps: Sequence[Step],
) -> Folds:
    """The folds with their buffers. In the forward scheme, the first of `codes` only trains."""
    dim, buffer, forward = samples.time_dim, settings.buffer, settings.scheme == "forward"
    if (axis := samples.axis(dim)) is not None and is_time(axis):
        check_rising(axis, "Forward validation" if forward else "validation.buffer", strictly=False)
    usable = (codes >= 0).sum([d for d in codes.dims if d != dim]).values
    if isinstance(settings.folds, Groups):  # they are numbered anew, as they come in time
        order = pd.unique(codes.values[codes.values >= 0])
        codes = codes.copy(data=numbered(codes.values, order))
    if forward:
        codes, count = codes.copy(data=(codes.values - 1).clip(-1)), count - 1
    if buffer == "auto":
        buffer = len(autocorrelation(matrix, samples, steps)) - 1
        buffer = max(buffer, unknown_yet(codes, samples)) if forward else buffer
        log.info("The autocorrelation calls for a buffer of %d sample(s).", buffer)
    barred = barred_folds(codes, count, buffer, samples, forward=forward)
    if (sizes := training_sizes(barred, usable, count)).min() < 2:
        raise InputError(
            f"With a buffer of {buffer}, fold {sizes.argmin() + 1} of {count} leaves fewer than "
            "two samples to train on. Use a shorter validation.buffer, or other folds."
        )
    own = Field.of(FOLD, codes.values, tuple(map(str, codes.dims)), samples.sizes)
    folds = Folds(own, count, barred, buffer)
    if forward:
        return replace(folds, notes=future_notes(codes, buffer, samples))
    return replace(folds, notes=_leak_notes(folds, matrix, samples, steps))


def _leak_notes(
    folds: Folds, matrix: DataMatrix, samples: Coordinates, steps: Sequence[Step]
) -> tuple[str, ...]:
    """A warning if the held-out samples are so near to training ones that they resemble them."""
    region = {dim: slice(n // 2, n // 2 + 1) for dim, n in samples.sizes.items()}
    region[samples.time_dim] = slice(0, SEGMENT)
    runs = Runs.of(folds.codes.read(region)[:, 0].astype(int))
    if not matrix.y or len(runs.folds) < 2:
        return ()
    reach = int(np.median(runs.widened(folds.buffer, samples).last - runs.first)) + 1
    if not may_leak(reach, samples):
        return ()
    note = leak_note(autocorrelation(matrix, samples, steps), reach)
    return (note,) if note else ()


def _largest_fold(codes: xr.Variable | None, count: int, n: int, samples: Coordinates) -> int:
    if codes is None or not count:
        return -(-n // max(count, 1))
    return int(_counts(codes.data.reshape(-1), count).max()) * (samples.size // codes.size)


def _counts(codes: np.ndarray, length: int) -> np.ndarray:
    """How often each number from 0 occurs."""
    parts = (np.bincount(part[part >= 0], minlength=length) for _, part in segments(codes))
    return sum(parts, np.zeros(length, int))


def _check_count(count: int, most: int = MAX_FOLDS) -> None:
    if count > most:
        raise InputError(f"{count:,} folds are past the limit of {MAX_FOLDS:,}. Use about 10.")


def _strata(matrix: DataMatrix, by_class: bool) -> np.ndarray:
    """For each sample its class, or else 0, and −1 if it lacks a response or a weight.

    If all are 0, the array is read-only and takes no memory.
    """
    dtype = np.min_scalar_type(-matrix.n_responses if by_class else -1)
    strata = np.broadcast_to(dtype.type(0), matrix.n_samples)
    for block in label_blocks(matrix, matrix.y):
        usable = block.has_y & (block.extras.get(WEIGHT, 1) != 0)
        if by_class or not usable.all():
            if not strata.flags.writeable:
                reserve(strata.nbytes)
                strata = strata.copy()
            classes = block.stored(len(matrix.x)).argmax(1) if by_class else 0
            strata[block.rows] = np.where(usable, classes, -1)
    return strata


def label_blocks(matrix: DataMatrix, fields: Sequence[Field]) -> Iterator[Block]:
    """Blocks of about a million values, for reading only these fields and the extras.

    The blocks follow the fields' chunks, and split a very long chunk into a limited number.
    """
    width = sum(field.width for field in fields) + _EXTRA_COLUMNS
    rows = max(16 * SEGMENT // width, 1)
    # Decoded to float64, a block of this many rows takes an eighth of a stored chunk's bytes.
    longest = max((f.array.chunk_bytes // (8 * f.width * 8) for f in fields), default=0)
    grid = cut(matrix.samples, fields, rows, max(2 * rows, longest))
    reserve(grid.cells * 8 * width + 2 * sum(f.array.chunk_bytes for f in fields))
    return (Block(matrix, region) for region in grid.regions())


def _deal(strata: np.ndarray, count: int, settings: Validation) -> np.ndarray:
    """The folds of samples or groups, when the scheme divides each stratum among `count` folds.

    The strata are dealt out in turn like one pack of cards, which fixes how many of each a fold
    gets. Consecutive folds are then those of scikit-learn's `KFold` and `StratifiedKFold`.
    """
    if settings.folds == "loo" and strata.flags.writeable:
        reserve(strata.nbytes)
        strata = np.minimum(strata, 0)  # each is a fold of its own, in the order of the samples
    in_order = pd.unique(np.concatenate([pd.unique(part) for _, part in segments(strata)]))
    in_order = in_order[in_order >= 0]
    sizes = _counts(strata, int(in_order.max(initial=0)) + 1)
    dtype = np.min_scalar_type(-max(count, 1))
    reserve((int(sizes.sum()) + strata.size * strata.flags.writeable) * dtype.itemsize)
    pack, starts = np.empty(sizes.sum(), dtype), np.zeros_like(sizes)
    starts[in_order] = np.cumsum(sizes[in_order]) - sizes[in_order]
    generator = np.random.default_rng(settings.seed)
    for place, stratum in enumerate(in_order):
        first, size = starts[stratum], sizes[stratum]
        own = pack[first : first + size]
        if settings.scheme == "interleaved":
            # Once a stratum reaches every fold, where each starts no longer depends on the sizes.
            # Appended samples then leave the old ones in their folds.
            first = place * count // len(in_order) if sizes.max() >= count else first
            for at, _ in segments(own):
                own[at] = (first + np.arange(at.start, at.stop)) % count
        else:
            shares = size // count + ((np.arange(count) - first) % count < size % count)
            if settings.scheme == "forward":  # as in scikit-learn's `TimeSeriesSplit`
                shares = size // count + (np.arange(count) == 0) * (size % count)
            ends = np.cumsum(shares)
            for at, _ in segments(own):
                own[at] = np.searchsorted(ends, np.arange(at.start, at.stop), side="right")
        if settings.scheme == "random":
            generator.shuffle(own)
    if not strata.flags.writeable:
        return pack
    codes = np.full(strata.size, -1, dtype)
    for at, part in segments(strata):
        own = part[part >= 0]
        earlier = pd.Series(own).groupby(own).cumcount().to_numpy()
        codes[at][part >= 0] = pack[starts[own] + earlier]
        starts += np.bincount(own, minlength=len(starts))
    return codes


def _by_groups(
    groups: SampleGroups, strata: np.ndarray, n: int, settings: Validation
) -> tuple[xr.Variable, int]:
    """The folds that keep each group whole, and how many there are. `n` samples can train."""
    reserve(groups.count * strata.itemsize)
    of_groups = np.full(groups.count, -1, strata.dtype)  # of several classes, the last counts
    for at, part in segments(strata):
        np.maximum.at(of_groups, groups.of(np.arange(at.start, at.stop)), part)
    per_stratum = _counts(of_groups, int(of_groups.max()) + 1)
    n_groups = int(per_stratum.sum())
    if per_stratum.max(initial=0) < 2:
        raise InputError(
            "Samples that share a label, a sample id or a record of y stay in one fold, which "
            f"leaves {n_groups} group(s) here: too few to validate with. Set validation.groups to "
            'the variable that marks the replicates, or to "none" if there are none.'
        )
    count = min(settings.folds, n_groups) if isinstance(settings.folds, int) else n_groups
    _check_count(count)
    log.info(
        "The samples form %s groups of replicates, which stay whole in %s folds.",
        f"{n_groups:,}",
        f"{count:,}",
    )
    folds = _deal(of_groups, count, settings)
    if n == strata.size > _MAX_HELD_SAMPLES:
        return xr.Variable(groups.codes.dims, mapped(folds.take, groups.codes.data)), count
    reserve(strata.size * folds.itemsize)
    codes = np.empty(strata.size, folds.dtype)
    for at, part in segments(strata):
        codes[at] = np.where(part >= 0, folds[groups.of(np.arange(at.start, at.stop))], -1)
    return xr.Variable(tuple(groups.samples), codes.reshape(*groups.samples.values())), count


def _by_variable(
    by: str, strata: np.ndarray, selected: Selected, samples: Coordinates
) -> tuple[xr.Variable, int]:
    """A fold for each value of a variable that a usable sample has, and how many there are."""
    variable = group_labels(by, "validation.folds.by", selected, samples)
    values = distinct(variable, _MAX_GROUPS)
    _check_count(len(values), _MAX_GROUPS)
    own = numbered(variable, values)
    reserve(2 * samples.size * own.itemsize)
    codes = np.array(samples.flatten(xr.Variable(variable.dims, own)))
    is_used = np.zeros(len(values) + 1, bool)  # the last entry is for a missing label, −1
    for at, part in segments(codes):
        is_used[part[strata[at] >= 0]] = True
    count = int(is_used[:-1].sum())
    if count < 2 or is_used[-1]:
        raise InputError(
            f"Folds by '{by}' need a value for every sample and at least two different ones. "
            "Group by something else."
        )
    _check_count(count)
    numbers = is_used.cumsum() - 1
    for at, part in segments(codes):
        codes[at] = np.where(strata[at] >= 0, numbers[part], -1)
    codes = codes.astype(np.min_scalar_type(-count), copy=False)
    return xr.Variable(samples.dims, codes.reshape(samples.shape)), count


def check_folds(folds: Folds, steps: Sequence[Step], matrix: DataMatrix) -> None:
    """Let each step refuse folds that it cannot work with. `matrix` carries the folds."""
    for step in steps:
        step.check_folds(_extras(matrix), folds.count)


def _extras(matrix: DataMatrix) -> Iterator[Extras]:
    for block in label_blocks(matrix, []):
        yield block.extras
