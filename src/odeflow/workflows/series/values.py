"""The measurements in a table's cells, whatever its layout: exact, censored, or mere placeholders."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from odeflow.problem.errors import InputError
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.items import Items, is_zero
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.codes import code_reason, find_codes
from odeflow.workflows.tables.names import by_spelling, fold
from odeflow.workflows.tables.numbers import ABOVE, BELOW

NAMELESS = -2
NOT_WANTED = -1
_YES = ("1", "1.0", "true", "t", "y", "yes", "blq", "bql")
_NO = ("0", "0.0", "false", "f", "n", "no", "-")
_FLAGS = dict.fromkeys(_NO, 0) | dict.fromkeys(_YES, BELOW) | {"-1": ABOVE}
_UNCLEAR = 2


def variable_of_rows(table: Table, names: str, wanted: Sequence[str]) -> np.ndarray:
    """Each row's index into `wanted`, by its entry in the column `names`."""
    entries = table.text(names, keep_na=True)
    index = {fold(name): k for k, name in enumerate(wanted)}
    return by_spelling(entries, lambda name: np.int16(index.get(fold(name), NOT_WANTED)), np.int16(NAMELESS))


def numbers_named(table: Table, columns: Columns, name: str) -> pd.Series:
    """A covariate's or an input's numbers, by row: those of its column, or of the rows that name it."""
    if name in table:
        return pd.Series(table.numbers(name))
    if not (columns.names and columns.names in table and columns.values[0] in table):
        return pd.Series([], dtype=float)
    own = variable_of_rows(table, columns.names, [name]) == 0
    return pd.Series(table.rows(own).numbers(columns.values[0]), np.flatnonzero(own))


def read_cells(table: Table, columns: Columns, measured: np.ndarray) -> pd.DataFrame:
    """Returns the row, variable, value and side of censoring of each cell that is not empty.

    Only the rows that `measured` marks are read. `BLQ` has the value NaN, and a row with no name `NAMELESS`.
    """
    variable = None
    if columns.names:
        variable = variable_of_rows(table, columns.names, columns.variables)
        measured = measured & (variable != NOT_WANTED)
    rows = np.flatnonzero(measured).astype(np.int32)
    read = table.rows(measured)
    flagged = _flagged(read, columns)
    parts = []
    for k, name in enumerate(columns.values):
        value, side = read.measurements(name)
        if flagged.any():
            # Such a row may hold its limit, or else a zero or the assay's raw reading.
            stated = _stated_limits(read, columns)
            value[(flagged == BELOW) & (side == 0) & ((value <= 0) | ~np.isnan(stated))] = np.nan
            side = np.where(side, side, flagged)
        filled = (~np.isnan(value) | (side != 0)) & ~read.continued(name)
        own = np.full(filled.sum(), k, np.int16) if variable is None else variable[rows[filled]]
        parts.append({"row": rows[filled], "variable": own, "value": value[filled], "censored": side[filled]})
    return pd.DataFrame({key: np.concatenate([part[key] for part in parts]) for key in parts[0]}, copy=False)


def _flagged(table: Table, columns: Columns) -> np.ndarray:
    """The side of censoring that a column CENS or BLQ gives each row."""
    items = Items(table, columns)
    side = np.zeros(len(table), np.int8)
    # In a table of survival times, CENS is about the subject.
    cens = items.name("cens") if items.has_dosing else None
    for name in filter(None, (cens, items.name("blq", "bql"))):
        meaning = by_spelling(table.text(name), lambda flag: _FLAGS.get(flag.casefold(), _UNCLEAR), 0)
        table.refuse(name, meaning == _UNCLEAR, "should be 1 for a value below the limit, or 0. Correct it.")
        if len(columns.values) > 1:
            problem = "does not say which value it censors. Write BLQ in that value's cell."
            table.refuse(name, meaning != 0, problem)
        side = np.where(meaning, meaning, side).astype(np.int8)
    return side


def without_placeholders(
    table: Table, columns: Columns, cells: pd.DataFrame, dosed: np.ndarray
) -> tuple[pd.DataFrame, dict[str, bool]]:
    """Drops the zeros that only fill the rows of doses. Also returns `Conventions.placeholders`."""
    rows = cells.row.to_numpy()
    variable = cells.variable.to_numpy()
    zero = cells.value.to_numpy() == 0
    dropped = variable == NAMELESS
    unexplained = rows[dropped & ~zero]
    if len(unexplained):
        problem = "leaves the row's value without a variable. Name it, or drop the row."
        raise table.error(columns.names or "", int(unexplained[0]), problem)
    placeholders = {}
    own = np.flatnonzero(dosed[rows] & ~dropped)
    dose_rows = table.rows(dosed)
    for k in np.unique(variable[own]):
        name = columns.variables[k]
        everywhere = bool(is_zero(dose_rows.text(columns.values[0] if columns.names else name)).all())
        placeholders[name] = columns.conventions.placeholders.get(name, everywhere)
        dropped[own[(variable[own] == k) & zero[own]]] = placeholders[name]
    return cells[~dropped] if dropped.any() else cells, placeholders


def code_mask(table: Table, columns: Columns, name: str, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Marks the values of a variable or covariate that are codes for "unknown", and notes their rows."""
    codes = find_codes(values, table.form.na, columns.conventions.ranges.get(name))
    for code in codes:
        table.leave_out(rows[values == code], code_reason(name, code), surprising=True)
    return np.isin(values, codes)


def without_codes(table: Table, columns: Columns, cells: pd.DataFrame) -> pd.DataFrame:
    coded = np.zeros(len(cells), bool)
    for name, index in _by_variable(columns, cells):
        exact = index[cells.censored.to_numpy()[index] == 0]
        values = cells.value.to_numpy()[exact]
        coded[exact] = code_mask(table, columns, name, values, cells.row.to_numpy()[exact])
    return cells[~coded] if coded.any() else cells


def with_limits(
    table: Table, columns: Columns, cells: pd.DataFrame
) -> tuple[pd.DataFrame, dict[str, list[float | None]]]:
    """Gives `BLQ` and `ALQ` a number. Also returns `Conventions.limits`.

    A limit that nobody states is the most extreme value that was measured, since the true one lies beyond it.
    """
    stated = _stated_limits(table, columns)
    limits = {}
    rows = cells.row.to_numpy()
    side = cells.censored.to_numpy()
    values = cells.value.to_numpy(copy=True)
    for name, index in _by_variable(columns, cells):
        own = stated[rows[index]]
        limits[name] = _limits(values[index], side[index], own, columns.conventions.limits.get(name))
        low, high = (np.nan if limit is None else limit for limit in limits[name])
        wordy = np.isnan(values[index])
        lower = np.where(np.isnan(own[wordy]), low, own[wordy])
        values[index[wordy]] = np.where(side[index[wordy]] == BELOW, lower, high)
        lacking = index[np.isnan(values[index])]
        if len(lacking):
            column = columns.values[0] if columns.names else name
            raise table.error(column, int(rows[lacking[0]]), "has no limit to go by. Give it, as in <0.5.")
    return cells.assign(value=values), limits


def _by_variable(columns: Columns, cells: pd.DataFrame) -> list[tuple[str, np.ndarray]]:
    groups: dict[Any, Any] = cells.groupby("variable").indices
    return [(columns.variables[k], index) for k, index in groups.items()]


def _limits(
    values: np.ndarray, side: np.ndarray, stated: np.ndarray, known: list[float | None] | None
) -> list[float | None]:
    """One variable's lower and upper limit: the widest that is written, or else the extremes."""
    below = pd.Series(np.append(values[side == BELOW], stated[~np.isnan(stated)]))
    above = pd.Series(values[side == ABOVE])
    exact = pd.Series(values[side == 0])
    known_low, known_high = known or (None, None)
    low = below.max() if below.count() else pd.Series([known_low, exact[exact > 0].min()], dtype=float).min()
    high = above.min() if above.count() else pd.Series([known_high, exact.max()], dtype=float).max()
    return [None if np.isnan(limit) else float(limit) for limit in (low, high)]


def _stated_limits(table: Table, columns: Columns) -> np.ndarray:
    """Each row's lower limit, from --lloq or from a column of that name; NaN where there is none."""
    lloq = table.form.lloq
    if lloq is None:
        names = ("lloq", "loq") if len(columns.values) == 1 else ()
        return Items(table, columns).numbers(*names)
    number = pd.to_numeric(str(lloq).replace(",", "."), errors="coerce")
    is_number = np.isfinite(number)
    if len(columns.variables if is_number else columns.values) > 1:
        raise InputError(
            f"--lloq {lloq} cannot suit every variable. Write each limit in its cell, as in <0.5."
        )
    return np.full(len(table), float(number)) if is_number else table.numbers(str(lloq))
