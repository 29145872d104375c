"""Reads the one worksheet of an xlsx file that holds the table, with its merged cells and durations."""

import datetime
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
import pandas as pd
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.datetime import to_excel

from odeflow.problem.errors import TableError
from odeflow.workflows.tables import limits
from odeflow.workflows.tables.format import TableFormat
from odeflow.workflows.tables.layout import HEAD_LINES, Sheet, below_header, find_header

_MERGE = re.compile(rb"<(?:\w+:)?mergeCell\s[^>]*?ref=[\"']([A-Z]+\d+:[A-Z]+\d+)")


def read_workbook(path: Path, wanted: Sequence[str], form: TableFormat) -> Sheet:
    with zipfile.ZipFile(path) as archive:
        limits.check(path, size=sum(member.file_size for member in archive.infolist()))
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
            ):
                sheet = book[form.sheet] if form.sheet else _only_sheet(path, book.worksheets, wanted)
                rows = _rows(path, sheet)
            # A sheet that is read as a stream does not list its merged cells.
            merges = _MERGE.findall(archive.read(sheet._worksheet_path))
        except TableError:
            raise
        except (LookupError, ValueError, TypeError, SyntaxError) as error:
            raise TableError(
                f"cannot read {path}: {error}. Check --sheet, or save the file again."
            ) from error
    continued = _fill_merged(rows, merges)
    found, header = _header(rows, continued, wanted, form)
    width = max(map(len, rows), default=0)
    cells = pd.DataFrame([row + [""] * (width - len(row)) for row in rows[header:]], dtype="category")
    table = below_header(path, cells, header + 1, certain=bool(form.header_row or found))
    merged = {rows[header][k].strip(): continued[k] for k in continued if k < len(rows[header])}
    return replace(table, merged=merged)


def _header(
    rows: list[list[str]], continued: dict[int, list[int]], wanted: Sequence[str], form: TableFormat
) -> tuple[int, int]:
    """As `find_header`. Of a header in two tiers, with a heading merged across both, it is the lower."""
    if form.header_row:
        return 0, form.header_row - 1
    found, header = find_header(rows[:HEAD_LINES], wanted)
    if any(header + 2 in numbers for numbers in continued.values()):
        upper, lower = (sum(map(bool, row)) for row in rows[header : header + 2])
        header += lower > upper
    return found, header


def _only_sheet(path: Path, sheets: list[Any], wanted: Sequence[str]) -> Any:
    heads = [(sheet, _rows(path, sheet, HEAD_LINES)) for sheet in sheets]
    found = [(sheet, find_header(head, wanted)[0]) for sheet, head in heads if head]
    most = max((count for _, count in found), default=0)
    fitting = [sheet for sheet, count in found if count == most]
    if len(fitting) > 1 and (most or not wanted):
        names = ", ".join(sheet.title for sheet in fitting)
        raise TableError(f"{path} has several sheets: {names}. Choose with --sheet.")
    return (fitting or sheets)[0]


def _rows(path: Path, sheet: Any, most: int | None = None) -> list[list[str]]:
    """A sheet's cells as text, without the empty ones at the end of each row and the empty last rows."""
    sheet.reset_dimensions()  # some programs write wrong ones
    rows: list[list[str]] = []
    width = height = 0
    for cells in islice(sheet.iter_rows(), most):
        row = [_spell(cell.value, cell) for cell in cells]
        while row and not row[-1]:
            row.pop()
        rows.append(row)
        if row:
            width = max(width, len(row))
            height = len(rows)
            limits.check(path, cells=width * height)
    return rows[:height]


def _spell(value: object, cell: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return _spell_number(value)
    # Under the format h:mm, 25 hours come back as a day in January 1900.
    in_1900 = isinstance(value, datetime.datetime) and value.year <= 1900
    overflowed = in_1900 and "y" not in cell.number_format.lower()
    if overflowed or isinstance(value, datetime.time | datetime.timedelta):
        return _spell_duration(round(to_excel(value) * 86_400_000))
    return str(value)


def _spell_number(value: float) -> str:
    if value.is_integer():
        return str(int(value))
    # An exponent marks a number where a reader of text could take its point for a thousands mark.
    return f"{value}e0" if f"{value}"[-4:-3] == "." else f"{value}"


def _spell_duration(milliseconds: int) -> str:
    minutes, rest = divmod(abs(milliseconds), 60_000)
    clock = f"{minutes // 60}:{minutes % 60:02}:{rest / 1000:06.3f}".removesuffix(".000")
    return f"-{clock}" if milliseconds < 0 else clock


def _fill_merged(rows: list[list[str]], merges: list[bytes]) -> dict[int, list[int]]:
    """Copies each merged cell down its rows. Returns, by column, the numbers of the rows that were filled."""
    continued = defaultdict[int, list[int]](list)
    for merge in merges:
        left, top, _, bottom = range_boundaries(merge.decode())
        if top > len(rows) or left > len(rows[top - 1]):
            continue
        for number, row in enumerate(rows[top:bottom], top + 1):
            if any(row):
                row += [""] * (left - len(row))
                row[left - 1] = rows[top - 1][left - 1]
                continued[left - 1].append(number)
    return continued
