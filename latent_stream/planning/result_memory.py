"""The memory that a fit takes beside its solver's: for validation, scores and the result.

A factor 8 is the size of a float64. The counts of copies are allowances, against which
tests/engine/test_memory.py holds the measured peak.
"""

from __future__ import annotations

from latent_stream.coords.labels import is_long_text
from latent_stream.coords.segments import decoding_bytes, read_step
from latent_stream.engine.disclosure import MAX_OBSERVED_RESPONSES
from latent_stream.model.writing import COORD_CHUNK_CELLS, MAX_LOADED_COORD_CELLS
from latent_stream.preprocessing.steps import steps_of
from latent_stream.solvers.base import Solver
from latent_stream.solvers.row_sample import RowSampler
from latent_stream.solvers.shape import Shape
from latent_stream.tuning import current_tuning


def result_bytes(shape: Shape) -> int:
    """The bytes of the labelled result, and the copies made on the way to it."""
    p, m = shape.p, shape.m
    of_x, of_y = shape.method.result_vectors()
    of_x += 3 * bool(shape.config.significance and shape.config.significance.bootstrap)
    # The statistics are a fitted model without its three vectors for each component.
    statistics = 3 * (shape.fit_bytes - 8 * 3 * (p + m) * shape.count)
    cells = p * m if shape.has_coefficients else 0
    # Five arrays over features × responses, and four for each further count's jackknife.
    coefficients = 8 * cells * (5 + 4 * (_choices(shape) - 1))
    confusion = 16 * m**2 * (shape.folds > 0 and shape.config.model.classifies)
    return statistics + 8 * shape.count * (of_x * p + of_y * m) + coefficients + confusion


def publishing_bytes(shape: Shape) -> int:
    """The bytes that writing the coordinates takes.

    Short ones are all loaded. Long ones are written a chunk at a time, so only the largest counts.
    """
    all_axes = [*shape.inputs.features.by_variable.values()]
    all_axes += [shape.inputs.samples] if shape.config.output.scores else []
    loaded, in_chunks = 0, 0
    for coord in (c for axes in all_axes for c in axes.coords.values() if c.ndim):
        step = read_step(coord) * coord.size // len(coord)
        if is_long_text(coord):
            in_chunks = max(in_chunks, 3 * step * decoding_bytes(coord.dtype) // 2)
        elif coord.size > MAX_LOADED_COORD_CELLS and coord.dtype != object:
            in_chunks = max(in_chunks, max(step, COORD_CHUNK_CELLS) * decoding_bytes(coord.dtype))
        else:
            loaded += coord.size * decoding_bytes(coord.dtype)
    return loaded + in_chunks


def sample_bytes(shape: Shape, sampler: RowSampler | None) -> tuple[int, int]:
    """The bytes of the rows that are kept for held-out limits, and of the copies made of them."""
    if sampler is None:
        return 0, 0
    width = sampler.narrowed_width or shape.p + shape.m
    size = 8 * sampler.size * (width + len(shape.inputs.matrix.extras) + 1)
    return size, size * (6 if sampler.holds_all else 2 if sampler.narrowed_width else 3)


def confusion_bytes(shape: Shape, summaries: int) -> int:
    """The bytes of the confusion counts in this many summaries of PLS-DA's cross-validation.

    Each pair of a true and a predicted class that occurs takes 16 bytes, and merging doubles that.
    """
    pairs = min(shape.n, summaries * shape.m**2) * shape.config.model.classifies
    return 2 * 16 * pairs * _choices(shape) * (shape.folds > 0)


def fold_model_bytes(shape: Shape, solver: Solver) -> int:
    """The bytes of what the folds leave behind for `cv_predictions`, or 0 if there are none."""
    if not (shape.folds and shape.validates_responses and shape.config.output.scores):
        return 0
    steps = shape.inputs.steps
    of_x, of_y = (sum(step.n_sums for step in steps_of(steps, side)) for side in ("x", "y"))
    # A scaling has four numbers for each column, and a model's Python objects take about 4 KiB.
    each, scores = 8 * shape.m * (shape.count + 4 + of_y) + 4096, 0
    if shape.keeps_held_out_scores and solver.reads_held_out_rows(shape):
        scores = 3 * 8 * shape.n * (shape.count + 1)
    else:
        each += 8 * (shape.p * (3 * shape.count + 4 + of_x) + shape.m * shape.count)
    return shape.folds * each + scores


def collected_bytes(shape: Shape) -> int:
    """The bytes of per-sample results gathered in memory: once by block, and once joined."""
    if not shape.config.output.scores:
        return 0
    if not shape.gathers:
        return 2 * min(shape.n * shape.sample_bytes, current_tuning().gathered_bytes)
    coords = shape.inputs.samples.coords.values()
    labels = sum(coord.size * decoding_bytes(coord.dtype) for coord in coords)
    return 2 * shape.n * _row_bytes(shape) + labels


def _choices(shape: Shape) -> int:
    """The number of component counts for which cross-validation keeps its diagnostics."""
    validation = shape.config.validation
    return shape.count + 1 if validation and validation.choose else 1


def _row_bytes(shape: Shape) -> int:
    """The bytes of one sample's scores, predictions and Y, plus 14 numbers for its diagnostics."""
    method = shape.method
    has_more_scores = method.has_y_scores or shape.config.model.rotation != "none"
    of_y = shape.n_predicted + min(shape.m, MAX_OBSERVED_RESPONSES) * method.predicts
    return 8 * (shape.count * (1 + has_more_scores) + of_y + 14)
