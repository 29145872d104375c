"""A table as people save it gives the clean table's values, or an error that names the cause."""

import datetime
import gzip

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import pytest

from odeflow.problem.errors import TableError
from odeflow.workflows.tables import TableFormat, limits, read_table, write_csv
from odeflow.workflows.tables.codes import find_codes
from odeflow.workflows.tables.names import rejoin
from odeflow.workflows.tables.summaries import without_summaries
from odeflow.workflows.tables.times import read_times

CLEAN = "id,time,conc\n007,0.5,1.25\n007,2,\nNA,0.25,-1250.5\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def saved(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path / name


def assert_clean(table):
    assert list(table.text("id", keep_na=True)) == ["007", "007", "NA"]
    np.testing.assert_array_equal(read_times(table, "time").values, [0.5, 2, 0.25])
    np.testing.assert_array_equal(table.numbers("conc"), [1.25, np.nan, -1250.5])


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace("2,\n", "2,NA\n").replace(",", "   "),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": 'id,time,conc\n007,"0,5","1,25"\n007,2,\nNA,"0,25","-1250,5"\n',
    "thousands commas": CLEAN.replace("-1250.5", '"-1,250.5"'),
    "thousands points": EUROPEAN.replace("1250", "1.250"),
    "thousands spaces": EUROPEAN.replace("1250", "1\N{NO-BREAK SPACE}250"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": 'Study 12, the "final\n\n' + CLEAN,
    "padded title": "Study 12;;\n;;\n" + EUROPEAN,
    "comments": "# a, b, c, d\n" + CLEAN.replace("NA,", "# rerun, later\nNA,"),
    "separator line": "sep=;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "padding and case": CLEAN.replace(",", " , ").replace("conc", "CONC"),
    "a comment that names the columns": "# id, time, conc\n" + CLEAN,
    "a record behind #": CLEAN.replace("NA,", "#007,1,99\nNA,"),
    "two files joined": CLEAN.replace("NA,", "id,time,conc\nNA,"),
    "a row of units": CLEAN.replace("conc\n", "conc\n,h,10^9/L\n"),
    "units in brackets": CLEAN.replace("conc\n", "conc\n(-),(h),[%]\n"),
    "units in the names": CLEAN.replace("time,conc", 'time [h],"conc, mg/L"'),
    "a wrapped heading": CLEAN.replace("conc", '"conc\n(mg/L)"'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    **{f"missing as {na}": CLEAN.replace("2,\n", f"2,{na}\n") for na in ["NA", "n/a", ".", "#N/A", "NULL"]},
}


@pytest.mark.parametrize("wanted", [[], ["id", "time"]])
@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_same_as_the_clean_file(tmp_path, text, wanted):
    assert_clean(read_table(saved(tmp_path, text), wanted))


def test_other_containers(tmp_path):
    frame = pd.DataFrame({"id": ["007", "007", "NA"], "time": [0.5, 2, 0.25], "conc": [1.25, None, -1250.5]})
    frame.to_excel(tmp_path / "table.xlsx", index=False, startrow=2)
    duckdb.from_df(frame).write_parquet(str(tmp_path / "table[1].parquet"))
    zipped = saved(tmp_path, gzip.compress(CLEAN.encode()), "table.csv.gz")
    for source in (frame, tmp_path / "table.xlsx", tmp_path / "table[1].parquet", zipped):
        assert_clean(read_table(source))


def test_worksheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"note": ["read me"]}).to_excel(book, sheet_name="notes", index=False)
        frame = pd.DataFrame(
            {"x": [1.125, 2.375], "text": ["1,5", "2,5"], "day": pd.to_datetime(["1970-01-03"] * 2)}
        )
        frame.to_excel(book, sheet_name="data", index=False)
    table = read_table(tmp_path / "book.xlsx", ["x"])
    assert table.numbers("x").tolist() == [1.125, 2.375]
    assert read_times(table, "day").values.tolist() == [2, 2]
    with pytest.raises(TableError, match="--sheet"):
        read_table(tmp_path / "book.xlsx")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN.replace("1.25", "<0.1"), r"row 4, column 'conc': '<0.1' is not a number"),
        (CLEAN.replace("1.25", "10²"), "'10²' is not a number"),
        (CLEAN.replace("1.25", "1e999"), "row 2, column 'conc'.*infinite"),
        (CLEAN.replace("1.25", "1,25"), "row 2 has more cells"),
        (CLEAN.replace("1.25", '"1,25"'), "column 'conc'.*decimal mark"),
        (CLEAN.replace("1.25", '"1.25'), "at row 2. .*stray quote"),
        (CLEAN.replace("time", "conc (g)").replace(",conc\n", ",conc (mg)\n"), "Give the whole name"),
        (CLEAN.replace("conc", "cone"), "no column 'conc'.*Did you mean 'cone'"),
        (CLEAN.replace("time", "conc"), "2 columns named 'conc'"),
        ("id;conc\n1;1,250\n2;3,500\n", "row 2, column 'conc'.*--decimal"),
        ("id;time;conc\n1;0,5;1.250\n", "row 2, column 'conc'.*--decimal"),
        ("a;b;conc\n0,5;0.5;1.250\n", "row 2, column 'conc'.*--decimal"),
        ("conc,x\n1,2\n#DIV/0!,3\n", "row 3, column 'conc': '#DIV/0!'"),
        ("1,2\n3,4\n", "should name the columns"),
        (CLEAN + "a," * 20 + "\n", "into cells at row 5"),
        ("id,conc\n", "no rows"),
        ("", "is empty"),
        ("id,концентрация\n1,2\n".encode("cp1251"), "--encoding"),
    ],
)
def test_errors_name_the_cause(tmp_path, text, message):
    with pytest.raises(TableError, match=message):
        read_table(saved(tmp_path, text), ["conc"]).numbers("conc")


@pytest.mark.parametrize("name", ["table.csv.gz", "table.xlsx", "table.parquet"])
def test_damaged_containers(tmp_path, name):
    with pytest.raises(TableError, match="cannot read"):
        read_table(saved(tmp_path, CLEAN, name))


@pytest.mark.parametrize(
    ("text", "form", "expected"),
    [
        ("id;conc\n1;1,250\n", TableFormat(decimal=","), 1.25),
        ("id;conc\n1;1,250\n", TableFormat(decimal="."), 1250),
        ("time;conc\n0,5;1,250\n", TableFormat(), 1.25),
        ("conc\n1,5\n", TableFormat(), 1.5),
        ("id,conc\n1,-1.0\n", TableFormat(na=["-1"]), np.nan),
        ("id,conc\n1,BLQ\n", TableFormat(na=["blq"]), np.nan),
        ("conc:x\nid:conc\n1:2\n", TableFormat(separator=":", header_row=2), 2),
        ("ид,conc\nя,3\n".encode("cp1251"), TableFormat(encoding="cp1251"), 3),
    ],
)
def test_doubts_are_settled(tmp_path, text, form, expected):
    np.testing.assert_array_equal(read_table(saved(tmp_path, text), form=form).numbers("conc"), [expected])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("word", ["µg/L", "°C", "Größe", "año", "€", "–", "ÿ"])
def test_what_excel_saves_on_windows(tmp_path, encoding, word):
    mark = "\ufeff" * (encoding == "utf-16-be")
    table = read_table(
        saved(tmp_path, f"{mark}{EUROPEAN}{word};1;2\n".replace("\n", "\r\n").encode(encoding))
    )
    assert table.columns == ["id", "time", "conc"]
    assert table.text("id", keep_na=True)[-1] == word


def test_the_only_accent_may_come_late_in_a_long_file(tmp_path):
    text = "id,x\n" + "a,1\n" * 100_000 + "Zoë,2\n"
    for encoding in ("utf-8", "cp1252"):
        assert read_table(saved(tmp_path, text.encode(encoding))).text("id")[-1] == "Zoë"


@pytest.mark.parametrize("text", ["#" + CLEAN, "@" + CLEAN, "# " + SAME["spaces"]])
def test_a_header_hidden_from_nonmem_or_numpy(tmp_path, text):
    assert_clean(read_table(saved(tmp_path, text), ["id", "time"]))


def test_numpy_s_header_needs_no_names_to_go_by(tmp_path):
    np.savetxt(tmp_path / "table.txt", [[1, 2], [3, 4]], header="x y")
    assert read_table(tmp_path / "table.txt").numbers("x").tolist() == [1, 3]


def test_numbers_as_names_keep_their_cells_spelling(tmp_path):
    table = read_table(saved(tmp_path, "site,2019,2020\nS0,007,1.5\nS1,08,2\n"))
    assert (table.columns, list(table.text("2019"))) == (["site", "2019", "2020"], ["007", "08"])
    path = saved(tmp_path, "2019,2020\n1,2\n")
    for table in (read_table(path, ["2020"]), read_table(path, form=TableFormat(header_row=1))):
        assert table.numbers("2020").tolist() == [2]


def test_units_are_kept_and_left_out_rows_have_reasons(tmp_path):
    table = read_table(saved(tmp_path, "id,time (h),conc\n,,mg/L\n1,2,3\n# note\n#1,3,4\n"), ["id"])
    assert [table.unit(name) for name in ("id", "time", "conc")] == [None, "h", "mg/L"]
    assert [entry.describe() for entry in table.left_out] == ["rows 4-5: a comment", "row 2: the units"]


@pytest.mark.parametrize("first", ["P0,,BLQ", "P0,pre,ND", "P0,0:30,", "P0,,"])
def test_a_first_record_without_numbers_is_not_taken_for_units(tmp_path, first):
    assert len(read_table(saved(tmp_path, f"id,time,conc\n{first}\nP0,1,2\n"), ["id"])) == 2


def test_ids_may_start_with_a_hash(tmp_path):
    assert len(read_table(saved(tmp_path, "id,x\n#1,2\n#2,3\n"), ["id"])) == 2
    assert len(read_table(saved(tmp_path, "id,x\n#tag,2\n@home,3\n"), ["id"])) == 2


def test_names_with_commas_are_mended():
    exists = {"Conc, mg/L", "a,b,c"}.__contains__
    assert rejoin(["x", "Conc", "mg/L", "a", "b", "c", "y"], exists) == ["x", "Conc, mg/L", "a,b,c", "y"]


def test_parquet_as_pandas_writes_it(tmp_path):
    frame = pd.DataFrame(
        {"T": [37.0, 38.0, 39.0], "t": pd.to_timedelta([1, 2.5, 30], "h"), "tags": [[1]] * 3}
    )
    frame.set_axis([9, 4, 7]).to_parquet(tmp_path / "shuffled.parquet")
    frame.set_axis(pd.Index(list("abc"), name="id")).to_parquet(tmp_path / "indexed.parquet")
    frame.to_csv(tmp_path / "table.csv", index=False)
    tables = [
        read_table(tmp_path / name, ["t", "T"])
        for name in ("shuffled.parquet", "indexed.parquet", "table.csv")
    ]
    assert [table.columns for table in tables] == [list(frame), [*frame, "id"], list(frame)]
    for table in tables:
        assert table.numbers("T").tolist() == [37, 38, 39]
        assert read_times(table, "t").values.tolist() == [1, 2.5, 30]
        assert not table.is_numeric("tags")


def test_neither_of_two_wanted_names_stands_in_for_the_other():
    assert "T" not in read_table(pd.DataFrame({"t": [1]}), ["t", "T"])
    assert "T" in read_table(pd.DataFrame({"t": [1]}), ["T"])


def workbook(tmp_path, rows, merges=(), formats=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merges:
        book.active.merge_cells(cells)
    for cell, number_format in (formats or {}).items():
        book.active[cell].number_format = number_format
    book.save(tmp_path / "book.xlsx")
    return tmp_path / "book.xlsx"


def test_merged_cells_reach_down_and_a_merged_title_is_no_header(tmp_path):
    rows = [
        ["Study"],
        ["id", "time", "conc"],
        [None, "h", "mg/L"],
        ["007", 0.5, 1.25],
        [None, 2],
        ["NA", 0.25, -1250.5],
    ]
    table = read_table(workbook(tmp_path, rows, ["A1:C1", "A2:A3", "A4:A5"]))
    assert_clean(table)
    assert table.continued("id").tolist() == [False, True, False]


def test_a_header_in_two_tiers(tmp_path):
    path = workbook(tmp_path, [["id", "conc"], [None, 0.5, 1, 2], ["a", 9, 8, 7]], ["A1:A2", "B1:D1"])
    assert read_table(path, ["id", "time", "conc"]).columns == ["id", "0.5", "1", "2"]


def test_a_worksheet_s_durations_are_hours(tmp_path):
    rows = [["time"], [datetime.time(0, 30)], [datetime.timedelta(hours=40)], [26 / 24], [0]]
    table = read_table(workbook(tmp_path, rows, formats={"A4": "h:mm"}))
    assert read_times(table, "time").values.tolist() == [0.5, 40, 26, 0]


def test_a_stray_cell_far_away_is_refused_before_the_sheet_is_filled_out(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD20000"] = "x", 1
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(TableError, match="over the limit"):
        read_table(tmp_path / "book.xlsx")


@pytest.mark.parametrize(
    ("labels", "kept"),
    [
        ("a a b b Mean SD Mean SD", "a a b b"),
        ("a a Mean(n=2) CV% n b b Total", "a a b b"),
        ("SC SD TN Max Total", "SC SD TN Max"),
        ("min mean max", "min mean max"),
    ],
)
def test_summaries_are_told_from_names(labels, kept):
    table = without_summaries(read_table(pd.DataFrame({"id": labels.split()})), "id")
    assert list(table.text("id")) == kept.split()


def test_a_level_that_other_rows_have_is_no_summary():
    table = read_table(pd.DataFrame({"quality": ["average", "good", "average"]}))
    assert len(without_summaries(table, "quality", at_end=True)) == 3


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([1.2, 3.4, 2.2, 8.1, 5.5, -999], [-999]),
        ([-1.2, 3.4, 2.2, -8.1, 5.5, -99, 9999], [-99, 9999]),
        ([170, 181, 165, 158, 190, -1], [-1]),
        ([0.2, 3.4, 2.2, 8.1, 5.5, -1, -1], [-1]),
        ([0.2, 3.4, 2.2, 8.1, 5.5, -1], []),
        ([0, 1, 2, 3, 4, -1, -1], []),
        ([-3, 1.5, 2, 7, 4, -1, -1], []),
        ([61, 75, 80, 93, 66, 99], []),
        ([120, 750, 480, 930, 66, 999], []),
    ],
)
def test_codes_for_unknown_are_told_from_values(values, codes):
    assert find_codes(np.array(values, float)) == codes


def test_the_size_limit_counts_uncompressed_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(TableError, match="over the limit of 1,000 bytes"):
        read_table(saved(tmp_path, gzip.compress(CLEAN.encode() * 100), "table.csv.gz"))


def test_written_text_cannot_become_a_formula(tmp_path):
    cells = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "a\r=1", "-5", "007"]
    write_csv(pd.DataFrame({"=name": cells, "x": -1.5}), tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert written["'=name"].tolist() == ["'=1+1", "'+A1", "'-A1", "'@SUM(A1)", "' =1", "a\n=1", "-5", "007"]
    assert set(written.x) == {"-1.5"}
