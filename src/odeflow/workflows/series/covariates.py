"""Covariates, which are fixed for each subject."""

import pandas as pd

from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.records import warn
from odeflow.workflows.series.rows import Rows
from odeflow.workflows.series.values import code_mask, numbers_named
from odeflow.workflows.tables.names import fold, some


def read_covariates(rows: Rows, columns: Columns, with_values: bool = True) -> pd.DataFrame:
    """Returns a row for each subject. Without values, a covariate among the `names` counts as missing."""
    table = rows.table
    found = {}
    for name in columns.covariates:
        if name in table and name in columns.text:
            values = pd.Series(table.text(name))
        elif name in table or with_values:
            values = numbers_named(table, columns, name)
        else:
            values = pd.Series([], dtype=float)
        if name not in columns.text:
            values = values[~code_mask(table, columns, name, values.to_numpy(), values.index.to_numpy())]
        found[name] = _earliest(rows, name, values.dropna(), text=name in columns.text)
    return pd.DataFrame(found, index=range(len(rows.ids)))


def _earliest(rows: Rows, name: str, values: pd.Series, text: bool) -> pd.Series:
    """Each subject's earliest value. `values` is indexed by the position of its rows."""
    where = values.index.to_numpy(int)
    frame = pd.DataFrame({"subject": rows.owner[where], "time": rows.time[where], "value": values.array})
    frame = frame[frame.subject >= 0].sort_values("time", kind="stable")
    frame = frame.drop_duplicates(["subject", "value"]).astype({"value": object})
    distinct = frame
    if text:
        distinct = frame.assign(value=frame.value.map(fold)).drop_duplicates(["subject", "value"])
    changing = distinct.subject[distinct.subject.duplicated()].unique()
    if len(changing):
        warn(
            f"the covariate {name!r} changes within {some([rows.ids[k] for k in changing])}; "
            "the earliest value is used. To follow its changes, make it a variable, or one of the --inputs."
        )
    earliest = frame.sort_values(["time", "value"]).drop_duplicates("subject").set_index("subject").value
    return earliest if text else earliest.astype(float)
