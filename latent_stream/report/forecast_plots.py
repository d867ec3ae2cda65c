"""Plots of a cross-validated forecast, against climatology and persistence."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latent_stream.linalg.scaling import area_mean
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.data_matrix import Block, DataMatrix
from latent_stream.matrix.lead import at_valid_time
from latent_stream.model.fitted import Model, read_model
from latent_stream.preprocessing.building import step_times
from latent_stream.preprocessing.steps import steps_of
from latent_stream.report import style, thinning
from latent_stream.report.axis import Axis, axis_of
from latent_stream.report.fields import Panel, draw_fields
from latent_stream.report.style import Plot
from latent_stream.report.subject import MAX_RESPONSES, Subject

_COLOURS = {"model": style.BLUE, "climatology": style.GREY, "persistence": style.ORANGE}
_MOST_STEPS = 600
"""The hindcast shows the last so many time steps. More lines than that cannot be told apart."""


def _is_forecast(subject: Subject) -> bool:
    has_lead = subject.header["config"].get("y", {}).get("lead")
    return bool(has_lead) and "cv_correlation" in subject and not subject.stacker.classifies


def skill(subject: Subject) -> Iterator[Plot]:
    if not _is_forecast(subject):
        return
    caption = "All figures are of held-out samples, and of Y after its steps."
    if subject.stacker.responses.size <= MAX_RESPONSES:
        figure = _skill_bars(subject)
        caption += " A useful model has a smaller error than both climatology and persistence."
    else:
        figure = draw_fields(subject.response_coordinates, _skill_panels(subject))
        caption += (
            " A skill score is 1 − (error / the reference's error)². The model beats its reference "
            "where that is above 0. The colours stop at −1."
        )
    yield Plot("forecast_skill", "Skill of the forecast", caption, figure)


def _errors(subject: Subject) -> dict[str, xr.Variable]:
    """The RMSE of each forecast. The model with no components forecasts the climatology."""
    errors = {"model": subject["rmsecv"][subject.n_components], "climatology": subject["rmsecv"][0]}
    if "persistence_rmse" in subject:
        errors["persistence"] = subject["persistence_rmse"]
    return errors


def _correlations(subject: Subject) -> dict[str, xr.Variable]:
    names = {"model": "cv_correlation", "persistence": "persistence_correlation"}
    return {label: subject[name] for label, name in names.items() if name in subject}


def _skill_panels(subject: Subject) -> list[Panel]:
    """All panels have the scale from −1 to 1."""
    errors = _errors(subject)
    own = errors.pop("model")
    shown = {f"Correlation: {label}": values for label, values in _correlations(subject).items()}
    for label, reference in errors.items():
        score = 1 - (own / reference.where(reference > 0)) ** 2
        shown[f"Skill score against {label}"] = score
    return [Panel(title, values, limit=1) for title, values in shown.items()]


def _skill_bars(subject: Subject) -> Figure:
    figure, axes = style.panels(2 * len(subject.responses), 2, 1.5)
    for response, pair in zip(
        subject.responses, zip(axes[::2], axes[1::2], strict=True), strict=True
    ):
        measures = {"RMSE": _errors(subject), "Correlation": _correlations(subject)}
        for ax, (title, forecasts) in zip(pair, measures.items(), strict=True):
            values = [response.of(own).values.item() for own in forecasts.values()]
            bars = ax.barh(list(forecasts), values, 0.6, color=[_COLOURS[k] for k in forecasts])
            ax.bar_label(bars, fmt="%.3g", padding=3, fontsize=8, color=style.INK)
            ax.margins(x=0.15)
            ax.invert_yaxis()
            name = response.title if title == "RMSE" else style.plain(response.name)
            style.set_title(ax, f"{title}: {name}")
        pair[1].set_xlim(right=1.1)
    return figure


@dataclass(frozen=True)
class _Hindcast:
    """The series of one response, or of the area mean, as departures from the climatology."""

    title: str
    observed: np.ndarray
    predicted: np.ndarray


def hindcast(subject: Subject) -> Iterator[Plot]:
    if not (_is_forecast(subject) and "cv_predictions" in subject):
        return
    model, whole = read_model(subject.result), subject.samples
    dim, length = whole.time_dim, whole.sizes[whole.time_dim]
    shown = {d: np.array([n // 2]) for d, n in whole.sizes.items()}
    shown[dim] = np.arange(max(length - _MOST_STEPS, 0), length)
    samples = whole
    for name, positions in shown.items():
        samples = samples.taking(name, positions)
    hindcasts = list(_hindcasts(subject, model, samples, tuple(shown.values())))
    axis = axis_of(at_valid_time(samples), dim, np.arange(samples.size))
    earlier = None
    if model.lead and "persistence_rmse" in subject:
        earlier = model.lead.issued_before(samples)
    figure, axes = style.panels(len(hindcasts), 1, 2.6 if len(hindcasts) < 3 else 1.8)
    for ax, own in zip(axes, hindcasts, strict=True):
        _draw_hindcast(ax, axis, own, earlier)
    lines = axes[0].get_lines()
    figure.legend(handles=lines, loc="outside upper left", ncols=4, frameon=False, fontsize=8)
    caption = (
        "Each forecast comes from a model that did not train on its fold, and is drawn at its "
        "valid time, as a departure from the climatology."
    )
    caption += subject.response_note if "observed" in subject else ""
    caption += f" The last {_MOST_STEPS} time steps are shown." * (length > _MOST_STEPS)
    caption += " The other sample dimensions are at their middle." * (whole.size > length)
    yield Plot("hindcast", "Hindcast", caption, figure)


def _hindcasts(
    subject: Subject, model: Model, samples: Coordinates, at: tuple[np.ndarray, ...]
) -> Iterator[_Hindcast]:
    """For the samples `at` these positions along each sample dimension."""
    steps, ndim = steps_of(model.steps, "y"), len(at)
    extras = Block(DataMatrix(samples.sizes, (), extras=step_times(steps, samples)), {}).extras
    key = tuple(slice(positions[0], positions[-1] + 1) for positions in at)

    def anomalies(values: np.ndarray, column: np.ndarray | None) -> np.ndarray:
        """Of one response, or for None of the area mean, whose baseline is the mean of theirs."""

        def reduced(own: np.ndarray) -> np.ndarray:
            return area_mean(own, model.y)[:, None] if column is None else own[:, column]

        values = values.reshape(-1, 1)
        for step in steps:
            learned = None if step.learned is None else reduced(step.learned)
            values = replace(step, learned=learned).apply(values, extras)
        return (values - reduced(model.y.mean[None]))[:, 0]

    predictions = subject["cv_predictions"][key]
    if "observed_mean" in subject:
        parts = [area_mean(rows, model.y) for _, (rows,) in thinning.batches([predictions], ndim)]
        series = subject["observed_mean"][key].values, np.concatenate(parts)
        title = style.with_units("Area mean", subject.response_coordinates.attrs)
        yield _Hindcast(title, *(anomalies(values, None) for values in series))
        return
    for response in subject.responses:
        shape = subject.response_coordinates.shape or (1,)
        column = np.atleast_1d(np.ravel_multi_index(response.index or (0,), shape))
        series = response.of(subject["observed"][key]).values, response.of(predictions).values
        yield _Hindcast(response.title, *(anomalies(values, column) for values in series))


def _draw_hindcast(ax: Axes, axis: Axis, own: _Hindcast, earlier: np.ndarray | None) -> None:
    marker = "." if len(own.observed) <= 100 else ""
    ax.plot(axis.values, own.observed, c=style.INK, lw=1.1, marker=marker, label="observed")
    ax.plot(axis.values, own.predicted, c=style.BLUE, lw=1.4, marker=marker, label="model")
    if earlier is not None:
        persisted = np.where(earlier < 0, np.nan, own.observed[earlier])
        ax.plot(axis.values, persisted, c=style.ORANGE, lw=0.8, zorder=1, label="persistence")
    ax.axhline(0, color=style.GREY, linewidth=0.8, zorder=0, label="climatology")
    ax.margins(x=0.01)
    axis.label(ax.xaxis)
    ax.set_xlabel(f"valid {ax.get_xlabel()}")
    style.set_title(ax, own.title)
