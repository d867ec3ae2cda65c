"""Plots of a log's events: their marks on the control chart, and each episode's contributions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator

from latent_stream.report import style
from latent_stream.report.events import MAX_PLOTTED, LogEvents
from latent_stream.report.style import Plot
from latent_stream.report.subject import Subject
from latent_stream.score_log.episodes import Episode

STATISTICS = {"t2": "T²", "q": "Q"}
_EPISODE, _FAULT = style.ORANGE, "#8b62b5"
_MOST_LINES = 20
"""More changes of model are marked only in the strip, since lines would hide the chart."""
_DIGIT_SHARE = 0.009
"""The width of a digit of an episode's number, as a share of the chart's."""
_PER_FIGURE, _MOST_BARS = 6, 10

Places = Callable[[Sequence[int]], np.ndarray]
"""Gives the x coordinates of some of the `marked_positions`."""


def marked_positions(events: LogEvents) -> np.ndarray:
    """The positions on the leading dimension at which a mark begins or ends, rising."""
    spans = [episode.positions for episode in events.episodes]
    spans += [fault.positions for fault in events.faults]
    return np.unique([*_ends(spans), *events.model_changes])


def _ends(spans: Sequence[range]) -> list[int]:
    return [end for span in spans for end in (span.start, span.stop - 1)]


def mark_events(strip: Axes, charts: Sequence[Axes], events: LogEvents, places: Places) -> None:
    """Give each kind of event a row of the strip, and shade the episodes in the charts."""
    episodes = places(_ends([episode.positions for episode in events.episodes])).reshape(-1, 2)
    faults = places(_ends([fault.positions for fault in events.faults])).reshape(-1, 2)
    changes = places(events.model_changes)
    rows = {
        "new model": (np.column_stack([changes, changes]), style.GREY, 0.6),
        "data alarm": (faults, _FAULT, 1.5),
        "episode": (episodes, _EPISODE, 1.5),
    }
    for row, (spans, colour, width) in enumerate(rows.values()):
        _shade(strip, spans, (row + 0.15) / 4, (row + 0.85) / 4, color=colour, linewidth=width)
    strip.set_ylim(0, 4)
    strip.set_yticks(np.arange(3) + 0.5, list(rows))
    strip.tick_params(axis="y", length=0)
    strip.spines["left"].set_visible(False)
    _number(strip, events.episodes, episodes.mean(1))
    for ax in charts:
        _shade(ax, episodes, 0, 1, color="#f7dfc3", linewidth=1.5, zorder=0)
        if len(changes) <= _MOST_LINES:
            _shade(ax, rows["new model"][0], 0, 1, color=style.MASK, linewidth=0.8, zorder=0.5)


def _shade(ax: Axes, spans: np.ndarray, bottom: float, top: float, **look: object) -> None:
    """Fill spans (k, 2) of x. Their edges are drawn too, so that the shortest still shows."""
    boxes = [[(a, bottom), (b, bottom), (b, top), (a, top)] for a, b in spans]
    shapes = PolyCollection(boxes, transform=ax.get_xaxis_transform())
    shapes.set(**look)
    ax.add_collection(shapes, autolim=False)


def _number(strip: Axes, episodes: Sequence[Episode], centres: np.ndarray) -> None:
    """Write the episodes' numbers. Of two that would touch, the larger episode keeps its own."""
    low, high = strip.get_xlim()
    digits = max((len(str(episode.number)) for episode in episodes), default=0)
    room = abs(high - low) * _DIGIT_SHARE * (digits + 1)
    taken: list[float] = []
    for episode, x in sorted(zip(episodes, centres, strict=True), key=lambda own: -own[0].excess):
        if all(abs(x - other) > room for other in taken):
            taken.append(x)
            text = strip.text(x, 3, str(episode.number), ha="center", va="bottom", size=8)
            text.set(color=style.INK, in_layout=False)


def contributions(subject: Subject) -> Iterator[Plot]:
    """A panel for each episode. Several figures share them, so that none is too tall to read."""
    known = LogEvents([episode for episode in subject.events.episodes if episode.contributions])
    episodes = known.chosen_episodes(MAX_PLOTTED)
    caption = (
        "The features that add most at the peak of each episode. In Q, a bar to the right is a "
        "feature above what the model expects, and one to the left is below. In T², a bar to the "
        "left lowers it."
    )
    if lacking := len(subject.events.episodes) - len(known.episodes):
        caption += f" The log holds these terms for all but {lacking:,} of its episodes."
    caption += known.choice_note(MAX_PLOTTED)
    for page, start in enumerate(range(0, len(episodes), _PER_FIGURE), 1):
        shown = episodes[start : start + _PER_FIGURE]
        n_bars = min(max(len(episode.contributions) for episode in shown), _MOST_BARS)
        figure, axes = style.panels(len(shown), 2, 0.95 + 0.17 * n_bars)
        for ax, episode in zip(axes, shown, strict=True):
            _draw_contributions(ax, episode)
        if page == 1:
            yield Plot("contributions", "Contributions", caption, figure)
        else:
            yield Plot(f"contributions_{page}", "Contributions, continued", "", figure)


def _draw_contributions(ax: Axes, episode: Episode) -> None:
    names, values = zip(*list(episode.contributions.items())[:_MOST_BARS], strict=True)
    colours = [style.ALARM if value > 0 else style.BLUE for value in values]
    ax.barh(range(len(values)), values, 0.7, color=colours)
    ax.axvline(0, color=style.INK, linewidth=0.8)
    ax.set_yticks(range(len(names)), [style.plain(name, 32) for name in _shortened(names)])
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.use_sticky_edges = False
    ax.invert_yaxis()
    ax.xaxis.set_major_locator(MaxNLocator(5))
    ax.set_xlabel(f"contribution to {STATISTICS[episode.statistic]} at the peak")
    when = episode.place or f"from {episode.start}"
    style.set_title(ax, f"Episode {episode.number}, {style.plain(when, 28)}")


def _shortened(names: Sequence[str]) -> list[str]:
    """The names without what they all share: "x[tag=feed]" becomes "feed"."""
    for pattern in (r"([^[]*\[[^=]*=)([^=]*)\]", r"([^[]*\[)(.*=.*)\]"):
        parts = [part for name in names if (part := re.fullmatch(pattern, name))]
        if len(parts) == len(names) and len({part[1] for part in parts}) == 1:
            return [part[2] for part in parts]
    return list(names)
