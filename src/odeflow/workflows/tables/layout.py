"""Finds a file's separator and header, and tells its records from comments and a row of units."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from odeflow.problem.errors import TableError
from odeflow.workflows.tables.durations import parse_duration
from odeflow.workflows.tables.format import TableFormat
from odeflow.workflows.tables.left_out import LeftOut
from odeflow.workflows.tables.names import by_spelling, fold, short_names
from odeflow.workflows.tables.numbers import MISSING, looks_numeric, split_censored

HEAD_LINES = 200
_SEPARATORS = ";,\t| "  # the first wins a tie, so a comma in a lone column stays part of its number
_HEADER_LINES = 20  # a wrapped heading takes several
_SPREADSHEET_ERROR = re.compile(r"(?i)#N/[AV]|#[\w/]+[!?]\s*$|#{3,}\s*$")
_NO_UNIT = re.compile(r"[#(\[]?(units?|text|string|id|no\.?|name|code|label)?[)\]:]?")


@dataclass(frozen=True, eq=False)
class Sheet:
    """The rows below a header, indexed by the row numbers that the file's owner sees.

    Attributes:
        units: What a row of units says, by column.
        merged: By column, the rows that only continue a merged cell above them.
        lengthened: Whether each row of the file has become several, one for each time across its columns.
    """

    frame: pd.DataFrame
    units: dict[str, str] = field(default_factory=dict)
    merged: dict[str, list[int]] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    encoding: str | None = None
    lengthened: bool = False


def find_layout(lines: list[str], wanted: Sequence[str], form: TableFormat) -> tuple[str, int, int]:
    """Returns the separator, header row and width that best explain the first lines."""
    first = (form.header_row or 1) - 1
    layouts = []
    for separator in form.separator or _SEPARATORS:
        rows = [_split(lines[k : k + _HEADER_LINES], separator) for k in range(first, len(lines))]
        found, row = find_header(rows, wanted, fixed=form.header_row is not None)
        width = len(rows[row]) if rows else 1
        # Spaces separate cells only where the names say so, or most of the cells are then numbers.
        numeric = 2 * sum(looks_numeric(cell) for row in rows for cell in row) > sum(map(len, rows))
        named = width > 1 and not (row and all(map(looks_numeric, rows[row])))
        plausible = named and (separator != " " or found > 0 or numeric)
        agreeing = sum(len(cells) == width for cells in rows if _holds_data(cells)) if plausible else 0
        layouts.append(((found, agreeing), separator, first + row + 1, width))
    return max(layouts, key=lambda layout: layout[0])[1:]


def _split(lines: list[str], separator: str) -> list[str]:
    """The cells of the row that starts on the first line."""
    trimmed = (line.strip(" \n") + "\n" for line in lines)
    try:
        cells = next(csv.reader(trimmed, delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # a cell of absurd length: this is not the separator
        return []
    return cells[1:] if separator == " " and cells[:1] == ["#"] and len(cells) > 1 else cells


def _holds_data(row: list[str]) -> bool:
    return any(cell.strip() for cell in row) and not row[0].startswith(("#", "sep=", "```"))


def count_names(row: Sequence[str], names: set[str]) -> int:
    """How many of the folded `names` a row has."""
    spellings = {*map(fold, row)}
    if len(row) > 1:
        spellings.update(*(short_names(cell) for cell in row if not looks_numeric(cell)))
    return len(names & spellings)


def find_header(rows: list[list[str]], wanted: Sequence[str], fixed: bool = False) -> tuple[int, int]:
    """Returns how many wanted names the header has, and its index.

    The header is the first row with the most wanted names. With none to go by, it is the first row
    about as full as the data.
    """
    names = {*map(fold, wanted)}
    found = [count_names(row, names) if names else 0 for row in rows[: 1 if fixed else None]]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    kept = [k for k, row in enumerate(rows) if _holds_data(row)]
    if fixed or not kept:
        return max(found, default=0), 0
    usual = Counter(filled[k] for k in reversed(kept)).most_common(1)[0][0]
    if max(found):
        # A title or a comment may mention the names too.
        best = [k for k, count in enumerate(found) if count == max(found)]
        return max(found), max(best, key=lambda k: (filled[k] >= usual, k in kept, -k))
    header = next(k for k in kept if filled[k] + (not rows[k][0].strip() and usual > 2) >= usual)
    hidden = header > 0 and filled[header - 1] == usual and rows[header - 1][0].startswith("#")
    return 0, header - (hidden and all(map(looks_numeric, rows[header])))


def below_header(
    path: Path, cells: pd.DataFrame, header: int, certain: bool, width: int | None = None
) -> Sheet:
    """Names the columns from the first row, and drops what is no record, and empty nameless columns.

    Args:
        path: The file, for messages.
        cells: Categories of text, from the header on.
        header: The header's row number.
        certain: Whether the user or the wanted names chose the header, which may then be all numbers.
        width: The header's cells, in a text file.
    """
    if cells.empty:
        raise TableError(f"{path} is empty. Export it again.")
    names = [str(name).strip() for name in cells.iloc[0]]
    if not certain and all(looks_numeric(name) for name in names if name):
        raise TableError(
            f"{path}, row {header} should name the columns. Add a header, or pass --header-row {header} if "
            "these numbers are the names."
        )
    cells = cells.iloc[1:].set_axis(pd.RangeIndex(header + 1, header + len(cells)))
    filled = np.stack([_where(cells[k], str.strip) for k in cells], axis=1)
    comment = _comments(cells[0], alone=(filled[:, 1:].sum(axis=1) == 0) & (width != 1))
    repeated = _repeats_header(cells, names)
    keep = filled.any(axis=1) & ~comment & ~repeated
    overlong = keep & filled[:, width or len(names) :].any(axis=1)
    if overlong.any():
        raise TableError(
            f"{path}, row {cells.index[overlong][0]} has more cells than the header's {width}. Put "
            "quotes around cells that hold the separator (decimal commas too), or pass --separator or "
            "--header-row."
        )
    columns = [k for k, name in enumerate(names) if name or (keep & filled[:, k]).any()]
    frame = cells.loc[keep, columns].set_axis([names[k] for k in columns], axis=1)
    units = _units(frame)
    reasons = {"a comment": comment, "the header again": repeated}
    left_out = [LeftOut(cells.index[rows], reason) for reason, rows in reasons.items() if rows.any()]
    left_out += [LeftOut(frame.index[:1], "the units")] if units is not None else []
    return Sheet(frame if units is None else frame.iloc[1:], units or {}, left_out=left_out)


def _where(column: pd.Series, test: Callable[[str], object]) -> np.ndarray:
    return by_spelling(pd.Categorical(column), lambda text: bool(test(text)), False)


def _repeats_header(cells: pd.DataFrame, names: list[str]) -> np.ndarray:
    """Marks the headers of files that were joined end to end."""
    rows = np.flatnonzero(_where(cells[0], lambda text: text.strip() == names[0]))
    for k, name in list(enumerate(names))[1:]:
        if len(rows):
            rows = rows[_where(cells[k], lambda text: text.strip() == name)[rows]]  # noqa: B023
    return np.isin(np.arange(len(cells)), rows) & (not all(map(looks_numeric, filter(None, names))))


def _comments(first: pd.Series, alone: np.ndarray) -> np.ndarray:
    """Marks comment lines, and records that were switched off with a `#`. An id may also start with one."""
    marked = _where(first, lambda text: text.startswith("#") and not _SPREADSHEET_ERROR.match(text))
    comment = _where(first, re.compile(r"#+\s|```").match) | (marked & alone)
    if not (marked & ~comment).any():
        return comment
    others = {text.strip() for text in first[~marked & ~comment].unique()} - {""}
    numbered = bool(others) and all(map(looks_numeric, others))
    return comment | (marked & _where(first, lambda text: numbered or text.lstrip("#") in others))


def _units(frame: pd.DataFrame) -> dict[str, str] | None:
    """What the first row says, if it holds units: words above the numbers, and nothing above the names."""
    if len(frame) < 2:
        return None
    first = [cell.strip() for cell in frame.iloc[0]]
    if any(map(_is_value, first)):
        return None
    units = {}
    plain_words = False
    later = frame.iloc[1:HEAD_LINES].to_numpy(object)
    for name, cell, below in zip(frame.columns, first, later.T, strict=True):
        if cell.casefold() in MISSING or cell == name:
            continue
        if any(_is_value(text.strip()) for text in below) or (cell[0] in "([" and cell not in below):
            units[name] = cell[1:-1] if cell[0] + cell[-1] in ("()", "[]") else cell
        elif any(text.strip().casefold() not in MISSING for text in below):
            plain_words |= not _NO_UNIT.fullmatch(cell.casefold())
    dashes = {*first} - {""} <= {"-", "–", "—"} and "" in first
    return units if (units or dashes) and not plain_words else None


def _is_value(text: str) -> bool:
    """A number, a date, a duration or a censored value; not a unit such as 1/h or 10^9/L."""
    date = re.match(r"\d+[-/. ]?([a-z]{3,9}|\d+)[-/. ]?\d\d|[a-z]{3,9}\.? \d", text, re.I)
    return bool(looks_numeric(text) or date or split_censored(text)[0] or parse_duration(text))
