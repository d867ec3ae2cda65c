"""Tables that are not a plain row for each sample are read rightly, or refused with a remedy."""

import re
import shlex

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from latent_stream.cli import main
from latent_stream.errors import InputError
from latent_stream.importing.files import import_files

pytestmark = pytest.mark.filterwarnings("error")

AXIS = np.arange(900, 1000, 2)
SPECTRA = np.random.default_rng(0).random((8, 50)).round(4)
IDS = [f"S{n + 1}" for n in range(8)]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(contents, name="in.csv"):
    files = contents if isinstance(contents, dict) else {name: contents}
    for file, text in files.items():
        with open(file, "w", encoding="utf-8") as stream:
            stream.write(text)
    return list(files)


def stored():
    return xr.open_zarr("out.zarr", chunks=None).load()


def load(contents, **options):
    import_files(written(contents), "out.zarr", **options)
    return stored()


def remedies(files, **options):
    """The store that each set of options gives which the refusal of these files suggests."""
    with pytest.raises(InputError) as refusal:
        import_files(files, "out.zarr", **options)
    word = r"(?:'[^']*'|[-+\d][\d.e+-]*\d|\d)"
    for given in re.findall(rf"(?:--[a-z-]+(?:[ =]{word})* ?)+", str(refusal.value)):
        assert main(["import", *files, "-o", "out.zarr", "-q", *shlex.split(given)]) == 0, given
        yield stored()


def sideways(name="Wavelength (nm)", **options):
    return pd.DataFrame(SPECTRA.T, pd.Index(AXIS, name=name), IDS).to_csv(**options)


def save_workbook(file, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)


@pytest.mark.parametrize(
    "name", ["Wavelength (nm)", "wavenumber", "cm-1", "Energy (eV)", "Longueur", None]
)
def test_spectra_as_columns(name):
    turned, as_it_is = remedies(written(sideways(name)))
    assert_array_equal(turned.x, SPECTRA)
    assert_array_equal(turned.feature, AXIS)
    assert turned["sample"].values.tolist() == IDS
    assert_array_equal(as_it_is.x, SPECTRA.T)


def test_transposed_columns_may_come_in_any_order_beside_remarks():
    table = pd.DataFrame(SPECTRA.T, columns=IDS).assign(nm=AXIS, remarks="checked")
    assert_array_equal(load(table.to_csv(index=False), transpose=True).x, SPECTRA)


def test_transposed_rows_can_be_responses_and_blocks_can_be_small():
    text = sideways(sep=";", decimal=",") + "protein;" + ";".join(f"{n},5" for n in range(8))
    text += "\nkind;" + ";".join(["a,b", "c"] * 4)
    store = load(text, transpose=True, y=["protein", "kind"], block_bytes=200)
    assert_array_equal(store.x, SPECTRA)
    assert_array_equal(store.protein, np.arange(8) + 0.5)
    assert store.kind.values.tolist() == ["a,b", "c"] * 4
    assert store.feature.units == "nm"


@pytest.mark.parametrize("header", ["wavenumber,absorbance\n", "a,b\n"])
def test_a_file_for_each_spectrum(header):
    def text(values):
        return header + "".join(f"{at},{value}\n" for at, value in zip(AXIS, values, strict=False))

    files = {f"{name}.csv": text(row) for name, row in zip(IDS, SPECTRA, strict=True)}
    store = next(remedies(written(files)))
    assert_array_equal(store.x, SPECTRA)
    assert store["sample"].values.tolist() == IDS
    bare = {name: text.removeprefix(header) for name, text in files.items()}
    assert_array_equal(load(bare, transpose=True).x, SPECTRA)
    with pytest.raises(InputError, match=r"S9\.csv and .* differ in their first column, at '998'"):
        load(files | {"S9.csv": text(SPECTRA[0, :-1])}, transpose=True)


@pytest.mark.parametrize("spelling", ["X{}", "nm_{}", "NIR.{}.nm", "Kanal{}"])
def test_prefixed_wavelengths(spelling):
    table = pd.DataFrame(SPECTRA, columns=map(spelling.format, AXIS))
    store = load(table.assign(protein=1.5, moisture=11.5).to_csv(index=False), y="protein")
    assert_array_equal(store.x, SPECTRA)
    assert_array_equal(store.feature, AXIS)
    assert "moisture" in store.coords


@pytest.mark.parametrize("names", [[f"X{n + 1}" for n in range(50)], [f"TI{n}" for n in AXIS[:30]]])
def test_numbered_tags_are_no_axis(names):
    table = pd.DataFrame(SPECTRA[:, : len(names)], columns=names).assign(flow=1.5)
    assert load(table.to_csv(index=False)).feature.values.tolist() == [*names, "flow"]


@pytest.mark.parametrize("code", [-99.99, -999, 9999, -9.99, 99.9, -1e30, 9.96921e36])
@pytest.mark.parametrize("kind", ["csv", "commas", "float32"])
def test_codes_for_gaps(code, kind):
    table = pd.DataFrame(SPECTRA.T[:, :2] - 0.5, columns=["a", "b"])
    table.loc[[3, 40], "b"] = code
    if kind == "float32":
        (table := table.astype("f4")).to_parquet("in")
    else:
        table.to_csv("in", index=False, **({"sep": ";", "decimal": ","} if kind != "csv" else {}))
    as_gaps, kept = remedies(["in"])
    assert_array_equal(kept.x, table)
    table.loc[[3, 40], "b"] = np.nan
    assert_array_equal(as_gaps.x, table)


def test_readings_that_equal_a_code():
    assert_array_equal(load("a,b\n1,-1e7\n1e6,2\n3,-100\n").x, [[1, -1e7], [1e6, 2], [3, -100]])
    values = [[99.9, 999, -99.9], [99.2, 1013, 80.5], [98.7, 1002, -85.25]]
    assert_array_equal(load(pd.DataFrame(values, columns=[*"abc"]).to_csv(index=False)).x, values)


BODY = "2024-03-01,1.5,2\n2024-03-02,3,4.5\n2024-03-03,5,6\n"
HEADER = "time,flow,temp\n"
AROUND_THE_HEADER = {
    "comments above": '# site: A, B, C\n# a 5" pipe,"x\n#\n#made,by,hand\n' + HEADER + BODY,
    "comments below": HEADER + "# units: s, kg, K\n#-----\n" + BODY + "# end, of, file\n",
    "comment among the rows": HEADER + BODY.replace("5\n", '5\n# cleaned, "twice\n% by hand\n'),
    "header in a comment": "# made by NumPy\n# " + HEADER + BODY,
    "title as wide as the table": "Plant,Unit 4,March\n\n" + HEADER + BODY,
    "settings in comments": "#Meter,A,B\n#Range,4,5\n" + HEADER + BODY,
    "a row in a comment": HEADER + "# 2024-02-29,7,7\n" + BODY,
    "header again": HEADER + BODY.replace("5\n", "5\n\n" + HEADER),
    "title wider than the table": "TOA5,north,CR1000,Std,daily\n" + HEADER + BODY,
    "spaces": "Daily means of the north plant\n" + (HEADER + BODY).replace(",", "  "),
    "spaces and comments": "# flow, in kg an hour\n#  " + (HEADER + BODY).replace(",", " "),
}
DESCRIBED = {
    "units and names": HEADER + ",kg/s,K\nTime,Inlet flow,Inlet temp\n" + BODY,
    "limits": HEADER + "Min,0,0\nMax,100,100\n" + BODY,
    "units and limits": HEADER + "UTC,kg/s,1\nlow,0,0\n" + BODY,
}


def assert_is_the_body(store):
    assert_array_equal(store.x, [[1.5, 2], [3, 4.5], [5, 6]])
    assert store.feature.values.tolist() == ["flow", "temp"]


@pytest.mark.parametrize("text", AROUND_THE_HEADER.values(), ids=AROUND_THE_HEADER)
def test_comments_and_titles_are_skipped(text):
    assert_is_the_body(load(text))


@pytest.mark.parametrize("text", DESCRIBED.values(), ids=DESCRIBED)
def test_rows_that_describe_the_columns(text):
    assert_is_the_body(next(remedies(written(text))))


def test_settings_above_a_header_of_the_same_width():
    text = "Instrument,FTIR\nResolution,4\n\nflow,temp\n1.5,2\n3,4.5\n5,6\n"
    with pytest.raises(InputError, match="names, --header-line 4 --first-line 5"):
        load(text)
    assert_is_the_body(load(text, header_line=4, first_line=5))


def test_a_row_of_wavelengths_under_the_names():
    table = pd.DataFrame([AXIS, *SPECTRA], ["", *IDS]).add_prefix("b").rename_axis("id")
    assert_array_equal(next(remedies(written(table.to_csv()))).x, SPECTRA)


def test_ids_that_start_like_comments_are_samples():
    store = load("#,% fat,b\n#1,1.5,2\n#A2,3,4\n% B,5,6\n", index="#")
    assert store["sample"].values.tolist() == ["#1", "#A2", "% B"]
    assert store.feature.values.tolist() == ["% fat", "b"]


def test_several_rows_of_statistics_at_the_end():
    store = next(remedies(written("id,a\np,1\nq,2\nMean,1.5\nSD,0.7\n")))
    assert_array_equal(store.x, [[1], [2]])


MONTHS = pd.date_range("2000-01", periods=48, freq="MS", unit="ns")
SERIES = np.random.default_rng(1).normal(26, 1, 48).round(2)
NAMES = ",".join(MONTHS[:12].strftime("%b"))


def by_year(delimiter, values=SERIES, end=""):
    rows = (map(str, [2000 + n, *values[12 * n : 12 * n + 12]]) for n in range(4))
    return "".join(delimiter.join(row) + end + "\n" for row in rows)


def by_month(header, spelling):
    return header + "".join(f"{t:{spelling}}{v}\n" for t, v in zip(MONTHS, SERIES, strict=True))


INDICES = {
    "year and month": by_month("YR  MON  NINO\n", "%Y  %m  "),
    "month names": by_month("Month,Year,nino\n", "%B,%Y,"),
    "no names": by_month("", "%Y %m "),
    "running seasons": "SEAS YR nino\n"
    + "".join(
        f"{('DJFMAMJJASONDJ')[t.month - 1 :][:3]} {t.year} {v}\n"
        for t, v in zip(MONTHS, SERIES, strict=True)
    ),
    "no name for the year": NAMES.replace(",", " ") + "\n" + by_year(" "),
    "with days": by_month("year,month,day,nino\n", "%Y,%m,%d,"),
    "one column": by_month("Date,nino\n", "%Y%m,"),
    "year by month": f"An index\nYear,{NAMES},Annual\n" + by_year(",", end=",26.1"),
    "with no header": " 2000 2003\n" + by_year("   ") + "  -99.99\n An index, made up\n",
}


@pytest.mark.parametrize("text", INDICES.values(), ids=INDICES)
def test_climate_indices_are_monthly_series(text):
    store = load(text)
    assert_array_equal(store.x[:, 0], SERIES)
    assert_array_equal(store.time, MONTHS)


@pytest.mark.parametrize("rest", [[-99.99] * 4, []], ids=["declared code", "short line"])
def test_the_months_that_have_not_come_yet(rest):
    store = load(" 2000 2003\n" + by_year(" ", [*SERIES[:44], *rest]) + " -99.99\n Notes\n")
    assert_array_equal(store.x[:, 0], [*SERIES[:44], *[np.nan] * 4])


def test_years_and_months_that_are_not_a_series():
    assert load(f"Year,{NAMES}\n" + by_year(","), index="Year").x.shape == (4, 12)
    assert load("year,month,a\n2001,3,1.5\n2001,3,2\n").x.shape == (2, 3)


@pytest.mark.parametrize("options", [{}, {"index": "id", "y": "origin"}])
def test_responses_alone(options):
    store = load("id,origin\nS1,A\nS2,B\n", **options)
    assert list(store.data_vars) == ["origin"]
    assert store.origin.sel(sample="S2") == "B"
    assert load("id,glucose\nS1,0.25\nS2,0.5\n", y="glucose").glucose.sel(sample="S2") == 0.5


@pytest.mark.parametrize("spelling", ["%d/%m/%Y;%H.%M.%S", "%d.%m.%Y;%H.%M", "%d.%m.%Y %H.%M;"])
def test_dotted_times(spelling):
    times = pd.date_range("2004-03-10 18:10", periods=96, freq="h", unit="ns")
    text = "Date;Time;flow\n" + "".join(f"{time:{spelling}};0,8\n" for time in times)
    assert_array_equal(load(text)["sample"], times)
    swapped = re.sub(r"(?m)^(.*?);(.*?);", r"\2;\1;", text)
    assert_array_equal(load(swapped)["sample"], times)


TIMES = pd.date_range("2024-05-01", periods=80, freq="min", unit="ns", name="time")
WIDE = pd.DataFrame(SPECTRA.reshape(80, 5), TIMES, [f"TI{101 + n}" for n in range(5)])


@pytest.mark.parametrize("names", [("tag", "value"), ("what", "level")])
@pytest.mark.parametrize("order", ["time", "name"])
def test_long_tables(names, order):
    long = WIDE.reset_index().melt("time", None, *names).assign(quality=192)
    long = long.sort_values("time", kind="stable") if order == "time" else long
    wide, as_it_is = remedies(written(long.to_csv(index=False)))
    assert_array_equal(wide.x, WIDE)
    assert_array_equal(wide["sample"], TIMES)
    assert wide.feature.values.tolist() == list(WIDE)
    assert as_it_is.sizes["sample"] == 400


def test_a_long_table_in_any_order_with_gaps_and_bad_readings():
    long = WIDE.reset_index().melt("time", None, "tag").assign(Quality="Good")
    long.loc[1, "Quality"] = "Bad"
    text = long[1:].sample(frac=1, random_state=0).to_csv(index=False)
    store = load(text, long=["tag", "value"], y="TI105", block_bytes=500)
    expected = WIDE.copy()
    expected.iloc[:2, 0] = np.nan
    assert_array_equal(store.x.sortby("feature"), expected.iloc[:, :4])
    assert_array_equal(store.TI105, WIDE.TI105)
    with pytest.raises(InputError, match=r"'2024-05-01 00:02:00' has both .* '7' for 'TI101'"):
        load(text + "2024-05-01 00:02:00,TI101,7,Good\n", long=["tag", "value"])


def test_long_spectra_keep_what_is_said_of_each_sample():
    table = pd.DataFrame(SPECTRA, columns=AXIS).assign(id=IDS, protein=np.arange(8.0))
    text = table.melt(["id", "protein"], None, "nm", "a").to_csv(index=False)
    with pytest.raises(InputError, match="--long 'nm' 'a'"):
        load(text, y="protein")
    store = load(text, long=["nm", "a"], y="protein")
    assert_array_equal(store.x, SPECTRA)
    assert_array_equal(store.protein, np.arange(8))


def test_stations_and_replicates_are_not_a_long_table():
    rows = "".join(f"2024-03-0{d},{site},1.5,2\n" for d in "123" for site in "AB")
    assert load("id,rep,a\nS1,x,1\nS1,y,2\nS2,x,3\nS2,y,4\n").x.shape == (4, 1)
    assert load("date,station,temp,rain\n" + rows).x.shape == (6, 2)


@pytest.mark.parametrize(
    "index",
    [pd.Index([2.5, 7.5, 9], name="depth"), pd.RangeIndex(3, 9, 2, name="n"), pd.Index([*"pqr"])],
)
def test_the_index_of_a_data_frame_labels_the_samples(index):
    table = pd.DataFrame(SPECTRA[:3, :2], index, ["a", "b"])
    table.assign(picture=[b"\xff\xfe"] * 3, text=[b"ok"] * 3).to_parquet("in.parquet")
    for options in ({}, {"drop": "picture"}):
        import_files("in.parquet", "out.zarr", **options)
        assert_array_equal(stored().x, table)
        assert stored()["sample"].values.tolist() == index.tolist()
        assert set(stored().coords) == {"sample", "feature", "text"}


def test_a_binary_column_in_a_wide_row_group():
    columns = {f"c{n}": SPECTRA.ravel() for n in range(70)} | {"raw": [b"\xff"] * 400}
    pq.write_table(pa.table(columns), "in.parquet")
    import_files("in.parquet", "out.zarr", block_bytes=1)
    assert stored().x.shape == (400, 70)


@pytest.mark.parametrize(
    ("start", "name"),
    [
        (b"MATLAB 5.0 MAT-file, Platform: GLNXA64", "MATLAB"),
        (b"\x93NUMPY\1\0", "NumPy"),
        (b"", "binary data"),
    ],
)
def test_other_formats_are_named(tmp_path, start, name):
    (tmp_path / "in.dat").write_bytes(start + np.arange(200, dtype="f4").tobytes())
    with pytest.raises(InputError, match=name):
        import_files("in.dat", "out.zarr")


def test_a_sheet_keeps_its_numbers_dates_and_text():
    times = pd.date_range("2024-03-01", periods=3, freq="12h", unit="ns")
    rows = [
        [],
        [None, "Run of March"],
        [None, "time", "id", 900, 902.5, 905, "grade"],
        [None, times[0], 20240301001, 0.1 + 0.2, "1,5", 3, "low"],
        [None, times[1], 20240301002, 1e-9, 2.25, "#DIV/0!", "high"],
        [],
        [None, times[2], 20240301003, None, "n.d.", 5, "low"],
    ]
    save_workbook("in.xlsx", notes=[["Read me"], ["Made in March"]], data=rows, empty=[])
    import_files("in.xlsx", "out.zarr", y="grade", block_bytes=500)
    store = stored()
    assert_array_equal(store.x, [[0.3, 1.5, 3], [1e-9, 2.25, np.nan], [np.nan, np.nan, 5]])
    assert_array_equal(store.feature, [900, 902.5, 905])
    assert_array_equal(store["sample"], times)
    assert store.id.values.tolist() == [20240301001, 20240301002, 20240301003]
    assert store.grade.values.tolist() == ["low", "high", "low"]


def test_choosing_a_sheet_and_counting_its_rows():
    columns = [["nm", *IDS], *np.c_[AXIS, SPECTRA.T].tolist()]
    save_workbook("in.xlsx", Spectra=columns, Lab=[[], [], ["id", "a"], ["p", 1], ["q", "<2"]])
    with pytest.raises(InputError, match="one of 'Spectra', 'Lab' with --sheet"):
        import_files("in.xlsx", "out.zarr")
    with pytest.raises(InputError, match="sheet 'Lab', row 5: '<2'"):
        import_files("in.xlsx", "out.zarr", sheet="lab")
    import_files("in.xlsx", "out.zarr", sheet="Spectra", transpose=True)
    assert_array_equal(stored().x, SPECTRA)


def test_workbooks_that_cannot_be_read(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save("stray.xlsx")
    with pytest.raises(InputError, match="stray cells"):
        import_files("stray.xlsx", "out.zarr")
    (tmp_path / "cut.xlsx").write_bytes((tmp_path / "stray.xlsx").read_bytes()[:900])
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        import_files("cut.xlsx", "out.zarr")


def test_scans_are_matched_by_wavelength_whichever_way_each_runs():
    scans = [pd.Series(row, pd.Index(AXIS, name="nm"), name="A") for row in SPECTRA[:4]]
    scans[2] = scans[2][::-1]
    store = load({f"s{n}.csv": scan.to_csv() for n, scan in enumerate(scans)}, transpose=True)
    assert_array_equal(store.feature, AXIS)
    assert_array_equal(store.x, SPECTRA[:4])


def test_the_order_of_dates_is_found_far_below_the_iso_dates_that_come_first():
    days = pd.date_range("2024-01-01", periods=50)
    text = [*days[:31].strftime("%Y-%m-%d"), *days[31:].strftime("%d/%m/%Y")]
    table = pd.DataFrame({"date": text, "flow": SPECTRA[0]})
    assert_array_equal(load(table.to_csv(index=False), block_bytes=60)["sample"], days)
