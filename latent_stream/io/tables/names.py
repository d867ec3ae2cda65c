"""The names of columns: when two are the same, and which are usual for ids, times and axes.

The patterns are for a name's key, which is in lower case.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

UNIT = r"nm|[µμum]m|cm\^?-1|cm⁻¹|1/cm|ppm|[km]?hz|k?ev|m/z"
AXIS_WORD = r"wave[ _]?(?:length|number)s?|wellen(?:länge|zahl)|lambda|λ|wl|wvl|wn|nm"
AXIS_NAME = re.compile(
    rf"(?:{AXIS_WORD}|(?:raman|chemical)[ _]?shift|2[ _]?theta|cm\^?-1|cm⁻¹|1/cm|m/z)(?:[^a-z].*)?"
    r"|.*[(\[](?:nm|cm\^?-1|cm⁻¹|1/cm)[)\]]"
)
"""The name of a column that holds the axis of a spectrum."""
ID_NAME = re.compile(
    r"(.*[ _.-])?id|(sample|specimen|row|record|obs|observation|run|batch|lot|scan|case|subject)"
    r"[ _.-]?(id|no\.?|nr\.?|num|number|#)?|index|idx|nr\.?|no\.|#"
)
PANDAS_INDEX = re.compile(r"unnamed: 0|__index_level_\d+__")
TIME_NAME = re.compile(r"(date|time|date[ _/]?time|time[ _]?stamp|epoch|datum|zeit)( ?[(\[].*)?")
DATE_NAME = re.compile(r"(.*[ _.-])?(date|datum)([ _.-].*)?")
CLOCK_NAME = re.compile(r"(time|(uhr)?zeit)\b.*")
_PLAIN = {0: None, 0xFEFF: None} | {ord(c) + 0xFEE0: c for c in "0123456789."}
"""Names lose NULs and byte-order marks, and their full-width digits become plain ones."""


def tidy_name(name: str) -> str:
    if not name.isascii() or "\0" in name:
        name = unicodedata.normalize("NFC", name).translate(_PLAIN)
    return " ".join(name.split())


def name_key(name: str) -> str:
    """Two spellings of one column's name have the same key."""
    return tidy_name(name).casefold()


def name_keys(names: Iterable[str]) -> set[str]:
    return set(map(name_key, names))


def unnamed(column: int) -> str:
    return f"unnamed_{column + 1}"


def is_id_name(name: str) -> bool:
    """Whether a column is named like one that numbers, names or dates the rows."""
    patterns = (ID_NAME, TIME_NAME, PANDAS_INDEX)
    return name == unnamed(0) or any(pattern.fullmatch(name_key(name)) for pattern in patterns)


def date_and_time_columns(names: list[str], columns: Iterable[int]) -> list[int]:
    """Those of `columns` that are named like times, if there are several, such as Date and Time."""
    timed = [n for n in columns if TIME_NAME.fullmatch(name_key(names[n]))]
    return timed if len(timed) > 1 else []
