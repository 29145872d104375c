"""Tables with a row for each subject and the times across the columns."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from odeflow.core.errors import TableError
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.names import split_unit
from odeflow.workflows.tables.times import looks_like_time

_JOINT = r"[\s_.:@]*"


def lengthened(table: Table, columns: Columns) -> Table:
    """Returns a table with a row for each subject and time. One that has its time column is left as it is.

    The new columns take their names from `columns.time` and `columns.values`.
    """
    if any(name in table for name in [*columns.time, *columns.values]):
        return table
    headings = {name: _time_in(name, columns) for name in columns.unused(table)}
    cells = {found: name for name, found in headings.items() if found}
    times = list(dict.fromkeys(time for _, time in cells))
    if len(times) < (1 if columns.trained else 2):
        return table
    if len(cells) < sum(map(bool, headings.values())):
        twice = next(name for name, found in headings.items() if found and cells[found] != name)
        raise TableError(
            f"{table.source} has two columns for the time in {twice!r}. Give repeats a row each."
        )
    if columns.dose and columns.dose in table:
        raise TableError(
            f"{table.source} has its times across the columns, so {columns.dose!r} has no time. If it was "
            "given once, at the start, name it in --covariates. Otherwise give the table a row for each time."
        )
    _refuse_repeated_headings(table, columns)
    kept = table.frame.iloc[:, [k for k, name in enumerate(table.columns) if not headings.get(name)]]
    frame = kept.iloc[np.tile(np.arange(len(table)), len(times))].copy()
    frame[columns.time[0]] = pd.Categorical(times)[np.repeat(np.arange(len(times)), len(table))]
    empty = pd.Series(np.nan, table.frame.index)
    for value in columns.values:
        parts = [table.column(cells[value, time]) if (value, time) in cells else empty for time in times]
        frame[value] = np.concatenate([part.to_numpy() for part in parts])
    stated = {value: unit for (value, _), name in cells.items() if (unit := table.sheet.units.get(name))}
    sheet = replace(table.sheet, frame=frame, units=table.sheet.units | stated, lengthened=True)
    return Table(sheet, table.source, table.form, columns.all())


def _time_in(heading: str, columns: Columns) -> tuple[str, str] | None:
    """Returns the value and the time that a heading such as `0.5`, `Day 3`, `t12` or `conc_24h` stands for."""
    value, time = columns.values[0] if len(columns.values) == 1 else None, heading
    for name in sorted(columns.values, key=len, reverse=True):
        word = re.escape(name)
        if match := re.fullmatch(rf"{word}{_JOINT}(.+)|(.+?){_JOINT}{word}", heading, re.I):
            value, time = name, match[1] or match[2]
            break
    bare, unit = split_unit(time)
    # R puts an X before a name that starts with a digit.
    unlabelled = re.sub(rf"^({re.escape(columns.time[0])}|time|t|x)[\s_=]*\.?(?=-?\d)", "", time, flags=re.I)
    for spelling in (time, unlabelled, f"{bare} {unit}", bare):
        if value and looks_like_time(spelling):
            return value, spelling
    return None


def _refuse_repeated_headings(table: Table, columns: Columns) -> None:
    for name, count in pd.Series(table.columns).value_counts().items():
        if count > 1 and _time_in(str(name), columns):
            raise TableError(f"{table.source} has {count} columns named {name!r}. Give repeats a row each.")
