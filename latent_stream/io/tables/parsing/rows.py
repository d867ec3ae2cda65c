"""The rows of a text file or a sheet that are not samples: comments, blanks, headers and totals."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow.compute as pc

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block
from latent_stream.io.tables.numbers import as_text, matches

COMMENT_MARK = re.compile(r"(?:#|%|//|!)(?!\d|N/A|[A-Z/0]+[!?]|#*$(?<=###))")
"""What begins a comment, but not an id such as #12 or a spreadsheet's error such as #DIV/0!."""
SENTENCE = r"(?:#+ +[^\s,;|]|##\w)"
"""The start of a comment that cannot be a cell of data, as "% fat" can."""
_TOTAL = r"((grand |sub)?totals?|sum|summe|gesamt|mean|average|avg|mittelwert):?"
_STATISTIC = rf"{_TOTAL}|(r?sd|st(an)?d(ard)?\.? ?(dev(iation)?)?|min\w*|max\w*|median|count|cv):?"


def filled(cells: Iterable[str]) -> list[str]:
    """A row's cells without padding, up to the last that holds anything."""
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def is_comment(cells: list[str], width: int) -> bool:
    """Whether a row starts with "# ", or with a comment's mark and is not as wide as the table.

    So a full row that starts with an id such as #A1 is a sample.
    """
    if not (cells and COMMENT_MARK.match(first := cells[0].strip())):
        return False
    return bool(re.match(SENTENCE, first)) or len(cells) < width or any(cells[width:])


def only_samples(blocks: Iterable[Block], names: list[str], *, to_the_end: bool) -> Iterator[Block]:
    """The blocks without blank rows and repeats of the header.

    `to_the_end` says that nothing has named the last line, so that it may be a row of totals.
    """
    last = None
    for block in blocks:
        keep = ~_blank_or_header(block, names)
        if keep.any():
            yield (last := block if keep.all() else block.filter(keep))
    if last and to_the_end:
        _refuse_totals(last)


def _blank_or_header(block: Block, names: list[str]) -> np.ndarray:
    """Rows with nothing in them, and the header again where exports were joined end to end."""
    found = np.zeros(len(block.lines), bool)
    lengths = pc.utf8_length(as_text(block.columns[0])).to_numpy()
    for expected in ([""] * len(names), names):
        rows = np.flatnonzero(lengths == len(expected[0].lower()))
        for cells, name in zip(block.columns, expected, strict=True):
            if not len(rows):
                break
            text = pc.utf8_lower(as_text(cells.take(rows)))
            rows = rows[pc.equal(text, name.lower()).to_numpy(zero_copy_only=False)]
        found[rows] = True
    return found


def _refuse_totals(block: Block) -> None:
    """Refuse last rows such as "Mean" and "SD", if only one row has a word such as "Mean"."""
    for column, cells in enumerate(block.columns):
        if not re.fullmatch(_STATISTIC, block.cell(-1, column), re.IGNORECASE):
            continue
        text = as_text(cells)
        samples = np.flatnonzero(~matches(text, _STATISTIC))
        first = samples[-1] + 1 if len(samples) else len(text) - 1
        is_total = matches(text, _TOTAL)
        if is_total.any() and not is_total[:first].any():
            line = block.lines[first]
            raise InputError(
                f"{block.origin.at(line)} looks like a row of totals "
                f"({block.cell(first, column)!r}). Pass --last-line {line - 1} to leave it out, "
                f"or --last-line {block.lines[-1]} if it is a sample."
            )
