"""Choosing the column that labels the samples, where no option names one."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa

from latent_stream.coords.axes import SAMPLE_ID
from latent_stream.io.tables.blocks import SAMPLE_CELLS, Block
from latent_stream.io.tables.columns.header import Header
from latent_stream.io.tables.names import is_id_name, name_key
from latent_stream.io.tables.numbers import (
    Kind,
    as_text,
    counts_up,
    is_number,
    matches,
    read_numbers,
)
from latent_stream.io.tables.times import HOUR_DOT_MINUTE, TIME_OF_DAY, looks_like_date


def find_index(
    header: Header,
    first: Block,
    columns: list[int],
    *,
    by_time: bool = False,
    repeats: bool = False,
) -> list[int]:
    """Of `columns`: the sample ids, else the times, else another column that tells rows apart.

    A date and a time of day are two columns. Times come first if the samples are to be paired
    `by_time`, or if the ids only count the rows. `repeats` says that a sample has several rows.
    """
    keys = {n: name_key(header.names[n]) for n in columns if np.isnan(header.positions[n])}
    text = {
        n: as_text(first.columns[n][:SAMPLE_CELLS]) for n in keys if _may_label(n, keys[n], first)
    }
    text = {n: cells for n, cells in text.items() if not matches(cells, "").all()}
    times = _times(text)
    ids = [n for n in text if SAMPLE_ID.fullmatch(keys[n]) and n not in times]
    if ids and not (times and (by_time or counts_rows(first, ids[0]))):
        return ids[:1]
    others = (
        [n]
        for n, cells in text.items()
        if repeats or len(cells.unique()) == len(cells)
        if is_id_name(header.names[n]) or (n == min(text) and _holds_words(cells))
    )
    return times or next(others, [])


def _times(text: dict[int, pa.Array]) -> list[int]:
    """The one column of dates, with the times of day that may stand beside it."""
    dated = [n for n, cells in text.items() if looks_like_date(cells).all()]
    beside = [n + step for n in dated[:1] for step in (1, -1) if n + step in text]
    clock = [n for n in beside if matches(text[n], f"{TIME_OF_DAY}|{HOUR_DOT_MINUTE}").all()][:1]
    return dated[:1] + clock if len({*dated} - {*clock}) == 1 else []


def _holds_words(cells: pa.Array) -> bool:
    return bool(
        (read_numbers(cells, ".")[1] >= Kind.TEXT).all() and not is_number(cells, ",").any()
    )


def _may_label(column: int, key: str, first: Block) -> bool:
    """Whether a column is worth a closer look. Most columns of a wide table start with a number."""
    if column == 0 or is_id_name(key) or SAMPLE_ID.fullmatch(key):
        return True
    return not re.fullmatch(r"[-+]?\d*[.,]?\d*(e[-+]?\d+)?", first.cell(0, column))


def counts_rows(first: Block, column: int) -> bool:
    return counts_up(read_numbers(first.columns[column], first.origin.decimal)[0])
