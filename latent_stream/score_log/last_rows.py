"""The last rows of X, which a log keeps so that the next input need not repeat them for its lags.

They are in the log because a model holds no rows of X.
"""

from __future__ import annotations

import numpy as np

from latent_stream.inputs.kept_rows import KeptRows
from latent_stream.inputs.lags import LAG_STEP
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.lagged import input_columns
from latent_stream.model.fitted import Model
from latent_stream.model.new_data import LaggedInputs
from latent_stream.score_log.judged import Judged
from latent_stream.score_log.label_union import positions_in
from latent_stream.score_log.records import read_record, write_record
from latent_stream.score_log.stored import PublishedLog
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_RECORD = "last_rows.npz"


def read_last_rows(old: PublishedLog | None, model: Model) -> KeptRows | None:
    """The log's rows with this model's features, or None if it has none that the model can use."""
    if old is None or not model.config.x.lags or (arrays := read_record(old, _RECORD)) is None:
        return None
    logged = old.schema.stacker.features
    places = np.full(input_columns(logged).size + 1, -1)  # the last is for a feature that is new
    places[arrays["columns"]] = np.arange(len(arrays["columns"]))
    places = places[_columns(model, logged)]
    if places.min() < 0 or arrays["form"] != _form(model):
        return None
    return KeptRows(arrays["times"], arrays["values"][:, :, places])


def store_last_rows(judged: Judged) -> None:
    if not isinstance(judged.inputs, LaggedInputs) or (end := judged.inputs.end) is None:
        return
    if end.n_rows_that_fit < end.reach:
        log.info(
            "The last %d step(s) of X are too large for the log to keep. The next input must "
            "repeat them, or its first samples will have no lags.",
            end.reach,
        )
        return
    staged, model = judged.staged, judged.model
    layout = {"columns": _columns(model, staged.schema.stacker.features), "form": _form(model)}
    write_record(staged.target.location, _RECORD, vars(end.to_keep()) | layout)


def _columns(model: Model, logged: Columns) -> np.ndarray:
    """The place of each of the model's input features among the log's, or −1."""
    places = positions_in(model.input_features, input_columns(logged))
    return np.arange(model.input_features.size) if places is None else places


def _form(model: Model) -> str:
    """All that decides, beside the features, what the rows and their times mean."""
    step = model.stacker.samples.attrs.get(LAG_STEP)
    units = {str(own.attrs.get("units")) for own in model.input_features.by_variable.values()}
    return repr((step, model.config.x.resample, sorted(units)))
