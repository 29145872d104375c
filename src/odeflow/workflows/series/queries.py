"""Works out which subjects and times a forecast is for."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from odeflow.core.errors import InputError, TableError
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.records import Columns, Records, read_doses, read_keys, some, warn
from odeflow.workflows.table_files import TableFormat
from odeflow.workflows.tables import Table

GRID = 50
MAX_SPANS = 100


def at_table(table: Table, records: Records, columns: Columns) -> tuple[Records, np.ndarray, np.ndarray]:
    """Returns the records with the table's new subjects and planned doses, then subjects and times.

    Repeated rows are forecast once, and the table's values are never read.
    """
    ids, times = read_keys(table, columns, np.ones(len(table), bool))
    unknown = list(ids.categories.difference(records.ids))
    if len(unknown) == len(ids.categories):
        raise TableError(
            f"no id in {table.source} is in the history: it has {some(unknown)}, and the history has "
            f"{some(records.ids)}. Spell them alike, or give a new subject a row with an empty value there."
        )
    subject = pd.Index(records.ids + unknown).get_indexer(ids.categories)[ids.codes]
    if unknown:
        warn(f"the history has no rows for {some(unknown)}, so they get the forecast of an average subject.")
        first = pd.Series(times).groupby(subject).min().loc[len(records.ids) :].to_numpy()
        records = replace(
            records,
            ids=records.ids + unknown,
            first=np.append(records.first, first),
            covariates=records.covariates.reindex(range(len(records.ids) + len(unknown))),
        )
    queries = pd.DataFrame({"subject": subject, "time": times, "amount": read_doses(table, columns)})
    planned = queries[queries.amount > 0]
    if len(planned):
        keys = ["subject", "time"]
        repeated = pd.MultiIndex.from_frame(planned[keys]).isin(pd.MultiIndex.from_frame(records.doses[keys]))
        doses = pd.concat([records.doses, planned[~repeated]]).sort_values(keys, ignore_index=True)
        first = records.first.copy()
        np.minimum.at(first, doses.subject.to_numpy(), doses.time.to_numpy())
        records = replace(records, doses=doses, first=first)
    queries = queries.drop_duplicates(["subject", "time"])
    return records, queries.subject.to_numpy(), queries.time.to_numpy()


def until_time(
    until: object, history: Table, records: Records, columns: Columns
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `GRID` even times for each subject, from its last observation on to `until`.

    If `until` is before every subject's first row, they run back to it instead.
    """
    is_iso = re.match(r"\d{4}-\d\d-\d\d", str(until))
    form = TableFormat(date_format=None if is_iso else history.form.date_format)
    try:
        (end,), dates = Table(pd.DataFrame({"until": [until]}), "", form).times("until")
    except TableError:
        end, dates = np.nan, False
    if np.isnan(end) or dates != columns.dates:
        kind = "a date such as 2024-01-31" if columns.dates else "a number such as 24.5"
        raise InputError(f"--until {until} cannot be used. Like this model's times, it must be {kind}.")
    start = records.first.copy()
    backward = bool((end < start).all())
    if not backward:
        np.maximum.at(start, records.observations.subject.to_numpy(), records.observations.time.to_numpy())
    subjects = np.flatnonzero(backward | (start < end))
    if not len(subjects):
        raise InputError(
            f"--until {until} is not past any subject's history. Give a later time, or use --at."
        )
    if done := [records.ids[k] for k in np.setdiff1d(np.arange(len(start)), subjects)]:
        warn(f"the history of {some(done)} already reaches --until {until}, so they get no forecast.")
    times = np.linspace(start[subjects], end, GRID + 1, axis=1)[:, 1:]
    return np.repeat(subjects, GRID), np.sort(times).ravel()


def check_reach(data: Dataset, subject: np.ndarray, time: np.ndarray) -> None:
    """Warns of times well outside what training covered, and refuses absurd ones."""
    clock = np.append((time - data.origins[subject]) / data.scaling.span, data.time)
    reach = float(np.max(np.abs(clock - data.scaling.horizon / 2)) / data.scaling.horizon) - 0.5
    length = data.scaling.horizon * data.scaling.span
    message = (
        f"some times lie {reach * length:.4g} outside the training records, which cover only {length:.4g}"
    )
    if reach > MAX_SPANS:
        raise InputError(f"{message}. Check their units and starting point.")
    if reach > 0.25:
        warn(f"{message}. Neither the forecast nor its band has been checked there.")
