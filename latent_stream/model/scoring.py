"""The passes that produce the per-sample variables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import xarray as xr

from latent_stream.engine.reduction import PassOptions, Reduction
from latent_stream.linalg.runs import RunSearch, merged_searches
from latent_stream.linalg.scaling import ColumnStats
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.data_matrix import WEIGHT, Block, DataMatrix, scoring_rows
from latent_stream.model.arrays import SampleArrays
from latent_stream.model.fitted import Model
from latent_stream.model.samples import CLASS_VERDICTS, SAMPLE_LIMITS, Column, Scorer
from latent_stream.model.score_series import TimeOrder
from latent_stream.model.stacker import Stacker
from latent_stream.model.watching import watch_of
from latent_stream.solvers.problem import Subset
from latent_stream.solvers.row_sample import RowSample, RowSampler, is_scattered
from latent_stream.solvers.run_search import Watch, is_series

MAX_DISTANCES = 2**17
"""The most training samples whose T² and Q set the limits. Thirteen lie over a 99.99% limit."""
VERDICTS = ("alarm", *SAMPLE_LIMITS)
FOR_Y_OUTLIERS = ("predictions", "observed", "t2", "prediction_gap_se")
_Y_OUTLIER_CELLS = 2**16
"""About this many residuals set the limits of `y_outlier`. One response gets its scale to 0.3%."""


@dataclass
class Scored:
    """The summary of a scoring pass."""

    q: ColumnStats
    """The moments of Q, over the samples that have a response and a weight above zero."""
    rows: list[np.ndarray] = field(default_factory=list)
    """The row numbers of each block, if the pass gathers its variables and does not write them."""
    values: list[dict[str, np.ndarray]] = field(default_factory=list)
    """The variables of each of those blocks."""
    distances: list[np.ndarray] = field(default_factory=list)
    """For held-out limits, T², Q and the number of gaps (3, k) of training samples."""
    sample: RowSample = field(default_factory=RowSample)
    series: list[np.ndarray] = field(default_factory=list)
    """For the runs of training samples that show their autocorrelation, each one's row number,
    weight and scores (k, 2 + A)."""
    scattered: list[dict[str, np.ndarray]] = field(default_factory=list)
    """The variables `FOR_Y_OUTLIERS` and the extras, of some training samples in each block."""
    runs: RunSearch | None = None

    def scattered_values(self) -> dict[str, np.ndarray]:
        names = self.scattered[0] if self.scattered else ()
        return {name: np.concatenate([part[name] for part in self.scattered]) for name in names}

    def gathered(self, scorer: Scorer, matrix: DataMatrix) -> dict[str, np.ndarray]:
        """Each variable over all samples. The blocks are freed as they are copied."""
        out = scorer.blanks(matrix, matrix.n_samples)
        while self.rows:
            rows = self.rows.pop()
            for name, values in self.values.pop().items():
                out[name][rows] = values
        return out


@dataclass(frozen=True)
class Scoring(Reduction[Scored]):
    """The pass that scores every sample, and writes or gathers the variables."""

    scorer: Scorer = field(compare=False)
    identity: str
    """A hash of the model and the destination, by which a checkpoint of this pass is found."""
    read: ChunkGrid = field(compare=False)
    """The blocks that the input is read in. A chunk of `target` may span several."""
    target: SampleArrays | None = field(default=None, compare=False)
    """The arrays to write the variables to."""
    gather: bool = False
    """Whether, without a `target`, the summary keeps the variables."""
    sampler: RowSampler | None = None
    """Chooses the rows that the summary keeps for held-out limits."""
    order: TimeOrder | None = None
    """Chooses the rows of `Scored.series`."""
    watches: bool = field(default=True, compare=False)
    """Whether the rows are the data's own, in which the pass finds `Scored.runs`."""
    label = "scores"

    @property
    def options(self) -> PassOptions:
        if self.target is None:
            return PassOptions(self.read)
        names, begin = self._written(self.target.arrays), self.target.begin
        is_written = partial(self.target.has_chunks, names, begin)
        return PassOptions(self.target.grid, begin, is_written=is_written)

    def _written(self, names: Iterable[str]) -> list[str]:
        """The variables that this pass writes. `Alarms` writes the training samples' verdicts."""
        later = (*VERDICTS, *CLASS_VERDICTS) if self.scorer.training else ()
        return [name for name in names if name not in later]

    @cached_property
    def _watch(self) -> Watch:
        model = self.scorer.model
        return (
            Watch.of_training(model.stacker.features) if self.scorer.training else watch_of(model)
        )

    def start(self, matrix: DataMatrix) -> Scored:
        watch = self._watch if self.watches and is_series(matrix) else None
        return Scored(ColumnStats.empty(1), runs=watch.start(matrix) if watch else None)

    def add(self, summary: Scored, block: Block) -> Scored:
        out = self.scorer.blanks(block.matrix, len(block.rows))
        for part in block.others(self.read.within(block.region).regions()):
            values = self.scorer.score(part)
            at = _places(part, block)
            for name, own in values.items():
                out[name][at] = own
            if self.scorer.training:
                self._tally(summary, part, values)
            if summary.runs:
                self._watch.add(summary.runs, part)
            del part
        if self.target:
            self.target.write(block.region, {name: out[name] for name in self._written(out)})
        elif self.gather:
            summary.rows.append(block.rows)
            # Class labels become fixed-width text, since a checkpoint holds no Python objects.
            summary.values.append(
                {k: v.astype(str) if v.dtype == "O" else v for k, v in out.items()}
            )
        return summary

    def _tally(self, summary: Scored, block: Block, values: dict[str, np.ndarray]) -> None:
        model, subset = self.scorer.model, Subset(self.scorer.model.steps)
        trains = np.isfinite(values["q"]) & subset.allows(block) & block.has_y
        if (q := values["q"][trains]).size:
            summary.q = summary.q.merge(ColumnStats.of(q[:, None], np.ones(len(q))))
        if model.config.holds_samples_out:
            kept = trains & is_scattered(block.rows, MAX_DISTANCES / model.n_samples)
            summary.distances.append(np.array([values[v][kept] for v in ("t2", "q", "n_missing")]))
        if self.order:
            kept = trains & self.order.is_kept(block.rows, len(model.components))
            weights = block.extras[WEIGHT][kept] if WEIGHT in block.extras else np.ones(kept.sum())
            scores = values["scores"][kept]
            summary.series.append(np.column_stack([block.rows[kept], weights, scores]))
        if "observed" in values and model.predicts_amounts:
            share = _Y_OUTLIER_CELLS / (model.n_samples * block.matrix.n_responses)
            at = np.flatnonzero(trains & is_scattered(block.rows, share))
            given = block.extras | {name: values[name] for name in FOR_Y_OUTLIERS if name in values}
            summary.scattered.append({name: own[at] for name, own in given.items()})
        if self.sampler:
            summary.sample += self.sampler.take(block, subset.tiles)

    def merge(self, first: Scored, second: Scored) -> Scored:
        return Scored(
            first.q.merge(second.q),
            first.rows + second.rows,
            first.values + second.values,
            first.distances + second.distances,
            first.sample + second.sample,
            first.series + second.series,
            first.scattered + second.scattered,
            merged_searches([first.runs, second.runs]),
        )


def _places(part: Block, block: Block) -> slice | np.ndarray:
    """Where a part's rows lie among its block's."""
    if len(block.region) > 1:
        return np.searchsorted(block.rows, part.rows)
    return slice(part.rows[0] - block.rows[0], part.rows[-1] + 1 - block.rows[0])


def verdicts(
    block: Block, t2: np.ndarray, q: np.ndarray, t2_limit: float, q_limit: float
) -> dict[str, np.ndarray]:
    """The `VERDICTS` on a block of training samples. One of weight 0 has no limits and no alarm."""
    counts = Subset().allows(block)
    limits = np.where(counts, t2_limit, np.nan), np.where(counts, q_limit, np.nan)
    return dict(zip(VERDICTS, ((t2 > limits[0]) | (q > limits[1]), *limits), strict=True))


def class_verdicts(model: Model, read: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
    """A classifier's `CLASS_VERDICTS` on training samples, whose scores and Q `read` gives."""
    if model.calibration is None:
        return {}
    q, m = read("q").ravel(), len(model.y.mean)
    scores, step = read("scores").reshape(len(q), -1), scoring_rows(4 * m)
    probabilities, is_unlike = np.full((len(q), m), np.nan), np.zeros(len(q), bool)
    scored = np.flatnonzero(np.isfinite(q))
    for at in np.split(scored, range(step, len(scored), step)):
        own = scores[at]
        probabilities[at], is_unlike[at] = model.judge_classes(own, model.predict(own), q[at])
    return dict(zip(CLASS_VERDICTS, (probabilities, is_unlike), strict=True))


@dataclass(frozen=True)
class Alarms(Reduction[int]):
    """The pass that writes the verdicts from the stored scores, T² and Q, and counts alarms."""

    target: SampleArrays
    model: Model
    t2_limit: float
    q_limit: float
    label = "alarms"

    @property
    def options(self) -> PassOptions:
        return PassOptions(self.target.grid, counts_as_pass=False, resumable=False)

    def start(self, matrix: DataMatrix) -> int:
        return 0

    def add(self, summary: int, block: Block) -> int:
        t2, q = (self.target.read(block.region, name) for name in ("t2", "q"))
        found = verdicts(block, t2.ravel(), q.ravel(), self.t2_limit, self.q_limit)
        found |= class_verdicts(self.model, partial(self.target.read, block.region))
        self.target.write(block.region, found)
        return summary + int(found["alarm"].sum())

    def merge(self, first: int, second: int) -> int:
        return first + second


def templates(columns: Mapping[str, Column], stacker: Stacker) -> dict[str, xr.Variable]:
    """One blank sample of each variable, labelled."""
    one = replace(
        stacker, samples=Coordinates(dict.fromkeys(stacker.samples.dims, 1), stacker.samples.coords)
    )
    return {k: v for name, c in columns.items() for k, v in one.variable(name, c.blanks(1)).items()}


def row_bytes(scorer: Scorer, matrix: DataMatrix) -> int:
    """The bytes that one sample's variables take."""
    return sum(column.blanks(1).nbytes for column in scorer.columns(matrix).values())
