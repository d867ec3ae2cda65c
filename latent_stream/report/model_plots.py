"""Plots of what a model learned: variance, loadings, coefficients and VIP."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.ticker import PercentFormatter

from latent_stream.report import style
from latent_stream.report.axis import whole_numbers
from latent_stream.report.fields import Panel, draw_fields
from latent_stream.report.maps import long_dims, map_of
from latent_stream.report.style import Plot
from latent_stream.report.subject import FeatureGroup, Subject

_PER_COMPONENT = {
    "loadings": ("Loadings", "What each component is made of, after scaling and weighting."),
    "patterns": ("Patterns", "The change in the data for one standard deviation of the score."),
    "rotated_patterns": ("Rotated patterns", "The same after varimax rotation."),
    "weights": ("Weights", "The directions in X that give the scores."),
}
_MOST_MARKED = 25
"""More p-values than this would overlap in a plot. The table of components still has them."""


def scree(subject: Subject) -> Iterator[Plot]:
    if "explained_variance_ratio" not in subject:
        return
    shares = subject["explained_variance_ratio"].values
    numbers, errors = np.arange(1, len(shares) + 1), None
    caption = "The share of the variance that each component explains."
    if "explained_variance_se" in subject:
        relative = subject["explained_variance_se"].values / subject["explained_variance"].values
        errors = shares * relative
        caption += " Whiskers are ± 1 bootstrap standard error of that variance."
    elif "north_error" in subject and subject["north_error"].notnull().all():
        errors = shares * subject["north_error"].values / subject["explained_variance"].values
        basis = "allow for autocorrelation" if "n_effective" in subject else "assume independence"
        caption += (
            f" Whiskers are North's sampling errors, which {basis}. "
            "Components whose whiskers overlap may be mixtures of each other."
        )
    figure, (each, total) = style.panels(2, 2, 2.7)
    lines = {"ecolor": style.INK, "elinewidth": 1}
    each.bar(numbers, shares, 0.7, color=style.BLUE, yerr=errors, error_kw=lines)
    caption += mark_p_values(subject, each)
    total.plot(numbers, shares.cumsum(), "o-", color=style.BLUE, markersize=4, label="X")
    if "y_explained_variance_ratio" in subject:
        of_y = np.array([np.nanmean(row.values) for row in subject["y_explained_variance_ratio"]])
        label = "Y" if subject.stacker.responses.size == 1 else "Y, mean of the responses"
        total.plot(numbers, of_y.cumsum(), "s-", color=style.ORANGE, markersize=4, label=label)
        style.add_legend(total, loc="lower right")
    total.set_ylim(0, 1.04)
    for ax, title in ((each, "Variance of X explained"), (total, "Cumulative")):
        style.set_title(ax, title)
        ax.set_xlabel("component")
        whole_numbers(ax.xaxis)
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    yield Plot("scree", "Explained variance", caption, figure)


def mark_p_values(subject: Subject, ax: Axes) -> str:
    """Write each component's p-value over its bar, and return a sentence for the caption."""
    if "p_value" not in subject or subject.n_components > _MOST_MARKED:
        return ""
    labels = [f"{p:.2g}" for p in subject["p_value"].values]
    bars = next(own for own in ax.containers if isinstance(own, BarContainer))
    ax.bar_label(bars, labels, padding=2, fontsize=7, rotation=90 * (len(labels) > 8))
    ax.set_ylim(0, 1.16 * ax.get_ylim()[1])
    return " The numbers over the bars are the permutation test's p-values."


def loadings(subject: Subject) -> Iterator[Plot]:
    """A plot of each variable in `_PER_COMPONENT`, with a panel for each component."""
    settings = subject.header["config"]["x"]
    is_rescaled = settings["scale"] != "none" or settings["area_weights"] != "none"
    errors = {group.suffix: variable for group, variable in subject.over_features("loadings_se")}
    vectors = {group.suffix: variable for group, variable in subject.over_features("loadings")}
    for name, (title, caption) in _PER_COMPONENT.items():
        for group, variable in subject.over_features(name):
            units = style.units_of(group.coordinates.attrs) if "patterns" in name else ""
            if name == "patterns" and not (is_rescaled or units):
                continue  # the patterns would only be multiples of the loadings
            titles = subject.component_titles("rotated_" if name.startswith("rotated") else "")
            fields = [Panel(text, variable[a], units) for a, text in enumerate(titles)]
            note = ""
            # In PCA, which has no Y loadings, a pattern is its loadings times positive factors.
            is_loading = name == "loadings" or (name == "patterns" and "y_loadings" not in subject)
            if is_loading and group.suffix in errors:
                own, error = vectors[group.suffix], errors[group.suffix]
                fields = [
                    replace(f, hatched=abs(own[a]) < 2 * error[a]) for a, f in enumerate(fields)
                ]
                note = " Hatching marks loadings within two bootstrap standard errors of 0."
            yield _group_plot(name, title, caption + note, group, fields)


def y_loadings(subject: Subject) -> Iterator[Plot]:
    if "y_loadings" in subject and subject.response_coordinates.size > 1:
        titles = subject.component_titles()
        fields = [Panel(text, subject["y_loadings"][a]) for a, text in enumerate(titles)]
        caption = "The part that each response has in each component. The shares are of X."
        yield Plot(
            "y_loadings", "Y loadings", caption, draw_fields(subject.response_coordinates, fields)
        )


def coefficients(subject: Subject) -> Iterator[Plot]:
    errors = {
        group.suffix: variable for group, variable in subject.over_features("coefficients_se")
    }
    caption = "In raw units: the change in the prediction for one unit of each feature."
    caption += subject.response_note
    for group, variable in subject.over_features("coefficients"):
        error = errors.get(group.suffix) if map_of(group.coordinates) is None else None
        note = "" if error is None else " Bands or whiskers are ± 2 jackknife standard errors."
        fields = []
        for response in subject.responses:
            above, below = style.units_of(response.attrs), style.units_of(group.coordinates.attrs)
            units = f"{above} per {below}".strip() if below else ""
            band = None if error is None else 2 * response.of(error)
            fields.append(Panel(style.plain(response.name), response.of(variable), units, band))
        yield _group_plot("coefficients", "Coefficients", caption + note, group, fields)


def vip(subject: Subject) -> Iterator[Plot]:
    caption = "Features above 1 count for more than the average one."
    for group, variable in subject.over_features("vip"):
        fields = [Panel("VIP", variable, baseline=1)]
        yield _group_plot("vip", "Variable importance in projection", caption, group, fields)


def _group_plot(
    name: str, title: str, caption: str, group: FeatureGroup, fields: list[Panel]
) -> Plot:
    if len(long_dims(group.coordinates)) > 2:
        caption += " Each panel shows the strongest slice found along the other dimensions."
    title += f": {group.label}" if group.label else ""
    return Plot(name + group.suffix, title, caption, draw_fields(group.coordinates, fields))
