"""The solver for data that is large both ways: products with a few vectors, pass after pass.

PLS takes at most one pass per component. PCA and PCR run block Krylov iteration until the measured
residual of every component is small. `algebra.sketch` explains why one loop does both.
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field, replace

import numpy as np

from latent_stream.algebra.components import NEGLIGIBLE, Components
from latent_stream.algebra.limits import Spread, fourth_moment
from latent_stream.algebra.methods import Goal
from latent_stream.algebra.narrowing import fit_rows
from latent_stream.algebra.products import Probed
from latent_stream.algebra.projector import project
from latent_stream.algebra.scaling import EPS, column_squares, ratio
from latent_stream.algebra.sketch import Sketch
from latent_stream.engine.costs import SPREAD_PROBES
from latent_stream.engine.reduction import Passes
from latent_stream.errors import AccuracyError, InputError
from latent_stream.solvers.rows import REST, RowMoments, summarise_rows
from latent_stream.solvers.training import Fit, HandOver, Prepared, Problem, Subset

log = logging.getLogger(__name__)

TOLERANCE = 1e-8
"""On the estimated error of each component's direction."""
_STALLED_TOLERANCE = 5e-7
MAX_PASSES = 2000
_FITTED = 1e-8
"""Each pass gets Y's residual by subtraction. Once that is this small beside Y, the subtraction's
rounding would show in the next component, so PLS ends unless the coefficients still move."""


def fit_stream(problem: Problem, subset: Subset) -> Passes[Fit]:
    generator = np.random.default_rng(0)
    keeps_gaps = problem.config.model.missing == "nipals"
    probes = _first_probes(problem, generator)
    request = RowMoments(subset, probes=probes, capacity=problem.plan.gap_rows * keeps_gaps)
    request, groups = yield from summarise_rows(request)
    summary = groups.pop(REST)
    prepared = summary.prepare(problem, subset)
    with_gaps = summary.aside.n_gappy > 0 and keeps_gaps
    is_draft = with_gaps and not summary.holds_all_gaps
    others = prepared.rows(*summary.other_rows()) if with_gaps else probes[:0].copy()
    search = _Search(problem, prepared, others, generator, Sketch.empty(probes.shape[1]))
    search.absorb(ratio(probes, prepared.factor), summary.moments.product)
    request = replace(request, mean=summary.moments.mean, probes=None)
    del summary, probes
    model = yield from search.run(request, drafting=is_draft)
    return Fit("stream", prepared, model, search.spread(model), is_draft)


def _first_probes(problem: Problem, generator: np.random.Generator) -> np.ndarray:
    shape = problem.shape
    if not shape.probes_all_responses:
        return _random(problem, shape.probes, generator)
    count = shape.spare_probes and shape.probes - shape.m
    return np.vstack([_response_probes(problem), _random(problem, count, generator)])


def _response_probes(problem: Problem) -> np.ndarray:
    return np.eye(problem.shape.m, problem.shape.p + problem.shape.m, problem.shape.p)


def _random(problem: Problem, count: int, generator: np.random.Generator) -> np.ndarray:
    """Over X's columns, and for PLS on many responses every other one over Y's."""
    p, probes = problem.shape.p, generator.random((count, problem.shape.p + problem.shape.m))
    probes -= 0.5
    shape = problem.shape
    on_y = np.arange(count) % 2 * (shape.is_pls and not shape.probes_all_responses) > 0
    probes[on_y, :p] = probes[~on_y, p:] = 0
    return probes


def _unexplained(x: np.ndarray, y: np.ndarray, model: Components) -> np.ndarray:
    """Before each component, the largest relative length of a response's residual."""
    scores, left, totals = project(x, model).scores, [], column_squares(np.nan_to_num(y))
    for score, q in zip(scores.T, model.y_loadings.T, strict=True):
        left.append(ratio(column_squares(np.nan_to_num(y)), totals).max())
        y = y - np.outer(score, q)
    return np.sqrt(left)


@dataclass
class _Search:
    problem: Problem
    prepared: Prepared
    others: np.ndarray
    """The rows that are in memory rather than in the sketch."""
    generator: np.random.Generator
    sketch: Sketch
    width: int = 0
    """Probes per pass, where they are more than the model's own directions."""
    earlier: np.ndarray | None = None
    """The last pass's directions, as coordinates in the sketch."""
    spread_images: tuple[np.ndarray, np.ndarray] | None = None
    residuals: list[np.ndarray] = field(default_factory=list)
    stalled: bool = False
    """Whether the last pass found nothing but rounding."""
    max_growth: float = 1e3
    restarted: int = 0
    """The pass at which the basis last started afresh."""
    y_rounding: np.ndarray | float = 0.0
    """By component, the relative rounding in the residual of Y that it starts from."""

    def absorb(self, probes: np.ndarray, answer: Probed, lengths: np.ndarray | float = 0) -> None:
        answer.images *= self.prepared.factor
        rounding = self._reach(probes)
        floors = np.where(rounding > 0, NEGLIGIBLE * np.maximum(rounding, lengths), np.inf)
        before, self.sketch = len(self.sketch), self.sketch.extended(probes, answer, floors)
        self.stalled = len(self.sketch) == before

    def run(self, request: RowMoments, *, drafting: bool) -> Passes[Components]:
        goal, shape = self.prepared.goal(self.problem), self.problem.shape
        self.width, counts = 0 if shape.probes_all_responses else shape.probes, [0]
        for step in range(MAX_PASSES):
            model, wanted, lengths = self._directions(goal)
            counts.append(len(model))
            # A model with too few components gets two more passes to find the others.
            exhausted = not self.width or (len(counts) > 3 and counts[-1] <= counts[-3])
            full = exhausted or goal.enough(model.x_explained) is not None
            if (full and self._has_converged(lengths, goal)) or (drafting and step == 2):
                return model
            if self.stalled and step and goal.is_pls and len(self.residuals[-1]) == len(lengths):
                return self._accurate_part(model)
            if self._remaining_passes() > self.problem.plan.patience:
                raise HandOver(self.problem.plan.others[0], "The spectrum is flat")
            if not full and goal.explained is not None and step:
                self._widen()
            began_at_random = step == 0 and self.width + shape.spare_probes > 0
            probes, asked = self._probes(wanted, lengths, afresh=began_at_random)
            if full and not asked.size:
                return model
            del model, wanted
            yield from self._ask(request, probes, asked, lengths, with_spread=step == 0)
            del probes
        raise AccuracyError(
            f"The stream solver did not converge in {MAX_PASSES} passes. "
            "Raise compute.memory, so that it can hold more vectors or another solver fits."
        )

    def _directions(self, goal: Goal) -> tuple[Components, np.ndarray, np.ndarray]:
        """The model so far; the directions to probe, its own first; and its own ones' lengths."""
        p, rows, width = self.prepared.p, self.sketch.rows, self.sketch.rows.shape[1]
        spare = None if goal.is_pls else fit_rows(rows[:, :p], rows[:, p:], Goal(False, self.width))
        if spare is not None and not len(self.others):
            model = spare.first(goal.enough(spare.x_explained) or len(spare))
        else:
            rows = np.vstack([rows, self.others]) if len(self.others) else rows
            model = fit_rows(
                rows[:, :p], rows[:, p:], replace(goal, count=min(goal.count, len(rows)))
            )
        model = model.above_noise(self.prepared.noise)
        if self.problem.shape.probes_all_responses:
            left = _unexplained(rows[:, :p], rows[:, p:], model)
            steps = np.sqrt(column_squares(model.projection) * column_squares(model.y_loadings))
            matters = (left > _FITTED) | (steps > _FITTED * steps.sum())
            model = model.first(int(np.flatnonzero(matters).max(initial=-1)) + 1)
            self.y_rounding = ratio(16 * EPS, left[: len(model)]).clip(max=_STALLED_TOLERANCE)
        count, lengths = len(model), np.sqrt(model.score_squares)
        with_y = goal.is_pls and self.width > 0
        further = self._beyond(model) if spare is None else spare.weights[:, count:]
        wanted = np.zeros((count + (count if with_y else further.shape[1]), width))
        wanted[:count, :p] = model.projection.T
        if with_y:
            sizes = np.sqrt(column_squares(model.y_loadings))
            wanted[count:, p:] = ratio(model.y_loadings, sizes).T
            lengths = np.append(lengths, lengths * sizes)
        else:
            wanted[count:, :p] = further.T
        return model, wanted, lengths

    def _beyond(self, model: Components) -> np.ndarray:
        """The strongest directions that a PLS model leaves. Once X's strong directions are all
        in the sketch, every component converges at once instead of one per pass."""
        count, x = self.problem.shape.spare_probes, self.sketch.rows[:, : self.prepared.p]
        if not count or len(x) <= len(model):
            return np.zeros((x.shape[1], 0))
        rest = np.linalg.qr(x @ model.projection, mode="complete")[0][:, len(model) :].T @ x
        return fit_rows(rest, rest[:, :0], Goal(False, count)).weights

    def _probes(
        self, wanted: np.ndarray, lengths: np.ndarray, *, afresh: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """What the sketch lacks of the directions, and which of the model's own are among them."""
        own = len(lengths)
        if len(wanted) < self.width:
            wanted = np.vstack(
                [wanted, _random(self.problem, self.width - len(wanted), self.generator)]
            )
        wanted *= self.prepared.factor > 0
        self._make_room(wanted)
        probes = wanted if afresh else self.sketch.remainder(wanted)
        may_decay = self.width or len(self.others)
        if afresh or (may_decay and self._has_decayed(probes, wanted)):
            self.sketch, self.earlier = Sketch.empty(wanted.shape[1]), None
            if self.problem.shape.probes_all_responses:
                wanted = np.vstack([wanted, _response_probes(self.problem)])
            return wanted, np.arange(own)
        open_ = np.ones(len(probes), bool)
        p, squares = self.prepared.p, self.prepared.squares
        bound = sum(
            np.linalg.norm(probes[:own, s], axis=1) * np.sqrt(squares[s].sum())
            for s in (slice(p), slice(p, None))
        )
        open_[:own] = bound > TOLERANCE / 100 * lengths
        probes = probes if open_.all() else probes[open_]
        if self.problem.shape.probes_all_responses and len(self.residuals) < self.restarted + 3:
            probes = np.vstack([probes, self._missed_responses()])
        return probes, np.flatnonzero(open_[:own])

    def _missed_responses(self) -> np.ndarray:
        """What the sketch lacks of responses that were too alike to enter it together."""
        responses = _response_probes(self.problem) * (self.prepared.factor > 0)
        remainders = self.sketch.remainder(responses)
        return remainders[self._reach(remainders) > TOLERANCE * self._reach(responses)]

    def _reach(self, probes: np.ndarray) -> np.ndarray:
        """The size of the terms that each probe's scores add up, and so of their rounding."""
        return np.sqrt(np.einsum("ij,ij,j->i", probes, probes, self.prepared.squares))

    def _has_decayed(self, remainders: np.ndarray, wanted: np.ndarray) -> bool:
        """Random starts, and in time rounding, leave parts in the basis that X does not see.

        A fresh basis is free of them. If it grows as much at once, the data is the cause.
        """
        if (self._reach(remainders) <= self.max_growth * self._reach(wanted)).all():
            return False
        if len(self.residuals) - self.restarted <= 3:
            self.max_growth *= 10
        self.restarted = len(self.residuals)
        return True

    def _make_room(self, wanted: np.ndarray) -> None:
        """A full sketch keeps this pass's directions and the last one's, as LOBPCG does."""
        rows, earlier = self.sketch.rows, self.earlier
        self.earlier = rows @ wanted.T
        if len(rows) + len(wanted) > self.problem.plan.basis:
            keep = [rows[:, self.prepared.p :]] if self.problem.shape.probes_all_responses else []
            keep.append(self.earlier)
            if earlier is not None:
                keep.append(np.pad(earlier, ((0, len(rows) - len(earlier)), (0, 0))))
            self.sketch = self.sketch.restricted(np.hstack(keep))
            self.earlier = self.sketch.rows @ wanted.T

    def _ask(
        self,
        request: RowMoments,
        probes: np.ndarray,
        asked: np.ndarray,
        lengths: np.ndarray,
        *,
        with_spread: bool,
    ) -> Passes[None]:
        count, prepared = len(probes), self.prepared
        is_main = request.subset.held_out is None
        if with_spread and is_main and not self.problem.config.output.scores:
            probes = np.vstack([probes, self._spread_probes()])
        scaled = replace(request, probes=probes * prepared.factor)
        answer: Probed = (yield scaled).pop(REST).moments.product
        del scaled
        if len(probes) > count:
            self.spread_images = (
                probes[count:].astype(np.float32),
                answer.images[count:] * prepared.factor,
            )
        answer = Probed(answer.images[:count], answer.squares[:count, :count], answer.diagonal)
        residuals, scales = np.zeros(len(lengths)), np.zeros(count)
        scales[: len(asked)] = lengths[asked]
        residuals[asked] = np.sqrt(answer.squares.diagonal()[: len(asked)]) / lengths[asked]
        self.residuals.append(residuals)
        log.debug("Largest residual: %.1e", residuals.max(initial=0))
        self.absorb(probes[:count], answer, scales)

    def _has_converged(self, lengths: np.ndarray, goal: Goal) -> bool:
        """A pass measures the residuals of the model before it, and improves on that model."""
        if not self.residuals or len(self.residuals[-1]) < len(lengths):
            return False
        last, before = self.residuals[-1][: len(lengths)], self.residuals[-2:][0][: len(lengths)]
        totals = np.full(len(lengths), self.prepared.x_total)
        if goal.is_pls and self.width:
            totals[len(lengths) // 2 :] = self.prepared.y_squares.sum()
        rounding = NEGLIGIBLE * np.sqrt(totals) / lengths + self.y_rounding
        done = last <= np.maximum(TOLERANCE / 100, rounding)
        # The pass that rebuilds the basis measures whole scores, which gives no rate.
        has_rate = not self.restarted or len(self.residuals) > self.restarted + 2
        in_step = not goal.is_pls or self.problem.shape.spare_probes
        if in_step and has_rate and len(before) == len(last):
            rate, tolerance = ratio(last, before), TOLERANCE / (100 if goal.is_pls else 1)
            done |= (
                (last < 1e-5)
                & (rate < 1)
                & (before > 0)
                & (last * rate <= tolerance * (1 - rate) ** 2)
            )
        return bool(done.all())

    def _accurate_part(self, model: Components) -> Components:
        """Of a model that no further pass would change."""
        worst = self.residuals[-1].reshape(2 if self.width else 1, -1).max(0)
        count = int(np.cumprod(worst <= _STALLED_TOLERANCE).sum())
        return model if count >= len(model) else replace(model.first(count), converged=False)

    def _remaining_passes(self) -> float:
        """At the last pass's rate. PLS with few responses ends by itself."""
        if len(self.residuals) < 3 or not self.width:
            return 0
        before, last = (max(r.max(initial=0), TOLERANCE) for r in self.residuals[-2:])
        return math.log(TOLERANCE / last) / math.log(min(last / before, 0.9))

    def _widen(self) -> None:
        most = self.problem.plan.basis // 3
        if (
            self.width >= most
            and len(self.residuals) > 3
            and self.width < self.prepared.goal(self.problem).count
        ):
            raise InputError(
                f"The variance fraction takes more than the {most} components that fit the memory "
                "budget. Lower model.n_components, or raise compute.memory."
            )
        self.width = min(2 * self.width, most)

    def _spread_probes(self) -> np.ndarray:
        """Probes V with VᵀV ≈ I on X's columns."""
        p, width = self.prepared.p, len(self.prepared.factor)
        if p <= 2 * SPREAD_PROBES:
            return np.eye(p, width)
        signs = self.generator.integers(2, size=(SPREAD_PROBES, width), dtype=np.int8) * 2 - 1
        signs[:, p:] = 0
        return signs / math.sqrt(SPREAD_PROBES)

    def spread(self, model: Components) -> Spread | None:
        if self.spread_images is None:
            return None
        p, prepared = self.prepared.p, self.prepared
        probes, images = (part[:, :p] for part in self.spread_images)
        others = np.nan_to_num(self.others[:, :p])
        fourth = fourth_moment(images + probes @ others.T @ others, probes, model)
        squares = max(prepared.x_total - model.x_explained.sum(), 0)
        return Spread.if_normal(squares, fourth, prepared.census.n_samples, p)
