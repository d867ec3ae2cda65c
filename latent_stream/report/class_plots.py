"""How well each class is recognised."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from latent_stream.linalg.prediction_errors import confusion_variables
from latent_stream.report import style
from latent_stream.report.style import Plot
from latent_stream.report.subject import Subject

_MAX_CLASSES = 30
"""Of more classes, those with the lowest sensitivity get a bar. Chosen by eye."""


def sensitivity(subject: Subject) -> Iterator[Plot]:
    """From the confusion matrix, which a result of the first release has too."""
    if "confusion" not in subject:
        return
    counts = subject["confusion"].values
    rates = confusion_variables(counts)
    shown = np.sort(np.argsort(rates["sensitivity"], kind="stable")[:_MAX_CLASSES])
    figure, axes = style.panels(2, 2, 0.7 + 0.24 * len(shown))
    for ax, name in zip(axes, ("sensitivity", "specificity"), strict=True):
        values = 100 * rates[name][shown]
        bars = ax.barh(np.arange(len(shown)), np.nan_to_num(values), 0.7, color=style.BLUE)
        labels = ["no samples" if np.isnan(value) else f"{value:.1f}" for value in values]
        ax.bar_label(bars, labels, padding=3, fontsize=8, color=style.INK)
        ax.set(xlim=(0, 112), ylim=(len(shown) - 0.5, -0.5), xticks=range(0, 101, 25), yticks=[])
        style.set_title(ax, f"{name.capitalize()} (%)")
    names = [f"{subject.classes[k]} ({counts[k].sum():,})" for k in shown]
    axes[0].set_yticks(np.arange(len(shown)), names)
    caption = (
        f"{'Cross-validated' if subject.is_model else 'Test set'}, with each class's samples in "
        "brackets. Sensitivity is the share of a class that is recognised, and specificity the "
        "share of the other samples that are not taken for it."
    )
    if len(shown) < len(counts):
        caption += f" Of the {len(counts):,} classes, the {len(shown)} least sensitive are shown."
    if (rates["sensitivity"] == 0).any() and not subject.header["config"]["y"].get("balance"):
        caption += " A class that is never recognised may need y.balance, or more components."
    yield Plot("sensitivity", "Sensitivity and specificity", caption, figure)
