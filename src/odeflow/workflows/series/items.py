"""NONMEM's data items: columns whose names say what they mean, such as EVID, and its marks for comments."""

import re

import numpy as np
import pandas as pd

from odeflow.workflows.series.columns import Columns
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.names import by_spelling, short_names

_ZERO = r"[-+]?(0+[.,]?0*|[.,]0+)([eE][-+]?\d+)?"


class Items:
    """Finds the columns with a reserved name. One to which the user gave a role is not among them."""

    def __init__(self, table: Table, columns: Columns):
        self.table = table
        self._unused = columns.unused(table)
        self.found = {short: name for name in self._unused for short in short_names(name)}
        roles = {short for name in columns.all() for short in short_names(name)}
        self.is_nonmem = bool({"evid", "mdv"} & self.found.keys() or "dv" in roles)
        self.has_dosing = self.is_nonmem or bool(columns.dose)

    def name(self, *items: str) -> str | None:
        return next((self.found[item] for item in items if item in self.found), None)

    def others(self) -> list[str]:
        """The columns that have neither a role nor a meaning of their own in this table."""
        meant = {"evid", "mdv", "blq", "bql", "lloq", "loq"}
        if self.has_dosing:
            meant |= {"c", "cens", "cmt", "dvid", "adm", "addl", "ii", "rate", "dur", "tinf", "ss"}
            meant |= {"route", *(("interval", "tau") if self.name("addl", "ss") else ())}
        return [name for name in self._unused if not short_names(name) & meant]

    def numbers(self, *items: str) -> np.ndarray:
        """A column's numbers; NaN where it is empty or absent."""
        name = self.name(*items)
        return self.table.numbers(name) if name else np.broadcast_to(np.nan, len(self.table))


def without_comments(table: Table, columns: Columns) -> Table:
    """Leaves out the rows that a C marks, in a column of that name or before a numbered id."""
    items = Items(table, columns)
    first = table.columns[0]
    name = items.name("c")
    if name:
        marks = table.text(name)
        comment = matching(marks, r"[Cc].*" if name == first else "[Cc]")
        # A column C may also hold the treatments A, B and C.
        only_marks = (comment | matching(marks, "0") | marks.isna()).all()
        if not only_marks or (comment.all() and not items.has_dosing):
            return table
    elif items.is_nonmem and columns.id and first == table.name(columns.id[0]):
        marks = table.text(first, keep_na=True)
        comment = matching(marks, r"[Cc@] ?\d*|[Cc@;] .*")
        if comment.all() or not (comment | matching(marks, r"[\d.]+") | marks.isna()).all():
            return table
    else:
        return table
    table.leave_out(comment, "a comment, marked C")
    return table.rows(~comment)


def matching(texts: pd.Categorical, pattern: str) -> np.ndarray:
    return by_spelling(texts, lambda text: bool(re.fullmatch(pattern, text)), False)


def says_something(texts: pd.Categorical) -> np.ndarray:
    return ~(texts.isna() | is_zero(texts) | matching(texts, "(?i)-|no?|false"))


def is_zero(texts: pd.Categorical) -> np.ndarray:
    """Marks the zeros of a column, whatever else it holds."""
    return matching(texts, _ZERO)
