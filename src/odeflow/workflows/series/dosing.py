"""Schedules of doses: those that ADDL and II imply, and which fall at the time of a sample."""

from typing import Any

import numpy as np
import pandas as pd

from odeflow.problem.errors import TableError
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.items import Items
from odeflow.workflows.series.timing import in_unit_of_times
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.times import read_times, stated_unit

MAX_ADDITIONAL = 10_000
MAX_DOSES = 10_000_000


def implied_doses(table: Table, columns: Columns, written: pd.DataFrame) -> pd.DataFrame:
    """The repeats of the `written` doses. Both have the columns subject, time, amount and row."""
    items = Items(table, columns)
    name = items.name("addl")
    if name is None or written.empty:
        return written[:0]
    counts = np.nan_to_num(table.numbers(name))
    wrong = (counts < 0) | (counts > MAX_ADDITIONAL) | (counts != np.rint(counts))
    table.refuse(name, wrong, f"is not a whole number from 0 to {MAX_ADDITIONAL:,}. Correct it.")
    repeated = np.isin(np.arange(len(table)), written.row) & (counts > 0)
    if not repeated.any():
        return written[:0]
    counts = counts[written.row].astype(int)
    if counts.sum() > MAX_DOSES:
        raise TableError(f"{table.source} implies over {MAX_DOSES:,} doses. Keep fewer subjects.")
    implied = written.iloc[np.repeat(np.arange(len(written)), counts)]
    ordinal = np.arange(len(implied)) - np.repeat(np.cumsum(counts) - counts, counts) + 1
    time = implied.time + ordinal * _intervals(items, columns, repeated)[implied.row]
    # As in NONMEM, a sample at the time of an implied dose comes before it.
    return implied.assign(time=time, row=len(table))


def _intervals(items: Items, columns: Columns, repeated: np.ndarray) -> np.ndarray:
    """II in the model's unit of time. The `repeated` rows must have one."""
    table = items.table
    name = items.name("ii")
    if name is None:
        problem = "repeats the dose, but no column II says how often. Add one."
        raise table.error(items.found["addl"], int(repeated.argmax()), problem)
    times = read_times(table, name, digits=False)
    lacking = repeated & ~(times.values > 0)
    table.refuse(name, lacking, "must be above 0, since ADDL repeats the dose. Correct it.")
    if times.notation == "numbers" and stated_unit(table, name) is None:
        if len(columns.time) == 2:  # NONMEM counts in hours beside a date and a time of day
            times = times._replace(unit="h")
        elif not columns.dates:
            times = times._replace(unit=stated_unit(table, columns.time[0]) or times.unit)
        elif times.unit is None:
            problem = "may be in hours or in days. Pass --time-unit h or --time-unit days."
            table.refuse(name, repeated, problem)
    return in_unit_of_times(table, name, times, columns)


def coinciding(events: pd.DataFrame, doses: pd.DataFrame) -> pd.DataFrame:
    """For each of `events`, the total amount and the first row of its subject's doses at its time; else NaN.

    Times count as equal up to rounding, since ADDL's are sums.
    """
    if doses.empty or events.empty:
        return pd.DataFrame({"amount": np.nan, "row": np.nan}, index=range(len(events)))
    totals = doses.groupby(["subject", "time"], as_index=False).agg({"amount": "sum", "row": "min"})
    keys = {"subject": np.int64, "time": float}
    asked = events[list(keys)].astype(keys).reset_index(drop=True).sort_values("time")
    totals = totals.astype(keys).sort_values("time")
    tolerance: Any = 1e-13 * float(doses.time.abs().max())
    found = pd.merge_asof(asked, totals, on="time", by="subject", direction="nearest", tolerance=tolerance)
    return found.set_axis(asked.index).sort_index()[["amount", "row"]]
