"""Finding the table in the head of a text file or a sheet: its header and its first line.

From the top, a file may have titles and comments, the header, rows that describe the columns, and
the samples. The header is the first row that fills the table's width and is no title.
"""

from __future__ import annotations

from latent_stream.errors import InputError
from latent_stream.io.tables.names import name_key, name_keys, tidy_name
from latent_stream.io.tables.numbers import runs_one_way
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.parsing.describing_rows import refuse_describing_rows
from latent_stream.io.tables.parsing.head import (
    MOST_DESCRIBING_ROWS,
    Layout,
    Row,
    is_row_of_wavelengths,
    usual_width,
    words_above_numbers,
)
from latent_stream.io.tables.parsing.rows import is_comment
from latent_stream.io.tables.parsing.year_lines import counts_months, find_year_lines


def find_layout(file: str, head: list[Row], options: Options) -> Layout:
    """The layout that the first rows of a file show. Options take precedence."""
    if not head:
        raise InputError(f"{file} is empty. Export it again, or leave it out.")
    if layout := find_year_lines(file, head, options):
        return layout
    first = options.first_line or 1
    width = usual_width([row for row in head if options.header_line != 0 or row.line >= first])
    rows = _without_comments(head, width)
    if options.header_line is not None:
        header = _given_header(file, head, options.header_line)
    else:
        header = _named_header(rows, width, options) or _likely_header(
            file, head, rows, width, options
        )
    if header is None:
        names = [f"column_{n + 1}" for n in range(width)]
        return Layout(names, options.first_line or rows[0].line, options.last_line, options.ragged)
    first = max(first, _end_of_header(file, header, rows, options) + 1)
    note = f"{file}: the header is line {header.line}; the text above it was skipped."
    notes = () if header is head[0] else (note,)
    return Layout(_names(header, options), first, options.last_line, options.ragged, notes=notes)


def _without_comments(head: list[Row], width: int) -> list[Row]:
    """A full row with a comment's mark may be a sample, but not above a plain header."""
    rows = [row for row in head if not is_comment(row.cells, width)] or head
    plain = [row for row in rows if not row.has_comment_mark]
    if plain and not plain[0].has_numbers and words_above_numbers(plain[0], plain[1:]):
        return [row for row in rows if row.line >= plain[0].line]
    return rows


def _full_rows(rows: list[Row], width: int) -> list[Row]:
    """The rows that reach the table's last column, and fill half of its columns or more."""
    return [r for r in rows if len(r.cells) >= width and 2 * sum(map(bool, r.cells)) >= width]


def _below(row: Row, rows: list[Row]) -> list[Row]:
    return [other for other in rows if other.line > row.line]


def _given_header(file: str, head: list[Row], line: int) -> Row | None:
    """The row on the line that `--header-line` gives. Line 0 stands for no header."""
    given = next((row for row in head if row.line == line), None)
    if given is None and line:
        raise InputError(f"{file}: line {line} is empty. Correct --header-line.")
    return given


def _named_header(rows: list[Row], width: int, options: Options) -> Row | None:
    """The first full row with all the columns that options name."""
    named = name_keys(options.named_columns + options.long)
    if options.transpose or not named:
        return None
    return next((row for row in _full_rows(rows, width) if named <= name_keys(row.cells)), None)


def _likely_header(
    file: str, head: list[Row], rows: list[Row], width: int, options: Options
) -> Row | None:
    """The first full row after any titles. If that is data, the comment above it, or else none.

    `rows` are those of `head` that are not comments.
    """
    first = _first_after_titles(head, rows, width)
    below = _below(first, rows)
    above = [row for row in head if row.line < first.line]
    comments = [row for row in above if row.has_comment_mark and len(row.cells) == width]
    if _reads_as_header(first, below, surely=bool(comments)):
        return first
    if comments and (len(comments) == 1 or comments[-2].line + 1 < comments[-1].line):
        return comments[-1]
    if not comments and (options.transpose or counts_months([first, *below])):
        return None
    raise InputError(
        f"{file}, line {first.line} is the first with {width} cells, but it looks like data: "
        f"{listed(first.cells)}. Give the header's line with --header-line "
        f"{comments[-1].line if comments else 'N'}, "
        "or --header-line 0 if there is none."
    )


def _first_after_titles(head: list[Row], rows: list[Row], width: int) -> Row:
    """Titles can be full rows too. They show as such by a later row of words above numbers.

    That row follows a blank line and lies right on the data, or else the title is too wide.
    """
    first, *others = _full_rows(rows, width) or rows
    after_a_row = {row.last_line + 1 for row in head}
    for row in others[:MOST_DESCRIBING_ROWS]:
        if row.has_numbers:
            break
        data = _below(row, rows)[:5]
        if words_above_numbers(row, data):
            is_apart = row.line not in after_a_row and data[0].line == row.line + 1
            if is_apart or len(first.cells) > data[0].n_cells:
                first = row
    return first


def _reads_as_header(row: Row, below: list[Row], *, surely: bool) -> bool:
    """Whether a row has no numbers, has words above numbers, or is an axis of wavelengths.

    `surely` asks for more evidence, because a comment above the row may be the header.
    """
    if not below or not row.has_numbers:
        return True
    if row.is_date.any():
        return False
    if words_above_numbers(row, below) or is_row_of_wavelengths(row, below):
        return True
    if surely or not runs_one_way(row.numbers):
        return False
    # If the next row runs one way too, with numbers of the same order of size, both are data.
    data, largest = below[0].numbers, abs(row.numbers).max()
    return not (runs_one_way(data) and 0.1 * abs(data).max() < largest < 10 * abs(data).max())


def _end_of_header(file: str, header: Row, rows: list[Row], options: Options) -> int:
    """The last line above the samples. A row of units in which no column has one is skipped."""
    below = [row for row in _below(header, rows) if row.cells != header.cells]
    if options.first_line is not None or not below:
        return header.last_line
    if not options.transpose:  # there such rows become labels
        refuse_describing_rows(file, header, below)
    return below[0].line if set(below[0].cells) <= {"", "-"} else header.last_line


def _names(header: Row, options: Options) -> list[str]:
    names = [tidy_name(cell) for cell in header.cells]
    if name_key(names[0]) not in name_keys(options.named_columns):
        names[0] = names[0].removeprefix("# ")  # as NumPy begins a header
    return names
