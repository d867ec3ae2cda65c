"""Reading a text file by lines, none of which may be past the limits."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from latent_stream.errors import InputError
from latent_stream.input_limits import COLUMNS, LINE


class LineReader:
    """Whole lines of a stream. A line past the limit is refused before the rest of it is read."""

    def __init__(self, stream: TextIO, file: object) -> None:
        self._stream, self.file = stream, file
        self._count = 0

    def __iter__(self) -> Iterator[str]:
        return iter(self._finish_line, "")

    def read(self, size: int) -> str:
        """Whole lines, of `size` characters or somewhat more."""
        pieces = []
        while size > 0 and (text := self._stream.read(min(size, LINE.maximum // 2))):
            self._count += text.count("\n")
            pieces += [text, self._finish_line(begun=len(text) - text.rfind("\n") - 1)]
            size -= len(text) + len(pieces[-1])
        return "".join(pieces)

    def _finish_line(self, begun: int = 0) -> str:
        """The rest of the current line, of which `begun` characters have been read."""
        rest = self._stream.readline(LINE.maximum + 1 - begun)
        self._count += 1
        if begun + len(rest) - rest.endswith("\n") > LINE.maximum:
            raise LINE.error(f"{self.file}, line {self._count}")
        return rest


def within_one_row(lines: Iterable[str], delimiter: str, what: str) -> Iterator[str]:
    """Lines that quotes join into one row, which count towards the limits together."""
    length = delimiters = 0
    for line in lines:
        length, delimiters = length + len(line), delimiters + line.count(delimiter)
        LINE.check(length, what)
        COLUMNS.check(delimiters, what)
        yield line


def check_columns(lines: Iterable[str], delimiter: str, file: object, first_line: int) -> None:
    """Count the cells of long lines without splitting them, which would take much memory."""
    for number, line in enumerate(lines, first_line):
        if len(line) >= COLUMNS.maximum:
            if delimiter == " ":  # a run of spaces is one delimiter
                words = itertools.islice(re.finditer(r"\S+", line), COLUMNS.maximum + 1)
                count = sum(1 for _ in words)
            else:
                count = line.count(delimiter) + 1
            COLUMNS.check(count, f"{file}, line {number}")


def _is_binary(start: str) -> bool:
    """UTF-16 has control bytes too, but it begins with a byte-order mark."""
    n_controls = len(re.findall("[\0-\x08\x0e-\x19]", start))
    return 50 * n_controls > len(start) and not start.startswith(("\udcff\udcfe", "\udcfe\udcff"))


def encoded(text: str, file: object, first_line: int) -> bytes:
    """UTF-8 for Arrow. Bytes that did not decode come to light here, where their line is known."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        if _is_binary(text[:4096]):
            raise InputError(
                f"{file} holds binary data, not a table. Export it from its own program as CSV, "
                "Parquet or NetCDF. If it is an ENVI image, put its .hdr file beside it."
            ) from None
        raise InputError(
            f"{file}, line {line}: byte 0x{ord(text[error.start]) & 0xFF:02x} is not text in "
            "this encoding (UTF-8 by default). Name the file's own, such as --encoding cp1252 "
            "for Windows or --encoding utf-16 for Excel's 'Unicode text'."
        ) from None
