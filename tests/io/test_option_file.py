"""`import.toml` settles for a whole folder what its files leave open."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from historian import DAY, TAGS, assert_reads, day, export

from latent_stream.errors import InputError
from latent_stream.io.opening import open_source
from latent_stream.io.tables.cache import keeping_imports
from latent_stream.storage.location import Location

ROWS = TAGS[: 2 * DAY]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def long(rows):
    return rows.melt(var_name="tag", ignore_index=False).sort_index(kind="stable")


def with_units(rows):
    return rows.to_csv().replace("\n", "\n" + ",degC" * rows.shape[1] + "\n", 1)


def with_totals(rows):
    return pd.concat([rows, rows.agg(["min", "max"])]).rename_axis("time").to_csv() + "\n"


@pytest.mark.parametrize(
    ("written", "option", "setting"),
    [
        (lambda r: r.to_csv(date_format="%d/%m/%Y %H:%M"), "--date-order", 'date-order = "dmy"'),
        (lambda r: long(r).to_csv(), "--long", 'long = ["tag", "value"]'),
        (with_totals, "footer_lines", "footer_lines = 2"),
        (with_units, "--first-line", "first_line = 3"),
        (lambda r: r.assign(spare="<1").to_csv(), "--missing", 'drop = ["spare", "gone"]'),
        (lambda r: r.assign(spare="<1").to_csv(), "--label", 'label = "spare"'),
    ],
)
def test_a_refusal_names_the_option_and_the_file_that_settle_it(written, option, setting):
    for number in range(2):
        export(f"{number}.csv", written(day(number)))
    with pytest.raises(InputError, match=r"0\.csv.*export.import\.toml") as refusal:
        open_source("export")
    assert option in str(refusal.value)
    export("import.toml", setting)
    assert_reads(ROWS)
    assert_reads(day(1), "export/1.csv")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding(encoding):
    export("import.toml", f'\ufeffencoding = "{encoding}"\r\n')
    names = {"inlet": "inlet °C"}
    for number in range(2):
        day(number).rename(columns=names).to_csv(f"export/{number}.csv", encoding=encoding)
    assert_reads(ROWS.rename(columns=names), "export/*")


def test_times_in_a_format_of_their_own():
    for number in range(2):
        export(f"{number}.csv", day(number), date_format="%Y%j.%H")
    export("import.toml", 'index = "sample"\ndate_format = "%Y%j.%H"')
    assert_reads(ROWS)


@pytest.mark.parametrize("setting", ['date_format = "unix"', 'index = "time"'])
def test_overlaps_with_no_dates_to_merge_them_by_are_refused(setting):
    for number in range(2):
        rows = day(number).rename_axis("time")
        seconds = rows.index.astype("M8[s]").astype(np.int64)
        rows = rows.set_axis(seconds) if "unix" in setting else rows.assign(id=seconds)
        export(f"{number}.csv", rows)
    with pytest.raises(InputError, match=r"repeat the row '1735768800.*import\.toml"):
        open_source("export")
    export("import.toml", setting)
    assert_reads(ROWS)


def test_a_changed_option_applies_to_files_that_are_in_the_cache():
    rows = ROWS.copy()
    rows.iloc[30, 0] = -9999
    export("1.csv", rows[:DAY])
    export("2.csv", rows[DAY:])
    for option, expected in [("keep", rows), ("missing", rows.replace(-9999, np.nan))]:
        export("import.toml", f"{option} = -9999")
        with keeping_imports(Location.parse("cache")):
            assert_reads(expected)


def test_a_long_file_waits_whole_while_it_is_being_written():
    export("import.toml", 'long = ["tag", "value"]')
    export("1.csv", long(day(0)))
    export("2.csv", long(day(1)).to_csv().rstrip())
    assert_reads(day(0))
    export("3.csv", long(day(2, 0)))
    assert_reads(TAGS[: 3 * DAY])


@pytest.mark.parametrize("overlap", [0, 1])
@pytest.mark.parametrize("cut", [7, 9, 11, 12])
def test_a_zone_tells_the_two_passes_of_an_hour_apart_across_files(cut, overlap):
    times = pd.date_range("2025-10-26", freq="20min", periods=DAY, tz="Europe/Berlin")
    rows = TAGS[:DAY].set_axis(times.rename("sample"))
    export("import.toml", 'timezone = "Europe/Berlin"')
    export("1.csv", rows[:cut].tz_localize(None))
    export("2.csv", rows[cut - overlap :].tz_localize(None))
    assert_reads(rows.tz_convert(None))


def test_other_rows_for_the_same_times_are_refused_until_the_user_chooses():
    export("1.csv", day(0))
    export("2.csv", other := (day(0) + 1).round(4))
    with pytest.raises(InputError, match=r"two units.*overlaps"):
        open_source("export")
    for choice, expected in [("merge", other), ("keep", pd.concat([day(0), other]))]:
        export("import.toml", f'overlaps = "{choice}"')
        assert_reads(expected)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("encoding = cp1252", "TOML.*line 1"),
        ('zone = "UTC"', "'zone' is none of.*'timezone'"),
        ('timezone = "Berlin"', "unknown"),
        ('first_line = "3"', "a whole number"),
        ("overlaps = true", "'merge' or 'keep'"),
    ],
)
def test_a_mistake_in_the_file_is_named(setting, cause):
    export("1.csv", day(0))
    Path("export/import.toml").write_text(setting)
    with pytest.raises(InputError, match=rf"import\.toml.*{cause}"):
        open_source("export")
