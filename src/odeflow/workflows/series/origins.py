"""Where each subject's clock starts: as the user states it, or as the training records suggest."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from odeflow.problem.errors import TableError
from odeflow.workflows.series.baselines import mean_curve
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.records import Records
from odeflow.workflows.series.rows import Rows
from odeflow.workflows.series.timing import column_of_times, one_time
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.names import some
from odeflow.workflows.tables.times import looks_like_time

FIRST = "first"
_MOST_VARIABLES = 5  # that are asked which clock they follow
_PLAIN = 3.5  # standard errors


def with_origin_column(table: Table, columns: Columns, origin: object) -> Columns:
    """Notes the column that `origin` names, if it names one. Any stated origin replaces the model's."""
    if origin is None:
        return columns
    text = origin if isinstance(origin, str) else "0"
    is_word = not re.match(r"[-+.\d]", text)
    is_column = is_word and (text in table or not (text == FIRST or looks_like_time(text)))
    return replace(columns, origin=text if is_column else None)


def stated_origins(origin: object, rows: Rows, columns: Columns, needed: np.ndarray) -> np.ndarray:
    """Each subject's origin: from a column, from the word "first", or from one time for all.

    In a column, the subjects that `needed` marks must have one.
    """
    table = rows.table
    if not columns.origin:
        if origin == FIRST:
            return rows.first
        return np.full(len(rows.ids), one_time("--origin", origin, table, columns, rows.written.unit))
    times = column_of_times(table, columns.origin, columns)
    origins = pd.Series(times).groupby(rows.owner).first().reindex(range(len(rows.ids))).to_numpy()
    differing = (rows.owner >= 0) & ~np.isnan(times) & (times != origins[rows.owner])
    problem = "is not the origin of the subject's earlier rows. Give each subject one."
    table.refuse(columns.origin, differing, problem)
    lacking = [rows.ids[k] for k in np.flatnonzero(needed & np.isnan(origins))]
    if lacking:
        raise TableError(f"{table.source} has no {columns.origin!r} for {some(lacking)}. Fill it in.")
    return origins


def own_clocks_fit(records: Records) -> bool:
    """Says whether each subject's clock should start at its own first row, where the user has not said.

    It should if the starts are spread more widely than the records are long, or if the values plainly follow
    the time since the start more closely than the table's own time.
    """
    first = records.first
    last = records.observations.groupby("subject").time.max()
    lengths = last.to_numpy() - first[last.index]
    if np.quantile(first, 0.9) - first.min() > np.median(lengths[lengths > 0]):
        return True
    if np.ptp(first) == 0 or len(last) < 3:
        return False
    common = _misfit(records.observations, np.full(len(first), first.min()))
    own = _misfit(records.observations, first)
    gain = (common - own).to_numpy()
    closer = own.sum() < 0.8 * common.sum()
    return bool(closer and gain.mean() > _PLAIN * gain.std(ddof=1) / np.sqrt(len(gain)))


def entry_matters(records: Records) -> bool:
    """Says whether the values depend on when a subject's own clock starts, as they do on an age or a season.

    If they do not, as with dates of enrolment, a later subject is no different for being later.
    """
    for frame in _commonest_variables(records.observations):
        levels = frame.groupby("subject").value.mean()
        entry = pd.Series(records.first[levels.index], levels.index).sort_values(kind="stable")
        ranks = levels[entry.index].rank()
        n = len(levels)
        if n < 5 or ranks.nunique() < 2 or entry.nunique() < 2:
            continue
        trend = np.corrcoef(ranks, entry.rank())[0, 1]
        likeness = np.corrcoef(ranks[1:], ranks[:-1])[0, 1] if ranks.nunique() > 2 else 0  # sees a hump too
        if abs(trend) > np.tanh(_PLAIN / np.sqrt(n - 3)) or likeness > _PLAIN / np.sqrt(n):
            return True
    return False


def _commonest_variables(observations: pd.DataFrame) -> list[pd.DataFrame]:
    commonest = observations.variable.value_counts().index[:_MOST_VARIABLES]
    return [observations[observations.variable == variable] for variable in commonest]


def _misfit(observations: pd.DataFrame, starts: np.ndarray) -> pd.Series:
    """Each subject's squared distance from the mean curve of ranks, apart from its own level."""
    parts = []
    for frame in _commonest_variables(observations):
        time = frame.time.to_numpy() - starts[frame.subject]
        ranks = frame.value.rank(pct=True)
        residuals = ranks - mean_curve(time, ranks.to_numpy(), frame.subject.nunique(), time)
        residuals -= residuals.groupby(frame.subject).transform("mean")
        parts.append((residuals**2).groupby(frame.subject).sum())
    return pd.concat(parts).groupby(level=0).sum()
