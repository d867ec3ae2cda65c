"""The statistics of the training data, and the centring and scaling that follow from them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latent_stream.config import Config
from latent_stream.errors import InputError
from latent_stream.inputs.gaps import Counts, check_gaps
from latent_stream.inputs.labelled import Inputs
from latent_stream.linalg.scaling import EPS, ColumnStats, Scaling
from latent_stream.preprocessing.fill import fill_of
from latent_stream.preprocessing.steps import Step, last_without_inverse, leftover


@dataclass(frozen=True)
class Prepared:
    """The training data's statistics. Weights count as if their mean were 1."""

    steps: tuple[Step, ...]
    counts: Counts
    x: Scaling
    y: Scaling
    factor: np.ndarray
    """(p + m,): takes centred, root-weighted values to the space of the fit; 0 where constant."""
    squares: np.ndarray
    """(p + m,): each column's sum of squares there."""
    variance: np.ndarray
    """(p + m,): its variance there."""
    observed: np.ndarray
    """(p + m,): the weight of its observed cells."""
    noise: np.ndarray
    """(p,): a bound on the part of that which is rounding to the stored type."""
    n_observed: np.ndarray
    """(p + m,): the number of each column's observed cells."""

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        config: Config,
        steps: tuple[Step, ...],
        stats: ColumnStats,
        counts: Counts,
    ) -> Prepared:
        p, m, n = inputs.matrix.n_features, inputs.matrix.n_responses, counts.n_samples
        of_x, of_y = np.zeros(p) + leftover(steps), np.zeros(m) + leftover(steps, side="y")
        stats = stats.above(np.concatenate([of_x, of_y]))
        check_gaps(inputs, config, steps, counts, stats.count)
        check_counts(config, counts)
        _check_values(stats, p)
        x = Scaling.of(stats[:p], config.x.scale, inputs.area, list(inputs.features.spans.values()))
        y = Scaling.of(stats[p:], config.y.scale if config.y else "none", inputs.y_area)
        factor = np.concatenate([x.factor, y.factor]) * stats.varies * np.sqrt(n / counts.weight)
        rounding = np.concatenate(
            [np.full(f.width, max(f.rounding / 2, 4 * EPS)) for f in inputs.matrix.x]
        )
        uncentred = (stats.squares + stats.weight * stats.mean**2)[:p] * factor[:p] ** 2
        edge = (1 + np.sqrt(np.count_nonzero(factor[:p]) / n)) ** 2
        variance = stats.variance * factor**2 * (counts.weight / n)
        observed = stats.weight * (n / counts.weight)
        noise = edge * rounding**2 * uncentred
        return cls(
            steps,
            counts,
            x,
            y,
            factor,
            stats.squares * factor**2,
            variance,
            observed,
            noise,
            stats.count,
        )

    @property
    def p(self) -> int:
        return len(self.noise)

    @cached_property
    def x_total(self) -> float:
        return float(self.squares[: self.p].sum())

    @property
    def y_squares(self) -> np.ndarray:
        return self.squares[self.p :]

    @property
    def y_observed(self) -> float:
        """The weight of Y's observed cells, in the units that the sample weights came in."""
        return float(self.observed[self.p :].sum()) * self.counts.weight / self.counts.n_samples

    @property
    def unfilled_variance(self) -> np.ndarray:
        """(p,): the variance that filling has left out of each column of X.

        A filled cell lacks the part of its value that the fill cannot predict, which a complete
        sample has. Held-out cells have measured that part.
        """
        if (fill := fill_of(self.steps)) is None:
            return np.zeros(self.p)
        model, varies = fill.model, self.factor[: self.p] > 0
        share_filled = varies * (1 - self.n_observed[: self.p] / self.counts.n_samples)
        # The fill's noise is a share of the variance of the values that it sees. A step without an
        # inverse changes their units, and is taken to keep that share.
        variance = self.variance[: self.p]
        if not last_without_inverse(self.steps):
            variance = np.nan_to_num(model.scale * self.x.factor) ** 2
        return share_filled * (model.noise * model.error_factor**2).clip(max=1) * variance

    @property
    def x_rank(self) -> int:
        """The most components that X can have."""
        return min(self.counts.n_samples - 1, int(np.count_nonzero(self.factor[: self.p])))

    @property
    def y_rank(self) -> int:
        return min(self.counts.n_samples - 1, int(np.count_nonzero(self.factor[self.p :])))

    def rows(
        self, values: np.ndarray, weights: np.ndarray, columns: slice | np.ndarray = slice(None)
    ) -> np.ndarray:
        """Rows of [X Y] in the space of the fit. Gaps stay NaN unless their column is masked."""
        mean = np.concatenate([self.x.mean, self.y.mean])[columns]
        rows = values - mean
        np.copyto(rows, 0, where=np.isnan(mean))
        rows *= self.factor[columns]
        rows *= np.sqrt(weights)[:, None]
        return rows

    def unweighted_rows(self, values: np.ndarray) -> np.ndarray:
        """The same rows of [X Y] as if each had the mean weight."""
        return self.rows(values, np.full(len(values), self.counts.weight / self.counts.n_samples))


def check_counts(config: Config, counts: Counts) -> None:
    if counts.n_samples < 2:
        dropped = counts.n_gappy if config.model.drops_gaps else 0
        raise InputError(
            f"A fit needs at least two usable samples, and there are {counts.n_samples} "
            f"({counts.n_empty} empty, {counts.n_without_y} without a response, "
            f"{counts.n_zero_weight} of weight zero, {dropped} dropped for gaps). Check the data."
        )


def _check_values(stats: ColumnStats, p: int) -> None:
    if not np.isfinite(stats.squares).all():
        raise InputError("The values are too large to square in float64. Rescale the data.")
    if not stats.varies[:p].any():
        raise InputError("Every feature is constant over the samples, so there is nothing to fit.")
