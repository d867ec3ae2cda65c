"""The `latent-stream` command: its arguments, logging and errors; `commands` does the work."""

from __future__ import annotations

import argparse
import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from latent_stream import commands
from latent_stream.errors import AccuracyError, BusyError, InputChangedError, InputError
from latent_stream.importing import command as importing
from latent_stream.terminal import printable
from latent_stream.version import VERSION


def run() -> None:
    """The installed program: like `main`, but it also tunes the whole process for speed."""
    args = _parser().parse_args()  # --help and --version end here
    from latent_stream.engine.heap import share_one_heap

    warnings.formatwarning = _format_warning
    # Dask would import `sparse`, and Numba with it, though no input of the command can be sparse.
    sys.modules.setdefault("sparse", None)  # type: ignore[arg-type]
    # OpenBLAS's idle threads otherwise spin for a tenth of a second, on cores that passes need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # Icechunk would warn about concurrent commits, though an input is only read.
    os.environ.setdefault("ICECHUNK_LOG", "error")
    share_one_heap()
    # A rule of thumb: collect garbage rarely, since memory is in arrays and not in small objects.
    gc.set_threshold(50_000)
    if args.run in (commands.fit, commands.apply, commands.reconstruct, commands.run):
        _import_dask_alone()
    status = _execute(args)
    gc.freeze()  # spares the collection at exit
    sys.exit(status)


def _import_dask_alone() -> None:
    """Import Dask's arrays, as xarray soon would, but without their optional dependencies.

    Those serve sparse chunks, FFTs and notebooks, none of which the command has. SciPy alone would
    add a tenth of a second to the jobs that do not use it.
    """
    hidden: dict[str, Any] = dict.fromkeys({"scipy", "jinja2"} - sys.modules.keys())
    sys.modules.update(hidden)
    with commands.importing_quickly():
        import dask.array  # noqa: F401
    for name in hidden:
        del sys.modules[name]


def _format_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> str:
    """One printable line, because a library's warning may quote a name from a user's file."""
    return f"{category.__name__}: {printable(str(message))}\n"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command in this process, and return its exit status."""
    return _execute(_parser().parse_args(arguments))


def _execute(args: argparse.Namespace) -> int:
    log = logging.getLogger("latent_stream")
    handler, level = logging.StreamHandler(sys.stderr), log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING if args.quiet else logging.DEBUG if args.verbose else logging.INFO)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        print("Interrupted. The next run resumes where it can.", file=sys.stderr)
        return commands.FAILED
    except Exception as error:
        return _explain(error, args.verbose)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _explain(error: Exception, verbose: bool) -> int:
    """Print the error, with a traceback if it is unexpected, and return the exit status."""
    from latent_stream.storage.faults import is_permission_error, is_transient
    from latent_stream.storage.redaction import show_error, show_traceback

    expected = InputError | AccuracyError | BusyError | InputChangedError | OSError | MemoryError
    if verbose or not (
        isinstance(error, expected) or is_transient(error) or is_permission_error(error)
    ):
        print(show_traceback(error), file=sys.stderr)
    print(f"error: {show_error(error) or type(error).__name__}", file=sys.stderr)
    return commands.BAD_INPUT if isinstance(error, InputError) else commands.FAILED


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Show control characters as text, since the message may quote any file's name."""
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "latent-stream", description="PCA, PCR and PLS on labelled arrays larger than memory."
    )
    parser.add_argument("--version", action="version", version=VERSION)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, action: Callable[[argparse.Namespace], int], text: str, *options: str
    ) -> argparse.ArgumentParser:
        """Add a subcommand, with these of `_SHARED_OPTIONS`."""
        command = subparsers.add_parser(name, help=text, description=text)
        command.set_defaults(run=action)
        command.add_argument("-q", "--quiet", action="store_true", help="log only warnings")
        command.add_argument(
            "-v", "--verbose", action="store_true", help="log details and tracebacks"
        )
        for option in options:
            command.add_argument(option, **_SHARED_OPTIONS[option])
        return command

    text = "generate a store with planted patterns, and fit it through the flow"
    demo = add("demo", commands.demo, text)
    demo.add_argument("folder", nargs="?", default="latent-stream-demo", metavar="DIR")

    text = "show the solver, passes, reads and memory of a fit"
    add("plan", commands.plan, text, "config", "--set", "--json")

    text = "fit a model and write its result store"
    fit = add("fit", commands.fit, text, "config", "--set", "--prefect", "--fail-on-alarm")
    fit.add_argument("--full", action="store_true", help="ignore saved progress")

    text = "score new samples, and add them to a log of scores and alarms"
    apply = add("apply", commands.apply, text, "--set", "--prefect", "--fail-on-alarm")
    apply.epilog = "OUTPUT keeps every sample, also after a refit, unless --full is given."
    apply.add_argument(
        "--full", action="store_true", help="start the log afresh: samples not in INPUT are lost"
    )
    apply.add_argument(
        "--baseline",
        choices=("training", "own"),
        default="training",
        help="whose climatology and trend to subtract: the training data's (default), or INPUT's",
    )
    apply.add_argument("model", metavar="MODEL")
    apply.add_argument("input", nargs="+", metavar="INPUT", help="stores, files or globs")
    apply.add_argument("output", metavar="OUTPUT")
    apply.add_argument(
        "--y",
        action="append",
        metavar="STORE",
        help="lab values, for test-set errors; they may come late, or never",
    )

    text = "judge the new samples, report what they show, and then refit on the healthy ones"
    run = add("run", commands.run, text, "config", "--set")
    run.epilog = "It exits with status 3 on a new episode, a data alarm, a stale input or drift."
    run.add_argument("--full", action="store_true", help="refit without saved progress")

    text = "accept a lasting change as the new normal"
    accept = add("accept", commands.accept, text, "config", "--set")
    chosen = accept.add_mutually_exclusive_group()
    chosen.add_argument("--undo", action="store_true", help="take back the last new normal")
    chosen.add_argument(
        "--from",
        dest="start",
        metavar="LABEL",
        help="its first sample (default: that of the episode that is going on)",
    )

    text = "show what each feature adds to T² and Q, for a sample or an episode"
    explain = add("explain", commands.explain, text, "--set", "--json")
    explain.add_argument("model", metavar="MODEL")
    explain.add_argument("input", nargs="+", metavar="INPUT", help="stores, files or globs")
    chosen = explain.add_mutually_exclusive_group(required=True)
    chosen.add_argument("--at", metavar="LABEL", help="the sample's label")
    chosen.add_argument("--episode", type=int, metavar="N", help="an episode of the --log")
    explain.add_argument("--to", metavar="LABEL", help="average from --at up to this sample")
    explain.add_argument(
        "--log", metavar="LOG", help="use the kept model that judged the samples in this log"
    )

    text = "list the earlier models that a store keeps, or bring one back"
    history = add("history", commands.history, text, "--json")
    history.add_argument("model", metavar="MODEL")
    history.add_argument("--restore", metavar="RUN_ID", help="make this model the current one")

    text = "rebuild the data from the stored scores"
    reconstruct = add("reconstruct", commands.reconstruct, text, "--set")
    reconstruct.add_argument("model", metavar="MODEL")
    reconstruct.add_argument("output", metavar="OUTPUT")
    reconstruct.add_argument("--n-components", type=int, metavar="K", help="use only the first K")

    text = "write the input with its gaps filled, and the standard error of each fill"
    fill = add("fill", commands.fill, text, "--set")
    fill.add_argument("model", metavar="MODEL")
    fill.add_argument("input", nargs="+", metavar="INPUT", help="stores, files or globs")
    fill.add_argument("output", metavar="OUTPUT")

    text = "write a result as NetCDF, CSV, Parquet, a workbook or GeoTIFF"
    export = add("export", commands.export, text, "--set")
    export.add_argument("result", metavar="RESULT")
    export.add_argument("file", metavar="FILE", help="ending in .nc, .csv, .parquet, .xlsx or .tif")
    export.add_argument("--table", metavar="NAME", help="only this table, such as features")

    info = add("info", commands.info, "summarise a result", "--json")
    info.add_argument("result", metavar="RESULT")

    report = add("report", commands.report, "write a result's plots as one HTML page")
    report.add_argument("result", metavar="RESULT")
    report.add_argument("-o", "--output", required=True, metavar="FILE.html")
    report.add_argument(
        "--alarms",
        action=argparse.BooleanOptionalAction,
        help="show T², Q and the alarms (default: yes, except for a climate index)",
    )
    report.add_argument(
        "--test", metavar="LOG", help="an output of `apply --y`, to show beside the model"
    )
    report.add_argument(
        "--colour-by",
        "--color-by",
        metavar="LABEL",
        help="a label of the samples, for their scores",
    )

    text = "turn CSV, TSV, Parquet, workbooks or NetCDF into Zarr"
    importing.add_arguments(add("import", importing.run, text))

    text = "run each config on its [schedule] under Prefect"
    serve = add("serve", commands.serve, text, "--set")
    serve.add_argument("configs", nargs="+", metavar="CONFIG")
    return parser


_SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "config": {"nargs": "?", "metavar": "CONFIG", "help": "a TOML file"},
    "--set": {
        "action": "append",
        "default": [],
        "metavar": "KEY=VALUE",
        "help": "override a config key, such as compute.memory=2GiB",
    },
    "--json": {"action": "store_true", "help": "print JSON"},
    "--prefect": {"action": "store_true", "help": "run the stages as a Prefect flow"},
    "--fail-on-alarm": {
        "action": "store_true",
        "help": "exit with status 3 if this run raised alarms",
    },
}
"""The arguments that several subcommands take, as keywords of `add_argument`."""
