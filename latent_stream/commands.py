"""What each subcommand does. A function takes the parsed arguments and returns the exit status.

Each function imports what it needs, so that `--help` is instant and a plain fit never loads
Prefect or Matplotlib.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from latent_stream.errors import InputError
from latent_stream.terminal import print_lines

if TYPE_CHECKING:
    from latent_stream.config import Compute, Config
    from latent_stream.jobs.running import Outcome
    from latent_stream.monitoring.run import RunOutcome

FAILED, BAD_INPUT, ALARMS = 1, 2, 3
"""The exit statuses other than 0."""
_PLAN_SIZES = ("bytes_to_read", "scratch_bytes", "peak_memory", "memory_budget")


def fit(args: argparse.Namespace) -> int:
    config = _config(args)
    if args.prefect:
        from latent_stream.flows.local import fit_as_flow

        return _finish(fit_as_flow(args.config, args.set, full=args.full), args)
    with importing_quickly():
        from latent_stream.jobs.fit import run_fit

    return _finish(run_fit(config, full=args.full), args)


def apply(args: argparse.Namespace) -> int:
    _check_output_is_given(args)
    source = args.input if len(args.input) > 1 else args.input[0]
    paths = args.model, source, args.output
    options = {"y": args.y, "compute": _compute(args), "full": args.full, "baseline": args.baseline}
    if args.prefect:
        from latent_stream.flows.local import apply_as_flow

        return _finish(apply_as_flow(*paths, **options), args)
    with importing_quickly():
        from latent_stream.jobs.apply import run_apply

    return _finish(run_apply(*paths, **options), args)


def run(args: argparse.Namespace) -> int:
    config = _config(args)
    with importing_quickly():
        from latent_stream.monitoring.run import run_monitoring

    return _finish_run(run_monitoring(config, full=args.full), args)


def accept(args: argparse.Namespace) -> int:
    from latent_stream.monitoring.accept import accept as accept_as_normal

    return _finish_run(accept_as_normal(_config(args), args.start, undo=args.undo), args)


def explain(args: argparse.Namespace) -> int:
    from latent_stream.jobs.explain import explanation

    at = args.at if args.to is None else slice(args.at, args.to)
    source = args.input if len(args.input) > 1 else args.input[0]
    print(
        explanation(
            args.model,
            source,
            at,
            episode=args.episode,
            log=args.log,
            as_json=args.json,
            compute=_compute(args),
        )
    )
    return 0


def history(args: argparse.Namespace) -> int:
    from latent_stream.jobs.history import listing, restore

    if args.restore is not None:
        return _finish(restore(args.model, args.restore), args)
    print(listing(args.model, as_json=args.json))
    return 0


def reconstruct(args: argparse.Namespace) -> int:
    with importing_quickly():
        from latent_stream.jobs.reconstruct import run_reconstruct

    outcome = run_reconstruct(
        args.model, args.output, n_components=args.n_components, compute=_compute(args)
    )
    return _finish(outcome, args)


def fill(args: argparse.Namespace) -> int:
    _check_output_is_given(args)
    with importing_quickly():
        from latent_stream.jobs.fill import run_fill

    return _finish(run_fill(args.model, args.input, args.output, compute=_compute(args)), args)


def export(args: argparse.Namespace) -> int:
    with importing_quickly():
        from latent_stream.jobs.export import export as export_result
        from latent_stream.storage.redaction import redact

    export_result(args.result, args.file, table=args.table, memory=_compute(args).memory)
    print_lines(f"Wrote {redact(args.file)}")
    return 0


def plan(args: argparse.Namespace) -> int:
    from latent_stream.engine.progress import show_bytes
    from latent_stream.jobs.fit import plan_fit

    planned = plan_fit(_config(args))
    if args.json:
        print(json.dumps(planned, indent=2))
        return 0
    size = {key: show_bytes(planned[key]) for key in _PLAN_SIZES}
    shape = "{n_samples:,} samples × {n_features:,} features, {n_responses:,} response(s)"
    print(f"Shape:   {shape.format(**planned)}")
    print_lines(f"Solver:  {planned['solver']} ({planned['reason']})")
    print(f"Passes:  {planned['passes']}, decoding {size['bytes_to_read']}")
    if most := planned["most_passes_with_gaps"]:
        print(f"         At most {most}, if the data turns out to have gaps to fill")
    if planned["scratch_bytes"]:
        print(f"Scratch: {size['scratch_bytes']}, because the chunks lie across the passes")
    print(f"Memory:  about {size['peak_memory']} of {size['memory_budget']}")
    print(f"Threads: {planned['threads']} on each of {planned['workers']} worker(s)")
    return 0


def info(args: argparse.Namespace) -> int:
    from latent_stream.model.opening import open_result
    from latent_stream.model.summary import render, summarise

    summary = summarise(open_result(args.result))
    print(json.dumps(summary, indent=2) if args.json else render(summary))
    return 0


def report(args: argparse.Namespace) -> int:
    from latent_stream.report.page import write_report
    from latent_stream.storage.redaction import redact

    write_report(
        args.result, args.output, alarms=args.alarms, test=args.test, colour_by=args.colour_by
    )
    print_lines(f"Wrote {redact(args.output)}")
    return 0


def demo(args: argparse.Namespace) -> int:
    from latent_stream.demo import run_demo
    from latent_stream.flows.local import fit_as_flow

    run_demo(args.folder, fit_as_flow)
    return 0


def serve(args: argparse.Namespace) -> int:
    from latent_stream.flows.serving import serve_configs

    serve_configs(args.configs, args.set)
    return 0


def _config(args: argparse.Namespace) -> Config:
    from latent_stream.config_file import load_config

    return load_config(getattr(args, "config", None), args.set)


def _check_output_is_given(args: argparse.Namespace) -> None:
    """Refuse `apply MODEL *.csv`, where the last of the inputs would be replaced as the output.

    Files of the other formats are safe, since they show whether latent-stream wrote them.
    """

    def first_line(path: str) -> bytes | None:
        if not (path.lower().endswith(".csv") and os.path.isfile(path)):
            return None
        with open(path, "rb") as file:
            return file.readline(2**20).strip()

    if (line := first_line(args.output)) and line in map(first_line, args.input):
        raise InputError(
            f"The output {args.output} has the same header as the input, so it looks like one more "
            "input. Name the output last. If this file is to be replaced, delete it yourself."
        )


def _compute(args: argparse.Namespace) -> Compute:
    """The `--set` values of a command that takes its other settings from a model."""
    if others := [text for text in args.set if not text.strip().startswith("compute.")]:
        key = others[0].partition("=")[0]
        raise InputError(f"The model fixes '{key}'. This command takes only compute.* with --set.")
    return _config(args).compute


def _finish(outcome: Outcome, args: argparse.Namespace) -> int:
    """Print what a job wrote, and return the exit status."""
    from latent_stream.model.summary import headline

    if outcome.changed:
        print_lines(*headline(outcome.header), f"Wrote {outcome.output}")
    else:
        print_lines(f"Nothing has changed: {outcome.output} is up to date.")
    has_alarms = outcome.n_alarms or outcome.n_data_alarms
    return ALARMS if getattr(args, "fail_on_alarm", False) and has_alarms else 0


def _finish_run(outcome: RunOutcome, args: argparse.Namespace) -> int:
    for own in filter(None, (outcome.log, outcome.model)):
        _finish(own, args)
    if outcome.lines:
        print_lines(*outcome.lines)
    return ALARMS if outcome.needs_attention else 0


@contextmanager
def importing_quickly() -> Iterator[None]:
    """Pause garbage collection, which would add a tenth of a second to the libraries' imports."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
