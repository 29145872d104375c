"""Tables as people save them, and CSV files that a spreadsheet can open safely."""

import difflib
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api import types

from odeflow.core.errors import TableError
from odeflow.workflows import cells
from odeflow.workflows.atomic import replacing
from odeflow.workflows.cells import BadCell, fold
from odeflow.workflows.table_files import TableFormat, read_cells

TableSource = str | os.PathLike[str] | pd.DataFrame
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


class Table:
    """Cells as they were written, converted a column at a time. An error names the row and the column.

    Attributes:
        frame: The cells. Its index holds the row numbers that errors quote.
        source: What errors call the table.
    """

    def __init__(self, frame: pd.DataFrame, source: str, form: TableFormat):
        self.frame, self.source, self.form = frame, source, form
        self.columns = [str(name).strip() for name in frame.columns]
        self._missing = cells.MISSING | {*map(fold, form.na)}

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, name: str) -> bool:
        return fold(name) in map(fold, self.columns)

    def rows(self, keep: np.ndarray) -> "Table":
        """Returns some of the rows, under their old numbers."""
        table = Table(self.frame[keep], self.source, self.form)
        table._marks = self._marks
        return table

    def name(self, name: str) -> str:
        """Returns the table's own spelling of a column's name, which is matched without case or padding."""
        return self.columns[self._position(name)]

    def error(self, name: str, position: int, problem: str) -> TableError:
        """Returns the error for the cell at `position`; `problem` completes the sentence "<cell> ..."."""
        cell = self.column(name).iloc[position]
        quoted = "the empty cell" if pd.isna(cell) or not str(cell).strip() else repr(str(cell)[:60])
        place = f"{self.source}, row {self.frame.index[position]}, column {self.name(name)!r}"
        return TableError(f"{place}: {quoted} {problem}")

    def text(self, name: str, keep_na: bool = False) -> pd.Categorical:
        """Returns a column's spellings, unpadded, with sorted categories. `keep_na` keeps "NA" as text."""
        codes, texts = self._spellings(name, frozenset([""]) if keep_na else self._missing)
        tidy = pd.Categorical([unicodedata.normalize("NFC", text) or None for text in texts])
        return tidy[codes]

    def is_numeric(self, name: str) -> bool:
        """Says whether a column holds mostly numbers. `numbers` then names any cell that is not one."""
        column = self.column(name)
        if types.is_numeric_dtype(column):
            return bool(column.notna().any())
        codes, texts = self._spellings(name, self._missing)
        votes = np.array([(1 if cells.looks_numeric(text) else -1) if text else 0 for text in texts])
        return bool(votes[codes].sum() > 0)

    def numbers(self, name: str) -> np.ndarray:
        """Returns a column as float64, with NaN where a value is missing."""
        column = self.column(name)
        if types.is_numeric_dtype(column):
            numbers = column.to_numpy(float, na_value=np.nan, copy=True)
        else:
            numbers = self._parse(name, lambda t: cells.parse_numbers(t, self.form.decimal, self._marks))
        codes = [float(code) for code in self.form.na if re.fullmatch(r"-?\d+\.?\d*", code)]
        numbers[np.isin(numbers, codes)] = np.nan
        if (huge := np.abs(numbers) > 1e100).any():
            raise self.error(name, int(huge.argmax()), "is infinite or too large. Correct it or empty it.")
        return numbers

    def times(self, name: str) -> tuple[np.ndarray, bool]:
        """Returns a column of times, and whether they were dates. Dates and durations become days."""
        column = self.column(name)
        if types.is_datetime64_any_dtype(column):
            return cells.to_days(column), True
        if types.is_timedelta64_dtype(column):
            return (column.dt.total_seconds() / 86_400).to_numpy(float, na_value=np.nan), False
        texts = [] if types.is_numeric_dtype(column) else self._spellings(name, self._missing)[1]
        given = [text for text in texts if text]
        numeric = sum(bool(cells.looks_numeric(t) and not re.match(r"\d+\.\d+\.\d", t)) for t in given)
        if not (given and self.form.date_format) and 2 * numeric >= len(given):
            return self.numbers(name), False
        return self._parse(name, lambda t: cells.parse_dates(t, self.form.date_format)), True

    def _position(self, name: str) -> int:
        hits = [k for k, column in enumerate(self.columns) if column == name.strip()]
        hits = hits or [k for k, column in enumerate(self.columns) if fold(column) == fold(name)]
        if len(hits) > 1:
            raise TableError(f"{self.source} has {len(hits)} columns named {name!r}. Rename all but one.")
        if not hits:
            close = difflib.get_close_matches(name, self.columns, n=1)
            listed = ", ".join(column[:40] for column in self.columns[:40])
            hint = f"Did you mean {close[0]!r}?" if close else "If those are not, pass --header-row."
            raise TableError(f"{self.source} has no column {name!r}. Its columns are: {listed}. {hint}")
        return hits[0]

    def column(self, name: str) -> pd.Series:
        """Returns a column's cells, unconverted."""
        return self.frame.iloc[:, self._position(name)]

    def _spellings(self, name: str, missing: frozenset[str]) -> tuple[np.ndarray, list[str]]:
        """Returns each row's index into the distinct spellings, which are in order of appearance."""
        codes, distinct = pd.factorize(self.column(name))
        texts = [_spell(cell) for cell in distinct.tolist()]
        # The last entry serves the code -1, which pandas gives to its own missing values.
        return codes, [*("" if text.casefold() in missing else text for text in texts), ""]

    def _parse(self, name: str, parse: Callable[[Sequence[str]], np.ndarray]) -> np.ndarray:
        codes, texts = self._spellings(name, self._missing)
        try:
            return parse(texts)[codes]
        except BadCell as bad:
            raise self.error(name, int((codes == bad.index).argmax()), bad.problem) from None

    @cached_property
    def _marks(self) -> set[str]:
        head = self.frame.head(1000).to_numpy(object).flat
        return cells.decimal_marks({cell.strip() for cell in head if isinstance(cell, str)})


def _spell(cell: object) -> str:
    # pandas stores whole numbers as floats once their column has a gap.
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def read_table(source: TableSource, columns: Sequence[str] = (), form: TableFormat | None = None) -> Table:
    """Opens a CSV (perhaps gzipped), Parquet or xlsx file, or wraps a DataFrame.

    Args:
        source: A path or a DataFrame.
        columns: Columns that must be there. They also mark the header among title lines.
        form: What the file does not say about itself.
    """
    form = form or TableFormat()
    if isinstance(source, pd.DataFrame):
        table = Table(source, "the DataFrame", form)
    else:
        table = Table(read_cells(Path(source), columns, form), str(source), form)
    for name in columns:
        table.name(name)
    if not len(table):
        raise TableError(f"{table.source} has no rows of data. Export it again with its rows.")
    return table


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Writes a CSV file atomically. Text that a spreadsheet would run as a formula gets a leading `'`."""
    safe = frame.copy(deep=False)
    for k, dtype in enumerate(frame.dtypes):
        if not (types.is_numeric_dtype(dtype) or types.is_datetime64_any_dtype(dtype)):
            codes, distinct = pd.factorize(frame.iloc[:, k])
            safe.isetitem(k, np.array([*map(_defuse, distinct), ""], dtype=object)[codes])
    safe.columns = pd.Index([_defuse(name) for name in frame.columns])
    with replacing(Path(path)) as temporary:
        gzipped = Path(path).suffix.lower() == ".gz"
        safe.to_csv(temporary, index=False, compression="gzip" if gzipped else None)


def _defuse(cell: object) -> str:
    text = re.sub(r"\r\n?", "\n", str(cell))  # a bare carriage return would be written unquoted
    return f"'{text}" if _FORMULA.match(str(cell)) and not _SIGNED_NUMBER.fullmatch(text) else text
