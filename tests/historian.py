"""A historian's folder of daily files, and what a job reads from it."""

import itertools
import os
from pathlib import Path

import pandas as pd
from plant import readings

from latent_stream.io.opening import open_source

DAY = 24
TAGS = readings(12, DAY)[0].round(4).rename_axis("sample")
_CLOCK = itertools.count(1_700_000_000)


def day(number, overlap=2):
    """A day's rows, after the last hours of the day before."""
    return TAGS[max(number * DAY - overlap, 0) : (number + 1) * DAY]


def export(name, rows, **options):
    """Write rows or text to export/NAME, later than any file before."""
    path = Path("export", name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes((rows if isinstance(rows, str) else rows.to_csv(**options)).encode())
    os.utime(path, (now := next(_CLOCK), now))


def frame(source):
    times, names = (source.decoded(name).values for name in ("sample", "feature"))
    return pd.DataFrame(source.decoded("x").values, pd.Index(times, name="sample"), list(names))


def assert_reads(expected, store="export"):
    found = frame(open_source(store))
    pd.testing.assert_frame_equal(found, expected, check_index_type=False, check_freq=False, rtol=0)
