"""The report: one HTML page that holds its own plots and styles."""

from __future__ import annotations

import base64
import io
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr
from matplotlib.figure import Figure

from latent_stream.errors import InputError
from latent_stream.inputs.leakage import LEAK_NOTE
from latent_stream.model import summary
from latent_stream.model.alarms import describe_alarms
from latent_stream.report.calibration_plots import figure_table, outlier_tables
from latent_stream.report.event_plots import STATISTICS
from latent_stream.report.events import MAX_TABULATED, LogEvents
from latent_stream.report.index_plots import is_field_in_time, is_index
from latent_stream.report.sections import OF_ALARMS, OF_INDEX, OF_MONITORING, plots
from latent_stream.report.subject import MAX_COMPONENTS, MAX_VARIABLES, Result, Subject
from latent_stream.storage.faults import opening, writing
from latent_stream.storage.location import Location
from latent_stream.storage.restarts import restarting
from latent_stream.tuning import current_tuning

_ENCODINGS = (("png", 140), ("webp", 140), ("webp", 100), ("webp", 70), ("webp", 45))
"""Image formats and their dots per inch, from the best to the smallest."""
_SIGNATURE = b'<meta name="generator" content="latent-stream'
_ZARR_FILES = ("zarr.json", ".zgroup", ".zarray")
_MAX_ROWS = 50
_CROSS_VALIDATED = (
    "forecast_skill",
    "hindcast",
    "errors",
    "skill",
    "predicted_observed",
    "confusion",
)
"""The plots whose captions repeat a note on folds that leak."""
_COLUMNS = {"rmse": "RMSE", "r2": "R²", "rmsecv": "RMSECV", "q2": "Q²"}


@dataclass(frozen=True)
class _Image:
    name: str
    title: str
    caption: str
    source: str


def write_report(
    result: Result,
    output: str | os.PathLike[str],
    *,
    alarms: bool | None = None,
    test: Result | None = None,
    colour_by: str | None = None,
) -> None:
    """Write the plots and tables of a result as one page that works offline.

    Parameters
    ----------
    result
        The path or URL of a model or of `apply`'s output, or a model's `result_`.
    output
        The HTML file. One that is there already is replaced once the new page is complete.
    alarms
        Whether to show T², Q and the alarms. Default: yes, except for a climate index.
    test
        What `apply --y` has written with this model, to show beside its calibration.
    colour_by
        What colours the scores: a coordinate of the samples, a response, "fold" or "time.month".
    """
    source = None if isinstance(result, xr.Dataset) else Location.parse(result)
    target = Location.parse(output)

    def render() -> str:
        subject = Subject.of(result, test, colour_by)
        with opening(target):
            _check_target(target)
        return _render(subject, source, not is_index(subject) if alarms is None else alarms)

    page = restarting(render)
    with opening(target), writing(target):
        target.write_bytes(page.encode(errors="replace"))


def is_report(path: Path) -> bool:
    """Whether the file is a page that `write_report` wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE in file.read(512)


def _check_target(target: Location) -> None:
    """Refuse to write over anything but an HTML page, or into a Zarr store."""
    remedy = "Name an .html file elsewhere."
    place = target.resolve()
    is_page = place.is_file() and place.name.lower().endswith((".html", ".htm"))
    if place.exists() and not (is_page or (place.is_local and is_report(Path(place.url)))):
        raise InputError(f"The output {target} exists, and is not an HTML page. {remedy}")
    folders = {*_folders_above(target), *_folders_above(place)}
    for folder in sorted(folders, key=str):
        if folder.is_file():
            raise InputError(f"The output {target} lies below the file {folder}. {remedy}")
        if any((folder / name).is_file() for name in _ZARR_FILES):
            raise InputError(f"The output {target} lies inside the store {folder}. {remedy}")


def _folders_above(place: Location) -> list[Location]:
    if place.is_local:
        return [Location(str(folder)) for folder in Path(place.url).parents]
    protocol, mark, path = place.url.rpartition("://")
    parts = path.split("/")
    return [Location(protocol + mark + "/".join(parts[:n])) for n in range(2, len(parts))]


def _render(subject: Subject, source: Location | None, has_alarms: bool) -> str:
    facts = summary.summarise(subject.result)
    if not has_alarms:
        facts["n_alarms"] = None
    events = subject.events if has_alarms else LogEvents()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("latent_stream.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _format_number
    return environment.get_template("page.html").render(
        facts=facts,
        name=source.name.partition("?")[0] if source else "",
        headline=summary.headline(facts)[0],
        tiles=_tiles(facts) | _event_tiles(events),
        notes=[*facts.get("notes", []), *_omissions(subject)],
        sections=_with_events_first(_images(subject, has_alarms), events),
        events=events,
        most_rows=MAX_TABULATED,
        statistics=STATISTICS,
        components=summary.component_table(facts)[:_MAX_ROWS],
        column_names=_COLUMNS,
        n_responses=subject.stacker.responses.size,
        alarms=describe_alarms(subject.result, subject.worst_alarms) if has_alarms else [],
        figure_table=figure_table(subject),
        outlier_tables=list(outlier_tables(subject)),
        left_out={text: facts[key] for key, text in summary.COUNTS.items() if facts.get(key)},
        record=_record(subject, source),
        settings={
            f"{section}.{key}": json.dumps(value, ensure_ascii=False)
            for section, values in facts["config"].items()
            for key, value in values.items()
            if value not in ({}, [])
        },
    )


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def _leak_note(header: dict[str, Any]) -> str:
    """The result's note on folds that leak, if it has one."""
    return "".join(note for note in header.get("notes", []) if note.startswith(LEAK_NOTE))


def _tiles(facts: dict[str, Any]) -> dict[str, str]:
    """The headline numbers at the top of the page, by their labels."""
    count = facts["n_components"] if facts["kind"] == "model" else -1
    tiles = {key: f"{facts[f'n_{key}']:,}" for key in ("samples", "features", "components")}
    if "explained_variance_ratio" in facts:
        tiles["of X explained"] = f"{sum(facts['explained_variance_ratio']):.1%}"
    fit = "training R²" if facts["kind"] == "model" else "test-set R²"
    key, label = ("q2", "cross-validated Q²") if "q2" in facts else ("r2", fit)
    doubt = ", may be too high" * bool(_leak_note(facts))
    if "accuracy" in facts:
        tiles[f"held-out accuracy{doubt}"] = f"{facts['accuracy']:.1%}"
    elif key in facts and facts[key][count] is not None:
        tiles[label + doubt] = f"{facts[key][count]:.3f}"
    if facts.get("n_y_outliers"):
        tiles["outliers in Y"] = f"{facts['n_y_outliers']:,}"
    if facts.get("n_alarms") is not None:
        tiles["alarms"] = f"{facts['n_alarms']:,}"
    return tiles


def _event_tiles(events: LogEvents) -> dict[str, str]:
    counts = {"episodes": len(events.episodes), "data faults": len(events.faults)}
    return {label: f"{count:,}" for label, count in counts.items() if count}


def _with_events_first(
    sections: dict[str, list[_Image]], events: LogEvents
) -> dict[str, list[_Image]]:
    """The sections of a log that has events begin with its control chart, and then the events."""
    if not events:
        return sections
    chart = [image for image in sections["Alarms"] if image.name == "control_chart"]
    first: dict[str, list[_Image]] = {"Control chart": chart}
    first |= {"Episodes": []} if events.episodes else {}
    first |= {"Data faults": []} if events.faults else {}
    return first | sections | {"Alarms": [i for i in sections["Alarms"] if i not in chart]}


def _omissions(subject: Subject) -> list[str]:
    """Notes on what the page does not show."""
    notes = []
    if subject.n_components > MAX_COMPONENTS:
        notes.append(f"Loadings and scores are drawn for the first {MAX_COMPONENTS} components.")
    if subject.is_model and len(subject.groups) > MAX_VARIABLES:
        notes.append(f"Only the first {MAX_VARIABLES} X variables are drawn.")
    if "scores" not in subject:
        notes.append("The result has no scores or alarms, because output.scores is false.")
    return notes


def _record(subject: Subject, source: Location | None) -> dict[str, str]:
    """The rows of the table "How it was made"."""
    header, stacker = subject.header, subject.stacker

    def shape(sizes: dict[str, int]) -> str:
        return " × ".join(f"{dim} ({size:,})" for dim, size in sizes.items()) or "one series"

    record = {"Result": str(source)} if source else {}
    record |= {"Written": f"{header['created']} by latent-stream {header['version']}"}
    record["Samples"] = shape(stacker.samples.sizes)
    for role, columns in (("X", stacker.features), ("Y", stacker.responses)):
        for name, coordinates in list(columns.by_variable.items())[:_MAX_ROWS]:
            about = [
                str(coordinates.attrs[key])
                for key in ("long_name", "units")
                if key in coordinates.attrs
            ]
            record[f"{role}: {name}"] = "; ".join([shape(coordinates.sizes), *about])
    if "solver" in header:
        record["Work"] = summary.headline(header)[1]
    if "significance" in header:
        record["Significance"] = summary.resampling_line(header["significance"])
    return record | {"Model id": header["model_id"]}


def _images(subject: Subject, has_alarms: bool) -> dict[str, list[_Image]]:
    """The encoded plots by section. Each may take an equal share of the bytes that are left."""
    without = OF_INDEX if has_alarms else OF_MONITORING if is_field_in_time(subject) else OF_ALARMS
    made, left = list(plots(subject, without)), current_tuning().report_image_bytes
    sections: dict[str, list[_Image]] = {}
    leak = _leak_note(subject.header)
    while made:
        section, plot = made.pop(0)
        kind, content = _encode(plot.figure, left // (len(made) + 1))
        plot.figure.clear()
        left -= len(content)
        source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
        caption = (
            f"{plot.caption} {leak}" if leak and plot.name in _CROSS_VALIDATED else plot.caption
        )
        sections.setdefault(section, []).append(_Image(plot.name, plot.title, caption, source))
    return sections


def _encode(figure: Figure, allowance: int) -> tuple[str, bytes]:
    """The format and bytes of the best encoding within `allowance`, or else of the smallest."""
    for kind, dpi in _ENCODINGS:
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
            figure.savefig(buffer, format=kind, dpi=dpi, facecolor="white")
        if buffer.tell() <= allowance:
            break
    return kind, buffer.getvalue()
