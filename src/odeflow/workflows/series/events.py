"""Which rows are doses and which are measurements, by the dose column and NONMEM's EVID and MDV."""

from dataclasses import replace

import numpy as np

from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.items import Items, is_zero
from odeflow.workflows.tables import Table

_DOSE_NAMES = ("amt", "amount", "dose")


def with_dose(table: Table, columns: Columns) -> Columns:
    """In a NONMEM table the doses are in AMT, whether or not the user says so."""
    items = Items(table, columns)
    name = items.name("amt")
    if columns.dose or not (name and items.is_nonmem and table.is_numeric(name)):
        return columns
    return replace(columns, dose=[name]) if (table.numbers(name) > 0).any() else columns


def read_events(table: Table, columns: Columns) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the `amounts` and `unmeasured` of `Rows`."""
    items = Items(table, columns)
    evid = items.numbers("evid")
    name = items.name("evid")
    if name:
        table.refuse(name, ~np.isin(np.nan_to_num(evid), range(5)), "is not an EVID from 0 to 4. Correct it.")
    marked = (evid == 1) | (evid == 4)
    amounts = np.zeros((len(table), len(columns.dose)))
    present = [k for k, name in enumerate(columns.dose) if name in table]
    for k in present:
        amounts[:, k] = _amounts(table, columns.dose[k], marked, unmarked=~marked & ~np.isnan(evid))
    if present:
        empty = np.all([np.isnan(table.numbers(columns.dose[k])) for k in present], axis=0)
        table.refuse(
            columns.dose[present[0]], marked & empty, "gives no amount, though EVID marks a dose. Fill it in."
        )
    else:
        _check_no_dose_is_lost(items, columns, marked)
    return amounts, _unmeasured(items, columns, evid, amounts.sum(1) > 0)


def _amounts(table: Table, name: str, marked: np.ndarray, unmarked: np.ndarray) -> np.ndarray:
    """`marked` are the rows that EVID calls doses, and `unmarked` those that it calls something else."""
    amount = table.numbers(name)
    table.refuse(name, amount < 0, "is a negative dose. Correct it.")
    # Some tables repeat a dose on the rows of its samples. Any other amount there contradicts EVID.
    repeated = unmarked & (amount > 0)
    problem = "is an amount on a row that EVID says is no dose. Give it EVID 1, or empty it."
    table.refuse(name, repeated & ~np.isin(amount, amount[marked]), problem)
    table.leave_out(repeated, f"only its {name}, which EVID says is no dose")
    return np.where(repeated | (table.continued(name) & ~marked), 0, np.nan_to_num(amount))


def _unmeasured(items: Items, columns: Columns, evid: np.ndarray, dosed: np.ndarray) -> dict[str, np.ndarray]:
    if not items.name("evid", "mdv"):
        return {}
    mdv = items.numbers("mdv")
    event = evid > 0
    # A dose's row may hold a measurement too, if MDV says so and the value is no placeholder.
    both = event & dosed & (mdv == 0)
    zeros = [is_zero(items.table.rows(both).text(name)) for name in columns.values if name in items.table]
    event[both] = np.all(zeros, axis=0)
    flagged = ~event & (np.nan_to_num(mdv) != 0)
    return {"EVID says that it is no measurement": event, "MDV is not 0": flagged}


def _check_no_dose_is_lost(items: Items, columns: Columns, marked: np.ndarray) -> None:
    """For a table without the model's dose column, or a model without one."""
    table = items.table
    # Beside a model with no doses, a column named Dose is a covariate that was not chosen.
    names = _DOSE_NAMES if columns.dose else ["amt"] if items.is_nonmem else []
    name = items.name(*names)
    dosed = marked | (table.numbers(name) > 0) if name and table.is_numeric(name) else marked
    if columns.dose and dosed.any():
        problem = f"marks a dose, but the model reads doses from a column {columns.dose[0]!r}. Use that name."
        table.refuse(name or items.found["evid"], dosed, problem)
    cause = "the model has no doses" if columns.trained else "--dose names no column"
    table.leave_out(dosed, f"its dose, since {cause}", surprising=True)
