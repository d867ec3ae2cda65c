"""Maps of a second field Y on the components, hatched where they may be chance."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import xarray as xr
from matplotlib.figure import Figure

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
    responses, p_values = subject.stacker.responses, subject[f"{prefix}y_p_value"]
    fields = [name for name, axes in responses.by_variable.items() if axes.dims]
    for name, (title, caption) in _MAPS.items():
        caption += f"{HATCHING_NOTE} That share of unrelated values passes by chance."
        maps = _Maps(subject, subject[prefix + name], p_values, has_units=name == "y_patterns")
        if len(fields) < len(responses.by_variable):
            yield Plot(prefix + name, title, caption, maps.of_series())
        for field in fields[:MAX_VARIABLES]:
            suffix = f"_{field}" if len(responses.by_variable) > 1 else ""
            figure = maps.of_field(field, subject.component_titles(prefix))
            yield Plot(prefix + name + suffix, f"{title}: {field}", caption, figure)


@dataclass(frozen=True)
class _Maps:
    """A variable over the components and the responses, with its p-values."""

    subject: Subject
    values: xr.Variable
    p_values: xr.Variable
    has_units: bool

    def of_field(self, name: str, titles: list[str]) -> Figure:
        """A panel for each component."""
        axes = self.subject.stacker.responses.by_variable[name]
        panels = [self._panel(title, name, a, axes) for a, title in enumerate(titles)]
        return draw_fields(axes, panels)

    def of_series(self) -> Figure:
        """A panel for each variable of Y that is a plain series, with a bar for each component."""
        names = [
            n for n, axes in self.subject.stacker.responses.by_variable.items() if not axes.dims
        ]
        count = len(self.subject.component_titles())
        axes = Coordinates({"component": count}, {"component": self.subject["component"][:count]})
        panels = [self._panel(style.plain(n), n, slice(count), axes) for n in names[:MAX_VARIABLES]]
        return draw_fields(axes, panels)

    def _panel(self, title: str, name: str, components: int | slice, axes: Coordinates) -> Panel:
        responses = self.subject.stacker.responses
        values, p = (
            own[components].values.reshape(-1, responses.size)[:, responses.spans[name]]
            for own in (self.values, self.p_values)
        )
        drawn, hatched = (
            xr.Variable(axes.dims, v.reshape(axes.shape)) for v in (values, p > LEVEL)
        )
        units = style.units_of(responses.by_variable[name].attrs) if self.has_units else ""
        return Panel(title, drawn, units, hatched=hatched)
