"""The stream solver's loop: fit the rows so far, and test the directions that the model needs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from latent_stream.engine.reduction import Passes
from latent_stream.errors import AccuracyError
from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.components import NEGLIGIBLE, Components
from latent_stream.linalg.decompositions import Goal
from latent_stream.linalg.krylov_basis import KrylovBasis
from latent_stream.linalg.limits import QMoments, fourth_moment
from latent_stream.linalg.scaling import ratio
from latent_stream.linalg.vector_products import VectorProducts
from latent_stream.methods.base import Directions, PartialRows
from latent_stream.solvers.krylov.convergence import TOLERANCE, Convergence, Residuals
from latent_stream.solvers.krylov.products import Centre, multiply
from latent_stream.solvers.krylov.sampled_rows import SampledRows
from latent_stream.solvers.krylov.start_vectors import (
    needs_q_vectors,
    q_vectors,
    random_vectors,
    response_vectors,
)
from latent_stream.solvers.problem import (
    Fallback,
    Problem,
    TooManyComponents,
)

MAX_PASSES = 2000
"""A guard against an endless loop, far above what a search that converges takes."""


@dataclass
class Iteration:
    """Passes of block Krylov iteration, until the method's directions have converged."""

    problem: Problem
    prepared: Prepared
    incomplete: np.ndarray
    """The rows with gaps, which are in memory and not in the Krylov basis."""
    generator: np.random.Generator
    convergence: Convergence
    krylov: KrylovBasis
    sampled: SampledRows | None
    """Follows a sample of the rows, where held-out limits need narrowed ones."""
    width: int = 0
    """Test vectors in each pass; 0 where the model's own directions are all that is tested."""
    earlier: np.ndarray | None = None
    """The last pass's directions, as coordinates in the Krylov basis."""
    q_products: tuple[np.ndarray, np.ndarray] | None = None
    """Random vectors V and their products VXᵀX, from which the variance of Q is estimated."""
    max_growth: float = 1e3
    """How far the test vectors may outgrow their directions before the basis starts afresh. A
    factor of 1,000 loses three digits, which leaves 13 for a tolerance that needs 10."""

    def absorb(
        self,
        test_vectors: np.ndarray,
        answer: VectorProducts,
        lengths: np.ndarray | float = 0,
        sampled: np.ndarray | None = None,
    ) -> np.ndarray:
        """Add a pass's products to the basis. Returns the share of each score that it lacks."""
        answer.products *= self.prepared.factor
        rounding = self._term_size(test_vectors)
        floors = np.where(rounding > 0, NEGLIGIBLE * np.maximum(rounding, lengths), np.inf)
        return self.krylov.extend(test_vectors, answer, floors, sampled)

    def run(
        self, centre: Centre, *, as_initial_guess: bool, began_at_random: bool
    ) -> Passes[Components]:
        """Alternate between fitting the basis's rows and a pass, until the model is the data's own.

        `as_initial_guess` stops after two passes, since NIPALS will refine the model anyway.
        `began_at_random` says that the first test vectors were random, so that the basis starts
        afresh from the directions that they found.
        """
        goal, search = self.problem.method.goal(self.prepared), self.convergence.search
        self.width, counts = 0 if search.held_responses else search.width, [0]
        for step in range(MAX_PASSES):
            found = self._directions(goal)
            if self.convergence.is_too_steep(found.lengths):
                yield from self._start_without_spare_vectors(centre)
                began_at_random = False
                found = self._directions(goal)
            model, lengths = found.model, found.lengths
            counts.append(len(model))
            # A model with too few components gets two more passes to find the others.
            exhausted = not self.width or (len(counts) > 3 and counts[-1] <= counts[-3])
            full = exhausted or goal.enough(model.x_explained) is not None
            if (full and self.convergence.is_reached(found)) or (as_initial_guess and step == 2):
                return model
            if self.convergence.has_ended(found):
                return self.convergence.accurate_part(found)
            if self.convergence.remaining_passes() > self.problem.plan.patience:
                raise Fallback(self.problem.plan.others[0], "The spectrum is flat")
            if not full and goal.explained is not None and step:
                self._widen(goal, model)
            wanted = self._side_by_side(found)
            del found
            test_vectors, tested = self._test_vectors(
                wanted, lengths, afresh=began_at_random and not step
            )
            if full and not tested.size:
                return model
            del model, wanted
            yield from self._run_pass(
                centre, test_vectors, tested, lengths, with_q_moments=step == 0
            )
            del test_vectors
        raise AccuracyError(
            f"The stream solver did not converge in {MAX_PASSES} passes. "
            "Raise compute.memory, so that it can hold more vectors or another solver fits."
        )

    def _start_without_spare_vectors(self, centre: Centre) -> Passes[None]:
        """Start again from the responses alone, and find one component in each pass."""
        test_vectors, none = response_vectors(self.problem.shape), np.zeros(0, int)
        self._clear_basis()
        yield from self._run_pass(centre, test_vectors, none, none, with_q_moments=False)
        self.convergence = Convergence(replace(self.convergence.search, spare=0), self.prepared)

    def _clear_basis(self) -> None:
        self.krylov.clear()
        self.earlier = None

    def _directions(self, goal: Goal) -> Directions:
        """Have the method fit the rows so far, and say what to test next."""
        p, rows, search = self.prepared.p, self.krylov.rows, self.convergence.search

        def trim(model: Components) -> Components:
            model = model.above_noise(self.prepared.noise)
            if not search.held_responses:
                return model
            known = np.vstack([rows, self.incomplete]) if len(self.incomplete) else rows
            return self.convergence.until_y_is_fitted(known[:, :p], known[:, p:], model)

        now = replace(search, width=self.width)
        partial = PartialRows(rows[:, :p], rows[:, p:], self.incomplete, now, trim)
        return self.problem.method.directions(partial, goal)

    def _side_by_side(self, found: Directions) -> np.ndarray:
        """As rows over [X Y]: the model's own directions, and then the spare ones."""
        p, parts = self.prepared.p, [found.x, found.y, found.spare_x, found.spare_y]
        count = sum(part.shape[1] for part in parts)
        if 3 * count > self.problem.plan.basis and not self.problem.shape.is_fraction:
            raise TooManyComponents(count, 2 * count)
        wanted, start = np.zeros((count, len(self.prepared.factor))), 0
        for part, columns in zip(parts, 2 * (slice(p), slice(p, None)), strict=True):
            wanted[start : start + part.shape[1], columns] = part.T
            start += part.shape[1]
        return wanted

    def _test_vectors(
        self, wanted: np.ndarray, lengths: np.ndarray, *, afresh: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The vectors for the next pass, and which of the model's own directions they stand for.

        Each is a direction less the part whose scores the basis holds already. A direction is left
        out once that remainder is provably within tolerance.
        """
        own, shape = len(lengths), self.problem.shape
        if len(wanted) < self.width:
            lacking = self.width - len(wanted)
            wanted = np.vstack([wanted, random_vectors(shape, lacking, self.generator)])
        wanted *= self.prepared.factor > 0
        self._make_room(wanted)
        test_vectors = wanted if afresh else self.krylov.remainder(wanted)
        may_decay = self.width or self.convergence.search.spare or len(self.incomplete)
        if afresh or (may_decay and self._has_decayed(test_vectors, wanted)):
            self._clear_basis()
            if shape.search.held_responses:
                wanted = np.vstack([wanted, response_vectors(shape)])
            return wanted, np.arange(own)
        unresolved = np.ones(len(test_vectors), bool)
        unresolved[:own] = self._score_bound(test_vectors[:own]) > TOLERANCE / 100 * lengths
        test_vectors = test_vectors if unresolved.all() else test_vectors[unresolved]
        if shape.search.held_responses and self.convergence.since_restart < 3:
            test_vectors = np.vstack([test_vectors, self._missed_responses()])
        return test_vectors, np.flatnonzero(unresolved[:own])

    def _score_bound(self, test_vectors: np.ndarray) -> np.ndarray:
        """An upper bound on the length of each vector's scores: |Xv| ≤ |X||v|, and the same for
        Y."""
        p, squares = self.prepared.p, self.prepared.squares
        of_x, of_y = (
            np.linalg.norm(test_vectors[:, side], axis=1) * np.sqrt(squares[side].sum())
            for side in (slice(p), slice(p, None))
        )
        return of_x + of_y

    def _missed_responses(self) -> np.ndarray:
        """What the Krylov basis lacks of responses that were too alike to enter it together."""
        responses = response_vectors(self.problem.shape) * (self.prepared.factor > 0)
        remainders = self.krylov.remainder(responses)
        return remainders[self._term_size(remainders) > TOLERANCE * self._term_size(responses)]

    def _term_size(self, test_vectors: np.ndarray) -> np.ndarray:
        """The size of the terms that each test vector's scores add up, and so of their rounding."""
        return np.sqrt(np.einsum("ij,ij,j->i", test_vectors, test_vectors, self.prepared.squares))

    def _has_decayed(self, remainders: np.ndarray, wanted: np.ndarray) -> bool:
        """Whether the remainders have grown so large that their scores would be mostly rounding.

        Random starts, and in time rounding, leave parts in the basis that X maps to zero, and a
        fresh basis is free of them. If that one grows as much at once, the data is the cause, and
        the limit is raised.
        """
        if (self._term_size(remainders) <= self.max_growth * self._term_size(wanted)).all():
            return False
        if self.convergence.since_restart <= 3:
            self.max_growth *= 10
        self.convergence.restarted = self.convergence.passes
        return True

    def _make_room(self, wanted: np.ndarray) -> None:
        """A full Krylov basis keeps this pass's directions and the last one's, as LOBPCG does."""
        rows, earlier = self.krylov.rows, self.earlier
        self.earlier = rows @ wanted.T
        if len(rows) + len(wanted) > self.problem.plan.basis:
            keep = [rows[:, self.prepared.p :]] if self.convergence.search.held_responses else []
            keep.append(self.earlier)
            if earlier is not None:
                keep.append(np.pad(earlier, ((0, len(rows) - len(earlier)), (0, 0))))
            self.krylov.restrict(np.hstack(keep))
            self.earlier = self.krylov.rows @ wanted.T

    def _run_pass(
        self,
        centre: Centre,
        test_vectors: np.ndarray,
        tested: np.ndarray,
        lengths: np.ndarray,
        *,
        with_q_moments: bool,
    ) -> Passes[None]:
        """Multiply the data by the vectors, extend the basis, and record the residuals."""
        count, prepared = len(test_vectors), self.prepared
        is_main = centre.subset.held_out is None
        if with_q_moments and is_main and needs_q_vectors(self.problem.config):
            test_vectors = np.vstack([test_vectors, q_vectors(self.problem.shape, self.generator)])
        recording = self.sampled.recording(self.krylov, centre.multiplied) if self.sampled else None
        answer, records = yield from multiply(centre, test_vectors, prepared.factor, recording)
        sampled = None
        if self.sampled and records:
            sampled = self.sampled.scores(test_vectors, records, self.krylov)[:count]
        del records, recording
        if len(test_vectors) > count:
            self.q_products = (
                test_vectors[count:].astype(np.float32),
                answer.products[count:] * prepared.factor,
            )
        answer = answer[:count]
        own, scales = len(tested), np.pad(lengths[tested], (0, count - len(tested)))
        before = len(self.krylov)
        missed = self.absorb(test_vectors[:count], answer, scales, sampled)
        squares, products = answer.squares.diagonal()[:own], answer.products[:own, : prepared.p]
        measured = np.zeros((3, len(lengths)))
        measured[:, tested] = (
            np.sqrt(squares) / lengths[tested],
            ratio(np.vecdot(products, products), squares),
            missed[:own],
        )
        size, explained, lacking = measured
        self.convergence.record(Residuals(size, explained, lacking, len(self.krylov) > before))

    def _widen(self, goal: Goal, model: Components) -> None:
        """Double the test vectors, since a variance fraction needs more components than they
        find."""
        most = self.problem.plan.basis // 3
        if most <= self.width < goal.count and self.convergence.passes > 3:
            # The strongest k of the r directions left explain at least k/r of what is left.
            found, total = model.x_explained.sum(), self.prepared.x_total
            share = ((goal.explained or total) - found) / (total - found)
            enough = max(len(model) + math.ceil(share * (goal.count - len(model))), most + 1)
            raise TooManyComponents(min(math.ceil(1.5 * most), enough), enough)
        self.width = min(2 * self.width, most)

    def q_moments(self, model: Components) -> QMoments | None:
        """The mean of Q exactly, and its variance from random vectors, assuming normal
        residuals."""
        if self.q_products is None:
            return None
        p, prepared = self.prepared.p, self.prepared
        test_vectors, products = (part[:, :p] for part in self.q_products)
        others = np.nan_to_num(self.incomplete[:, :p])
        fourth = fourth_moment(products + test_vectors @ others.T @ others, test_vectors, model)
        squares = max(prepared.x_total - model.x_explained.sum(), 0)
        return QMoments.if_normal(squares, fourth, prepared.counts.n_samples, p)
