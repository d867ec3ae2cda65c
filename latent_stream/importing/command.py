"""The `import` command. The readers are loaded only when it runs, to keep `--help` quick."""

from __future__ import annotations

import argparse
import json
import re
import shlex
from dataclasses import fields
from typing import Any

from latent_stream.io.tables.options import Options, Summary, listed
from latent_stream.storage.location import Location
from latent_stream.terminal import print_lines, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="tables, workbooks or NetCDF")
    parser.add_argument("-o", "--output", required=True, metavar="STORE", help="Zarr to write")
    columns = parser.add_argument_group("columns of a table (each can be repeated)")
    for flag, metavar, text in (
        ("--index", "COL", "labels the samples; give two to join a date and a time"),
        ("--y", "COL", "a response or class, written as a variable of that name"),
        ("--label", "COL", "describes the samples, as for grouped folds"),
        ("--feature", "COL", "a feature, even though it looks like a label"),
        ("--drop", "COL", "leave this column out"),
        ("--rename", "N=NAME", "give the Nth column another name"),
        ("--missing", "TEXT", "a number or text that marks a gap; * is a wildcard"),
        ("--keep", "VALUE", "a number such as -99.99 that only looks like a code for a gap"),
    ):
        columns.add_argument(flag, action="append", metavar=metavar, help=text)
    add = parser.add_argument_group("shape of a table").add_argument
    add("--sheet", metavar="NAME", help="the sheet of a workbook that has several")
    add("--transpose", action="store_true", help="each column is a sample, as is a file of one")
    text = "each row is one reading: the columns of its name and of its value"
    add("--long", nargs=2, metavar=("NAME_COLUMN", "VALUE_COLUMN"), help=text)
    add = parser.add_argument_group("spelling of a table (needed only when asked for)").add_argument
    add("--encoding", metavar="NAME", help="such as cp1252 or utf-16 (default: UTF-8)")
    add("--delimiter", metavar="CHAR", help="one character, 'tab' or 'space'")
    add("--decimal", metavar="MARK", help="the decimal mark: . or ,")
    add("--header-line", type=int, metavar="N", help="the line of column names, or 0 for none")
    add("--first-line", type=int, metavar="N", help="the first line of data")
    add("--last-line", type=int, metavar="N", help="the last line of data")
    add("--ragged", choices=("pad", "skip"), help="for rows with too few or too many cells")
    add("--date-order", choices=("dmy", "mdy", "ymd"), help="how to read 01/02/03")
    add("--date-format", metavar="FORMAT", help="a strptime format, excel, unix or none")
    add("--timezone", metavar="ZONE", help="the zone of times with no offset, to store them in UTC")
    parser.add_argument_group("NetCDF").add_argument(
        "--sample-dim", metavar="DIM", help="the dimension to join (default: time or sample)"
    )


def run(args: argparse.Namespace) -> int:
    from latent_stream.importing.files import import_files

    options: dict[str, Any] = {
        field.name: getattr(args, field.name, None) for field in fields(Options)
    }
    summary = import_files(args.files, args.output, **options)
    output = Location.parse(args.output)
    store = args.output if output.is_local else str(output)
    counts, written = summary.counts, summary.variables + summary.responses + summary.classes
    print_lines(
        f"Wrote {store}: {counts['n_samples']:,} samples x {counts['n_features']:,} features, "
        f"in {listed(list(written))}.",
        *(f"  {note}" for note in summary.notes),
        "Next:",
        f"  {next_command(store, summary)}",
    )
    return 0


def next_command(store: str, summary: Summary) -> str:
    """A fit of the new store, quoted for the shell."""
    settings = {"x.store": store, "x.variables": _names(summary.variables)}
    if not summary.variables:  # a table of responses alone
        settings = {"x.store": "PREDICTORS", "y.store": store}
    if summary.sample_dim not in ("time", "sample") and not summary.is_image:
        settings["x.sample_dims"] = _names((summary.sample_dim,))
    if y := summary.responses or summary.classes[:1]:
        settings["y.variables"] = _names(y)
    settings["model.method"] = "pls" if summary.responses else "plsda" if y else "pca"
    settings["output.store"] = "fit.zarr" if store.endswith("model.zarr") else "model.zarr"
    words = (word for key, value in settings.items() for word in ("--set", f"{key}={value}"))
    return shlex.join(["latent-stream", "fit", *words])


def _names(names: tuple[str, ...]) -> str:
    """One plain word as it is, and anything else as a TOML list."""
    if len(names) == 1 and re.fullmatch(r"(?!(true|false|nan|inf)$)[A-Za-z]\w*", names[0]):
        return names[0]
    # TOML reads JSON's escapes, so the command still works where a name holds a control character.
    return json.dumps(names, ensure_ascii=any(printable(name) != name for name in names))
