"""Chooses the columns and rows of a table that a density can describe, and says what it leaves out."""

import warnings
from collections.abc import Sequence
from itertools import compress

import numpy as np

from odeflow.problem.errors import InputError, OdeflowWarning, TableError
from odeflow.workflows.tables import Table, TableFormat, TableSource, read_table
from odeflow.workflows.tables.codes import code_reason, find_codes
from odeflow.workflows.tables.names import fold, rejoin, some
from odeflow.workflows.tables.summaries import without_summaries

FEWEST_ROWS = 20
MOST_COLUMNS = 200
_ROW_LABELS = {"", "rownames", "row.names", "row", "index", "id", "unnamed: 0"}


def _warn(message: str) -> None:
    warnings.warn(message, OdeflowWarning, stacklevel=4)


def _listed(names: Sequence[str]) -> str:
    return some(names, 12)


def open_table(source: TableSource, wanted: Sequence[str], form: TableFormat | None) -> Table:
    """Reads a table, without any rows of totals or means at its end."""
    if len(wanted) > MOST_COLUMNS:
        raise InputError(
            f"--columns names {len(wanted):,}, and a density takes at most {MOST_COLUMNS}. Choose fewer."
        )
    table = read_table(source, wanted, form)
    if table.columns.count(table.columns[0]) == 1:
        table = without_summaries(table, table.columns[0], at_end=True)
    table.warn_of_surprises()
    return table


def _without_codes(table: Table, names: Sequence[str], values: np.ndarray) -> np.ndarray:
    for name, column in zip(names, values.T, strict=True):
        for code in find_codes(column, table.form.na):
            _warn(f"{code_reason(name, code)}.")
            column[column == code] = np.nan
    return values


def read_columns(table: Table, names: Sequence[str]) -> np.ndarray:
    """`[rows, columns]`, with NaN in the empty cells."""
    return np.stack([table.numbers(name) for name in names], 1)


def complete_rows(values: np.ndarray, names: Sequence[str], consequence: str) -> np.ndarray:
    """Says which rows have every value, and warns of the others."""
    missing = np.isnan(values)
    if missing.any():
        places = ", ".join(f"{n!r} ({k:,})" for n, k in zip(names, missing.sum(0), strict=True) if k)
        _warn(
            f"{missing.any(1).sum():,} of {len(values):,} rows have missing cells, in {places}. {consequence}"
        )
    return ~missing.any(1)


def _counts_rows(name: str, values: np.ndarray) -> bool:
    """Whether a column numbers the rows. Under a telling name, it may have been shuffled or thinned since."""
    if (values != np.rint(values)).any() or len(np.unique(values)) < len(values):
        return False
    return fold(name) in _ROW_LABELS or np.ptp(values) == len(values) - 1


def _objection(table: Table, name: str, asked_for: bool) -> str | None:
    """Why a column cannot be used, if it cannot."""
    if not table.is_numeric(name):
        return "text" if table.text(name).notna().any() else "empty"
    values = table.numbers(name)
    values = values[~np.isnan(values)]
    if not len(values):
        return "empty"
    if np.ptp(values) == 0:
        return "constant"
    if asked_for:
        return None
    if 2 * len(values) < len(table):
        return "mostly empty (name it in --columns to keep it)"
    return "a row counter (name it in --columns to keep it)" if _counts_rows(name, values) else None


def _objections(table: Table, names: Sequence[str], asked_for: bool) -> dict[str, str | None]:
    """Stops at the first column past the limit, so that a very wide table is refused quickly."""
    objections = {}
    usable = 0
    for name in names:
        objections[name] = _objection(table, name, asked_for)
        usable += objections[name] is None
        if usable > MOST_COLUMNS:
            raise _wrong_width(table, f"over {MOST_COLUMNS}")
    return objections


def _wrong_width(table: Table, count: str) -> TableError:
    return TableError(
        f"{table.source} has {count} usable columns of numbers, and a density needs 1 to {MOST_COLUMNS}. "
        "Choose them with --columns; if its numbers were read as text, see --separator."
    )


def training_values(table: Table, wanted: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The names of the columns to model, which are `wanted` or else all that can be, and their full rows."""
    names = list(dict.fromkeys(map(table.name, rejoin(wanted, table.__contains__)))) or table.columns
    objections = _objections(table, [name for name in names if name], bool(wanted))
    if "" in names:
        _warn(f"left out {names.count('')} column(s) with no name. Name any that holds data.")
    for reason in dict.fromkeys(filter(None, objections.values())):
        _warn(f"left out {_listed([name for name in objections if objections[name] == reason])}: {reason}.")
    names = [name for name, reason in objections.items() if reason is None]
    if not names:
        raise _wrong_width(table, "0")
    values = _without_codes(table, names, read_columns(table, names))
    complete = complete_rows(values, names, "They were left out; --columns can leave out a column instead.")
    values = values[complete]
    distinct = len(np.unique(values, axis=0))
    if distinct < FEWEST_ROWS:
        raise TableError(
            f"{table.source} has {distinct} distinct complete rows in {_listed(names)}, and a density needs "
            f"at least {FEWEST_ROWS}. Add rows, or choose other --columns."
        )
    varies = np.ptp(values, axis=0) > 0
    if not varies.all():
        _warn(f"left out {_listed(list(compress(names, ~varies)))}: constant in the complete rows.")
    return list(compress(names, varies)), values[:, varies]


def split_rows(values: np.ndarray, share: float, most: int, rng: np.random.Generator) -> np.ndarray:
    """Marks `share` of the distinct rows, up to `most`, as held out. Copies of a row stay together."""
    groups = shuffled_groups(values, rng)
    return groups < min(max(round(share * (groups.max() + 1)), 5), most)


def shuffled_groups(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Numbers the distinct rows from 0, in random order."""
    groups = np.unique(values, axis=0, return_inverse=True)[1].ravel()
    return rng.permutation(groups.max() + 1)[groups]
