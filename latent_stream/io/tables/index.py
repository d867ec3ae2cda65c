"""Choosing the column that labels the samples, where no option names one."""

from __future__ import annotations

import re

from latent_stream.io.tables.blocks import Block, name_key
from latent_stream.io.tables.header import Header, unnamed
from latent_stream.io.tables.numbers import Kind, as_text, matches, read_numbers
from latent_stream.io.tables.roles import ID_NAME, PANDAS_INDEX, TIME_NAME
from latent_stream.io.tables.times import TIME_OF_DAY, looks_like_date

_SAMPLE_NAME = re.compile(
    r"id|(sample|specimen|probe|lab|spectrum)[ _.-]?(id|name|code|no\.?|nr\.?|num|number|#)"
    r"|sample|specimen"
)
_CELLS = 200  # of each column, which is enough to tell dates and text from numbers


def find_index(
    header: Header, first: Block, columns: list[int], *, prefer_times: bool = False
) -> list[int]:
    """Of `columns`: the samples' ids, else their times, else another id or a first column of text.

    A date and a time of day are two columns. Ids that only count the rows give way to times.
    """
    keys = {
        n: name_key(header.names[n]) for n in columns if header.keys[n] == name_key(header.names[n])
    }
    text = {n: as_text(first.columns[n][:_CELLS]) for n in keys if _may_label(n, keys[n], first)}
    text = {n: cells for n, cells in text.items() if not matches(cells, "").all()}
    dated = [n for n, cells in text.items() if looks_like_date(cells).all()]
    clocks = [n + 1 for n in dated[:1] if n + 1 in text and matches(text[n + 1], TIME_OF_DAY).all()]
    times = dated[:1] + clocks if len({*dated} - {*clocks}) == 1 else []
    ids = [n for n in text if _SAMPLE_NAME.fullmatch(keys[n]) and n not in dated]
    if ids and not (times and (prefer_times or counts_rows(first, ids[0]))):
        return ids[:1]
    for n, cells in text.items() if not times else ():
        is_unique = len(cells.unique()) == len(cells)
        is_text = (read_numbers(cells, first.origin.decimal)[1] >= Kind.TEXT).all()
        is_first = n == min(text) and (n == 0 or header.names[n - 1] == unnamed(n - 1))
        is_key = keys[n] == unnamed(0) or bool(PANDAS_INDEX.fullmatch(keys[n]))
        is_id = bool(ID_NAME.fullmatch(keys[n]) or TIME_NAME.fullmatch(keys[n]))
        if (is_first and (is_key or is_id)) or (is_unique and (is_id or (is_first and is_text))):
            return [n]
    return times


def _may_label(column: int, key: str, first: Block) -> bool:
    """Whether a column is worth a closer look. Most columns of a wide table start with a number."""
    if column == 0 or any(name.fullmatch(key) for name in (_SAMPLE_NAME, ID_NAME, PANDAS_INDEX)):
        return True
    return not re.fullmatch(r"[-+]?\d*[.,]?\d*(e[-+]?\d+)?", first.cell(0, column))


def counts_rows(first: Block, column: int) -> bool:
    values = read_numbers(first.columns[column], first.origin.decimal)[0]
    return bool(values[0] in (0, 1) and (values[1:] - values[:-1] == 1).all())
