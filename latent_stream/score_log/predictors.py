"""The step from scores to responses of each model in a log.

Lab values may come after a sample has left the input and its model has been replaced. With these
the log can still give that sample's Y scores, and its errors for each number of components.
"""

from __future__ import annotations

import io
import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property
from zipfile import ZipFile

import numpy as np

from latent_stream.linalg.scaling import Scaling
from latent_stream.model.fitted import Model
from latent_stream.preprocessing.logarithm import Logarithm
from latent_stream.preprocessing.steps import steps_of
from latent_stream.score_log.records import decoded_arrays, encoded_arrays, record_key
from latent_stream.score_log.schema import Conversion
from latent_stream.score_log.stored import PublishedLog
from latent_stream.storage.location import Location
from latent_stream.storage.manifest import FileRecord

_FILE_BYTES = 2**19
"""A file of predictors takes more until it has this size, which is over 200 models of a few
responses. It is a rule of thumb: the last file is written again each night, in milliseconds."""


@dataclass(frozen=True)
class Predictor:
    """The part of a model that turns scores into responses. Each field is stored by its name.

    The first axis of each array runs over the log's responses.
    """

    mean: np.ndarray
    """The mean of Y, which is NaN for a response that the model does not predict."""
    scale: np.ndarray
    y_loadings: np.ndarray
    y_path: np.ndarray
    """`Components.y_path`, or an empty array where the model has none."""
    has_y_scores: np.ndarray
    outlier_widths: np.ndarray
    """`Uncertainty.outlier_widths`, or NaN where the model gives no intervals."""
    has_steps: np.ndarray = field(default_factory=lambda: np.array(False))
    """Whether Y has steps, which the logged predictions have undone."""
    logarithm: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The factor and the offset of Y's log step, if it has one."""

    @classmethod
    def of(cls, model: Model) -> Predictor:
        q, path = model.components.y_loadings, model.components.y_path
        path = np.zeros((len(q), 0, 0)) if path is None else path
        own, confidence = model.uncertainty, model.config.limits.confidence
        widths = np.array(own.outlier_widths(model.n_samples, confidence) if own else np.nan)
        steps = steps_of(model.steps, "y")
        has_y_scores, has_steps = np.array(model.method.has_y_scores), np.array(bool(steps))
        logarithm = np.ravel([(s.factor, s.offset) for s in steps if isinstance(s, Logarithm)])
        return cls(model.y.mean, model.y.unit, q, path, has_y_scores, widths, has_steps, logarithm)

    def after_steps(self, y: np.ndarray, scores: np.ndarray, logged: np.ndarray) -> np.ndarray:
        """Values of Y as the model's steps leave them, given the samples' `logged` predictions.

        The climatology and trend of a sample are what its prediction has beyond that of its scores.
        """
        if not self.has_steps:
            return y
        if self.logarithm.size:
            factor, offset = self.logarithm
            y, logged = (
                factor * np.log(np.where(v > -offset, v + offset, np.nan)) for v in (y, logged)
            )
        return y - logged + self.predict(scores, self.n_components)

    @property
    def n_components(self) -> int:
        return self.y_loadings.shape[1]

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.mean, self.scale, np.ones_like(self.scale))

    def predict(self, scores: np.ndarray, count: int) -> np.ndarray:
        """Y from the first `count` components, or from all of the model's if it has fewer."""
        count = min(count, self.n_components)
        q = self.y_path[:, :, count - 1] if self.y_path.size else self.y_loadings
        return self.scaling.restore(scores[:, :count] @ q[:, :count].T)

    def converted(self, convert: Conversion) -> Predictor:
        """The predictor with its responses in the places that they have in the new log."""
        if (positions := convert.responses) is None:
            return self

        def placed(values: np.ndarray, blank: float) -> np.ndarray:
            out = np.full((convert.target.stacker.responses.size, *values.shape[1:]), blank)
            out[positions[positions >= 0]] = values[positions >= 0]
            return out

        blanks = {"mean": np.nan, "scale": 1.0, "y_loadings": 0.0, "y_path": 0.0}
        return replace(self, **{name: placed(getattr(self, name), b) for name, b in blanks.items()})


@dataclass
class Predictors:
    """The predictors of a log by model id. A stored one is read only when a sample needs it.

    They are stored in ZIP files in the order of their arrival, so that years of nightly models
    make few files. A night adds to the last of those, and late lab values find their models there.
    """

    old: PublishedLog | None
    convert: Conversion
    """The conversion from the old log's responses to the new log's."""
    known: dict[str, Predictor | None] = field(default_factory=dict)
    _places: dict[str, str] = field(default_factory=dict)
    """The file of each model, among the files that have been read."""
    _last_read: tuple[str, dict[str, bytes]] | None = None

    @cached_property
    def _files(self) -> dict[str, FileRecord]:
        files = self.old.files if self.old else {}
        keys = map(_key, itertools.count())
        return {key: files[key] for key in itertools.takewhile(files.__contains__, keys)}

    def get(self, model_id: str) -> Predictor | None:
        """None if the model predicts nothing, or if the first release logged its samples."""
        if model_id not in self.known:
            key = self._find(model_id)
            self.known[model_id] = self._decoded(self._read(key)[model_id]) if key else None
        return self.known[model_id]

    def store(self, staging: Location, latest: str) -> dict[str, FileRecord]:
        """Write the new or rearranged predictors, and return the files to keep for the rest."""
        kept = dict(self._files)
        if self.convert.responses is not None:
            for key in self._files:
                stored = self._read(key).items()
                _write(staging / key, {name: _encoded(self._decoded(old)) for name, old in stored})
                del kept[key]
        is_stored = self.old and self.old.header["model_id"] == latest and self._find(latest)
        if not is_stored and (predictor := self.known.get(latest)):
            key, others = _key(len(self._files)), {}
            if (last := _key(len(self._files) - 1)) in kept and kept[last].size < _FILE_BYTES:
                key, others = last, self._read(last)
                del kept[last]
            _write(staging / key, others | {latest: _encoded(predictor)})
        return kept

    def _find(self, model_id: str) -> str | None:
        """The file that holds a model. The search begins with the latest."""
        searched = set(self._places.values())
        for key in reversed(self._files):
            if model_id not in self._places and key not in searched:
                self._read(key)
        return self._places.get(model_id)

    def _read(self, key: str) -> dict[str, bytes]:
        assert self.old is not None
        if self._last_read is None or self._last_read[0] != key:
            with ZipFile(io.BytesIO(self.old.published.read_bytes(key))) as file:
                self._last_read = key, {name: file.read(name) for name in file.namelist()}
            self._places = dict.fromkeys(self._last_read[1], key) | self._places
        return self._last_read[1]

    def _decoded(self, content: bytes) -> Predictor:
        return Predictor(**decoded_arrays(content)).converted(self.convert)


def _encoded(predictor: Predictor) -> bytes:
    return encoded_arrays(vars(predictor))


def _write(place: Location, predictors: dict[str, bytes]) -> None:
    with ZipFile(content := io.BytesIO(), "w") as file:
        for model_id, encoded in predictors.items():
            file.writestr(model_id, encoded)
    place.write_bytes(content.getvalue())


def _key(number: int) -> str:
    return record_key(f"predictors/{number}.zip")
