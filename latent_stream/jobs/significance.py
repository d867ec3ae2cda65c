"""The stage of a fit that adds standard errors and p-values, as `[significance]` asks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import psutil

from latent_stream.config import Significance
from latent_stream.engine.blas import ambient_blas_threads
from latent_stream.engine.budget import room_for
from latent_stream.engine.executor import Executor
from latent_stream.engine.heap import keep_under
from latent_stream.engine.reduction import ROWS, Passes
from latent_stream.errors import InputError
from latent_stream.jobs.training import Trained
from latent_stream.linalg.components import Components
from latent_stream.linalg.decompositions import Goal
from latent_stream.matrix.data_matrix import Block, tile_rows
from latent_stream.methods.base import Method
from latent_stream.preprocessing.steps import final_baselines
from latent_stream.significance.bootstrap import SPARE_COMPONENTS, Bootstrap
from latent_stream.significance.dependence import Dependence, cycle_terms, dates_of, grouping
from latent_stream.significance.permutation import PermutationTest, without_sorting
from latent_stream.significance.rows import Rows, Source, StoredRows, gathered
from latent_stream.significance.sizes import MEAN_HARMONICS, SPREAD_HARMONICS, Sizes
from latent_stream.significance.standard_errors import Machine, standard_errors
from latent_stream.significance.subspace import Scores, Subspace, find_subspace
from latent_stream.solvers.problem import Subset
from latent_stream.solvers.row_sample import DualRows, is_scattered
from latent_stream.tuning import current_tuning


def check_block_length(settings: Significance, n_samples: int) -> None:
    if settings.block_length != "auto" and 2 * settings.block_length > n_samples:
        raise InputError(
            f"significance.block_length = {settings.block_length} leaves fewer than two blocks of "
            f'the {n_samples:,} samples. Lower it, or set it to "auto".'
        )


def with_significance(executor: Executor, trained: Trained) -> Trained:
    """The fit with the variables of `[significance]`, and with header entries on their method."""
    variables, facts = executor.run(_Resampling(executor, trained).run())
    facts = trained.facts | {"significance": facts}
    return replace(trained, statistics=trained.statistics | variables, facts=facts)


@dataclass(frozen=True)
class _Resampling:
    executor: Executor
    trained: Trained

    @property
    def n(self) -> int:
        return self.trained.model.n_samples

    @cached_property
    def method(self) -> Method:
        model = self.trained.model
        return model.method.refitting(model.components, len(model.components) + SPARE_COMPONENTS)

    @cached_property
    def goal(self) -> Goal:
        return self.method.goal(self.trained.fit.prepared)

    @cached_property
    def sizes(self) -> Sizes:
        count = len(self.trained.model.components)
        is_dual = isinstance(self.trained.fit.rows, DualRows)
        return Sizes(self.trained.problem.shape, count, self.method.depth(count), is_dual)

    @cached_property
    def stored(self) -> StoredRows:
        problem, prepared = self.trained.problem, self.trained.fit.prepared
        subset = Subset(prepared.steps, class_factors=problem.class_factors(None))
        return StoredRows(
            subset, prepared, len(self.sizes.columns), problem.config.model.drops_gaps
        )

    def run(self) -> Passes[tuple[dict[str, np.ndarray], dict[str, Any]]]:
        problem, settings = self.trained.problem, self.sizes.settings
        source, scores = yield from self._source()
        subspace = yield from find_subspace(source, scores, self.sizes, self.n)
        take = partial(_scattered, subspace, self.sizes.held_rows / self.n)
        held = Rows.joined((yield from gathered(source, take)))
        dependence = Dependence(grouping(problem), held.numbers)
        dates = dates_of(problem.inputs.samples, held.numbers)
        length = self._block_length(dependence, subspace.leading(held), is_dated=dates is not None)
        variables: dict[str, np.ndarray] = {}
        facts: dict[str, Any] = {}
        if settings.permutations:
            test, facts = self._test(held, dependence, dates, in_blocks=length > 1)
            x, y = subspace.leading(held)
            variables["p_value"] = test.p_values(x, y, self.sizes.count)
        if settings.bootstrap:
            units = dependence.units(length)
            bootstrap = Bootstrap(self.method, self.goal, self.sizes, subspace, self.stored, held)
            model, machine = self.trained.model.components, self._machine()
            variables |= yield from standard_errors(bootstrap, model, units, machine)
            facts |= {"n_replicates": settings.bootstrap, "n_blocks": len(units)}
        return variables, facts

    def _source(self) -> Passes[tuple[Source, Scores]]:
        """The gram solver's rows where they serve, and otherwise the data itself."""
        model, dual = self.trained.model, self.trained.fit.rows
        scores = partial(_scores, model.method, model.components)
        if not (self.sizes.uses_dual_rows and isinstance(dual, DualRows)):
            return self.stored, scores
        sides = (dual.x, dual.y)[: self.stored.n_sides]
        sides = tuple(np.nan_to_num(x) if np.isnan(x.sum()) else x for x in sides)
        rows = Rows(sides, dual.numbers, dual.weights / dual.weights.mean())
        # The model's vectors are over the features, and so cannot score rotated rows.
        names, values = ("scores", "y_scores")[: len(sides)], self.trained.values
        if all(name in values for name in names):
            known = np.nan_to_num(np.hstack([values[name][dual.numbers] for name in names]))
        else:
            parts = yield from gathered(self.stored, partial(_scored, scores))
            known = Rows.joined(parts).same_samples(rows).sides[0]
        return rows, lambda rows: known

    def _block_length(
        self, dependence: Dependence, sides: list[np.ndarray], *, is_dated: bool
    ) -> int:
        """In groups of the rows that are held."""
        wanted = self.sizes.settings.block_length
        if wanted != "auto":
            n_groups = dependence.group_of(dependence.numbers).max() + 1
            thinned = len(dependence) / n_groups if len(dependence.numbers) < self.n else 1
            return min(math.ceil(wanted * thinned), len(dependence) // 2)
        x, y = sides[0], sides[1] if len(sides) > 1 else sides[0][:, :0]
        model = self.method.fit(x, y, self.goal).first(self.sizes.count)
        if not is_dated:
            x = without_sorting(x, y, classes=self.method.settings.classifies)
        return dependence.block_length(model, x, is_dated=is_dated)

    def _test(
        self, held: Rows, dependence: Dependence, dates: np.ndarray | None, *, in_blocks: bool
    ) -> tuple[PermutationTest, dict[str, Any]]:
        """The test, and the header's entries on it."""
        settings = self.sizes.settings
        dates = None if settings.block_length == 1 else dates
        # Shifts are valid for independent samples too, and for a dependence too faint to be found.
        cyclic = in_blocks or (dates is not None and len(dependence) > settings.permutations)
        count = min(settings.permutations, len(dependence) - 1) if cyclic else settings.permutations
        orders = partial(dependence.orders, settings.seed, count, cyclic=cyclic)
        terms = self._terms(held.numbers, dates)
        facts = {"n_permutations": count, "cyclic": cyclic, "n_tested": len(held.numbers)}
        return PermutationTest(self.method, self.goal, held.weights, *terms, orders, cyclic), facts

    def _terms(
        self, numbers: np.ndarray, dates: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`PermutationTest.terms` and `spread_terms`: the steps' baselines, and the cycles."""
        steps, none = self.trained.model.steps, np.zeros((len(numbers), 0))
        terms, spread_terms = [none], none
        of_x, of_y = (final_baselines(steps, side, of_any_months=True) for side in ("x", "y"))
        if baselines := of_x + of_y:
            extras = Block(self.executor.matrix, {}).extras
            extras = {name: values[numbers] for name, values in extras.items()}
            terms += [step.terms(extras) for step in baselines]
        if dates is not None:
            terms.append(cycle_terms(dates, MEAN_HARMONICS))
            spread_terms = cycle_terms(dates, SPREAD_HARMONICS)
        return np.hstack(terms), spread_terms

    def _room(self, working_bytes: int) -> int:
        """`Machine.room`."""
        resources, layout, shape = self.executor.resources, self.executor.layout, self.sizes.shape
        keep_under(0)
        if resources.client is None:
            resources = replace(resources, baseline=psutil.Process().memory_info().rss)
        tiles = shape.tile_bytes(tile_rows(shape.p + shape.m), 3)
        per_thread = layout.read_plans[ROWS].memory + tiles + working_bytes
        room = room_for(resources, layout.n_threads) - layout.n_threads * per_thread
        room -= 3 * 8 * shape.p * self.sizes.count  # the sums of `Spread`, and one more
        room = max(room, self.sizes.least_room(layout.n_threads))
        return min(room, current_tuning().resampling_bytes)

    def _machine(self) -> Machine:
        resources, n_threads = self.executor.resources, self.executor.layout.n_threads
        ambient = [] if resources.threads_are_set else ambient_blas_threads()
        return Machine(self._room, n_threads, min([resources.threads, *ambient]))


def _scores(method: Method, model: Components, rows: Rows) -> np.ndarray:
    scores = rows.sides[0] @ model.projection
    return np.hstack([scores, *(method.y_scores(model, y, scores) for y in rows.sides[1:])])


def _scored(scores: Scores, rows: Rows) -> Rows:
    return replace(rows, sides=(scores(rows),))


def _scattered(subspace: Subspace, share: float, rows: Rows) -> Rows:
    """The reduced rows of an evenly spread `share` of the samples."""
    return subspace.reduced(rows if share >= 1 else rows.part(is_scattered(rows.numbers, share)))
