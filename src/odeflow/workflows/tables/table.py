"""A table's cells, converted a column at a time, and a record of the rows that were left out."""

import copy
import difflib
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api import types

from odeflow.problem.errors import OdeflowWarning, TableError
from odeflow.workflows.tables import numbers
from odeflow.workflows.tables.files import read_sheet
from odeflow.workflows.tables.format import TableFormat
from odeflow.workflows.tables.layout import Sheet
from odeflow.workflows.tables.left_out import LeftOut
from odeflow.workflows.tables.names import fold, short_names, split_unit
from odeflow.workflows.tables.numbers import MISSING, MISSING_TEXT, BadCell

TableSource = str | os.PathLike[str] | pd.DataFrame
# Pasted text and fixed-width exports have these.
_INVISIBLE = str.maketrans("\xa0\u202f", "  ", "\0\u200b\ufeff")


class Table:
    """Cells as they were written. An error names the row and the column.

    Attributes:
        frame: The cells. Its index holds the row numbers that messages quote.
        source: What messages call the table.
        left_out: The rows that were set aside so far, and why. Tables made by `rows` share it.
    """

    def __init__(self, sheet: Sheet, source: str, form: TableFormat, wanted: Sequence[str] = ()):
        self.frame = sheet.frame
        self.source = source
        self.form = form
        self.sheet = sheet
        self.left_out = sheet.left_out
        self.columns = [str(name).strip() for name in self.frame.columns]
        self._declared_missing = {*map(fold, form.na)}
        self._exact, self._folded, self._short = (defaultdict[str, list[int]](list) for _ in range(3))
        claimed = {name.strip() for name in wanted}
        for position, name in enumerate(self.columns):
            self._exact[name].append(position)
            # Where both T and t are wanted, neither stands in for the other.
            if name not in claimed or name.casefold() not in {n.casefold() for n in claimed - {name}}:
                self._folded[fold(name)].append(position)
            for short in short_names(name):
                self._short[short] += [position] if short != fold(name) else []

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, name: str) -> bool:
        return bool(self._positions(name))

    def rows(self, keep: np.ndarray) -> "Table":
        """Returns some of the rows, under their old numbers."""
        table = copy.copy(self)
        table.frame = self.frame if keep.all() else self.frame[keep]
        table._marks = self._marks
        return table

    def leave_out(self, rows: np.ndarray, reason: str, surprising: bool = False) -> None:
        """Notes that the rows at these positions, or under this mask, play no part."""
        labels = self.frame.index[rows]
        if len(labels):
            self.left_out.append(LeftOut(labels, reason, surprising))

    def warn_of_surprises(self) -> None:
        for entry in self.left_out:
            if entry.surprising:
                warnings.warn(f"{self.source}: left out {entry.describe(10)}.", OdeflowWarning, stacklevel=3)

    def name(self, name: str) -> str:
        """Returns the table's own spelling of a name, which is matched without case, padding or unit."""
        return self.columns[self._position(name)]

    def unit(self, name: str) -> str | None:
        """Returns a column's unit, from the row of units or from its heading."""
        return self.sheet.units.get(self.name(name)) or split_unit(self.name(name))[1]

    def column(self, name: str) -> pd.Series:
        """Returns a column's cells, unconverted."""
        return self.frame.iloc[:, self._position(name)]

    def continued(self, name: str) -> np.ndarray:
        """Marks the cells that only continue a merged cell above them."""
        rows = self.sheet.merged.get(self.name(name))
        return np.zeros(len(self), bool) if rows is None else self.frame.index.isin(rows)

    def error(self, name: str, position: int, problem: str) -> TableError:
        """Returns the error for the cell at `position`; `problem` completes the sentence "<cell> ..."."""
        cell = self.column(name).iloc[position]
        quoted = "the empty cell" if pd.isna(cell) or not str(cell).strip() else repr(str(cell)[:60])
        place = f"{self.source}, row {self.frame.index[position]}, column {self.name(name)!r}"
        return TableError(f"{place}: {quoted} {problem}")

    def refuse(self, name: str, wrong: np.ndarray, problem: str) -> None:
        """Raises the error for the first cell that `wrong` marks, if there is one."""
        if wrong.any():
            raise self.error(name, int(wrong.argmax()), problem)

    def text(self, name: str, keep_na: bool = False) -> pd.Categorical:
        """Returns a column's spellings, unpadded, with sorted categories. `keep_na` keeps "NA" as text."""
        missing = frozenset() if keep_na else MISSING_TEXT | self._declared_missing
        codes, texts = self._spellings(name, missing)
        tidy = [unicodedata.normalize("NFC", text).translate(_INVISIBLE) or None for text in texts]
        return pd.Categorical(tidy)[codes]

    def is_numeric(self, name: str) -> bool:
        """Says whether a column holds mostly numbers. `numbers` then names any cell that is not one."""
        column = self.column(name)
        if types.is_numeric_dtype(column):
            return bool(column.notna().any())
        with self.parsing(name) as (codes, texts):
            votes = np.array([(1 if numbers.looks_numeric(text) else -1) if text else 0 for text in texts])
        return bool(votes[codes].sum() > 0)

    def numbers(self, name: str) -> np.ndarray:
        """Returns a column as float64, with NaN where a value is missing."""
        if types.is_numeric_dtype(self.column(name)):
            return self._checked(name, self.column(name).to_numpy(float, na_value=np.nan, copy=True))
        with self.parsing(name) as (codes, texts):
            return self._checked(name, numbers.parse_numbers(texts, self.form.decimal, self._marks)[codes])

    def measurements(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns `numbers`, and which cells are censored `BELOW` or `ABOVE` theirs. `BLQ` has NaN."""
        if types.is_numeric_dtype(self.column(name)):
            return self.numbers(name), np.zeros(len(self), np.int8)
        with self.parsing(name) as (codes, texts):
            sides, limits = zip(*map(numbers.split_censored, texts), strict=True)
            values = numbers.parse_numbers(limits, self.form.decimal, self._marks)
        return self._checked(name, values[codes]), np.array(sides, np.int8)[codes]

    def spell(self, cell: object) -> str:
        """Returns one cell as text, which is empty for a missing value."""
        text = "" if pd.isna(cell) else _spell(cell)
        return "" if text.casefold() in MISSING or text.casefold() in self._declared_missing else text

    @contextmanager
    def parsing(self, name: str) -> Iterator[tuple[np.ndarray, list[str]]]:
        """Yields each row's index into the column's distinct spellings, and those. Locates a `BadCell`."""
        codes, texts = self._spellings(name, MISSING | self._declared_missing)
        try:
            yield codes, texts
        except BadCell as bad:
            raise self.error(name, int((codes == bad.index).argmax()), bad.problem) from None

    def _checked(self, name: str, values: np.ndarray) -> np.ndarray:
        codes = [float(code) for code in self.form.na if re.fullmatch(r"-?\d+\.?\d*", code)]
        values[np.isin(values, codes)] = np.nan
        self.refuse(name, np.abs(values) > 1e100, "is infinite or too large. Correct it or empty it.")
        return values

    def _positions(self, name: str) -> list[int]:
        folded = fold(name)
        return self._exact.get(name.strip()) or self._folded.get(folded) or self._short.get(folded, [])

    def _position(self, name: str) -> int:
        hits = self._positions(name)
        if len(hits) > 1:
            spelled = " and ".join(dict.fromkeys(repr(self.columns[k]) for k in hits[:5]))
            remedy = "Give the whole name" if " and " in spelled else "Rename all but one"
            raise TableError(f"{self.source} has {len(hits)} columns named {spelled}. {remedy}.")
        if not hits:
            raise TableError(f"{self.source} has no column {name!r}. {self._what_there_is(name)}")
        return hits[0]

    def _what_there_is(self, name: str) -> str:
        close = difflib.get_close_matches(name, self.columns, n=1)
        listed = ", ".join(column[:40] for column in self.columns[:40])
        misread = self.sheet.encoding and not listed.isascii()
        flag = "--encoding or --header-row" if misread else "--header-row"
        hint = f"Did you mean {close[0]!r}?" if close else f"If those are not, pass {flag}."
        return f"Its columns are: {listed}. {hint}"

    def _spellings(self, name: str, missing: frozenset[str]) -> tuple[np.ndarray, list[str]]:
        """Returns each row's index into the distinct spellings, which are in order of appearance."""
        codes, distinct = pd.factorize(self.column(name))
        texts = [_spell(cell) for cell in distinct.tolist()]
        # The last entry serves the code -1, which pandas gives to its own missing values.
        return codes, [*("" if text.casefold() in missing else text for text in texts), ""]

    @cached_property
    def _marks(self) -> set[str]:
        head = self.frame.iloc[: max(20, 100_000 // len(self.columns))].head(1000).to_numpy(object).flat
        return numbers.decimal_marks({cell.strip() for cell in head if isinstance(cell, str)})


def _spell(cell: object) -> str:
    # pandas stores whole numbers as floats once their column has a gap.
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def read_table(source: TableSource, wanted: Sequence[str] = (), form: TableFormat | None = None) -> Table:
    """Opens a CSV (perhaps gzipped), Parquet or xlsx file, or wraps a DataFrame.

    Args:
        source: A path or a DataFrame.
        wanted: The columns that the caller looks for. They mark the header among title lines.
        form: What the file does not say about itself.
    """
    form = form or TableFormat()
    if isinstance(source, pd.DataFrame):
        levels = [name for name in wanted if name in source.index.names and name not in source.columns]
        frame = source.assign(**{name: source.index.get_level_values(name) for name in levels})
        table = Table(Sheet(frame), "the DataFrame", form, wanted)
    else:
        table = Table(read_sheet(Path(source), wanted, form), str(source), form, wanted)
    if not len(table) or not table.columns:
        raise TableError(f"{table.source} has no rows of data. Export it again with its rows.")
    return table
