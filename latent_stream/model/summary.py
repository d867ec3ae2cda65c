"""A result in a few lines, for people and for JSON."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.config_file import plain_values
from latent_stream.engine.progress import show_bytes
from latent_stream.linalg.prediction_errors import FIGURES
from latent_stream.terminal import printable

COUNTS = {
    "n_masked_features": "masked features",
    "n_constant_features": "constant features",
    "n_empty_samples": "empty samples",
    "n_samples_without_y": "samples without a response",
    "n_unpaired_y_samples": "samples of y without a partner",
    "n_zero_weight_samples": "samples of weight zero",
    "n_left_out_samples": "samples left out of training",
    "n_dropped_samples": "samples dropped for gaps",
    "n_skipped_samples": "samples not scored",
    "n_missing_cells": "missing cells",
    "n_filled_cells": "cells filled",
    "n_absent_chunks": "absent chunks",
}
"""The header's counts of whatever was masked, skipped or missing."""
_SHOWN_COMPONENTS = 20
"""The rows of the printed table. More would not fit a terminal's screen."""
_BOOKKEEPING = (
    "layout",
    "contents",
    "checksums",
    "held_out",
    "calibration",
    "runs",
    "episode_search",
)
"""The entries of the header that only the package itself reads."""


def summarise(result: xr.Dataset) -> dict[str, Any]:
    """The header, and the small variables. Errors are averaged over the responses."""
    summary = {k: v for k, v in result.attrs["latent_stream"].items() if k not in _BOOKKEEPING}
    for name in (
        "explained_variance",
        "explained_variance_ratio",
        "squared_covariance_fraction",
        "score_correlation",
        "explained_variance_se",
        "p_value",
        "component_drift",
        "t2_limit",
        "q_limit",
    ):
        if name in result.data_vars:
            summary[name] = result[name].values
    for name in ("rmse", "r2", "rmsecv", "q2"):
        if name in result.data_vars:
            summary[name] = result[name].mean(result[name].dims[1:]).values
    if "confusion" in result.data_vars:
        counts = result["confusion"].values
        summary["accuracy"] = counts.trace() / max(counts.sum(), 1)
    for name in FIGURES:
        if name in result.data_vars and result[name].size <= _SHOWN_COMPONENTS:
            summary[name] = result[name].values.ravel()
    summary["variables"] = {
        str(name): dict(v.sizes) for name, v in sorted(result.data_vars.items())
    }
    return _without_nan(plain_values(summary))


def _without_nan(value: Any) -> Any:
    """The value with None for every NaN or infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def headline(header: dict[str, Any]) -> list[str]:
    """What a run made, from its header alone."""
    lines = [f"{header['kind'].capitalize()} store, written {header.get('created', 'earlier')}"]
    if "method" in header:
        lines[0] = (
            f"{header['method'].upper()} {header['kind']}: {header['n_components']} component(s), "
            f"{header['n_samples']:,} samples × {header['n_features']:,} features"
        )
    if "solver" in header:
        lines.append(
            f"Solver {header['solver']}: {header['passes']} pass(es), "
            f"{show_bytes(header['bytes_read'])} read"
        )
    if left_out := [f"{text}: {header[key]:,}" for key, text in COUNTS.items() if header.get(key)]:
        lines.append("; ".join(left_out).capitalize())
    if "recommended_n_components" in header:
        lines.append(
            f"Cross-validation recommends {header['recommended_n_components']} component(s)"
        )
    if "significance" in header:
        lines.append(resampling_line(header["significance"]))
    if "accuracy" in header:
        lines.append(f"Held-out samples classed correctly: {header['accuracy']:.1%}")
    if header.get("n_alarms") is not None:
        lines.append(f"Alarms: {header['n_alarms']:,}")
    for key, text in (("n_episodes", "Episodes"), ("n_data_alarms", "Samples with a data alarm")):
        if header.get(key):
            lines.append(f"{text}: {header[key]:,}")
    if header.get("n_y_outliers"):
        lines.append(f"Outliers in Y: {header['n_y_outliers']:,}")
    lines += map(_running_error_line, header.get("recent_errors", []))
    return lines + list(header.get("notes", []))


def _running_error_line(entry: dict[str, Any]) -> str:
    return (
        "Running error of {response} over its latest {n_lab_values} lab value(s): "
        "RMSE {rmse:.4g}, bias {bias:+.3g}".format(**entry)
    )


def resampling_line(facts: dict[str, Any]) -> str:
    """How the standard errors and the p-values were found, from the header's `significance`."""
    parts = []
    if "n_replicates" in facts:
        parts.append("{n_replicates:,} bootstrap replicates of {n_blocks:,} blocks".format(**facts))
    if "n_permutations" in facts:
        kind = "cyclic shifts" if facts["cyclic"] else "permutations"
        parts.append(f"{facts['n_permutations']:,} {kind} of {facts['n_tested']:,} samples")
    return "; ".join(parts)


def component_table(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """One row per component count, with whichever figures the result has."""
    columns: dict[str, Any] = {
        name: summary[name][1:] for name in ("rmse", "r2", "rmsecv", "q2") if name in summary
    }
    if "explained_variance" in summary:
        ratios = summary["explained_variance_ratio"]
        columns = {
            "variance": summary["explained_variance"],
            "share": ratios,
            "cumulative": np.cumsum(ratios).tolist(),
            **columns,
        }
    paired = {"cov² share": "squared_covariance_fraction", "correlation": "score_correlation"}
    columns |= {title: summary[name] for title, name in paired.items() if name in summary}
    resampled = {"variance se": "explained_variance_se", "p-value": "p_value"}
    columns |= {title: summary[name] for title, name in resampled.items() if name in summary}
    if "component_drift" in summary:
        columns["drift°"] = summary["component_drift"]
    count = max(map(len, columns.values()), default=0)
    return [
        {"component": a + 1, **{k: v[a] if a < len(v) else None for k, v in columns.items()}}
        for a in range(count)
    ]


def _table_line(values: Iterable[float | None]) -> str:
    return "".join(f"{'':12}" if v is None else f"{v:12.5g}" for v in values)


def render(summary: dict[str, Any]) -> str:
    """A summary as the text that a terminal shows."""
    lines, table = headline(summary), component_table(summary)
    if table:
        lines += ["", "".join(f"{name:>12}" for name in table[0])]
        lines += [_table_line(row.values()) for row in table[:_SHOWN_COMPONENTS]]
        lines += [f"{'...':>12}"] * (len(table) > _SHOWN_COMPONENTS)
    if "bias" in summary:
        lines += ["", "".join(f"{name:>12}" for name in ("response", *FIGURES))]
        rows = zip(*(summary[name] for name in FIGURES), strict=True)
        lines += [_table_line([j + 1, *row]) for j, row in enumerate(rows)]
    return "\n".join(map(printable, [*lines, "", f"Variables: {', '.join(summary['variables'])}"]))
