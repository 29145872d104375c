"""Which rows are doses and which are measurements, by the dose column and NONMEM's EVID, MDV, ADDL and II."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from odeflow.core.errors import TableError
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.items import Items, is_zero, matching
from odeflow.workflows.series.timing import in_unit_of_times
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.names import fold
from odeflow.workflows.tables.times import read_times, stated_unit

MAX_ADDITIONAL = 10_000
MAX_DOSES = 10_000_000
_INFUSION = "makes the dose an infusion, which the model does not have. Write it as several small doses."
_NOT_MODELLED = {
    "rate": _INFUSION,
    "dur": _INFUSION,
    "tinf": _INFUSION,
    "ss": "asks for a steady state, which the model does not have. Write the earlier doses with ADDL and II.",
}
_DOSE_NAMES = ("amt", "amount", "dose")


@dataclass(frozen=True, eq=False)
class Events:
    """What each row is.

    Attributes:
        amount: The dose, 0 where there is none.
        unmeasured: Masks of the rows whose value is no measurement, by the reason.
    """

    amount: np.ndarray
    unmeasured: dict[str, np.ndarray]


def with_dose(table: Table, columns: Columns) -> Columns:
    """In a NONMEM table the doses are in AMT, whether or not the user says so."""
    items = Items(table, columns)
    name = items.name("amt")
    if columns.dose or not (name and items.is_nonmem and table.is_numeric(name)):
        return columns
    return replace(columns, dose=name) if (table.numbers(name) > 0).any() else columns


def read_events(table: Table, columns: Columns) -> Events:
    items = Items(table, columns)
    evid, mdv = items.numbers("evid"), items.numbers("mdv")
    amount = _amounts(items, columns, evid)
    if not items.name("evid", "mdv"):
        return Events(amount, {})
    event = evid > 0
    # A dose's row may hold a measurement too, if MDV says so and the value is no placeholder.
    both = event & (amount > 0) & (mdv == 0)
    event[both] = np.all(
        [is_zero(table.rows(both), name) for name in columns.values if name in table], axis=0
    )
    flagged = ~event & (np.nan_to_num(mdv) != 0)
    return Events(amount, {"EVID says that it is no measurement": event, "MDV is not 0": flagged})


def _amounts(items: Items, columns: Columns, evid: np.ndarray) -> np.ndarray:
    table, given = items.table, (evid == 1) | (evid == 4)
    if name := items.name("evid"):
        table.refuse(name, ~np.isin(np.nan_to_num(evid), range(5)), "is not an EVID from 0 to 4. Correct it.")
    if not (columns.dose and columns.dose in table):
        _check_no_dose_is_lost(items, columns, given)
        return np.zeros(len(table))
    amount = table.numbers(columns.dose)
    table.refuse(columns.dose, amount < 0, "is a negative dose. Correct it.")
    amount[table.continued(columns.dose)] = 0
    for item, problem in _NOT_MODELLED.items():
        if name := items.name(item):
            used = (
                ~is_zero(table, name)
                & ~table.text(name).isna()
                & ~matching(table.text(name), "(?i)-|no?|false")
            )
            # In other tables than NONMEM's, a rate or an SS away from the doses is something else.
            used &= given | (amount > 0) | items.is_nonmem
            table.refuse(name, used, f"{problem} If the column means something else, rename it.")
    table.refuse(
        columns.dose, given & np.isnan(amount), "gives no amount, though EVID marks a dose. Fill it in."
    )
    carried = (amount > 0) & ~given & ~np.isnan(evid)
    if carried.any() and not given.any() and not columns.trained:
        table.refuse(columns.dose, carried, "is no dose by its EVID, and no row is. Give the doses EVID 1.")
    table.leave_out(
        carried, f"its {columns.dose!r} alone, since EVID says that it is no dose", surprising=True
    )
    return np.where(carried, 0, np.nan_to_num(amount))


def _check_no_dose_is_lost(items: Items, columns: Columns, given: np.ndarray) -> None:
    table = items.table
    # Beside a model with no doses, a column named Dose is a covariate that was not chosen.
    name = items.name(*_DOSE_NAMES) if columns.dose else items.name("amt") if items.is_nonmem else None
    if name and table.is_numeric(name):
        given = given | (table.numbers(name) > 0)
    if columns.dose and given.any():
        problem = (
            f"marks a dose, and the model reads doses from a column {columns.dose!r}. Give it that name."
        )
        table.refuse(name or items.found["evid"], given, problem)
    remedy = "the model has no doses" if columns.trained else "--dose names no column"
    table.leave_out(given, f"its dose, since {remedy}", surprising=True)


def check_resets(table: Table, columns: Columns, subject: np.ndarray, time: np.ndarray) -> None:
    """A reset is harmless on a subject's first row, where there is nothing to undo, and refused elsewhere."""
    items = Items(table, columns)
    resets = items.numbers("evid") >= 3
    if resets.any():
        rows = pd.DataFrame({"subject": subject, "time": time})
        first = ~rows.subject.duplicated() & (rows.time <= rows.groupby("subject").time.transform("min"))
        problem = (
            "resets the subject, which the model cannot do. Number the occasions in a column, and fit each "
            f"as a series with --id {','.join([*columns.id, 'OCC'])}."
        )
        table.refuse(items.found["evid"], resets & ~first.to_numpy(), problem)


def read_doses(table: Table, columns: Columns, doses: pd.DataFrame) -> pd.DataFrame:
    """Adds the doses that ADDL and II imply to `doses`: the subject, time, amount and row of those written."""
    items = Items(table, columns)
    if name := items.name("addl") if len(doses) else None:
        counts = np.nan_to_num(items.numbers("addl"))
        wrong = (counts < 0) | (counts > MAX_ADDITIONAL) | (counts != np.rint(counts))
        table.refuse(name, wrong, f"is not a whole number from 0 to {MAX_ADDITIONAL:,}. Correct it.")
        counts = counts[doses.row].astype(int)
        if counts.sum() > MAX_DOSES:
            raise TableError(f"{table.source} implies over {MAX_DOSES:,} doses. Keep fewer subjects.")
        if counts.any():
            more = doses.iloc[np.repeat(np.arange(len(doses)), counts)]
            ordinal = np.arange(len(more)) - np.repeat(np.cumsum(counts) - counts, counts) + 1
            interval = _intervals(items, columns, doses.row.to_numpy()[counts > 0])[more.row]
            # As in NONMEM, a sample at the time of an implied dose comes before it.
            doses = pd.concat([doses, more.assign(time=more.time + ordinal * interval, row=len(table))])
    return doses.sort_values(["subject", "time", "amount"], ignore_index=True)


def _intervals(items: Items, columns: Columns, needed: np.ndarray) -> np.ndarray:
    """II in the model's unit of time. The rows at `needed` must have one."""
    table, name = items.table, items.name("ii")
    repeats = np.isin(np.arange(len(table)), needed)
    if name is None:
        raise table.error(
            items.found["addl"], int(needed[0]), "repeats the dose, but no column II says how often."
        )
    times = read_times(table, name, digits=False)
    table.refuse(
        name, repeats & ~(times.values > 0), "must be above 0, since ADDL repeats the dose. Correct it."
    )
    if times.notation == "numbers" and len(columns.time) == 2 and stated_unit(table, name) is None:
        times = times._replace(unit="h")  # as NONMEM takes it, beside a date and a time of day
    elif times.unit is None and columns.dates:
        table.refuse(name, repeats, "may be in hours or in days. Pass --time-unit h or --time-unit days.")
    elif times.unit is None:
        times = times._replace(unit=stated_unit(table, columns.time[0]))
    return in_unit_of_times(table, name, times, columns)


def read_compartments(
    table: Table, columns: Columns, doses: np.ndarray, cells: pd.DataFrame
) -> dict[str, str]:
    """Returns the one CMT of the doses and that of the samples. Several, or a new one, are refused.

    Args:
        table: The table.
        columns: Its roles.
        doses: The rows with a dose.
        cells: The row and the variable of each value.
    """
    items = Items(table, columns)
    by_names = bool(columns.names) and fold(columns.names) == "cmt"
    name = columns.names if by_names else items.name("cmt", "adm")
    if name is None or not (columns.dose or items.is_nonmem):
        return {}
    # NONMEM's CMT 0 stands for the usual compartment.
    labels = pd.Series(np.asarray(table.text(name), object)).mask(is_zero(table, name)).str.casefold()
    known = ({"dose": "1"} if columns.trained else {}) | columns.conventions.compartments
    found = {}
    if (dosed := labels.iloc[doses].dropna()).size:
        found["dose"] = known.get("dose", dosed.iloc[0])
        problem = (
            f"sends a dose to another compartment than {found['dose']}, and the model has one kind of dose."
        )
        _refuse_others(table, name, dosed, found["dose"], f"{problem} Keep one route, or correct it.")
    if not columns.names and (sampled := labels.iloc[cells.row].dropna()).size and fold(name) != "adm":
        found["sample"] = known.get("sample", sampled.iloc[0])
        problem = f"takes a sample from another compartment than {found['sample']}."
        _refuse_others(
            table, name, sampled, found["sample"], f"{problem} Fit with --names {name} to model each."
        )
    return found


def _refuse_others(table: Table, name: str, labels: pd.Series, usual: str, problem: str) -> None:
    if (others := labels[labels != usual]).size:
        raise table.error(name, int(others.index.min()), problem)


def coinciding(events: pd.DataFrame, doses: pd.DataFrame) -> pd.DataFrame:
    """For each of `events`, the total amount and the first row of its subject's doses at its time; else NaN.

    Times count as equal up to rounding, since ADDL's are sums.
    """
    if doses.empty or events.empty:
        return pd.DataFrame({"amount": np.nan, "row": np.nan}, index=range(len(events)))
    totals = doses.groupby(["subject", "time"], as_index=False).agg({"amount": "sum", "row": "min"})
    keys = {"subject": np.int64, "time": float}
    asked = events[list(keys)].astype(keys).reset_index(drop=True).sort_values("time")
    found = pd.merge_asof(
        asked,
        totals.astype(keys).sort_values("time"),
        on="time",
        by="subject",
        direction="nearest",
        tolerance=1e-13 * float(doses.time.abs().max()),  # type: ignore[arg-type]
    )
    return found.set_axis(asked.index).sort_index()[["amount", "row"]]
