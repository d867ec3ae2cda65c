"""Which fits can take their Gram matrix from panels of rows, and what that costs them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from latent_stream.engine.reduction import ROWS
from latent_stream.matrix.data_matrix import tile_rows, vector_product_rows
from latent_stream.preprocessing.steps import Side, steps_of
from latent_stream.solvers.base import FLOPS, SWEEP_RATE, Needs, count_rounds
from latent_stream.solvers.gram.panels import BASIS_ROWS, count_reads, strip_rows
from latent_stream.solvers.gram.rotated import deferred_steps
from latent_stream.solvers.gram.workspace import refitting_bytes, workspace_bytes
from latent_stream.solvers.shape import Shape
from latent_stream.tuning import current_tuning

# These constants are rules of thumb.
_SHRINKING, _MOST_PANELS = 0.92, 40
"""Each size of panel that the planner tries is this share of the last, down to 1/40 of the rows."""
_FEWEST_SAMPLES = 8
_MOST_HELD_RESPONSES = 2**24
"""The cells of a Y that stays in memory as it is, which it must for the errors of the folds."""
_FLOAT32_FLOPS = 2e10
"""Below this many operations, float32 saves less than a tenth of a second."""
_ALARMING_SHARE = 4
"""Room for the rows that may alarm is planned at this many times the nominal share."""


@dataclass(frozen=True)
class PanelShape:
    """The sizes and costs of this route for a fit of some `Shape`."""

    shape: Shape

    @cached_property
    def sides(self) -> tuple[Side, ...]:
        """The sides that get a Gram matrix and are rotated: X, and a wide Y without folds."""
        return ("x", "y") if self.shape.m > self.shape.n and not self.shape.folds else ("x",)

    @property
    def _widths(self) -> list[int]:
        return [self.shape.p, self.shape.m][: len(self.sides)]

    @property
    def is_scaled(self) -> bool:
        """Whether the columns' statistics must be known before the Gram matrix."""
        return any(getattr(self.shape.config, side).scale != "none" for side in self.sides)

    @property
    def scales_folds(self) -> bool:
        """Whether each fold needs a Gram matrix of its own."""
        return self.is_scaled and bool(self.shape.folds)

    @property
    def learns_on_the_way(self) -> bool:
        """Whether the rows that go into the Gram matrix depend on nothing that is learned."""
        return self._defers_learning and not self.is_scaled

    @cached_property
    def _defers_learning(self) -> bool:
        """Whether all the steps that learn can wait until their side is rotated."""
        steps = self.shape.inputs.steps
        earlier = [
            step
            for side in self.sides
            for step in steps_of(steps, side)[: -len(deferred_steps(steps, side)) or None]
        ]
        reads_other_rows = any(step.of_all_months for step in steps)
        return not (reads_other_rows or any(step.n_sums for step in earlier))

    @property
    def gives_scores(self) -> bool:
        """Whether the rotated rows give every per-sample variable but the causes of alarms."""
        shape = self.shape
        has_fill = any(step.fills_gaps for step in shape.inputs.steps)
        return not has_fill and ("y" not in self.sides or not shape.method.predicts)

    @property
    def tries_float32(self) -> bool:
        flops = self.shape.n**2 * self.shape.p
        return current_tuning().always_try_float32 or flops >= _FLOAT32_FLOPS

    def panel_sizes(self) -> list[int]:
        """The rows that a panel may have, from the most. Empty if this route cannot fit."""
        shape, matrix = self.shape, self.shape.inputs.matrix
        holds_y = "y" in self.sides or shape.n * shape.m <= _MOST_HELD_RESPONSES
        serves_folds = self._defers_learning or not shape.folds
        if not (shape.p > shape.n >= _FEWEST_SAMPLES and holds_y and serves_folds):
            return []
        # A float64 panel has half the rows, and needs at least one position of the first dimension.
        fewest = max(2 * shape.n // matrix.samples[matrix.lead], shape.n // _MOST_PANELS)
        sizes = [shape.n * (1 if self.tries_float32 else 2)]
        while (smaller := int(sizes[-1] * _SHRINKING)) >= fewest:
            sizes.append(smaller)
        return [size for size in sizes if size >= fewest]

    def panel_bytes(self, rows: int) -> int:
        return 4 * rows * max(self._widths)

    @property
    def _square(self) -> int:
        """The bytes of the factors of the rotated sides."""
        return 8 * self.shape.n * (self.shape.n + BASIS_ROWS) * len(self.sides)

    @property
    def _held_y(self) -> int:
        return 8 * self.shape.n * self.shape.m * ("y" not in self.sides)

    def _solving_bytes(self, at_once: int) -> int:
        """The Gram matrices, and for each model its factors, its rows and its workspace."""
        data = self._square + self._held_y
        return data + at_once * (2 * data + workspace_bytes(self.shape))

    def fits_at_once(self, panel_rows: int) -> int:
        """Two models are fitted side by side where the panel has left room for the second.

        A panel takes about half of the room, and the blocks that stream past it the rest.
        Folds with scales of their own leave less, since their matrices wait beside the models.
        """
        room = self.panel_bytes(panel_rows) * (1 if self.scales_folds else 2)
        return 2 if room >= self._solving_bytes(2) else 1

    def keeps_factors(self, panel_rows: int) -> bool:
        """Whether the factors outlast the fit, as its `StandIn`.

        Beside a second side or the folds' matrices, they stay only to spare the scores their read.
        """
        spares_a_read = self.shape.config.output.scores and self._has_room_for_alarms(panel_rows)
        is_tight = len(self.sides) > 1 or self.scales_folds
        return self.gives_scores and (spares_a_read or not is_tight)

    @property
    def _row_bytes(self) -> int:
        x = self.shape.inputs.matrix.x
        return self.shape.p * max(f.packing.decoded_dtype(f.dtype).itemsize for f in x)

    def most_kept_rows(self, panel_rows: int) -> int:
        """The rows that may be kept to name the causes of their alarms.

        They take the panel's place in the last pass, beside the factor and the training rows.
        """
        shape = self.shape
        alarming = math.ceil(_ALARMING_SHARE * (1 - shape.config.limits.confidence) * shape.n) + 16
        room = self.panel_bytes(panel_rows) - 3 * self._square // 2 - shape.fit_bytes
        is_wanted = self.gives_scores and shape.config.output.scores
        return max(min(alarming, room // self._row_bytes), 0) * is_wanted

    def _has_room_for_alarms(self, panel_rows: int) -> bool:
        """Whether the rows that may be kept are clearly more than T² and Q should mark in all."""
        config = self.shape.config
        expected = 3 * (1 - config.limits.confidence) * self.shape.n * config.output.scores
        return self.most_kept_rows(panel_rows) >= expected

    @property
    def _vectors_per_fold(self) -> int:
        """The vectors that a fold projects back: its coefficients, or else all that it learned."""
        shape, validation = self.shape, self.shape.config.validation
        if not shape.validates_responses:
            learned = 1 + sum(step.n_sums for step in shape.inputs.steps)
            return shape.count + learned * (not self.is_scaled)
        choices = shape.count if validation and validation.choose else 1
        return min(shape.count, choices * shape.m) * shape.has_coefficients

    def _row_passes(self, reads: float, rounds: int) -> float:
        """The reads for the Gram matrix, and the other passes but for that of the scores."""
        shape = self.shape
        learning = shape.learning_steps - min(shape.learning_steps, self.learns_on_the_way)
        of_cells = bool(shape.folds) and not shape.validates_responses
        return learning + self.is_scaled + reads + rounds * (1 + of_cells)

    @property
    def _product_seconds(self) -> float:
        """Of the products in the Gram matrices of one model."""
        speed = FLOPS * (3 if self.tries_float32 else 1.5)
        return self.shape.n**2 * sum(self._widths) / speed

    @property
    def _split_seconds(self) -> float:
        """Of one read for them, at about five elementwise operations for each cell."""
        return self.shape.n * sum(self._widths) * 5 / SWEEP_RATE

    def needs(self, batch: int, panel_rows: int) -> Needs:
        shape, square, at_once = self.shape, self._square, self.fits_at_once(panel_rows)
        n, d, width, count = shape.n, shape.p + shape.m, max(self._widths), shape.count
        rounds = count_rounds(shape, batch)
        held_y = self._held_y
        of_folds = min(batch, shape.folds) * self._vectors_per_fold
        vectors = 8 * (d * (1 + shape.method.has_y_scores) * count + shape.p * of_folds)
        small_fits = min(batch, shape.folds) * shape.fit_bytes * (n + shape.m) // d
        rotated, alarming = 2 * (square + held_y), self.most_kept_rows(panel_rows) * self._row_bytes
        kept = rotated - square * (not self.keeps_factors(panel_rows))
        strip = max(4 * strip_rows(panel_rows), 8 * strip_rows(0)) * width
        in_panels = self.panel_bytes(panel_rows) + held_y + 8 * BASIS_ROWS * width
        beside_strip = strip + shape.tile_bytes(tile_rows(width), 1) * width // d
        height = panel_rows if self.tries_float32 else panel_rows // 2
        reads = count_reads(n, max(height, 1))
        gram_seconds = self._product_seconds + reads * self._split_seconds
        flops = shape.method.flops(n, n, min(n, shape.m), count)
        needs = Needs(
            per_thread=vectors + 8 * 6 * d + shape.tile_bytes(vector_product_rows(d), 0.5),
            resident=rotated + vectors + small_fits,
            solve=max(
                self._solving_bytes(at_once),
                rotated + alarming + 3 * (vectors + shape.fit_bytes),
                kept + refitting_bytes(shape) + shape.fit_bytes,
            )
            + small_fits,
            other_passes=((in_panels + square * 5 // 8, beside_strip + shape.step_sums_bytes),),
            passes={ROWS: self._row_passes(reads, rounds)},
            work=gram_seconds + n * d * (4 / SWEEP_RATE + 2 * (count + rounds * of_folds) / FLOPS),
            solves=math.ceil((shape.folds + 2) / at_once) + 2,
            solve_seconds=flops / FLOPS + 40 * n * n / SWEEP_RATE,
            rounds=0,
            kept=kept,
            is_rotated=True,
            gives_scores=self.gives_scores and self._has_room_for_alarms(panel_rows),
            is_local=True,
        )
        if not self.scales_folds:
            return needs
        return self._with_scaled_folds(needs, batch, panel_rows, reads, (in_panels, beside_strip))

    def _with_scaled_folds(
        self, needs: Needs, batch: int, panel_rows: int, reads: float, in_panels: tuple[int, int]
    ) -> Needs:
        """`needs` with those of `ScaledFolds`, which run while the model of all samples is held.

        `in_panels` is what the panel and what each thread's strip take.
        """
        shape, at_once = self.shape, self.fits_at_once(panel_rows)
        n, d, sums = shape.n, shape.p + shape.m, shape.step_sums_bytes
        rounds, batch = count_rounds(shape, batch), min(batch, shape.folds)
        held = needs.kept + shape.fit_bytes
        learned, statistics = sums // 2, 8 * d * 12
        # Each fold keeps its factors and its weights, and all its statistics if it hides cells.
        scales = batch * (8 * d * 3 + (learned + statistics) * (not shape.validates_responses))
        # The pieces of a triangle overlap its diagonal by a strip, and two float32 ones fill one.
        triangles = math.ceil(batch / 2) if self.tries_float32 else batch
        triangles *= 4 * n * (n + min(strip_rows(panel_rows), n))
        earlier = batch * learned * (shape.learning_steps > 1)
        learning = held + earlier, (batch + 1) * sums + shape.tile_bytes(tile_rows(d), 4)
        tile = shape.tile_bytes(vector_product_rows(d), 0.5)
        measuring = held + batch * learned, (batch + 2) * statistics // 2 + tile
        multiplying = held + scales + triangles + in_panels[0], in_panels[1]
        solving = scales + triangles + self._solving_bytes(at_once)
        between = max(solving, (2 * batch + 1) * sums + batch * (learned + statistics))
        sweeps = 3 + 4 * len(shape.inputs.steps)
        of_fold = self._product_seconds + n * d * sweeps / SWEEP_RATE
        return replace(
            needs,
            resident=needs.resident + scales,
            solve=max(needs.solve, held + between),
            other_passes=(*needs.other_passes, learning, measuring, multiplying),
            passes={ROWS: needs.passes[ROWS] + 1 + rounds * (shape.learning_steps + 1 + reads)},
            work=needs.work + shape.folds * of_fold + rounds * reads * self._split_seconds,
            solves=(shape.folds + 1) * math.ceil(2 / at_once) + 2,
        )
