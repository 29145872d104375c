"""Inputs: columns that act on the system and are known in advance. Each value lasts until the next."""

from dataclasses import replace

import numpy as np
import pandas as pd

from odeflow.problem.errors import TableError
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.records import Records
from odeflow.workflows.series.rows import Rows
from odeflow.workflows.series.timing import show_time
from odeflow.workflows.series.values import code_mask, numbers_named

_KEYS = ["subject", "input", "time"]


def read_inputs(rows: Rows, columns: Columns) -> tuple[pd.DataFrame, np.ndarray]:
    """Returns the inputs as `Records` has them, and a mask of the rows that hold any.

    Of two values at one time the later row's counts, since that is how a step is written.
    """
    table = rows.table
    parts = [pd.DataFrame({"row": 0, "input": 0, "value": np.zeros(0)})]
    for k, name in enumerate(columns.inputs):
        given = numbers_named(table, columns, name).dropna()
        given = given[~code_mask(table, columns, name, given.to_numpy(), given.index.to_numpy())]
        parts.append(pd.DataFrame({"row": given.index.to_numpy(int), "input": k, "value": given.to_numpy()}))
    cells = pd.concat(parts)
    filled = np.bincount(cells.row, minlength=len(table)) > 0
    rows.require_keys(columns, filled)
    cells = cells.assign(subject=rows.subject[cells.row], time=rows.time[cells.row])
    return _in_order(cells.drop_duplicates(_KEYS, keep="last")), filled


def _in_order(inputs: pd.DataFrame) -> pd.DataFrame:
    return inputs.sort_values(_KEYS, ignore_index=True)[[*_KEYS, "value"]]


def with_planned_inputs(records: Records, planned: pd.DataFrame, source: str, columns: Columns) -> Records:
    """Adds the inputs of an `--at` table. If it and the history disagree on one, neither is believed."""
    both = planned.merge(records.inputs, on=_KEYS, suffixes=("", "_before"))
    clashes = both[~np.isclose(both.value, both.value_before, rtol=1e-4)]
    if len(clashes):
        subject, k, time, value, before = clashes.iloc[0]
        raise TableError(
            f"{source} gives {records.ids[int(subject)]!r} a {columns.inputs[int(k)]!r} of {value:g} at "
            f"{show_time(time, columns)}, where the history gives {before:g}. Correct one of them."
        )
    return replace(records, inputs=_in_order(pd.concat([records.inputs, planned]).drop_duplicates(_KEYS)))


def require_inputs(records: Records, columns: Columns, source: str) -> None:
    """Raises unless each subject with a measurement has a value of every input."""
    measured = records.observations.subject.unique()
    for k, name in enumerate(columns.inputs):
        lacking = np.setdiff1d(measured, records.inputs.subject[records.inputs.input == k])
        if len(lacking):
            raise TableError(
                f"{source} has no value of the input {name!r} for {records.named(lacking)}. Add one."
            )


def require_future(history: Records, planned: pd.DataFrame, asked: pd.DataFrame, columns: Columns) -> None:
    """Raises if a subject is `asked` for beyond the history's inputs, and none are `planned` for it."""
    last_asked = asked.groupby("subject").time.max()
    for k, name in enumerate(columns.inputs):
        last_known = history.inputs[history.inputs.input == k].groupby("subject").time.max()
        unplanned = last_asked.drop(planned.subject[planned.input == k].unique(), errors="ignore")
        beyond = unplanned[~(unplanned <= last_known.reindex(unplanned.index))]
        if len(beyond):
            raise TableError(
                f"the input {name!r} of {history.named(beyond.index)} is not known up to "
                f"{show_time(beyond.iloc[0], columns)}. Give its future values in the --at table, "
                "or in later rows of the history."
            )
