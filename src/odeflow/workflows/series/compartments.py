"""Where doses go and where samples come from: CMT, ADM, ROUTE and DVID, and the resets that empty them."""

import numpy as np
import pandas as pd

from odeflow.problem.errors import TableError
from odeflow.workflows.series.columns import MAX_KINDS, Columns
from odeflow.workflows.series.items import Items, says_something
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.names import fold, some

_DEFAULT = "1"  # NONMEM's compartment for a dose that names none


def read_routes(table: Table, columns: Columns, dosed: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Returns each row's index into the routes, and the routes. Only the `dosed` rows need one."""
    known = list(columns.conventions.routes)
    name = _route_column(table, columns) if dosed.any() else None
    if name is None:
        if len(known) > 1 and dosed.any():
            raise TableError(
                f"{table.source} does not say where its doses go, and the model knows {some(known)}. "
                "Add the training table's column CMT, ADM or ROUTE."
            )
        return np.broadcast_to(0, len(table)), known
    labels = _labels(table, name, np.flatnonzero(dosed))
    routes = (known or [_DEFAULT]) if columns.trained else sorted(set(labels))
    if len(routes) * len(columns.dose) > MAX_KINDS:
        raise TableError(f"{table.source} has over {MAX_KINDS} kinds of dose. Group those of {name!r}.")
    unnamed = routes.index(_DEFAULT) if _DEFAULT in routes else -1 if len(routes) > 1 else 0
    route = np.full(len(table), unnamed)
    route[labels.index] = pd.Index(routes).get_indexer(pd.Index(labels))
    table.refuse(
        name, dosed & (route < 0), f"is none of the model's routes, {some(routes)}. Give one of those."
    )
    return route, routes


def _route_column(table: Table, columns: Columns) -> str | None:
    # With `--names CMT` the column tells the variables apart, and still says where the doses go.
    if columns.names and fold(columns.names) in ("cmt", "adm") and columns.names in table:
        return columns.names
    # A model that saw no routes, or only numbered ones, cannot tell which of them "oral" is.
    worded = not columns.trained or not all(map(str.isdigit, columns.conventions.routes))
    return Items(table, columns).name("cmt", "adm", *["route"] * worded)


def _labels(table: Table, name: str, rows: np.ndarray) -> pd.Series:
    """The compartments that these rows name, by row. CMT 0 names none."""
    texts = table.text(name)
    rows = np.sort(rows[says_something(texts)[rows]])
    return pd.Series(np.asarray(texts)[rows], rows, dtype=str).str.casefold().str.removesuffix(".0")


def check_samples(table: Table, columns: Columns, sampled: np.ndarray) -> dict[str, str]:
    """Refuses samples of several kinds in one variable. Returns the CMT and DVID of the rows at `sampled`."""
    items = Items(table, columns)
    kinds: dict[str, str] = {}
    for item in ("cmt", "dvid") if items.has_dosing and not columns.names else ():
        name = items.name(item)
        if name is None:
            continue
        labels = _labels(table, name, sampled)
        kind = columns.conventions.compartments.get(item) or next(iter(labels), None)
        others = labels.index[labels != kind]
        if len(others):
            problem = f"marks another kind of sample than {kind}. Fit with --names {name} to model each."
            raise table.error(name, int(others[0]), problem)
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
