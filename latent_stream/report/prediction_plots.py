"""Plots of how well a model predicts."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from latent_stream.report import style, thinning
from latent_stream.report.axis import Axis, whole_numbers
from latent_stream.report.fields import Panel, draw_fields
from latent_stream.report.maps import map_of
from latent_stream.report.sample_plots import binning_note, draw_series
from latent_stream.report.style import Plot
from latent_stream.report.subject import MAX_RESPONSES, Response, Subject

_MAX_WRITTEN_CLASSES = 20
"""With more classes, the cells of the confusion matrix are too small to hold their counts."""


def errors(subject: Subject) -> Iterator[Plot]:
    if "rmse" not in subject:
        return
    pooled = subject.stacker.responses.size > MAX_RESPONSES or subject.stacker.classifies
    shown: list[Response | None] = [None] if pooled else [*subject.responses]
    curves = {
        "training (RMSE)": (subject if subject.is_model else None, "rmse", style.BLUE),
        "cross-validated (RMSECV)": (subject, "rmsecv", style.ORANGE),
        "test set (RMSEP)": (subject.test if subject.is_model else subject, "rmse", style.GREEN),
    }
    figure, axes = style.panels(len(shown), 2 if len(shown) == 4 else 3, 2.7)
    for ax, response in zip(axes, shown, strict=True):
        for label, (own, name, colour) in curves.items():
            if own and name in own:
                values = response.of(own[name]).values if response else _pooled(own[name])
                ax.plot(values, "o-", color=colour, markersize=4, label=label)
        _mark_counts(ax, subject)
        ax.set(ylabel="error", ylim=(0, None))
        style.set_title(ax, response.title if response else "All responses, pooled")
    figure.legend(
        handles=axes[0].get_lines(), loc="outside upper right", ncols=5, frameon=False, fontsize=8
    )
    caption = "Root mean squared error, from the mean alone (0 components) upwards."
    if subject.is_model and "rmsecv" not in subject:
        caption += " Training errors flatter a model: add [validation] to cross-validate it."
    yield Plot("errors", "Error by number of components", caption, figure)


def cell_errors(subject: Subject) -> Iterator[Plot]:
    """The cross-validation of a model without responses."""
    if "rmsecv" not in subject or "rmse" in subject:
        return
    figure, (error, share) = style.panels(2, 2, 2.7)
    for ax, name, title in ((error, "rmsecv", "RMSECV of hidden cells"), (share, "q2", "Q²")):
        ax.plot(subject[name].values, "o-", color=style.ORANGE, markersize=4)
        _mark_counts(ax, subject)
        style.set_title(ax, title)
    errors = subject["rmsecv"].values
    if errors.max() > 20 * errors.min() > 0:  # A linear axis would flatten the minimum.
        error.set_yscale("log")
    else:
        error.set_ylim(bottom=0)
    share.set_ylim(-0.04, 1.04)
    style.add_legend(share, loc="best")
    caption = (
        "The error of cells that were hidden in held-out samples and predicted from the other "
        "cells, after scaling and weighting. Components that only fit noise do not lower it."
    )
    yield Plot("errors", "Error by number of components", caption, figure)


def _mark_counts(ax: Axes, subject: Subject) -> None:
    """Label an axis of component counts, and mark the kept and the recommended one."""
    kept, recommended = subject.n_components, subject.header.get("recommended_n_components")
    ax.axvline(kept, color=style.MASK, lw=4, label=f"kept: {kept}", zorder=1)
    if recommended is not None:
        label = f"recommended: {recommended}"
        ax.axvline(recommended, color=style.INK, lw=1.2, ls=":", label=label, zorder=1)
    ax.set_xlabel("number of components")
    whole_numbers(ax.xaxis)


def _pooled(variable: xr.Variable) -> np.ndarray:
    """The root mean square over all responses, for each number of components."""
    return np.array([np.sqrt(np.nanmean(row.values**2)) for row in variable])


def skill(subject: Subject) -> Iterator[Plot]:
    """R² and Q² over the responses, where there are too many responses for a panel each."""
    if "r2" not in subject or subject.stacker.responses.size <= MAX_RESPONSES:
        return
    titles = {
        "r2": "R² of the training samples" if subject.is_model else "R² of the test set",
        "q2": "Q², cross-validated",
    }
    count = subject.n_components
    fields = [Panel(text, subject[name][count]) for name, text in titles.items() if name in subject]
    caption = "1 is a perfect prediction, and 0 no better than the mean."
    yield Plot(
        "skill",
        "Skill for each response",
        caption,
        draw_fields(subject.response_coordinates, fields),
    )


def predictions(subject: Subject) -> Iterator[Plot]:
    """The predictions over the samples. Only a log of `apply` gets this plot, if it is no map."""
    samples = subject.samples
    if subject.is_model or "predictions" not in subject or map_of(samples) is not None:
        return
    shown = [(r.title, r.of(subject["predictions"])) for r in subject.responses]
    columns = [thinning.extremes(values, values.ndim)[0] for _, values in shown]
    figure = draw_series(samples, columns, [title for title, _ in shown])
    caption = (
        "Each sample is given the class whose prediction is highest."
        if subject.stacker.classifies
        else "A prediction for a sample with an alarm is an extrapolation."
    )
    caption += subject.response_note + binning_note(samples)
    yield Plot("predictions", "Predictions", caption, figure)


def confusion(subject: Subject) -> Iterator[Plot]:
    if "confusion" in subject:
        counts = subject["confusion"].values
        source = "Cross-validated" if subject.is_model else "Test set"
    elif subject.is_model and subject.stacker.classifies and "observed" in subject:
        counts, source = _training_confusion(subject), "Training samples, not cross-validated"
    else:
        return
    size = len(counts)
    figure, (ax,) = style.panels(1, 1, min(2.6 + 0.2 * size, 7))
    shares = counts / np.maximum(counts.sum(1, keepdims=True), np.finfo(float).tiny)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1.15, interpolation="nearest", origin="upper")
    for i, j in np.argwhere(counts) if size <= _MAX_WRITTEN_CLASSES else ():
        colour = "white" if shares[i, j] > 0.6 else style.INK
        ax.text(j, i, f"{counts[i, j]:,.0f}", ha="center", va="center", size=8, color=colour)
    ticks = {int(i): subject.classes[i] for i in thinning.evenly_spaced(size, 40)}
    Axis(np.arange(size), "predicted class", ticks).label(ax.xaxis)
    Axis(np.arange(size), "true class", ticks).label(ax.yaxis)
    style.set_title(ax, f"{counts.trace() / max(counts.sum(), 1):.1%} correct")
    caption = f"{source}. The shade is the share of the true class."
    yield Plot("confusion", "Confusion matrix", caption, figure)


def _training_confusion(subject: Subject) -> np.ndarray:
    size = len(subject.classes)
    counts = np.zeros(size**2, int)
    pair = [subject["observed"], subject["predictions"]]
    for _, (true, predicted) in thinning.batches(pair, len(subject.samples.dims)):
        known = np.isfinite(true + predicted).all(1)
        cells = true[known].argmax(1) * size + predicted[known].argmax(1)
        counts += np.bincount(cells, minlength=size**2)
    return counts.reshape(size, size)
