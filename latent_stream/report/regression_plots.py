"""Maps of a second field Y on the components, hatched where they may be chance."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import xarray as xr

from latent_stream.matrix.coordinates import Coordinates
from latent_stream.report import style
from latent_stream.report.fields import Panel, draw_fields
from latent_stream.report.style import Plot
from latent_stream.report.subject import MAX_VARIABLES, Subject

LEVEL = 0.05
HATCHING_NOTE = (
    f" Hatching marks what is not significant at {LEVEL:.0%}, allowing for autocorrelation."
)
_MAPS = {
    "y_patterns": ("Regression", "The change in Y for one standard deviation of the score."),
    "y_correlations": ("Correlation", "The correlation of Y with the score."),
}


def regressions(subject: Subject) -> Iterator[Plot]:
    """For PCA. The maps of MCA and CCA are drawn beside X's, by `paired_plots`."""
    if "y_p_value" not in subject or "score_correlation" in subject:
        return
    prefix = "rotated_" if "rotated_y_p_value" in subject else ""
    titles, p_values = subject.component_titles(prefix), subject[f"{prefix}y_p_value"]
    for label, axes, columns in _parts_of_y(subject):
        suffix = f"_{label}" if label and len(subject.stacker.responses.spans) > 1 else ""
        for name, (title, caption) in _MAPS.items():
            units, panels = style.units_of(axes.attrs) if name == "y_patterns" else "", []
            for a, text in enumerate(titles):
                values, p = (
                    xr.Variable(axes.dims, own[a].values.ravel()[columns].reshape(axes.shape))
                    for own in (subject[prefix + name], p_values)
                )
                panels.append(Panel(text, values, units, hatched=p > LEVEL))
            yield Plot(
                prefix + name + suffix,
                title + (f": {label}" if label else ""),
                f"{caption}{HATCHING_NOTE} That share of an unrelated field passes by chance.",
                draw_fields(axes, panels),
            )


def _parts_of_y(subject: Subject) -> list[tuple[str, Coordinates, np.ndarray]]:
    """The name, coordinates and flat columns of each field of Y. Plain series share one part."""
    responses = subject.stacker.responses
    columns = {name: np.r_[span] for name, span in responses.spans.items()}
    parts = [(n, axes, columns[n]) for n, axes in responses.by_variable.items() if axes.dims]
    if series := [name for name, axes in responses.by_variable.items() if not axes.dims]:
        labels = {"variable": xr.Variable("variable", np.array(series, object))}
        axes = Coordinates({"variable": len(series)}, labels)
        parts.insert(0, ("", axes, np.concatenate([columns[name] for name in series])))
    return parts[:MAX_VARIABLES]
