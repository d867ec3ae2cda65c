"""What a method must say for every solver, job and report to work with it.

A solver compresses the data to a few rows of prepared X and Y that have the data's
cross-products. Any such rows give the same model, so a method never sees the data itself.

In the shapes, k is the number of those rows, p of features, m of responses and A of components.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from latent_stream import config as settings
from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg import lanczos
from latent_stream.linalg.components import Components
from latent_stream.linalg.decompositions import Goal
from latent_stream.linalg.dual_form import fit_in_dual_form
from latent_stream.linalg.nipals import Nipals

Variables = Iterator[tuple[str, Any]]
"""Names from the result's catalogue, with their values flat over features and responses."""
ValidatedBy = Literal["responses", "cells"]
StoredVectors = Callable[[str], Any]
"""Looks up a stored variable by name, and gives it with the components last and 0 at masked cells.
It gives None if the result has no such variable."""


@dataclass(frozen=True)
class Search:
    """How the stream solver looks for a method's components.

    Each pass multiplies the data by some test vectors. Directions that have been tested are known
    exactly from then on.
    """

    width: int
    """The most test vectors in one pass."""
    passes: int
    """The number of passes that the planner should expect."""
    vectors_per_pass: int
    """The number of test vectors that the planner should expect in a pass."""
    held_responses: int = 0
    """Either 0, or m if all of Y is tested first. Each pass then finds one more component."""
    spare: int = 0
    """With `held_responses`, further test vectors that make the passes fewer."""
    is_two_sided: bool = False
    """Whether directions in Y are refined too."""

    @property
    def has_spare_vectors(self) -> bool:
        """Whether all components converge together, with the help of further directions."""
        return bool(self.spare or not self.held_responses)


@dataclass(frozen=True)
class PartialRows:
    """What the stream solver knows so far: rows that have the data's cross-products along every
    direction that it has tested."""

    x: np.ndarray
    y: np.ndarray
    incomplete: np.ndarray
    """Rows of [X Y] with gaps, which are in memory as they are."""
    search: Search
    trim: Callable[[Components], Components]
    """Drops the last components of a model where they are only rounding."""


@dataclass(frozen=True)
class Directions:
    """The model of some `PartialRows`, and the directions that the next pass should test.

    The model is the data's own once the rows hold the scores of its `x` and `y` directions.
    """

    model: Components
    x: np.ndarray
    """The directions in X that must converge (p, i)."""
    y: np.ndarray
    """The directions in Y that must converge (m, j)."""
    lengths: np.ndarray
    """The length of the scores of each direction (i + j,), with those in X first."""
    needed_from: np.ndarray
    """For each direction (i + j,), the index of the first component that depends on it."""
    spare_x: np.ndarray
    spare_y: np.ndarray
    """Further directions in X and in Y, which need not converge and only speed up the others."""

    @classmethod
    def in_x(cls, model: Components, spare: np.ndarray) -> Directions:
        """The directions Z that give the model's scores T = XZ, with none in Y."""
        none, lengths = np.zeros((len(model.y_loadings), 0)), np.sqrt(model.score_squares)
        return cls(model, model.projection, none, lengths, np.arange(len(model)), spare, none)


@dataclass(frozen=True)
class Method(ABC):
    """One of `config.METHODS`. Its entry there says which settings it takes."""

    settings: settings.Model

    predicts: ClassVar[bool] = False
    """Whether Y is regressed on the scores."""
    validated_by: ClassVar[ValidatedBy] = "responses"
    """What cross-validation predicts in the held-out rows: their Y, or hidden cells of their X."""
    has_y_scores: ClassVar[bool] = False
    """Whether each component has scores of Y too, which `y_scores` computes."""
    has_own_weights: ClassVar[bool] = False
    """Whether the weights differ from the loadings."""
    needs_score_series: ClassVar[bool] = False
    """Whether the result has figures that allow for the autocorrelation of the scores."""
    has_north_error: ClassVar[bool] = False
    feels_faint_directions: ClassVar[bool] = False
    """Whether the weights depend on directions of X too faint for XXᵀ to resolve."""
    loads_on_y_scores: ClassVar[bool] = False
    """Whether the loadings are Xᵀu/tᵀu, with u the scores of Y, and not the regression Xᵀt/tᵀt."""
    nipals: ClassVar[type[Nipals] | None] = None
    """The iteration that skips missing cells, if there is one."""
    shortfall: ClassVar[str] = "the rest are past the numerical rank"
    """Why a model may have fewer components than were asked for."""

    @property
    def name(self) -> str:
        return self.settings.method

    def goal(self, prepared: Prepared) -> Goal:
        """How many components to find, given the settings and the rank that the data can have."""
        goal = Goal.of(self.settings.n_components, prepared.x_rank, prepared.x_total)
        # Three standard deviations, or less where a feature has too few values to go that far.
        squared = np.fmin(9 * prepared.variance, prepared.squares)[: prepared.p]
        reach, n_features = float(np.sqrt(squared.max())), int(np.count_nonzero(squared))
        return replace(goal, reach=reach, n_features=n_features)

    @abstractmethod
    def fit_complete(self, x: np.ndarray, y: np.ndarray, goal: Goal) -> Components:
        """The model of x (k, p) and y (k, m), which have no gaps and few more columns than rows."""

    def fit(self, x: np.ndarray, y: np.ndarray, goal: Goal) -> Components:
        """The model of rows in memory, of any shape, with or without gaps."""

        def fit_narrow(x: np.ndarray, y: np.ndarray) -> Components:
            if self.nipals is None or not np.isnan(x.sum() + y.sum()):
                return self.fit_complete(x, y, goal)
            return self.nipals.in_memory(x, y, goal, self.fit_complete)

        return fit_in_dual_form(x, y, fit_narrow)

    def fit_partial(self, rows: PartialRows, goal: Goal) -> Components:
        """The model of the stream solver's rows and its rows with gaps together."""
        x, y = rows.x, rows.y
        if len(rows.incomplete):
            x, y = np.hsplit(np.vstack([np.hstack([x, y]), rows.incomplete]), [x.shape[1]])
        return rows.trim(self.fit(x, y, replace(goal, count=min(goal.count, len(x)))))

    @abstractmethod
    def search(self, count: int, m: int, *, found: int, expensive: bool) -> Search:
        """The stream solver's strategy for `count` components and `m` responses.

        `found` is the number of directions that an earlier attempt turned out to need, or 0.
        `expensive` says whether a pass is worth saving at the price of more arithmetic.
        """

    @abstractmethod
    def directions(self, rows: PartialRows, goal: Goal) -> Directions:
        """Fit the rows that the stream solver has so far, and say what it should test next."""

    def depth(self, count: int) -> int:
        """How many leading directions of X, or of Y, a model of `count` components rests on."""
        return count

    def refitting(self, model: Components, count: int) -> Self:
        """The method that fits `count` components to resampled data, as it fitted this model."""
        return replace(self, settings=self.settings.model_copy(update={"n_components": count}))

    def compared_sides(
        self, x: np.ndarray, y: np.ndarray, goal: Goal
    ) -> tuple[np.ndarray, np.ndarray]:
        """x and y in the form whose covariance the components maximise, for a permutation test."""
        return x, y

    def flops(self, k: int, p: int, m: int, count: int) -> float:
        """A rough count of the operations in `fit_complete`, by which the planner ranks solvers.

        The default is for a symmetric eigendecomposition, taken as 8·side³, or for Lanczos, whose
        thin products run at a third of the speed of a large one.
        """
        if lanczos.pays(min(k, p), count):
            return 3 * lanczos.flops(k, p + m, count) + 2 * k * p * m * self.has_y_scores
        return 8 * k * min(k, p + m) ** 2

    def result_vectors(self) -> tuple[int, int]:
        """For each component, how many arrays over X's and over Y's columns are in memory while
        the result is put together. That includes the copies that labelling makes."""
        return 9, 9

    @abstractmethod
    def variables(self, model: Components, whole: Components, prepared: Prepared) -> Variables:
        """The variables of the result that depend on the method.

        `whole` has every component that was fitted, and `model` those that validation kept.
        """

    def notes(self, model: Components, prepared: Prepared) -> list[str]:
        """Warnings about this model, for the log and the header of the result."""
        return []

    def read(self, stored: StoredVectors, n_samples: int) -> Components:
        """The inverse of `variables`, as far as scoring needs it."""
        loadings, squares = stored("loadings"), stored("score_variance") * (n_samples - 1)
        weights = stored("weights") if self.has_own_weights else loadings
        y_loadings = stored("y_loadings")
        y_loadings = np.zeros((0, len(squares))) if y_loadings is None else y_loadings
        path = stored("y_loadings_by_count")
        return Components(
            weights=weights,
            loadings=loadings,
            y_loadings=y_loadings,
            y_shares=y_loadings * np.sqrt(squares),
            score_squares=squares,
            x_explained=stored("explained_variance") * (n_samples - 1),
            y_path=None if path is None else path[..., 1 : len(squares) + 1],
        )

    def y_scores(self, model: Components, y: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The scores U (n, A) of prepared rows y (n, m), whose scores of X are `scores`.

        Only a method that `has_y_scores` implements this.
        """
        raise NotImplementedError
