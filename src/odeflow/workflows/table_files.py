"""Reads a table file into a grid of cells, indexed by the row numbers that its owner sees."""

import csv
import gzip
import io
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from odeflow.core.errors import TableError
from odeflow.workflows.cells import fold, looks_numeric

MAX_BYTES = 10**9
MAX_CELLS = 200_000_000
_SEPARATORS = ";,\t| "  # the first wins a tie, so a comma in a lone column stays part of its number
_HEAD_LINES = 200
_SPARE_COLUMNS = 8  # read past the header's width, so that an overlong row is seen and named


@dataclass(frozen=True)
class TableFormat:
    """What a file may not say about itself. `None` takes it from the file, or refuses if that is ambiguous.

    Attributes:
        separator: The character between cells.
        decimal: `"."` or `","`.
        header_row: The row that names the columns, counted from 1.
        date_format: A `strptime` pattern such as `"%d/%m/%Y"`.
        encoding: The text encoding.
        sheet: The worksheet of an xlsx file.
        na: More spellings of a missing value, such as `"-1"`.
    """

    separator: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    date_format: str | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    na: Sequence[str] = ()


def read_cells(path: Path, wanted: Sequence[str], form: TableFormat) -> pd.DataFrame:
    """Returns the rows below the header. Cells of text files and worksheets are strings."""
    suffix = path.suffix.lower()
    try:
        _check_size(path, path.stat().st_size)
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path)
        if suffix in (".xlsx", ".xlsm"):
            return _read_xlsx(path, wanted, form)
        if suffix in (".xls", ".ods", ".zip"):
            raise TableError(f"{path}: {suffix} files are not read. Save it as CSV, xlsx or Parquet.")
        return _read_text(path, wanted, form)
    except UnicodeError as error:
        raise TableError(
            f"{path} is not {form.encoding.removesuffix('-sig').upper()} text. Save it as UTF-8, or name "
            "its encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from error
    except (OSError, EOFError, zlib.error, csv.Error, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise TableError(f"cannot read {path}: {reason}. Check the path, and the file itself.") from error


def _check_size(path: Path, size: int, limit: int | None = None, unit: str = "bytes uncompressed") -> None:
    limit = limit or MAX_BYTES
    if size > limit:
        raise TableError(f"{path} is over the limit of {limit:,} {unit}. Keep fewer rows or columns.")


def _read_parquet(path: Path) -> pd.DataFrame:
    import duckdb

    literal = re.sub(r"[*?\[]", r"[\g<0>]", str(path.resolve()))  # DuckDB takes a path as a glob
    try:
        with duckdb.connect() as connection:
            relation = connection.read_parquet(literal, hive_partitioning=False)
            _check_size(path, len(relation) * len(relation.columns), MAX_CELLS, "cells")
            frame = relation.df()
    except duckdb.Error as error:
        raise TableError(f"cannot read {path} as Parquet: {error}. Export it again.") from error
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _read_xlsx(path: Path, wanted: Sequence[str], form: TableFormat) -> pd.DataFrame:
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    try:
        with warnings.catch_warnings(action="ignore"), pd.ExcelFile(path, engine="openpyxl") as book:
            sheet = form.sheet or _only_sheet(path, book, wanted)
            grid = book.parse(sheet, header=None, dtype=object, na_filter=False)
    except TableError:
        raise
    except (KeyError, ValueError, SyntaxError) as error:
        raise TableError(f"cannot read {path}: {error}. Check --sheet, or save the file again.") from error
    # A numeric cell is written with an exponent where a reader of text could take it for thousands.
    cells = grid.map(lambda x: f"{x}e0" if isinstance(x, float) and f"{x}"[-4:-3] == "." else x)
    cells = cells.fillna("#ERROR").astype(str).astype("category")
    header = form.header_row or _find_header(cells.head(_HEAD_LINES).to_numpy().tolist(), wanted)[1] + 1
    return _below_header(path, cells.iloc[header - 1 :], header)


def _only_sheet(path: Path, book: pd.ExcelFile, wanted: Sequence[str]) -> str | int:
    heads = {name: book.parse(name, header=None, nrows=_HEAD_LINES) for name in book.sheet_names}
    filled = [name for name, head in heads.items() if head.size]
    fitting = [n for n in filled if {*map(fold, wanted)} <= {fold(x) for x in heads[n].to_numpy().flat}]
    if len(fitting) > 1:
        raise TableError(f"{path} has several sheets: {', '.join(map(str, fitting))}. Choose with --sheet.")
    return (fitting or filled or book.sheet_names)[0]


def _read_text(path: Path, wanted: Sequence[str], form: TableFormat) -> pd.DataFrame:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    _check_size(path, len(data))
    try:
        text = io.TextIOWrapper(io.BytesIO(data), form.encoding)
    except LookupError as error:
        raise TableError(f"{error}. Give --encoding a name such as utf-8, cp1252 or utf-16.") from error
    lines = [line for _, line in zip(range(_HEAD_LINES + (form.header_row or 0)), text, strict=False)]
    separator, header, width = _find_layout(lines, wanted, form)
    _check_size(path, data.count(b"\n") * width, MAX_CELLS, "cells")
    text.seek(0)
    for _ in range(header - 1):
        text.readline()
    try:
        cells = pd.read_csv(
            text,
            sep=r"\s+" if separator == " " else separator,
            names=range(width + _SPARE_COLUMNS),
            dtype="category",  # a distinct spelling is stored, and later parsed, once
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        reason = str(error).rpartition("error: ")[2].strip()
        raise TableError(
            f"cannot split {path} into cells ({reason}, counting from the header). "
            "Look there for a stray quote or separator, or pass --separator."
        ) from error
    return _below_header(path, cells, header, width)


def _find_layout(lines: list[str], wanted: Sequence[str], form: TableFormat) -> tuple[str, int, int]:
    """Returns the separator, header row and width that best explain the first lines."""
    first = (form.header_row or 1) - 1
    layouts = []
    for separator in form.separator or _SEPARATORS:
        rows = [
            next(csv.reader([line.strip(" \n")], delimiter=separator, skipinitialspace=True), [])
            for line in lines[first:]
        ]
        (found, agreeing), row = _find_header(rows, wanted, fixed=form.header_row is not None)
        width = len(rows[row]) if rows else 1
        # Spaces separate cells only where the names say so, or most of the cells are then numbers.
        numeric = 2 * sum(looks_numeric(cell) for row in rows for cell in row) > sum(map(len, rows))
        named = width > 1 and not (row and all(map(looks_numeric, rows[row])))
        plausible = named and (separator != " " or found > 0 or numeric)
        layouts.append(((found, agreeing if plausible else 0), separator, first + row + 1, width))
    return max(layouts, key=lambda layout: layout[0])[1:]


def _find_header(
    rows: list[list[str]], wanted: Sequence[str], fixed: bool = False
) -> tuple[tuple[int, int], int]:
    """Returns (wanted names found, rows as wide as the header), and the header's index.

    The header is the first row with the most wanted names. With none to go by, it is the first row
    about as full as the data.
    """
    names = {*map(fold, wanted)}
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    kept = [i for i, row in enumerate(rows) if filled[i] and not row[0].startswith(("#", "sep=", "```"))]
    if not kept:
        return (0, 0), 0
    found = [len(names & {*map(fold, row)}) for row in rows]
    if fixed:
        header = 0
    elif max(found):
        header = found.index(max(found))
    else:
        usual = Counter(filled[i] for i in reversed(kept)).most_common(1)[0][0]
        header = next(i for i in kept if filled[i] + (not rows[i][0].strip() and usual > 2) >= usual)
    return (found[header], sum(len(rows[i]) == len(rows[header]) for i in kept)), header


def _below_header(path: Path, cells: pd.DataFrame, header: int, width: int | None = None) -> pd.DataFrame:
    """Names the columns from the first row, and drops empty rows, comments and empty nameless columns."""
    if cells.empty:
        raise TableError(f"{path} is empty. Export it again.")
    names = [str(name).strip() for name in cells.iloc[0]]
    if all(looks_numeric(name) for name in names if name):
        raise TableError(f"{path}, row {header} should name the columns. Add a header, or pass --header-row.")
    cells = cells.iloc[1:].set_axis(pd.RangeIndex(header + 1, header + len(cells)))
    filled = pd.DataFrame({k: ~_matches(cells[k], r"\s*$") for k in cells})
    alone = ~filled.iloc[:, 1:].any(axis=1)
    comment = _matches(cells[0], r"#+\s|```") | (alone & _matches(cells[0], "#") & (width != 1))
    keep = filled.any(axis=1) & ~comment
    overlong = keep & filled.iloc[:, width or len(names) :].any(axis=1)
    if overlong.any():
        raise TableError(
            f"{path}, row {overlong.idxmax()} has more cells than the header's {width}. Put quotes around "
            "cells that hold the separator (decimal commas too), or pass --separator or --header-row."
        )
    total = keep & _matches(cells[0], r"(?i)\s*(grand total|totals?|sum|mean|average)\s*:?\s*$")
    if total.sum() == 1 and total[keep].iloc[-1]:
        raise TableError(f"{path}, row {total.idxmax()} is a row of totals, not a record. Delete it.")
    columns = [k for k, name in enumerate(names) if name or (keep & filled[k]).any()]
    return cells.loc[keep, columns].set_axis([names[k] for k in columns], axis=1)


def _matches(column: pd.Series, pattern: str) -> pd.Series:
    match = re.compile(pattern).match
    hits = pd.Series([match(text) is not None for text in column.cat.categories], dtype=bool).to_numpy()
    return pd.Series(hits[column.cat.codes], column.index)
