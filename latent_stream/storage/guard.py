"""Refuse an output that would overwrite an input, or files that latent-stream did not write."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from latent_stream.errors import InputError
from latent_stream.storage.faults import opening
from latent_stream.storage.header import (
    FORMAT_VERSION,
    HISTORY_GROUP,
    ROOT,
    header_of,
    own_names,
    read_json,
)
from latent_stream.storage.location import Location
from latent_stream.storage.manifest import Manifest
from latent_stream.storage.result_files import check_file, check_store_name, file_format
from latent_stream.storage.work_folder import WorkFolder, without_system_files


def check_output(output: Location, inputs: Sequence[Location], kind: str) -> None:
    """Check, without writing anything, that a result of this `kind` may be written at `output`."""
    work = WorkFolder.beside(output)
    with opening(output):
        check_place(work, inputs)
        check_contents(work, kind)


def check_place(work: WorkFolder, inputs: Sequence[Location]) -> None:
    """Check where the output lies. These checks hold even while another run is writing it."""
    output = work.output
    for source in inputs:
        inside, around = _is_within(output, source), _is_within(source, output)
        if file_format(output) and output.is_local and Path(output.url).match(source.url):
            inside = True  # the next run would take the file for one more of its glob
        if inside or around or _is_within(source, work.root):
            relation = "is" if inside and around else "lies inside" if inside else "would replace"
            raise InputError(
                f"The output {output} {relation} the input {source}. "
                "Inputs are never written: choose another output."
            )
    if not output.is_local and "/" not in str(output).rpartition("://")[2]:
        raise InputError(
            f"The output {output} is a whole bucket. Name a store in it: {output / 'result.zarr'}"
        )
    if output.is_local:
        _check_replaceable(Path(output.url))
    linked = work.root.is_local and os.path.islink(work.root.url)
    if linked or work.root.is_file() or work.foreign_names():
        raise InputError(
            f"{work.root} is needed as a work folder, but holds something that latent-stream "
            "did not write. Move it, or choose another output."
        )


def check_contents(work: WorkFolder, kind: str) -> None:
    """Refuse the output unless it is empty, or a result of this kind with nothing added to it."""
    output = work.output
    if file_format(output) and kind != "import":
        check_file(output, kind)
        return
    if output.is_file():
        raise InputError(f"The output {output} is a file. Move it, or choose another output.")
    names = without_system_files(output.names())
    if not names:
        check_store_name(output)
        return
    if root := read_json(output / ROOT):
        header, ours = header_of(root), own_names(root)
    elif journal := read_json(work.journal):  # an object store has no root while it is replaced
        header, ours = journal.get("header"), set(journal.get("names", ()))
    else:  # the root is lost or damaged
        manifest = Manifest.read(output)
        header, ours = (manifest.header, manifest.names) if manifest else (None, set())
        ours = ours | {HISTORY_GROUP}
    if header is None:
        raise InputError(
            f"The output {output} is not a latent-stream result, and it holds {_listed(names)}. "
            "Choose another output, or delete this one yourself."
        )
    _check_header(output, header, kind)
    if added := names - ours:
        raise InputError(
            f"The output {output} also holds {_listed(added)}, which latent-stream did not write "
            "and would delete. Move that elsewhere, or choose another output."
        )


def _check_header(output: Location, header: dict[str, Any], kind: str) -> None:
    if header["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"The output {output} has the newer format version {header['format_version']}; this "
            f"release writes {FORMAT_VERSION}. Upgrade latent-stream, or choose another output."
        )
    if header.get("kind") != kind:
        raise InputError(
            f"The output {output} is a store of kind '{header.get('kind')}', and this run writes "
            f"'{kind}'. Choose another output, or delete this one yourself."
        )


def _check_replaceable(output: Path) -> None:
    if os.path.ismount(output):
        raise InputError(
            f"The output {output} is a mount point, which cannot be replaced. "
            f"Name a store in it: {output / 'result.zarr'}"
        )
    parent = next(folder for folder in output.parents if os.path.lexists(folder))
    if Location(str(parent)).is_file():
        raise InputError(
            f"The output {output} lies below {parent}, which is a file. Choose another output."
        )
    for folder in (parent, output):
        # Another run may create or delete the folder between the two calls, so they are repeated.
        if all(not os.access(folder, os.W_OK) and os.path.exists(folder) for _ in range(2)):
            raise InputError(
                f"The output {output} cannot be written, because {folder} is read-only. "
                "Change its permissions, or choose another output."
            )


def _is_within(inner: Location, outer: Location) -> bool:
    if inner.is_local and outer.is_local:
        # Inodes are compared, as bind mounts and case-blind file systems give a folder aliases.
        path = Path(inner.resolve().url)
        for folder in (path, *path.parents):
            with suppress(OSError):
                if folder.samefile(outer.url):
                    return True
    return f"{_canonical(inner)}/".startswith(f"{_canonical(outer)}/")


def _canonical(place: Location) -> str:
    """One spelling of a place, whatever caches, credentials or aliases lead to it."""
    if not place.is_local:
        place = Location.parse(str(place).rpartition("::")[2])
    return place.resolve().url.replace("s3a://", "s3://").replace("gcs://", "gs://")


def _listed(names: set[str]) -> str:
    shown = ", ".join(repr(name) for name in sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
