"""Rows such as Mean, SD and Total, which spreadsheets hold among their records."""

import re

import numpy as np

from odeflow.workflows.tables.names import some
from odeflow.workflows.tables.table import Table

_TOTAL = re.compile(r"(grand |sub)?totals?|sum")
_CENTRE = re.compile(
    r"(arithmetic |geometric |geo ?|group |overall )?(mean|average)|avg|median|mittelwert|moyenne"
)
# Each of these may be a name, as SD is a state's, so it counts only beside a mean.
_SPREAD = re.compile(
    r"s\.?d|st\.? ?dev|std\.?( ?dev)?|standard (deviation|error)|s\.?e\.?m?|var(iance)?"
    r"|%? ?(cv|rsd) ?%?|min(imum)?|max(imum)?|range|n|count"
)


def without_summaries(table: Table, name: str, at_end: bool = False, lone_mean: bool = True) -> Table:
    """Leaves out the rows whose cell in the column `name` labels a statistic.

    Args:
        table: The table.
        name: A column of ids or times; or, with `at_end`, any column.
        at_end: Look only at the last rows, and only at labels that no other row has.
        lone_mean: Whether "average" is a statistic when no other is beside it.
    """
    if table.column(name).dtype.kind in "biufmM":
        return table
    labels = table.text(name, keep_na=True)
    kinds = np.array([*map(_kind, labels.categories.tolist()), None], object)
    total, centre, spread = ((kinds == pattern)[labels.codes] for pattern in (_TOTAL, _CENTRE, _SPREAD))
    labelled = total | centre | spread
    if not (total | centre).any() or (labelled | labels.isna()).all():
        return table
    run = np.cumsum(~labelled)  # neighbouring labelled rows share a number
    has_mean = np.isin(run, run[centre])
    has_other = np.isin(run, run[spread | total])
    summary = total | (labelled & has_mean & (has_other | lone_mean))
    if at_end:
        last = run == run[-1]
        summary &= last & ~np.isin(labels.codes, labels.codes[~last])
    found = some(list(dict.fromkeys(labels[summary])))
    reason = f"{found} in {table.name(name)!r} marks a summary, not a record"
    table.leave_out(summary, reason, surprising=True)
    return table.rows(~summary)


def _kind(label: str) -> re.Pattern[str] | None:
    if label[0].isdigit():
        return None
    word = re.sub(r" ?(\(.*|±.*|[:.]+)$", "", label[:60].casefold())
    return next((pattern for pattern in (_TOTAL, _CENTRE, _SPREAD) if pattern.fullmatch(word)), None)
