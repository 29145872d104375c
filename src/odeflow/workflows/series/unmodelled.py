"""What a dosing table can say and the model cannot do: infusions, steady states, several routes and resets.

Each is refused by name, since a forecast that ignored it would be wrong.
"""

import numpy as np
import pandas as pd

from odeflow.problem.errors import TableError
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.items import Items, is_zero, matching
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.names import fold

_INFUSION = "makes the dose an infusion, which the model does not have. Write it as several small doses."
_STEADY = "asks for a steady state, which the model does not have. Write the earlier doses with ADDL and II."
_ROUTE = "sends a dose elsewhere than compartment {}, and the model has one kind of dose. Keep one route."
_PROBLEMS = {"rate": _INFUSION, "dur": _INFUSION, "tinf": _INFUSION, "ss": _STEADY}


def check_doses(items: Items, columns: Columns, dosed: np.ndarray) -> str | None:
    """Refuses all but plain doses into one compartment, and returns that if the table names it."""
    table = items.table
    errors = []
    for item, problem in _PROBLEMS.items():
        name = items.name(item)
        if name:
            # In other tables than NONMEM's, a rate or an SS away from the doses is something else.
            used = _says_something(table.text(name)) & (dosed | items.is_nonmem)
            errors += [table.error(name, int(used.argmax()), problem)] if used.any() else []
    compartment = None
    # With `--names CMT` the column tells the variables apart, and still says where the doses go.
    is_names = columns.names and fold(columns.names) in ("cmt", "adm") and columns.names in table
    name = columns.names if is_names else items.name("cmt", "adm")
    if name:
        # A model that never saw a CMT knows only the first compartment, which is NONMEM's default.
        known = columns.conventions.compartments.get("dose", "1" if columns.trained else None)
        compartment, other = _one_compartment(table, name, np.flatnonzero(dosed), known)
        if other is not None:
            errors.append(table.error(name, other, _ROUTE.format(compartment)))
    if errors:
        raise TableError(" ".join([*map(str, errors), "If such a column means something else, rename it."]))
    return compartment


def check_samples(table: Table, columns: Columns, sampled: np.ndarray) -> dict[str, str]:
    """Refuses samples of several kinds in one variable. Returns the CMT and DVID of the rows at `sampled`."""
    items = Items(table, columns)
    kinds: dict[str, str] = {}
    for item in ("cmt", "dvid") if items.has_dosing and not columns.names else ():
        name = items.name(item)
        if name:
            kind, other = _one_compartment(table, name, sampled, columns.conventions.compartments.get(item))
            if other is not None:
                problem = f"marks another kind of sample than {kind}. Fit with --names {name} to model each."
                raise table.error(name, other, problem)
            kinds |= {item: kind} if kind else {}
    return kinds


def check_resets(table: Table, columns: Columns, subject: np.ndarray, time: np.ndarray) -> None:
    """A reset is harmless on a subject's first row, where there is nothing to undo, and refused elsewhere."""
    items = Items(table, columns)
    resets = items.numbers("evid") >= 3
    if not resets.any():
        return
    rows = pd.DataFrame({"subject": subject, "time": time})
    first = ~rows.subject.duplicated() & (rows.time <= rows.groupby("subject").time.transform("min"))
    problem = (
        "resets the subject, which the model cannot do. Number the occasions in a column, and fit each "
        f"as a series with --id {','.join([*columns.id, 'OCC'])}."
    )
    table.refuse(items.found["evid"], resets & ~first.to_numpy(), problem)


def _says_something(texts: pd.Categorical) -> np.ndarray:
    return ~(texts.isna() | is_zero(texts) | matching(texts, "(?i)-|no?|false"))


def _one_compartment(
    table: Table, name: str, rows: np.ndarray, known: str | None
) -> tuple[str | None, int | None]:
    """Returns the compartment of these rows, and the first row with another. CMT 0 means the usual one."""
    texts = table.text(name)
    rows = np.sort(rows[_says_something(texts)[rows]])
    if not len(rows):
        return known, None
    labels = pd.Series(np.asarray(texts)[rows], rows).str.casefold().str.removesuffix(".0")
    usual = known or labels.iloc[0]
    others = labels.index[labels != usual]
    return usual, int(others[0]) if len(others) else None
