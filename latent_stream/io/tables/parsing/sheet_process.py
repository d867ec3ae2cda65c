"""A program that reads one sheet of the workbook on its standard input, and pickles its rows.

Calamine loads a whole sheet, as a rectangle that one stray cell can make any size, and it ends
the process if memory runs out. So it runs apart, under a limit, and all its memory is given back.
The arguments are that limit in bytes, the cells in a batch, and the sheet's name if one was given.

The output is the sheet's name and width, followed by lists of rows from its first row on.
"""

from __future__ import annotations

import itertools
import pickle
import sys

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

REFUSED = 2
"""The exit status with which the reason for a refusal is printed."""
_SAMPLE_ROWS = 200  # enough to get past any title, in telling a table from a page of notes


class Refusal(Exception):
    """The workbook has no sheet that is clearly the one to read."""


def main(memory: int, batch_cells: int, name: str | None) -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ceiling = resource.getrlimit(resource.RLIMIT_DATA)[1]
        memory = memory if ceiling == resource.RLIM_INFINITY else min(memory, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (memory, ceiling))
    sheet = _find_sheet(CalamineWorkbook.from_filelike(sys.stdin.buffer), name)
    pickle.dump((sheet.name, sheet.width), sys.stdout.buffer)
    rows = sheet.iter_rows(empty_as_none=True) if sheet.width else iter(())
    while batch := list(itertools.islice(rows, batch_cells // max(sheet.width, 1) + 1)):
        pickle.dump(batch, sys.stdout.buffer)


def _find_sheet(book: CalamineWorkbook, name: str | None) -> CalamineSheet:
    """The sheet of that name, or else the only visible one that holds a table."""
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if name is not None:
        names = [s.name for s in sheets if s.name.strip().casefold() == name.strip().casefold()]
    else:
        names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    if len(names) > 1:
        ranks = [_rank(book.get_sheet_by_name(own, load_merged_cells=False)) for own in names]
        names = [own for own, rank in zip(names, ranks, strict=True) if rank == max(ranks)]
    if len(names) != 1:
        problem = "has several sheets" if names else f"has no sheet {name!r}"
        choices = ", ".join(repr(sheet.name) for sheet in sheets[:20])
        raise Refusal(f"{problem}. Name one of {choices} with --sheet.")
    return book.get_sheet_by_name(names[0], load_merged_cells=False)


def _rank(sheet: CalamineSheet) -> int:
    """2 for a table, which has three rows of several cells or three numbers; 1 for notes."""
    rows = list(itertools.islice(sheet.iter_rows(), _SAMPLE_ROWS)) if sheet.width else []
    if sheet.name == "about" and rows[:1] == [["name", "value", "units", "meaning"]]:
        return 1  # the notes of a result that latent-stream wrote
    n_wide = sum(len(row) - row.count("") > 1 for row in rows)
    n_numbers = sum(isinstance(cell, float | int) for row in rows for cell in row)
    return 2 if max(n_wide, n_numbers) >= 3 else int(sheet.width > 0)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), int(sys.argv[2]), next(iter(sys.argv[3:]), None))
    except (Refusal, CalamineError) as error:
        remedy = "Save it again, with no password and no stray cells far from the table."
        unreadable = f"cannot be read as a workbook ({error}). {remedy}"
        sys.stderr.buffer.write(f"{error if isinstance(error, Refusal) else unreadable}".encode())
        sys.exit(REFUSED)
