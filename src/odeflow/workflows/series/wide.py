"""Tables with a row for each subject and the times across the columns."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from odeflow.problem.errors import TableError
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.names import split_unit
from odeflow.workflows.tables.times import looks_like_time

_MEANT_AS_TIME = re.compile(r"(?i)(^|_)(baseline|bl|pre[- ]?(dose)?|post|initial|final)$|^#|(^|\s)\d")
_JOINT = r"[\s_.:@]*"


def lengthened(table: Table, columns: Columns) -> Table:
    """Returns a table with a row for each subject and time. One that has its time column is left as it is.

    The new columns take their names from `columns.time` and `columns.values`.
    """
    if any(name in table for name in [*columns.time, *columns.values]):
        return table
    cells = _cells_by_slot(table, columns)
    slots = list(dict.fromkeys(slot for _, slot in cells))
    if len({time for time, _ in slots}) < (1 if columns.trained else 2):
        return table
    timeless = [name for name in [*columns.dose, *columns.inputs] if name in table]
    if timeless:
        raise TableError(
            f"{table.source} has its times across the columns, so {timeless[0]!r} has no time. If it was "
            "set once, at the start, name it in --covariates. Otherwise give the table a row for each time."
        )
    _check_no_time_is_missed(table, columns, sorted(cells.values()))
    others = np.setdiff1d(np.arange(len(table.columns)), list(cells.values()))
    frame = table.frame.iloc[:, others].iloc[np.tile(np.arange(len(table)), len(slots))].copy()
    frame[columns.time[0]] = pd.Categorical([time for time, _ in slots]).repeat(len(table))
    empty = np.full(len(table), np.nan)
    for value in columns.values:
        positions = [cells.get((value, slot)) for slot in slots]
        frame[value] = np.concatenate([empty if k is None else table.frame.iloc[:, k] for k in positions])
    units = table.sheet.units
    stated = {value: units[table.columns[k]] for (value, _), k in cells.items() if table.columns[k] in units}
    sheet = replace(table.sheet, frame=frame, units=units | stated, lengthened=True)
    return Table(sheet, table.source, table.form, columns.all())


def _cells_by_slot(table: Table, columns: Columns) -> dict[tuple[str, tuple[str, int]], int]:
    """The position of each value's column at each slot: a time, and which replicate at that time."""
    taken = columns.taken(table)
    cells = {}
    replicates = Counter[tuple[str, str]]()
    for position, heading in enumerate(table.columns):
        found = None if heading in taken else _time_in(heading, columns)
        if found:
            value, time = found
            cells[value, (time, replicates[found])] = position
            replicates[found] += 1
    return cells


def _check_no_time_is_missed(table: Table, columns: Columns, timed: list[int]) -> None:
    """Refuses a column of numbers beside the timed ones, if its heading is a time in words or misspelt."""
    taken = columns.taken(table)
    beside = {k + step for k in timed for step in (-1, 1)} - set(timed)
    for heading in (table.columns[k] for k in sorted(beside) if 0 <= k < len(table.columns)):
        if heading in taken or table.columns.count(heading) > 1:
            continue
        if (not table.spell(heading) or _MEANT_AS_TIME.search(heading)) and table.is_numeric(heading):
            raise TableError(
                f"{table.source} has its times across the columns, and the heading {heading!r} is not a "
                "time. Write its time there, such as 0, or remove the column."
            )


def _time_in(heading: str, columns: Columns) -> tuple[str, str] | None:
    """The value and the time that a heading such as `0.5`, `Day 3`, `t12` or `conc_24h` stands for."""
    value = columns.values[0] if len(columns.values) == 1 else None
    time = heading
    for name in sorted(columns.values, key=len, reverse=True):
        word = re.escape(name)
        match = re.fullmatch(rf"{word}{_JOINT}(.+)|(.+?){_JOINT}{word}", heading, re.I)
        if match:
            value = name
            time = match[1] or match[2]
            break
    bare, unit = split_unit(time)
    # R puts an X before a name that starts with a digit.
    unlabelled = re.sub(rf"^({re.escape(columns.time[0])}|time|t|x)[\s_=]*\.?(?=-?\d)", "", time, flags=re.I)
    for spelling in (time, unlabelled, f"{bare} {unit}", bare):
        if value and looks_like_time(spelling):
            return value, spelling
    return None
