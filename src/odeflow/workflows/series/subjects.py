"""Which series each row belongs to."""

import re
from collections import defaultdict

import numpy as np
import pandas as pd

from odeflow.problem.errors import TableError
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.names import fold

ONLY_SERIES = "series"
_OCCASION = re.compile(r"occ(asion)?|period")
_SUBJECT = re.compile(
    r"(u?subj(ect)?|patient|participant|animal|individual|mouse|rat|plot|site|series|)[ _.]?(id)?"
)
_MOST_CANDIDATES = 50


def read_ids(table: Table, columns: Columns) -> pd.Categorical:
    """Returns each row's id, with sorted categories. An id of several columns reads "P0/2"."""
    if not columns.id:
        return pd.Categorical(np.array([ONLY_SERIES], object))[np.zeros(len(table), np.int8)]
    parts = [table.text(name, keep_na=True) for name in columns.id]
    if any(part.isna().any() for part in parts):
        parts = _filled_down(parts)
    ids = _joined(table, parts)
    spelled = one_spelling(list(ids.categories), table.source, table.form.id_case)
    return ids if spelled == list(ids.categories) else pd.Categorical([*spelled, None])[ids.codes]


def one_spelling(ids: list[str], source: str, id_case: str | None) -> list[str]:
    """Gives ids that differ only in case the first one's spelling, or refuses if that is not settled."""
    if id_case == "keep":
        return ids
    spellings = defaultdict[str, list[str]](list)
    for name in dict.fromkeys(ids):
        spellings[fold(name)].append(name)
    clashes = [" and ".join(map(repr, names[:3])) for names in spellings.values() if len(names) > 1]
    if clashes and id_case is None:
        raise TableError(
            f"{source} has ids that differ only in case or spacing: {'; '.join(clashes[:3])}. Pass "
            "--id-case merge if those name one subject, or --id-case keep if they do not."
        )
    return [spellings[fold(name)][0] for name in ids]


def _filled_down(parts: list[pd.Categorical]) -> list[pd.Categorical]:
    """Continues ids into the empty cells below them, where the table looks like merged cells saved as text.

    Each id is then written once, and most have a gap below them. Any other gap is a slip.
    """
    written = ~parts[-1].isna()
    filled = [pd.Series(part).ffill() for part in parts]
    once = not pd.concat(filled, axis=1)[written].duplicated().any()
    if once and 2 * (written[:-1] & ~written[1:]).sum() > written.sum():
        return [pd.Categorical(column) for column in filled]
    return [*_filled_down(parts[:-1]), parts[-1]] if len(parts) > 1 else parts


def _joined(table: Table, parts: list[pd.Categorical]) -> pd.Categorical:
    if len(parts) == 1:
        return parts[0]
    codes, keys = pd.MultiIndex.from_arrays([part.codes for part in parts]).factorize()
    labels = [
        None if -1 in key else "/".join(part.categories[k] for part, k in zip(parts, key, strict=True))
        for key in keys
    ]
    repeated = pd.Series(labels).dropna().loc[lambda names: names.duplicated()]
    if repeated.size:
        raise TableError(f"{table.source}: two series both get the id {repeated.iloc[0]!r}. Remove its '/'.")
    return pd.Categorical(labels)[codes]


def dividing_column(table: Table, columns: Columns, cells: pd.DataFrame) -> str | None:
    """Looks for an unused column that splits one id's values into series that run side by side.

    Args:
        table: The table.
        columns: Its roles.
        cells: The subject, time, variable and row of each value.

    Returns:
        A column that may mark either replicates or series. One that surely marks series raises.
    """
    unused = columns.unused(table)[:_MOST_CANDIDATES]
    keys = ["subject", "variable", "time"]
    repeats = bool(unused) and cells.duplicated(keys, keep=False).mean() > 0.5
    doubtful = None
    for name in unused:
        names_subject = name and not columns.id and _SUBJECT.fullmatch(fold(name))
        named = names_subject or _OCCASION.fullmatch(fold(name))
        if not (named or repeats):
            continue
        parts = cells.assign(part=table.text(name, keep_na=True).codes[cells.row])
        if not _side_by_side(parts) or (not named and parts.duplicated([*keys, "part"]).any()):
            continue
        if named or not columns.id:
            who = f"one {columns.id[0]!r}" if columns.id else "what would be a single series"
            raise TableError(
                f"{table.source}: the column {name!r} splits {who} into series that overlap in time. Fit "
                f"with --id {','.join([*columns.id, name])}, or remove that column if its rows are repeats."
            )
        doubtful = doubtful or name
    return doubtful


def _side_by_side(cells: pd.DataFrame) -> bool:
    """Whether the parts are series, not labels of single rows, and some of one subject overlap in time."""
    spans = cells.groupby(["subject", "part"]).time.agg(["min", "max", "size"])
    series = spans[spans["max"] > spans["min"]].sort_values("min")
    reached = series.groupby("subject")["max"].cummax().groupby("subject").shift()
    return bool(2 * series["size"].sum() > len(cells) and (series["min"] < reached).any())
