"""Table files into `x(sample, feature)`, responses and labels."""

from __future__ import annotations

import re
import tempfile
from dataclasses import replace
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import zarr

from latent_stream.io.tables.blocks import Block, TableFile
from latent_stream.io.tables.columns.header import Header, aligned_blocks, read_header
from latent_stream.io.tables.columns.index import find_index
from latent_stream.io.tables.columns.roles import IDENTIFY, ColumnProfile, Roles, first_roles
from latent_stream.io.tables.names import name_key, tidy_name
from latent_stream.io.tables.numbers import Kind, as_text, matches
from latent_stream.io.tables.options import Options, Summary, listed
from latent_stream.io.tables.output import labels
from latent_stream.io.tables.output.time_columns import TimeColumns
from latent_stream.io.tables.writing import Appender, samples_per_chunk, write_array
from latent_stream.terminal import get_logger

logger = get_logger(__name__)

_MOST_FILE_NOTES = 3  # the files of one import are mostly alike, so more would only repeat these
_MOST_RESPONSE_COLUMNS = 200  # a wider table has features, and is spared the check
_LONGEST_NAME = 60  # an array's name is a file name: 255 bytes, at up to 4 for each character


def store_tables(
    files: list[TableFile],
    group: zarr.Group,
    scratch: str,
    options: Options,
    chunk_bytes: int,
    not_features: tuple[str, ...] = (),
) -> Summary:
    """Write the tables in one pass, with the column roles that the first block suggests.

    If later rows change a role, what was written is discarded and the files are read again.
    `scratch` is a local folder, and `not_features` are columns that become labels if they exist.
    """
    header = read_header(files[0])
    options = _with_implied_roles(files, header, options)
    known = {name_key(name) for file in files for name in file.names}
    new_profile = partial(ColumnProfile, header, options, known, files[0].ids + not_features)
    with tempfile.TemporaryFile(dir=scratch) as stream:
        new_writer = partial(_Writer, files, header, group, stream, options, chunk_bytes)
        profile, writer = new_profile(), None
        for block in aligned_blocks(files, options):
            values = profile.add(block)
            writer = writer or new_writer(profile.roles())
            writer.add(block, values)
        if writer is None:
            raise files[0].no_rows()
        roles = profile.roles()
        profile.check(roles)
        if roles != writer.roles:
            logger.info("Later rows changed what a column holds, so the files are read again")
            writer.discard()
            writer, profile = new_writer(roles), new_profile()
            for block in aligned_blocks(files, options):
                writer.add(block, profile.add(block))
        summary = writer.finish(profile, roles.reasons)
    notes = list(dict.fromkeys(note for file in files for note in file.notes))[:_MOST_FILE_NOTES]
    return replace(summary, notes=notes + summary.notes)


def _with_implied_roles(files: list[TableFile], header: Header, options: Options) -> Options:
    """Options for the index that a file declares, and for a table that has no features.

    Such a table is there to be paired with another, so it takes its ids as the index, and its text
    as classes if no response is named.
    """
    named = header.among(options.named_columns)
    free = [n for n in range(len(header.names)) if n not in named]
    index = [n for n in header.among(files[0].ids) if n in free] if len(files[0].ids) == 1 else []
    if len(header.names) <= _MOST_RESPONSE_COLUMNS and not options.feature:
        first, files[0] = files[0].peek()
        roles = first and first_roles(header, first)
        if first and roles and not set(roles.features) & set(free):
            index = index or find_index(header, first, free)
            text = [n for n in roles.labels if n in free and roles.reasons[n] != IDENTIFY]
            classes = [n for n in text if n not in index and _may_be_classes(first.columns[n])]
            if (options.index or index) and not options.y:
                options = replace(options, y=tuple(header.names[n] for n in classes))
    return replace(options, index=options.index or tuple(header.names[n] for n in index))


def _may_be_classes(cells: pa.Array) -> bool:
    """Text that starts with a digit is more likely a date, or a number that was misread."""
    return not matches(as_text(cells), r"[-+<>]?\d.*").any()


class _Writer:
    """Writes features and responses block by block, and labels once all rows have been seen."""

    def __init__(
        self,
        files: list[TableFile],
        header: Header,
        group: zarr.Group,
        scratch: IO[bytes],
        options: Options,
        chunk_bytes: int,
        roles: Roles,
    ) -> None:
        self.roles, self._header, self._group, self._options = roles, header, group, options
        self._dim, self._spellings = files[0].dim, {name_key(n): n for n in options.spellings}
        self._names = _variable_names(header, roles, options, self._dim)
        self._dtype = _float_type(files, [header.names[n] for n in roles.features])
        self._chunk_length = samples_per_chunk(
            len(roles.features or roles.responses + roles.classes) * self._dtype.itemsize,
            chunk_bytes,
        )
        self._x = Appender(group, "x", (self._dim, "feature"), self._chunk_length)
        self._responses = {
            n: (self._series(self._names[n]), _float_type(files, [header.names[n]]))
            for n in roles.responses
        }
        scratch.seek(0)
        scratch.truncate()
        self._spill = labels.Spill(
            scratch, roles.index + roles.labels + roles.classes, header.names
        )
        self._n_samples = 0
        self._notes: list[str] = []

    def _series(self, name: str) -> Appender:
        return Appender(self._group, name, (self._dim,), self._chunk_length)

    def add(self, block: Block, values: np.ndarray) -> None:
        if self.roles.features:
            self._x.append(values[self.roles.features].astype(self._dtype, copy=False).T)
        for column, (appender, dtype) in self._responses.items():
            appender.append(values[column].astype(dtype))
        self._spill.add(block)
        self._n_samples += len(block.lines)

    def discard(self) -> None:
        self._spill.finish()
        for name in list(self._group.array_keys()):
            del self._group[name]

    def finish(self, profile: ColumnProfile, reasons: dict[int, str]) -> Summary:
        roles = self.roles
        for appender in (self._x, *(appender for appender, _ in self._responses.values())):
            appender.flush()
        self._spill.finish()
        variables = ("x",) if roles.features else ()
        if variables:
            self._write_features()
        others = self._write_labels(profile.named_labels)
        coordinates = [self._names[n] for n in others]
        for reason in dict.fromkeys(reasons.values()):
            if kept := [self._names[n] for n in others if reasons.get(n) == reason]:
                self._notes.append(f"Labels, not features, as they {reason}: {listed(kept)}.")
        for column in roles.classes:
            if column not in profile.named_labels:
                labels.refuse_similar_classes(self._spill.column([column]))
            self._write(self._names[column], labels.read_classes(self._spill.column([column])))
        for name in (*variables, *(self._names[n] for n in profile.y)) if coordinates else ():
            self._group[name].attrs["coordinates"] = " ".join(coordinates)
        for column, name in self._names.items():
            if name in self._group and name_key(name) != name_key(self._header.names[column]):
                self._group[name].attrs["long_name"] = self._header.names[column]
        counts = {"n_samples": self._n_samples, "n_features": len(roles.features)}
        held = {name: [n] for n, name in self._names.items() if name in self._group}
        held |= dict.fromkeys(variables, roles.features)
        return Summary(
            sample_dim=self._dim,
            counts=counts | self._count_gaps(profile),
            variables=variables,
            responses=tuple(self._names[n] for n in roles.responses),
            classes=tuple(self._names[n] for n in roles.classes),
            notes=self._notes,
            columns={name: [self._header.keys[n] for n in own] for name, own in held.items()},
        )

    def _write_features(self) -> None:
        """Write the `feature` coordinate: positions such as wavelengths, or else the names."""
        header, columns = self._header, self.roles.features
        positions, units = header.positions[columns], {header.units[n] for n in columns} - {""}
        is_axis = not np.isnan(positions).any() and len(set(positions)) == len(positions)
        if not is_axis or len(units) > 1 or self._spellings:
            names = [
                self._spellings.get(name_key(header.names[n]), header.names[n]) for n in columns
            ]
            positions, units = np.array(names, object), set()
        attrs = {"units": units.pop()} if units else {}
        write_array(self._group, "feature", ("feature",), positions, attrs)

    def _write_labels(self, named: list[int]) -> list[int]:
        """Write the `sample` coordinate and the others, and return the columns of the others."""
        times = TimeColumns(self._spill, self._header.names, self.roles, self._options, named)
        index = self.roles.index or times.as_index()
        if index and not self.roles.index:
            names = [self._header.names[n] for n in index]
            self._notes.append(f"The times in {listed(names)} label the samples.")
        if index:
            labels.refuse_gaps(self._spill.column(index))
            is_time = times.holds_times(index, is_index=True)
            self._write(self._dim, self._label(index, is_time=is_time, floats=True))
        others = [n for n in self.roles.labels if n not in index]
        for n in others:
            label = self._label([n], is_time=n in times.dated, floats=n not in named)
            self._write(self._names[n], label)
        return others

    def _label(self, columns: list[int], *, is_time: bool, floats: bool) -> labels.Label:
        if is_time:
            return labels.read_times(self._spill.column(columns), self._options)
        return labels.read_plain(self._spill.column(columns), floats=floats)

    def _write(self, name: str, label: labels.Label) -> None:
        """Write a label or class variable. For `sample`, also note times that are out of order."""
        appender = self._series(name)
        latest, out_of_order = np.iinfo(np.int64).min, 0
        for piece in label.pieces:
            appender.append(piece)
            if label.parser and name == self._dim:
                seen = np.maximum.accumulate(np.r_[latest, piece])
                latest, out_of_order = seen[-1], out_of_order + (piece <= seen[:-1]).sum()
        appender.flush()
        self._group[name].attrs.update(label.attrs())
        if label.parser and label.parser.is_utc:
            self._notes.append(f"The times in {name!r} are stored in UTC.")
        if out_of_order:
            self._notes.append(
                f"{out_of_order} times repeat or run backwards. The rows keep the files' order."
            )

    def _count_gaps(self, profile: ColumnProfile) -> dict[str, int]:
        """The counts of gaps for the store's header. Notes on them go into the summary."""
        columns = self.roles.features + self.roles.responses
        empty = int(profile.counts[Kind.EMPTY, columns].sum())
        text = profile.counts[Kind.STATUS :, columns].sum(axis=0)
        if empty:
            self._notes.append(f"Gaps from empty or NA cells: {empty}.")
        if text.any():
            affected = {column for column, count in zip(columns, text, strict=True) if count}
            words = {cell for (_, n), (_, cell) in profile.examples.items() if n in affected}
            self._notes.append(
                f"Gaps from text such as {listed(sorted(words))}: {text.sum()}, "
                f"in {listed([self._header.names[n] for n in sorted(affected)])}."
            )
        return {"n_missing": empty + int(text.sum()), "n_text_gaps": int(text.sum())}


def _float_type(files: list[TableFile], names: list[str]) -> np.dtype:
    return np.dtype("f4" if all(file.float32.issuperset(names) for file in files) else "f8")


def _variable_names(header: Header, roles: Roles, options: Options, dim: str) -> dict[int, str]:
    """The user's own spelling where they gave one, made safe as the name of a Zarr array."""
    given = {name_key(name): tidy_name(name) for name in options.y + options.label}
    taken, names = {"x", dim, "feature", "zarr.json"}, {}
    for column in roles.responses + roles.classes + roles.labels:
        name = given.get(name_key(header.names[column]), header.names[column])
        name = re.sub(r"[/\\\x00-\x1f]|^\.+", "_", re.sub("^__", "", name))[:_LONGEST_NAME] or "_"
        if column in roles.labels:
            name = name.replace(" ", "_")  # xarray lists coordinates with spaces between them
        while name.lower() in taken:
            name += "_column"
        taken.add(name.lower())
        names[column] = name
    return names
