"""Each row's time in the model's unit, from one column or from a date and a time of day."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from odeflow.problem.errors import InputError, TableError
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.tables import Table, read_table
from odeflow.workflows.tables.dates import from_days, looks_like_date
from odeflow.workflows.tables.durations import time_unit
from odeflow.workflows.tables.names import fold
from odeflow.workflows.tables.times import Times, read_times

_TIME_NAME = re.compile(r"time|clock|zeit|heure|hora")
_DAY_NAME = re.compile(r"(study[ _.]?)?day|dat[e123]")
_DATE_NAME = re.compile(r"(?<![a-z])date(?![a-z])")
_MOST_CANDIDATES = 50
_OVERNIGHT = 6  # hours: a clock that falls by this much has probably passed midnight


def read_row_times(table: Table, columns: Columns, ids: pd.Categorical) -> tuple[Times, list[str]]:
    """Returns the times, and the columns that they came from: a date finds its time of day by itself."""
    names = [name for name in columns.time if name in table] or list(columns.time)
    times = _read(table, names[0], columns)
    if len(names) == 2:
        return _combined(table, names, times, columns), names
    partner = _partner(table, columns, names[0], times, ids)
    if partner:
        pair = [names[0], partner]
        return _combined(table, pair, times, columns), pair if times.notation == "dates" else pair[::-1]
    if len(columns.time) == 2 and not np.nansum(times.values % 1):
        for name in columns.time:
            table.name(name)  # raises, since dates alone would all be taken for midnight
    elif is_time_of_day(times) and not _elapsed(table, columns):
        _check_midnight(table, columns, names[0], times, ids)
    return times, names


def in_model_unit(table: Table, name: str, times: Times, columns: Columns) -> np.ndarray:
    """Converts times that are of the training table's kind, and refuses others."""
    if (times.notation == "dates") != columns.dates:
        kind = "dates" if columns.dates else "numbers"
        table.refuse(name, ~np.isnan(times.values), f"cannot be used: this model's times are {kind}.")
    return in_unit_of_times(table, name, times, columns)


def in_unit_of_times(table: Table, name: str, times: Times, columns: Columns) -> np.ndarray:
    """Converts to the model's unit. If it has none, `1:30` is 1.5, and `90 min` could be anything."""
    unit = columns.conventions.time_unit or time_unit(table.form.time_unit)
    if unit is None and times.notation == "durations":
        problem = "has a unit, and the training table's times had none. Give theirs with --time-unit."
        table.refuse(name, ~np.isnan(times.values), problem)
    return times.to(unit)


def column_of_times(table: Table, name: str, columns: Columns) -> np.ndarray:
    """Reads a further column of times, such as the origin."""
    return in_model_unit(table, name, _read(table, name, columns), columns)


def one_time(flag: str, value: object, table: Table, columns: Columns, unit: str | None) -> float:
    """Reads a flag's time as if it stood in `table`, whose plain numbers are in `unit`."""
    form = replace(table.form, na=(), time_unit=None if columns.dates else unit or table.form.time_unit)
    try:
        (time,) = column_of_times(read_table(pd.DataFrame({"value": [value]}), form=form), "value", columns)
    except TableError:
        time = np.nan
    if np.isnan(time):
        kind = "a date such as 2024-01-31" if columns.dates else "a number such as 24.5"
        raise InputError(f"{flag} {value} cannot be used. Like the table's times, it must be {kind}.")
    return float(time)


def show_time(time: float, columns: Columns) -> str:
    """A time as a message quotes it."""
    if columns.dates and abs(time) < 1e5:
        return str(from_days(np.array([time]))[0].round("s")).removesuffix(" 00:00:00")
    return f"{time:.6g}" if abs(time) < 1e5 else f"{time:.12g}"


def _read(table: Table, name: str, columns: Columns) -> Times:
    may_be_dates = columns.dates or not columns.trained
    return read_times(table, name, columns.conventions.date_pattern, digits=may_be_dates)


def is_time_of_day(times: Times) -> bool:
    return times.notation == "clock" and not ((times.to("h") < 0) | (times.to("h") > 24)).any()


def _elapsed(table: Table, columns: Columns) -> bool:
    """Whether clock times are known to count from a start, not from midnight."""
    by_model = columns.trained and not (columns.dates or columns.conventions.times_of_day)
    return by_model or table.form.time_unit is not None


def _partner(table: Table, columns: Columns, name: str, times: Times, ids: pd.Categorical) -> str | None:
    """The date that goes with a time of day, or the reverse, if the rows would be confused without it."""
    unused = [other for other in columns.unused(table)[:_MOST_CANDIDATES] if other]
    if is_time_of_day(times) and not _elapsed(table, columns):
        found = [other for other in unused if _is_changing_date(table, other, columns, ids)]
    elif times.notation == "dates" and not np.nansum(times.values % 1):
        clocks = [other for other in unused if _TIME_NAME.search(fold(other))]
        found = [other for other in clocks if _is_changing_clock(table, other, [ids.codes, times.values])]
    else:
        return None
    if len(found) > 1:
        raise TableError(
            f"{table.source}: both {found[0]!r} and {found[1]!r} could go with {name!r}. Name the date and "
            "the time of day, as in --time DATE,TIME."
        )
    return next(iter(found), None)


def _changes(values: np.ndarray, groups: list[np.ndarray]) -> bool:
    return bool((pd.Series(values).groupby(groups).nunique() > 1).any())


def _is_changing_date(table: Table, name: str, columns: Columns, ids: pd.Categorical) -> bool:
    labels = table.text(name)
    counts_days = _DAY_NAME.fullmatch(fold(name))
    if not _changes(np.where(labels.isna(), np.nan, labels.codes), [ids.codes]):
        return False
    named = counts_days or _DATE_NAME.search(fold(name))
    if not (named or all(map(looks_like_date, labels.categories[:10]))):
        return False
    notation = _read(table, name, columns).notation
    if counts_days and notation in ("numbers", "durations"):
        raise TableError(
            f"{table.source}: {columns.time[0]!r} may be the time of day on each {name!r}. If so, fit with "
            f"--time {name},{columns.time[0]}. If it counts from the start, pass --time-unit h."
        )
    return notation == "dates"


def _is_changing_clock(table: Table, name: str, groups: list[np.ndarray]) -> bool:
    try:
        times = read_times(table, name)
    except TableError:
        return False
    return is_time_of_day(times) and _changes(times.values, groups)


def _combined(table: Table, names: list[str], day: Times, columns: Columns) -> Times:
    """Adds a time of day to a date, or to the number of a day. `day` is what `names[0]` holds."""
    clock = _read(table, names[1], columns)
    if day.notation == "clock" or clock.notation == "dates":
        day, clock = clock, day
        names = names[::-1]
    hours = clock.to("h")
    if clock.notation == "dates":
        table.refuse(names[1], ~np.isnan(hours), "is a date too. Give --time a date and a time of day.")
    table.refuse(names[1], (hours < 0) | (hours > 24), "is not a time of day. Write it as in 14:30.")
    lacking = np.isnan(hours) & ~np.isnan(day.values)
    table.refuse(names[1], lacking, "leaves the date without a time. Fill it in.")
    if day.notation == "dates":
        return day._replace(values=np.floor(day.values) + hours / 24)
    return Times(24 * day.to("days") + hours, "clock", "h")


def _check_midnight(table: Table, columns: Columns, name: str, times: Times, ids: pd.Categorical) -> None:
    """Sorting would put 02:00 before the 22:00 that it followed."""
    groups = [ids.codes]
    if columns.names and columns.names in table:
        groups.append(table.text(columns.names, keep_na=True).codes)
    steps = pd.Series(times.to("h")).groupby(groups).diff().to_numpy()
    falls = steps[steps < 0]
    # No clock shows 24:00, and small falls show that the rows are merely out of order.
    if np.nanmax(times.to("h")) == 24 or not len(falls) or (falls > -_OVERNIGHT).mean() >= 0.2:
        return
    problem = (
        "is earlier than the subject's row before it, as if midnight had passed. Add a column of dates; "
        "or, if the rows are just out of order, pass --time-unit h."
    )
    table.refuse(name, steps <= -_OVERNIGHT, problem)
