"""Maps of the classes and the predictions, where the samples are pixels or places."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from latent_stream.matrix.coordinates import Coordinates
from latent_stream.report import style
from latent_stream.report.fields import map_panels
from latent_stream.report.maps import MAX_SLICES, Grid, Places, map_of
from latent_stream.report.style import Plot
from latent_stream.report.subject import Subject
from latent_stream.report.thinning import evenly_spaced
from latent_stream.tuning import current_tuning

_DISTINCT_COLOURS = np.delete(colormaps["tab20"](np.r_[0:20:2, 1:20:2]), [7, 17], axis=0)
"""Matplotlib's twenty, the dark ones first, and without the greys, which mean no value."""
_MAX_CLASS_MAPS = 16
"""The classes that get a map of their prediction. A rule of thumb that keeps the page short."""


@dataclass(frozen=True)
class _Image:
    """The samples that a map shows. Every plot of a result shows the same ones."""

    subject: Subject
    shape: Grid | Places

    @classmethod
    def of(cls, subject: Subject) -> _Image | None:
        shape = map_of(subject.samples) if "predictions" in subject else None
        return None if shape is None else cls(subject, shape)

    @cached_property
    def _others(self) -> Coordinates:
        """The sample dimensions that a grid does not show, such as time."""
        samples = self.subject.samples
        dims = self.shape.dims if isinstance(self.shape, Grid) else samples.dims
        return Coordinates(
            {d: n for d, n in samples.sizes.items() if d not in dims}, samples.coords
        )

    def _key(self, position: int) -> tuple[Any, ...]:
        """What picks the shown samples at a flat `position` of the other dimensions."""
        samples, others = self.subject.samples, self._others
        if isinstance(self.shape, Places):
            step = int(np.diff(self.shape.positions[:2]).sum()) or 1
            return tuple(slice(0, n, step) if n > 1 else 0 for n in samples.shape)
        key: dict[str, Any] = dict(
            zip(others.dims, map(int, np.unravel_index(position, others.shape)), strict=True)
        )
        for dim, step in zip(self.shape.dims, self.shape.steps, strict=True):
            key[dim] = slice(0, samples.sizes[dim], step)
        return tuple(key[dim] for dim in samples.dims)

    @cached_property
    def _position(self) -> int:
        """Of a few evenly spaced slices, the last of those with the most scored samples."""
        size, q = self._others.size, self.subject["q"]
        slices = (size - 1 - evenly_spaced(size, MAX_SLICES)).tolist()
        return (
            max(slices, key=lambda at: np.isfinite(q[self._key(at)].values).sum())
            if size > 1
            else 0
        )

    @property
    def note(self) -> str:
        """What a caption must say of the samples that are shown."""
        note = " Grey has no value."
        if self._others.size > 1:
            note += f" The maps are at {self._others.describe(self._position)}."
        return note

    def read(
        self, name: str, reduce: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> np.ndarray:
        """The shown samples of a variable, with its other dimensions flat and last.

        A few rows are read at a time, and `reduce` makes each such part smaller.
        """
        key = self._key(self._position)
        variable, ndim = self.subject[name][key], sum(isinstance(k, slice) for k in key)
        step = max(current_tuning().report_batch_cells * len(variable) // variable.size, 1)
        parts = (variable[at : at + step].values for at in range(0, len(variable), step))
        values = np.concatenate([reduce(part.reshape(*part.shape[:ndim], -1)) for part in parts])
        is_turned = isinstance(self.shape, Grid) and self.shape.axes[0] > self.shape.axes[1]
        return values.swapaxes(0, 1) if is_turned else values


def class_map(subject: Subject) -> Iterator[Plot]:
    if not subject.stacker.classifies or (image := _Image.of(subject)) is None:
        return
    predicted = image.read("predictions", _largest)
    classes = {"Predicted class": predicted}
    if "observed" in subject:
        classes["Given class"] = image.read("observed", _largest)
    is_calibrated = "probabilities" in subject
    figure, axes = _panels(len(classes) + 2 * is_calibrated, 2, image.shape.aspect)
    colours = ListedColormap(_class_colours(len(subject.classes)))
    for ax, (title, values) in zip(axes, classes.items(), strict=False):
        image.shape.draw(ax, values, cmap=colours, vmin=-0.5, vmax=colours.N - 0.5)
        style.set_title(ax, title)
    caption = "Each sample is given the class whose prediction is highest."
    if len(_DISTINCT_COLOURS) >= colours.N:
        columns = 6 if max(map(len, subject.classes)) <= 14 else 4
        patches = [Patch(color=colours(k), label=name) for k, name in enumerate(subject.classes)]
        figure.legend(
            handles=patches, loc="outside upper center", ncols=columns, frameon=False, fontsize=9
        )
        figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(colours.N / columns))
    else:
        caption += f" The {colours.N:,} classes are too many for a legend."
    if is_calibrated:
        _draw_confidence(image, *axes[-2:])
        caption += " A sample that is unlike any class gets one all the same: do not trust it."
    yield Plot("class_map", "Class map", caption + image.note, figure)


def _largest(values: np.ndarray) -> np.ndarray:
    """The position of the largest value along the last axis, or NaN if there is none."""
    filled = np.nan_to_num(values, nan=-np.inf)  # in a log, a model may have lacked some classes
    return np.where(np.isnan(values).all(-1), np.nan, filled.argmax(-1))


def _class_colours(count: int) -> np.ndarray:
    if count <= len(style.CLASS_COLOURS):
        return to_rgba_array(style.CLASS_COLOURS[:count])
    if count <= len(_DISTINCT_COLOURS):
        return _DISTINCT_COLOURS[:count]
    return colormaps["turbo"](np.arange(count) * 0.618 % 1)  # the golden ratio parts neighbours


def _draw_confidence(image: _Image, first: Axes, second: Axes) -> None:
    probability = image.read("probabilities", lambda values: values.max(-1))
    style.add_colourbar(first, image.shape.draw(first, probability, cmap="viridis", vmin=0, vmax=1))
    style.set_title(first, "Probability of the predicted class")
    marks = np.where(np.isnan(probability), np.nan, image.read("unlike_any_class")[..., 0])
    image.shape.draw(second, marks, cmap=ListedColormap(["#f4f7fa", style.ALARM]), vmin=0, vmax=1)
    share = np.nansum(marks) / max(np.isfinite(marks).sum(), 1)
    style.set_title(second, f"Unlike any class (red, {share:.1%} of the map)")


def prediction_maps(subject: Subject) -> Iterator[Plot]:
    if (image := _Image.of(subject)) is None:
        return
    figure, caption = (_class_predictions if subject.stacker.classifies else _responses)(image)
    yield Plot("predictions", "Predictions", caption + image.note, figure)


def _class_predictions(image: _Image) -> tuple[Figure, str]:
    names = image.subject.classes
    shown = evenly_spaced(len(names), _MAX_CLASS_MAPS)
    values = image.read("predictions", lambda part: part[..., shown])
    figure, axes = _panels(len(shown), 3 if len(shown) in (3, 5, 6, 9) else 4, image.shape.aspect)
    for ax, k, own in zip(axes, shown, np.moveaxis(values, -1, 0), strict=True):
        drawn = image.shape.draw(ax, own, cmap="viridis", vmin=0, vmax=1)
        style.set_title(ax, names[k])
        ax.label_outer()
    style.add_colourbar(axes[-1], drawn, extend="both")
    caption = "Each class's predicted response, which is 1 for a member and 0 for any other sample."
    if len(shown) < len(names):
        caption += f" {len(shown)} of the {len(names):,} classes are shown."
    return figure, caption


def _responses(image: _Image) -> tuple[Figure, str]:
    subject = image.subject
    shape = subject.response_coordinates.shape
    shown: Sequence[Any] = [
        np.ravel_multi_index(r.index, shape) if shape else 0 for r in subject.responses
    ]
    values = image.read("predictions", lambda part: part[..., shown])
    figure, axes = map_panels(len(shown), image.shape.aspect)
    for ax, response, own in zip(axes, subject.responses, np.moveaxis(values, -1, 0), strict=True):
        known = own[np.isfinite(own)]
        low, high = np.percentile(known, [1, 99]) if known.size else (0, 1)
        drawn = image.shape.draw(ax, own, cmap="viridis", vmin=low, vmax=high)
        style.add_colourbar(ax, drawn, extend="both")
        style.set_title(ax, response.title)
    caption = "The colours span the middle 98% of the values. " + (
        "A fit predicts only the samples that have a response: `apply` predicts them all."
        if subject.is_model
        else "A prediction for a sample with an alarm is an extrapolation."
    )
    return figure, caption + subject.response_note


def _panels(count: int, columns: int, aspect: float) -> tuple[Figure, list[Axes]]:
    """Axes for maps with little room between them. The sizes were chosen by eye."""
    columns = min(count, columns if aspect >= 0.3 else 1)
    return style.panels(count, columns, min((style.WIDTH - 1) / columns * aspect, 3.8) + 0.45)
