"""Predictions beside the measured Y: in calibration, in cross-validation and for a test set."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latent_stream.linalg.prediction_errors import FIGURES
from latent_stream.report import outliers, style, thinning
from latent_stream.report.sample_plots import MAX_POINTS, draw_density
from latent_stream.report.style import Plot
from latent_stream.report.subject import Response, Subject

_MAX_INTERVALS = 100
"""A test set of more samples is drawn without its intervals, which would hide the points."""
_LABELS = dict(zip(FIGURES, ("bias", "SEP", "slope", "RPD"), strict=True))


@dataclass(frozen=True)
class Comparison:
    """One set of predictions of known values."""

    title: str
    subject: Subject
    variable: str
    """The name of the predictions."""
    figures: dict[str, str]
    """The variables that judge them, with their labels."""
    colour: str

    def values(self, response: Response) -> tuple[xr.Variable, xr.Variable]:
        """The measured and the predicted values."""
        return response.of(self.subject["observed"]), response.of(self.subject[self.variable])

    def statistics(self, response: Response) -> dict[str, float]:
        found = {}
        for name, label in self.figures.items():
            if name in self.subject:
                own = response.of(self.subject[name]).values
                found[label] = float(own[self.subject.n_components] if own.ndim else own)
        return found


def comparisons(subject: Subject) -> list[Comparison]:
    """The sets of predictions that the result, and any test set beside it, have figures for."""
    if "rmse" not in subject or subject.stacker.classifies:
        return []
    found, test = [], subject.test if subject.is_model else subject
    if subject.is_model:
        figures = {"rmse": "RMSEC", "r2": "R²"}
        found.append(Comparison("calibration", subject, "predictions", figures, style.BLUE))
    if "rmsecv" in subject:
        figures = {"rmsecv": "RMSECV", "q2": "Q²"} | _LABELS
        found.append(
            Comparison("cross-validation", subject, "cv_predictions", figures, style.ORANGE)
        )
    if test is not None:
        figures = {"rmse": "RMSEP", "r2": "R²"} | _LABELS
        found.append(Comparison("test", test, "predictions", figures, style.GREEN))
    return found


def predicted_against_observed(subject: Subject) -> Iterator[Plot]:
    if figure := _panels(subject, _draw_predictions, 3.3):
        caption = (
            "The calibration samples flatter the model that was fitted to them. "
            if subject.is_model
            else ""
        )
        caption += "Rings mark outliers in Y."
        if subject.test or not subject.is_model:
            caption += " In a small test set, bars are the prediction intervals."
        if subject.header["config"]["y"].get("preprocess"):
            caption += " The figures are those of Y after its preprocessing."
        title = "Predicted against measured"
        yield Plot("predicted_observed", title, caption + subject.response_note, figure)


def y_residuals(subject: Subject) -> Iterator[Plot]:
    if figure := _panels(subject, _draw_residuals, 2.5):
        caption = "A curve calls for more components or a transform, and a funnel for log Y."
        yield Plot("y_residuals", "Residuals of Y", caption + subject.response_note, figure)


def _panels(
    subject: Subject, draw: Callable[[Axes, Comparison, Response], None], height: float
) -> Figure | None:
    """A panel for each response and set of predictions. A response's panels share scales."""
    sets = [c for c in comparisons(subject) if "observed" in c.subject and c.variable in c.subject]
    if not sets:
        return None
    count = len(subject.responses)
    columns = len(sets) if len(sets) > 1 else 2 if count == 4 else min(count, 3)
    figure, axes = style.panels(count * len(sets), columns, height * (1.15 if columns < 3 else 1))
    for i, response in enumerate(subject.responses):
        row = axes[i * len(sets) : (i + 1) * len(sets)]
        for ax in row[1:]:
            ax.sharex(row[0])
            ax.sharey(row[0])
        for ax, own in zip(row, sets, strict=True):
            draw(ax, own, response)
            title = response.title if columns < 3 else style.plain(response.name, 22)
            style.set_title(ax, f"{title}: {own.title}" if len(sets) > 1 else title)
    return figure


def _draw_predictions(ax: Axes, own: Comparison, response: Response) -> None:
    x, y = own.values(response)
    low, high = thinning.value_range(*(thinning.extremes(v, v.ndim)[0] for v in (x, y)))
    _draw_samples(ax, x, y, own.colour, [(low, high)] * 2)
    ax.axline((low, low), (high, high), color=style.GREY, linewidth=0.8)
    subject = own.subject
    if not subject.is_model and "prediction_lower" in subject and x.size <= _MAX_INTERVALS:
        lower, upper = (
            response.of(subject[f"prediction_{end}"]).values.ravel() for end in ("lower", "upper")
        )
        ax.vlines(x.values.ravel(), lower, upper, color=own.colour, linewidth=0.8, alpha=0.5)
    ax.set(xlabel="measured", ylabel="predicted", box_aspect=1)
    lines = [f"{label} {value:.3g}" for label, value in own.statistics(response).items()]
    ax.text(0.04, 0.97, "\n".join(lines), transform=ax.transAxes, va="top", size=8, c=style.INK)
    rows, names = _outliers(subject, response)
    outliers.mark(ax, thinning.at(x, rows), thinning.at(y, rows), names)


def _draw_residuals(ax: Axes, own: Comparison, response: Response) -> None:
    measured, x = own.values(response)
    y = thinning.in_batches(x) - thinning.in_batches(measured)
    _draw_samples(ax, x, y, own.colour)
    ax.axhline(0, color=style.GREY, linewidth=0.8)
    ax.set(xlabel="predicted", ylabel="predicted − measured")
    rows, names = _outliers(own.subject, response)
    predicted = thinning.at(x, rows)
    outliers.mark(ax, predicted, predicted - thinning.at(measured, rows), names)


def _draw_samples(
    ax: Axes, x: xr.Variable, y: xr.Variable, colour: str, ranges: Any = None
) -> None:
    if x.size > MAX_POINTS:
        draw_density(ax, x, y, ranges)
    else:
        ax.scatter(x.values, y.values, 22 if x.size < 500 else 7, colour, alpha=0.8, linewidths=0)


def _outliers(subject: Subject, response: Response) -> tuple[np.ndarray, list[str]]:
    """The rows and the names of the outliers in one response."""
    found, shape = subject.y_outliers, subject.response_coordinates.shape
    rows = found.rows[
        found.responses == (np.ravel_multi_index(response.index, shape) if shape else 0)
    ]
    return rows, outliers.names_of(subject.samples, rows)


def figure_table(subject: Subject) -> list[dict[str, Any]]:
    """A row of figures for each response that is drawn and each set of predictions."""
    columns = ("RMSE", "R² or Q²", *_LABELS.values())
    return [
        {
            "response": response.name,
            "samples": own.title,
            "figures": dict.fromkeys(columns)
            | dict(zip(columns, own.statistics(response).values(), strict=False)),
        }
        for own in comparisons(subject)
        for response in subject.responses
    ]


def outlier_tables(subject: Subject) -> Iterator[dict[str, Any]]:
    """For the result and any test set, the worst outliers in Y and the line that excludes them."""
    for own in filter(None, (subject, subject.test)):
        if not (found := own.y_outliers).count:
            continue
        count, rows = len(found.rows), found.rows
        measured, predicted = (
            thinning.at(own[name], rows, len(own.samples.dims)).reshape(count, -1)[
                range(count), found.responses
            ]
            for name in ("observed", "predictions")
        )
        responses = [own.stacker.responses.describe(j) for j in found.responses]
        yield {
            "title": "Outliers in Y" if own is subject else "Outliers in the test set's Y",
            "count": found.count,
            "rows": list(
                zip(
                    outliers.names_of(own.samples, rows),
                    responses,
                    measured,
                    predicted,
                    strict=True,
                )
            ),
            "exclusion": outliers.exclusion(own.samples, rows) if own.is_model else "",
        }
