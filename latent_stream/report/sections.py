"""Which plots there are, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from matplotlib.figure import Figure

from latent_stream.report import (
    calibration_plots,
    class_plots,
    event_plots,
    forecast_plots,
    image_plots,
    index_plots,
    model_plots,
    paired_plots,
    prediction_plots,
    regression_plots,
    sample_plots,
    soft_sensor_plots,
)
from latent_stream.report.style import Plot
from latent_stream.report.subject import Result, Subject

SECTIONS: dict[str, tuple[Callable[[Subject], Iterator[Plot]], ...]] = {
    "Forecast": (forecast_plots.skill, forecast_plots.hindcast),
    "Prediction": (
        prediction_plots.errors,
        calibration_plots.predicted_against_observed,
        calibration_plots.y_residuals,
        prediction_plots.confusion,
        class_plots.sensitivity,
        image_plots.class_map,
        image_plots.prediction_maps,
        prediction_plots.skill,
        prediction_plots.predictions,
        soft_sensor_plots.running_error,
        model_plots.coefficients,
        model_plots.vip,
    ),
    "Index": (index_plots.indices,),
    "Pairs": (paired_plots.strength, paired_plots.patterns, paired_plots.scores),
    "Components": (
        model_plots.scree,
        prediction_plots.cell_errors,
        model_plots.loadings,
        model_plots.y_loadings,
    ),
    "Regressions": (regression_plots.regressions,),
    "Scores": (sample_plots.scores, sample_plots.score_scatter),
    "Alarms": (sample_plots.influence, sample_plots.control_chart, sample_plots.alarm_map),
    "Episodes": (event_plots.contributions,),
}
"""Each function yields the plots that the result has the variables for, which may be none."""
OF_ALARMS = ("Alarms", "Episodes")
OF_INDEX, OF_MONITORING = ("Index",), ("Scores", *OF_ALARMS)
"""A page shows the samples in one of these two ways."""


def plots(subject: Subject, without: Collection[str] = ()) -> Iterator[tuple[str, Plot]]:
    """Make the plots one at a time, and yield each with the title of its section."""
    for section, makers in SECTIONS.items():
        for make in makers if section not in without else ():
            for plot in make(subject):
                yield section, plot


def figures(
    result: Result, *, test: Result | None = None, colour_by: str | None = None
) -> dict[str, Figure]:
    """The report's plots, as Matplotlib figures that pyplot does not know of.

    Parameters
    ----------
    result
        The path or URL of a model or of `apply`'s output, or a model's `result_`.
    test, colour_by
        As in `write_report`.

    Returns
    -------
    dict
        Figures by name, such as "scree", "loadings", "scores" and "control_chart".

    Examples
    --------
    >>> figures("model.zarr")["loadings"].savefig("loadings.pdf")  # doctest: +SKIP
    """
    return {plot.name: plot.figure for _, plot in plots(Subject.of(result, test, colour_by))}
