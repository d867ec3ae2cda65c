"""The solver for data that is large both ways: products with a few vectors, pass after pass.

`linalg.krylov_basis` explains why one loop serves every method.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from latent_stream.engine.reduction import ROWS, Passes
from latent_stream.linalg.held_out import CompressedRows
from latent_stream.linalg.krylov_basis import KrylovBasis
from latent_stream.linalg.narrowing import SUBSET_COLUMNS
from latent_stream.linalg.scaling import ratio
from latent_stream.linalg.vector_products import KEPT_CELLS
from latent_stream.matrix.data_matrix import vector_product_rows
from latent_stream.solvers.base import FLOPS, SWEEP_RATE, Needs, Solver, count_rounds
from latent_stream.solvers.filling.first_pass import RowPass, filled_pass, offering
from latent_stream.solvers.krylov.block_width import (
    BLOCKS_IN_BASIS,
    FEWEST_PASSES,
    is_field,
    is_tried_first,
    widened,
    widest_block,
)
from latent_stream.solvers.krylov.convergence import Convergence
from latent_stream.solvers.krylov.iteration import Iteration
from latent_stream.solvers.krylov.products import Centre
from latent_stream.solvers.krylov.sampled_rows import SampledRows
from latent_stream.solvers.krylov.start_vectors import Q_VECTORS, first_vectors, needs_q_vectors
from latent_stream.solvers.problem import REST, Fit, Problem, Subset
from latent_stream.solvers.row_moments import RowMoments, summarise_rows
from latent_stream.solvers.row_sample import RowSample, RowSampler
from latent_stream.solvers.shape import Shape


class StreamSolver(Solver):
    name = route = "stream"

    def needs(self, shape: Shape, batch: int, basis: int) -> Needs:
        d, fits, search = shape.p + shape.m, shape.folds + 1, shape.search
        rounds, at_once = count_rounds(shape, batch), min(batch + 1, fits)
        widest = widest_block(shape, basis)
        if shape.is_fraction:
            widest = min(basis // 3, shape.rank + 10)
        vectors = widest + Q_VECTORS * needs_q_vectors(shape.config)
        least, most = (shape.tile_bytes(vector_product_rows(d), copies) for copies in (0.75, 2.5))
        tile = max(least, min(most, 12 * KEPT_CELLS))
        per_cell = 4 * search.vectors_per_pass / FLOPS + 3 / SWEEP_RATE
        narrowed = self._narrowed_bytes(shape, basis)
        return Needs(
            per_thread=at_once * 8 * d * (vectors + 6) * shape.groups_per_fold + tile,
            resident=at_once * 8 * d * (2 * basis + vectors * (2 if shape.folds else 1) + 12)
            + narrowed * shape.config.output.scores,  # otherwise the planner adds them
            solve=8 * d * (at_once * (2 * basis + 2 * vectors + 12) + 2 * basis + 2 * vectors)
            + 8 * 4 * min(basis, shape.n, d) ** 2
            + 2 * narrowed,
            passes={ROWS: rounds * (search.passes + bool(shape.folds))},
            work=fits * search.passes * shape.n * d * per_cell,
            solves=fits * search.passes,
            solve_seconds=d * search.passes * search.vectors_per_pass * 12 / SWEEP_RATE + 2e-3,
            rounds=rounds,
            idle_at_first=at_once * 8 * d * 2 * basis,
            kept=0 if narrowed else 8 * d * 2 * basis,
        )

    def _narrowed_bytes(self, shape: Shape, basis: int) -> int:
        """The memory of the narrowed rows, if the limits need any."""
        sampler = self.sampler(shape, basis)
        return 8 * sampler.size * sampler.narrowed_width * shape.config.holds_samples_out

    def basis_sizes(self, shape: Shape) -> Sequence[int]:
        """A restart keeps two blocks of directions, and needs room for a third."""
        least = 3 * shape.search.width + shape.search.held_responses
        multiples = (64, 16, 8, 4, 2, 1.5, 1) if shape.is_fraction else (4, 2, 1.5, 1)
        sizes = {int(least * multiple) for multiple in multiples}
        return sorted({*sizes, BLOCKS_IN_BASIS * widest_block(shape)}, reverse=True)

    def sampler(self, shape: Shape, basis: int) -> RowSampler:
        """Where few whole rows fit the sample, it holds narrowed ones."""
        whole = shape.sampler(shape.sample_rows)
        width = sum(min(side, SUBSET_COLUMNS + basis) for side in (shape.p, shape.m))
        width += basis + shape.search.held_responses
        if whole.suffices:
            return whole
        return whole.narrowed(width, scattered=not shape.config.output.scores)

    def preference(self, shape: Shape, holds_all_folds: bool) -> float:
        """Its number of passes is only a guess, unless the first look is there to check it.

        On the benchmarks' field the passes took twice the estimate.
        """
        if not is_tried_first(shape):
            return 2 if is_field(shape) else 1.2
        scores = shape.config.output.scores
        return 1.2 * (FEWEST_PASSES + scores) / (shape.search.passes + scores)

    def solve(self, problem: Problem, subset: Subset) -> Passes[Fit]:
        # A fit that goes on from an earlier first pass must not draw that pass's vectors again.
        generator = np.random.default_rng(int(problem.first_pass is not None))
        skips_gaps = problem.config.model.skips_gaps
        first = yield from _first_pass(problem, subset, generator)
        summary, at_random = first.groups[REST], first.began_at_random
        with offering(first.if_whole()):
            prepared = summary.prepare(problem, subset)
        vectors = first.request.test_vectors
        assert vectors is not None
        search = widened(problem.shape.search, len(vectors))
        with_gaps = summary.incomplete.n_gappy > 0 and skips_gaps
        is_guess = with_gaps and not summary.holds_all_gaps
        incomplete = prepared.rows(*summary.other_rows()) if with_gaps else vectors[:0].copy()
        basis = KrylovBasis(vectors.shape[1], problem.plan.basis + search.held_responses)
        is_kept, sampler = problem.keeps_rows(subset) and not with_gaps, problem.plan.sampler
        is_narrowed = is_kept and sampler is not None and sampler.narrowed_width > 0
        sampled = SampledRows(sampler, prepared) if sampler and is_narrowed else None
        iteration = Iteration(
            problem, prepared, incomplete, generator, Convergence(search, prepared), basis, sampled
        )
        vectors *= ratio(1, prepared.factor)
        iteration.absorb(vectors, summary.moments.product)
        deviation = np.where(prepared.factor > 0, summary.moments.deviation, np.inf)
        centre = Centre(subset, summary.blank, summary.moments.mean, deviation)
        sample = summary.sample if subset.held_out is None else RowSample()
        del first, summary, vectors
        model = yield from iteration.run(
            centre, as_initial_guess=is_guess, began_at_random=at_random
        )
        problem.check_count(len(model))
        q_moments = iteration.q_moments(model)
        whole = CompressedRows(basis.rows, basis.basis) if is_kept else None
        rows = sampled.narrowed(basis) if sampled else whole
        return Fit("stream", prepared, model, q_moments, is_guess, False, rows, sample)


def _first_pass(
    problem: Problem, subset: Subset, generator: np.random.Generator
) -> Passes[RowPass]:
    """The statistics of the data, and its products with the first test vectors."""
    if filled := filled_pass(problem, subset):
        return filled
    vectors, at_random = yield from first_vectors(problem, subset, generator)
    request = RowMoments(
        subset,
        test_vectors=vectors,
        capacity=problem.plan.gap_rows * problem.config.model.skips_gaps,
        sampler=problem.sampler_in_fit,
    )
    return RowPass(*(yield from summarise_rows(request)), at_random)
