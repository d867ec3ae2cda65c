"""Finding whether a file's numbers have a decimal point or a decimal comma."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block
from latent_stream.io.tables.names import date_and_time_columns, name_key, name_keys
from latent_stream.io.tables.numbers import is_number, matches
from latent_stream.io.tables.options import Options


def find_decimal(
    blocks: Iterable[Block], names: list[str], delimiter: str, options: Options
) -> str:
    """The decimal mark, from the first block of text with a number that reads in only one way."""
    if options.decimal:
        return options.decimal
    not_numbers = name_keys(options.index + options.label + options.drop)
    wanted = [n for n, name in enumerate(names) if name_key(name) not in not_numbers]
    # Beside a date, a time such as 18.30 says nothing of the decimal mark.
    timed = date_and_time_columns(names, wanted)
    wanted = [n for n in wanted if n not in timed]
    doubt = None
    for block in blocks if wanted else ():
        cells = pa.concat_arrays([block.columns[n] for n in wanted])
        marks = cells.buffers()[2].to_pybytes()
        if b"." not in marks and b"," not in marks:
            continue
        point, comma = is_number(cells, "."), is_number(cells, ",")
        if (point != comma).any():
            return "." if point.sum() >= comma.sum() else ","
        doubtful = point & matches(cells, ".*,.*" if delimiter != ";" else ".*[.,].*")
        if delimiter not in ",;":  # 950 beside 1.234 in one column hints at thousands
            whole = (point & ~matches(cells, r".*\..*")).reshape(len(wanted), -1)
            doubtful |= point & (~whole & whole.any(axis=1, keepdims=True)).ravel()
        if doubt is None and doubtful.any():
            cell = int(doubtful.argmax())
            place = block.origin.at(block.lines[cell % len(block.lines)])
            doubt = f"{place}: {cells[cell].as_py()!r}"
    if doubt:
        raise InputError(
            f"{doubt} may have a decimal mark or a thousands separator, and no other number "
            "settles it. Name the decimal mark with --decimal . or --decimal ,"
        )
    return "," if delimiter == ";" else "."
