"""A table as people save it gives the clean table's values, or an error that names the cause."""

import gzip

import duckdb
import numpy as np
import pandas as pd
import pytest

from odeflow.core.errors import TableError
from odeflow.workflows import table_files
from odeflow.workflows.table_files import TableFormat
from odeflow.workflows.tables import read_table, write_csv

CLEAN = "id,time,conc\n007,0.5,1.25\n007,2,\nNA,0.25,-1250.5\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def saved(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path / name


def assert_clean(table):
    assert list(table.text("id", keep_na=True)) == ["007", "007", "NA"]
    np.testing.assert_array_equal(table.times("time")[0], [0.5, 2, 0.25])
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
    assert table.times("day")[0].tolist() == [2, 2]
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
        (CLEAN.replace("1.25", '"1.25'), "stray quote"),
        (CLEAN + "Total,2.75,9\n", "row 5 is a row of totals"),
        (CLEAN.replace("conc", "cone"), "no column 'conc'.*Did you mean 'cone'"),
        (CLEAN.replace("time", "conc"), "2 columns named 'conc'"),
        ("id;conc\n1;1,250\n2;3,500\n", "row 2, column 'conc'.*--decimal"),
        ("id;time;conc\n1;0,5;1.250\n", "row 2, column 'conc'.*--decimal"),
        ("1,2\n3,4\n", "should name the columns"),
        ("id,conc\n", "no rows"),
        ("", "is empty"),
        ("id,conc\nMüller,1\n".encode("cp1252"), "--encoding"),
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
        ("id,conc\né,3\n".encode("utf-16"), TableFormat(encoding="utf-16"), 3),
    ],
)
def test_doubts_are_settled(tmp_path, text, form, expected):
    np.testing.assert_array_equal(read_table(saved(tmp_path, text), form=form).numbers("conc"), [expected])


@pytest.mark.parametrize(
    "dates",
    [
        ["1970-01-02", "1970-01-31"],
        ["1970-01-02T01:00+01:00", "1970-01-31 00:00:00Z"],
        ["02/01/1970", "31/01/1970"],
        ["1/2/1970", "1/31/1970"],
        ["02.01.1970", "31.01.1970"],
        ["2 Jan 1970", "31 Jan 1970"],
    ],
)
def test_dates_become_days(dates):
    days, are_dates = read_table(pd.DataFrame({"when": dates})).times("when")
    assert (days.tolist(), are_dates) == ([1, 30], True)


def test_ambiguous_dates_need_a_format():
    frame = pd.DataFrame({"when": ["01/01/1970", "01/02/1970"]})
    with pytest.raises(TableError, match=r"'01/02/1970' may have the day or the month first.*--date-format"):
        read_table(frame).times("when")
    assert read_table(frame, form=TableFormat(date_format="%d/%m/%Y")).times("when")[0].tolist() == [0, 31]


def test_the_size_limit_counts_uncompressed_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_BYTES", 1000)
    with pytest.raises(TableError, match="over the limit of 1,000 bytes"):
        read_table(saved(tmp_path, gzip.compress(CLEAN.encode() * 100), "table.csv.gz"))


def test_written_text_cannot_become_a_formula(tmp_path):
    cells = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "a\r=1", "-5", "007"]
    write_csv(pd.DataFrame({"=name": cells, "x": -1.5}), tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert written["'=name"].tolist() == ["'=1+1", "'+A1", "'-A1", "'@SUM(A1)", "' =1", "a\n=1", "-5", "007"]
    assert set(written.x) == {"-1.5"}
