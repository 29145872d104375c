"""A table's observations, doses and covariates, sorted into one form whatever the table's layout."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from odeflow.core.errors import InputError, OdeflowWarning, TableError
from odeflow.workflows.cells import fold
from odeflow.workflows.tables import Table

MAX_VARIABLES = 500


@dataclass(frozen=True)
class Columns:
    """Which column holds what. Fitting fills in the last four.

    Attributes:
        variables: What is modelled: the `values` columns, or entries of the `names` column.
        ignored: The other entries of the `names` column.
        text: The covariates that are text.
        dates: Whether times are dates.
    """

    id: str
    time: str
    values: Sequence[str]
    names: str | None = None
    covariates: Sequence[str] = ()
    dose: str | None = None
    variables: Sequence[str] = ()
    ignored: Sequence[str] = ()
    text: Sequence[str] = ()
    dates: bool = False

    def required(self) -> list[str]:
        """The columns that a table must have. With `names`, a covariate may be one of the names instead."""
        others = [self.names, self.dose, *([] if self.names else self.covariates)]
        return [self.id, self.time, *self.values, *(name for name in others if name)]


@dataclass(frozen=True, eq=False)
class Records:
    """Sorted records in the table's own units. `subject` indexes `ids`, and `variable` the variables.

    Attributes:
        ids: Each subject's id, as it was spelled.
        observations: The columns subject, time, variable and value.
        doses: The columns subject, time and amount.
        covariates: A row for each subject.
        first: The time of each subject's first row.
    """

    ids: list[str]
    observations: pd.DataFrame
    doses: pd.DataFrame
    covariates: pd.DataFrame
    first: np.ndarray


def warn(message: str) -> None:
    warnings.warn(message, OdeflowWarning, stacklevel=3)


def some(names: Sequence[object]) -> str:
    """Lists the first few names, for a message."""
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def resolve(table: Table, columns: Columns) -> Columns:
    """Completes the user's choice of columns from the training table."""
    roles = [fold(name) for name in (columns.id, columns.time, *columns.values, *columns.covariates)]
    roles += [fold(name) for name in (columns.names, columns.dose) if name]
    if twice := [name for name in roles if roles.count(name) > 1]:
        raise InputError(f"the column {twice[0]!r} is named twice. Give each column one role.")
    if not columns.values or (columns.names and len(columns.values) > 1):
        raise InputError("--values needs at least one column, and with --names exactly one.")
    if columns.variables and not columns.names:
        raise InputError("--variables chooses among the entries of --names. Without --names, use --values.")
    text = [name for name in columns.covariates if name in table and not table.is_numeric(name)]
    columns = replace(columns, text=text, dates=table.times(columns.time)[1])
    if not columns.names:
        return replace(columns, variables=list(columns.values))
    # "Na" is sodium here, not a missing value.
    spelled = table.text(columns.names, keep_na=True).value_counts().sort_values(kind="stable")
    found = {fold(name): str(name) for name in spelled.index}  # the commonest spelling wins
    for name in (*columns.variables, *(c for c in columns.covariates if c not in table)):
        if fold(name) not in found:
            raise TableError(
                f"{table.source} has no column or variable {name!r}. Its variables are "
                f"{some(sorted(found.values()))}. Check the spelling."
            )
    chosen = {*map(fold, columns.variables or found)} - {*map(fold, [*columns.covariates, columns.id])}
    if not 0 < len(chosen) <= MAX_VARIABLES:
        raise TableError(
            f"the column {columns.names!r} names {len(chosen)} variables, and a model takes 1 to "
            f"{MAX_VARIABLES}. Check --names, or choose some with --variables."
        )
    ignored = [found[name] for name in sorted(found.keys() - chosen)]
    return replace(columns, variables=[found[name] for name in sorted(chosen)], ignored=ignored)


def read_keys(table: Table, columns: Columns, needed: np.ndarray) -> tuple[pd.Categorical, np.ndarray]:
    """Returns each row's id and time. The `needed` rows must have both."""
    ids = table.text(columns.id, keep_na=True)
    times, dates = table.times(columns.time)
    for name, absent in ((columns.id, ids.isna()), (columns.time, np.isnan(times))):
        if (absent & needed).any():
            position = int((absent & needed).argmax())
            raise table.error(name, position, "is missing, and the row needs it. Fill it in or drop the row.")
    if dates != columns.dates and not np.isnan(times).all():
        kind = "dates" if columns.dates else "numbers"
        raise table.error(
            columns.time, int(np.isnan(times).argmin()), f"cannot be used: this model's times are {kind}."
        )
    return ids, times


def read_doses(table: Table, columns: Columns) -> np.ndarray:
    """Returns each row's dose, 0 where there is none."""
    if not (columns.dose and columns.dose in table):
        return np.zeros(len(table))
    amounts = np.nan_to_num(table.numbers(columns.dose))
    if (amounts < 0).any():
        raise table.error(columns.dose, int((amounts < 0).argmax()), "is a negative dose. Correct it.")
    return amounts


def read_records(table: Table, columns: Columns) -> Records:
    """Reads a table's records. The order of its rows, and its layout, leave no trace in them."""
    amounts = read_doses(table, columns)
    rows, variable, value = _cells(table, columns, columns.variables)
    # Pharmacometric tables fill the value of a dose's row with a 0 that is not a measurement.
    real = (value != 0) | (amounts[rows] == 0)
    rows, variable, value = rows[real], variable[real], value[real]
    needed = amounts > 0
    needed[rows] = True
    ids, times = read_keys(table, columns, needed)
    ids[np.isnan(times)] = np.nan
    ids = ids.remove_unused_categories()
    subject = ids.codes.astype(np.int32)
    order = np.lexsort((value, variable, times[rows], subject[rows]))
    rows = rows[order]
    observations = pd.DataFrame(
        {"subject": subject[rows], "time": times[rows], "variable": variable[order], "value": value[order]},
        copy=False,
    )
    doses = pd.DataFrame({"subject": subject, "time": times, "amount": amounts}, copy=False)[amounts > 0]
    first = pd.Series(times).groupby(subject).min().drop(-1, errors="ignore").to_numpy()
    covariates = pd.DataFrame(
        {name: _covariate(table, columns, name, ids, times) for name in columns.covariates},
        index=range(len(first)),
    )
    doses = doses.sort_values(["subject", "time", "amount"], ignore_index=True)
    return Records(list(ids.categories), observations, doses, covariates, first)


def _cells(
    table: Table, columns: Columns, wanted: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the row, the index into `wanted`, and the number of every cell of theirs that has one."""
    if columns.names is None:
        numbers = np.stack([table.numbers(name) for name in wanted], axis=1)
        rows, variable = np.nonzero(~np.isnan(numbers))
        return rows, variable.astype(np.int16), numbers[rows, variable]
    names = table.text(columns.names, keep_na=True)
    index = {fold(name): k for k, name in enumerate(wanted)}
    variable = np.array([*(index.get(fold(n), -1) for n in names.categories), -2], np.int16)[names.codes]
    rows = np.flatnonzero(variable != -1)
    numbers = table.rows(variable != -1).numbers(columns.values[0])
    rows, numbers = rows[~np.isnan(numbers)], numbers[~np.isnan(numbers)]
    nameless = variable[rows] == -2
    if (unexplained := nameless & (numbers != 0)).any():
        problem = "leaves the row's value without a variable. Name it, or drop the row."
        raise table.error(columns.names, int(rows[unexplained][0]), problem)
    return rows[~nameless], variable[rows[~nameless]], numbers[~nameless]


def _covariate(
    table: Table, columns: Columns, name: str, ids: pd.Categorical, times: np.ndarray
) -> pd.Series:
    """Returns each subject's earliest value of a covariate."""
    if columns.names and name not in table:
        rows, _, numbers = _cells(table, columns, [name])
        values = pd.Series(numbers)
    else:
        text = name in columns.text
        values = pd.Series(table.text(name).map(fold, na_action="ignore") if text else table.numbers(name))
        rows = np.arange(len(table))
    frame = pd.DataFrame({"subject": ids.codes[rows], "time": times[rows], "value": values})
    frame = frame[frame.subject >= 0].dropna().sort_values("time", kind="stable")
    frame = frame.drop_duplicates(["subject", "value"]).astype({"value": object})
    changing = frame.subject[frame.subject.duplicated()].unique()
    if len(changing):
        warn(
            f"the covariate {name!r} changes within {some(list(ids.categories[changing]))}; "
            "the earliest value is used. To model its changes, make it a variable."
        )
    earliest = frame.sort_values(["time", "value"]).drop_duplicates("subject").set_index("subject").value
    return earliest if name in columns.text else earliest.astype(float)
