"""A folder of daily files reads as the one table that pandas makes of their rows."""

import logging
import os

import numpy as np
import pandas as pd
import pytest
from fitting import load
from historian import DAY, TAGS, assert_reads, day, export, frame
from numpy.testing import assert_allclose, assert_array_equal

import latent_stream
from latent_stream.cli import main
from latent_stream.errors import InputError
from latent_stream.io.opening import open_source
from latent_stream.io.tables.series import parsing
from latent_stream.io.tables.wanted import Wanted


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def warnings(monkeypatch):
    """The warnings of the table reader."""
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("latent_stream.io.tables"), "handlers", [handler])
    return lines


@pytest.mark.parametrize("store", ["export", "export/*.csv", ["export/1.csv", "export/[23].csv"]])
def test_overlaps_count_once_whatever_the_names_and_the_order_of_arrival(store, warnings):
    export("1.csv", day(2))
    export("3.csv", day(0)[::-1])
    export("2.csv", day(1).iloc[:, ::-1], sep=";", decimal=",")
    expected = TAGS[: 3 * DAY]
    assert_reads(expected, store)
    assert not warnings


def test_the_file_written_last_corrects_values_and_a_gap_erases_none(warnings):
    first, second, expected = day(0).copy(), day(1).copy(), TAGS[: 2 * DAY].copy()
    first.iloc[-1, :2] = [0.5, np.nan]
    second.iloc[0, 2] = np.nan
    export("1.csv", first)
    export("2.csv", second)
    assert_reads(expected)
    (line,) = warnings
    assert "2.csv was written last" in line
    assert f"'feed' at 2025-01-01T23:00 is {expected.feed.iloc[23]}, not 0.5" in line
    expected.iloc[5:7, 3] = 1.25
    export("0 corrected.csv", expected.iloc[5:7, [3]])
    assert_reads(expected)


def test_a_day_whose_lines_are_written_three_times_doubles_no_overlap():
    for number, repeats in enumerate([1, 3, 1]):
        export(f"{number}.csv", pd.concat([day(number)] * repeats))
    assert_reads(TAGS[: 3 * DAY])


def test_samples_with_ids_are_joined_in_the_order_of_their_files():
    ids = [f"S{n}" for n in range(DAY)]
    for number, letter in enumerate("ba"):
        export(f"{number}.csv", day(0).assign(id=[letter + name for name in ids]).rename_axis("at"))
    labels = open_source("export").decoded("sample").values
    assert labels.tolist() == [letter + name for letter in "ba" for name in ids]


def test_strays_and_empty_files_neither_stop_a_job_nor_add_samples(warnings):
    export("2025-01-01.csv", day(0))
    export("2025-01-02.csv", day(1))
    export("2025-01-03.csv", "")
    export("2025-01-04.csv", day(3)[:0])
    export("2025-01-05.csv", "sample,fe")
    for name in ("2025-01-06.csv.tmp", ".2025-01-06.csv", "~$2025-01-06.csv", "README.txt"):
        export(name, day(5))
    export("tags.csv", "tag,low,high\nfeed,1,2\nsteam,3,4\n")
    export("notes.txt", 'Ask the\n"shift, lead\nor call\n')
    export("lab.csv", day(7).feed.rename("quality"))
    export("layout.pdf", "%PDF-")
    os.mkdir("export/archive")
    for store in ("export", "export/*"):
        assert_reads(TAGS[: 2 * DAY], store)
    for name in ("tags.csv", "notes.txt", "lab.csv", "layout.pdf"):
        assert sum(name in line for line in warnings) == 2
    assert len(warnings) == 8


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2025-01-02 05", "2025-13-02 05", "line 9.*not a date"),
        ("2025-01-02 05:00:00", "", "line 9"),
        (f",{TAGS.feed.iloc[30]},", ",<0.5,", "line 10.*not a plain number"),
        (f",{TAGS.feed.iloc[30]},", ",-9999,", "line 10.*code for a gap"),
        (":00,", ":00Z,", "UTC offset"),
    ],
)
def test_a_fault_in_a_daily_file_is_refused(old, new, cause):
    export("1.csv", day(0))
    export("2.csv", day(1).to_csv().replace(old, new))
    with pytest.raises(InputError, match=rf"2\.csv.*{cause}"):
        open_source("export")


@pytest.mark.parametrize("n_unwritten", [1, 3, 30, 70])
def test_a_half_written_line_waits(n_unwritten, warnings):
    export("1.csv", day(0))
    export("2.csv", day(1).to_csv(lineterminator="\n")[:-n_unwritten])
    assert_reads(TAGS[: 2 * DAY - 1])
    assert "2.csv, line 27 has no line end" in warnings[0]


def test_an_exporter_that_ends_no_file_with_a_line_end_loses_no_row():
    for number in range(2):
        export(f"{number}.csv", day(number, 0).to_csv().rstrip())
    assert_reads(TAGS[: 2 * DAY])


def test_a_lost_tag_is_a_gap_and_a_new_one_is_used_once_it_is_named(warnings):
    export("1.csv", day(0, 0))
    export("2.csv", day(1, 0).drop(columns="steam").assign(purge=1.5, spare="<1"))
    expected = TAGS[: 2 * DAY].copy()
    expected.iloc[DAY:, 1] = np.nan
    assert_reads(expected)
    assert "lacks 'steam'" in warnings[0]
    assert "adds 'purge', 'spare'" in warnings[1]
    purge = open_source("export", None, Wanted(("purge",), None)).decoded("purge")
    assert_array_equal(purge, np.repeat([np.nan, 1.5], DAY))


def test_labels_and_a_day_of_status_text_keep_their_roles():
    export("1.csv", day(0, 0).assign(grade="A", batch=7))
    export("2.csv", day(1, 0).assign(grade=12, batch=8, steam="Stopped"))
    source = open_source("export")
    assert source.decoded("grade").values.tolist() == ["A"] * DAY + ["12"] * DAY
    assert_array_equal(source.decoded("batch"), np.repeat([7, 8], DAY))
    assert frame(source).steam.isna().sum() == DAY


def test_a_tag_that_is_text_on_the_first_day_alone_is_a_feature(warnings):
    for number in range(3):
        rows = day(number).reset_index().rename_axis("No")  # each file numbers its own rows
        export(f"{number}.csv", rows if number else rows.assign(feed="Stopped"))
    assert_reads(TAGS[: 3 * DAY].assign(feed=TAGS.feed[DAY - 2 :]))
    assert not warnings


def test_one_file_shows_the_order_of_day_and_month_for_all():
    rows = TAGS[: 3 * DAY].set_axis(TAGS.index[: 3 * DAY] + pd.Timedelta(days=10))
    for number in range(3):
        export(f"{number}.csv", rows[number * DAY :][:DAY], date_format="%d/%m/%Y %H:%M")
    assert_reads(rows)


def over_a_clock_change(start, zone, freq="20min"):
    """Eight hours of rows with their true times, and the same with the times on the wall."""
    times = pd.date_range(start, freq=freq, periods=24, tz=zone, name="sample")
    zoned = TAGS[:24].set_axis(times).assign(setpoint=4.5, limit=2.5)
    return zoned, zoned.tz_localize(None)


@pytest.mark.parametrize("overlap", [0, 2, 5])
@pytest.mark.parametrize("cut", range(6, 14))
def test_the_repeated_hour_is_whole_wherever_the_files_divide_it(cut, overlap, warnings):
    rows = over_a_clock_change("2025-10-26", "Europe/Berlin")[1]
    export("b.csv", rows[cut - overlap :])
    export("a.csv", rows[:cut])
    assert_reads(rows.sort_index(kind="stable"))
    assert not warnings


@pytest.mark.parametrize("form", ["hourly", "newest first", "sorted", "small blocks"])
def test_the_repeated_hour_in_other_forms(form, monkeypatch):
    rows = over_a_clock_change(
        "2025-11-02", "America/Chicago", "h" if form == "hourly" else "20min"
    )[1]
    in_order = rows.sort_index(kind="stable")
    if form == "small blocks":
        monkeypatch.setattr(parsing, "BLOCK_BYTES", 100)
    export("1.csv", {"newest first": rows[::-1], "sorted": in_order}.get(form, rows))
    export("2.csv", rows[-3:])
    assert_reads(in_order)


def test_an_overlap_in_that_hour_doubles_nothing_where_clocks_do_not_change():
    rows = over_a_clock_change("2025-10-26", None)[1]
    export("1.csv", rows[:9].assign(feed=0.5))
    export("2.csv", rows[6:])
    assert_reads(rows.assign(feed=np.r_[[0.5] * 6, rows.feed[6:]]))


@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("start", ["2025-10-26", "2025-03-30"])
def test_a_log_has_each_sample_once_with_a_run_for_each_file_or_one_in_all(start, with_offsets):
    zoned, local = over_a_clock_change(start, "Europe/Berlin")
    rows = zoned if with_offsets else local
    expected = zoned.tz_convert(None) if with_offsets else local.sort_index(kind="stable")
    TAGS.to_csv("healthy.csv")
    job = {"x.store": "healthy.csv", "model.n_components": 2, "output.store": "model.zarr"}
    model = latent_stream.fit(None, job)
    for number, (first, stop) in enumerate([(0, 8), (7, 10), (10, 24)]):
        export(f"{number}.csv", rows[first:stop])
        assert main(["apply", "model.zarr", "export", "nightly.zarr", "-q"]) == 0
    assert main(["apply", "model.zarr", "export", "once.zarr", "-q"]) == 0
    scores = (expected[TAGS.columns] - TAGS.mean()).to_numpy() @ model.loadings.transpose(
        "feature", ...
    ).values
    for log in map(load, ("nightly.zarr", "once.zarr")):
        assert_array_equal(log["sample"], expected.index)
        assert_allclose(log.scores, scores, atol=1e-4)
