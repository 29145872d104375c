"""What `fit` found in a table and what it left out, so that a misreading is seen before training."""

import numpy as np
import pandas as pd

from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.items import Items
from odeflow.workflows.series.reading import Reading
from odeflow.workflows.series.records import Records
from odeflow.workflows.series.scaling import Scaling, level_of
from odeflow.workflows.series.timing import show_time
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.names import counted, some
from odeflow.workflows.tables.numbers import ABOVE, BELOW

_MOST_LINES = 12
_MOST_RUNS = 30


def accounts(reading: Reading, scaling: Scaling) -> tuple[str, str]:
    """Returns a brief account, in which long lists are cut short, and the whole one."""
    records = reading.records
    columns = reading.columns
    table = reading.rows.table
    unused = Items(table, columns).others()
    found = {
        "Subjects": _subjects(reading),
        "Values": _values(records, columns),
        "Doses": _doses(reading),
        "Times": [_times(reading)],
        "Time origin": [_origin(records, columns, scaling)],
        "Covariates": [_covariate(name, records, columns, scaling) for name in columns.covariates],
    }
    brief, whole = (_text(table, found | _set_aside(table, unused, cut), cut) for cut in (True, False))
    return brief if brief == whole else f"{brief}\nThe model's reading.txt has these lists in full.", whole


def _set_aside(table: Table, unused: list[str], cut: bool) -> dict[str, list[str]]:
    left_out = [entry.describe(_MOST_RUNS if cut else None) for entry in table.left_out]
    return {
        "Not used": [some(unused, _MOST_LINES if cut else len(unused))] if unused else [],
        "Left out": left_out or ["nothing"],
    }


def _text(table: Table, sections: dict[str, list[str]], cut: bool) -> str:
    is_usual = (table.encoding or "ascii").lower().startswith(("ascii", "utf-8"))
    lines = [f"Read {table.source}:" if is_usual else f"Read {table.source}, as {table.encoding}:"]
    for title, entries in sections.items():
        if cut and len(entries) > _MOST_LINES:
            entries = [*entries[:_MOST_LINES], f"and {len(entries) - _MOST_LINES} more"]
        lines += [f"  {title * (k == 0):<14}{entry}" for k, entry in enumerate(entries)]
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


def _subjects(reading: Reading) -> list[str]:
    ids = reading.records.ids
    names = reading.columns.id
    lines = [
        f"{len(ids):,} by {' and '.join(names)}: {some(ids)}" if names else "1 series, since no id was named"
    ]
    if reading.repeats:
        split = ",".join([*names, reading.repeats])
        lines.append(
            f"values that differ in {reading.repeats} count as repeats; --id {split} would part them"
        )
    return lines


def _span(numbers: pd.Series, unit: str | None) -> str:
    low = numbers.min()
    high = numbers.max()
    return (f"{low:.6g}" if low == high else f"{low:.6g} to {high:.6g}") + (f" {unit}" if unit else "")


def _values(records: Records, columns: Columns) -> list[str]:
    lines = []
    conventions = columns.conventions
    for name, (_, frame) in zip(columns.variables, records.observations.groupby("variable"), strict=True):
        line = f"{counted(len(frame), 'value')} of {name}, {_span(frame.value, conventions.units.get(name))}"
        for side, word in ((BELOW, "below"), (ABOVE, "above")):
            if len(limits := frame.value[frame.censored == side]):
                line += f"; {len(limits):,} of them censored {word} {_span(limits, None)}"
        if conventions.placeholders.get(name):
            line += "; the 0 on every dose's row is no measurement"
        lines.append(line)
    return lines


def _doses(reading: Reading) -> list[str]:
    doses = reading.records.doses
    columns = reading.columns
    if not columns.dose:
        return ["none"]
    amounts = _span(doses.amount, columns.conventions.units.get(columns.dose))
    line = f"{counted(len(doses), 'dose')} from {columns.dose}, of {amounts}"
    implied = int((doses.row == len(reading.rows.table)).sum())
    if implied:
        line += f"; {implied:,} of them by ADDL"
    before = int(reading.records.observations.before.sum())
    if before:
        line += f"; {before:,} of the values just before a dose"
    compartment = columns.conventions.compartments.get("dose")
    if compartment:
        line += f"; all into compartment {compartment}"
    return [line]


def _times(reading: Reading) -> str:
    columns = reading.columns
    time = reading.rows.time[reading.rows.subject >= 0]
    unit = "" if columns.dates else f" {columns.conventions.time_unit or ''}".rstrip()
    first, last = (show_time(end, columns) for end in (time.min(), time.max()))
    return f"{first} to {last}{unit}, from {' and '.join(columns.time)}"


def _origin(records: Records, columns: Columns, scaling: Scaling) -> str:
    if columns.origin:
        text = f"each subject's {columns.origin}"
    elif scaling.origin is None:
        text = "each subject's own first row" + (", whose time is a covariate" if scaling.entry else "")
    else:
        text = f"{show_time(scaling.origin, columns)} for all subjects"
    advice = " (--origin changes this)" if records.origins is None and np.ptp(records.first) else ""
    return text + advice


def _covariate(name: str, records: Records, columns: Columns, scaling: Scaling) -> str:
    given = records.covariates[name].dropna()
    if name in scaling.levels:
        levels = given.groupby([level_of(text, scaling.levels[name]) for text in given])
        found = ", ".join(f"{texts.iloc[0]!r} ({len(texts):,})" for _, texts in levels)
    else:
        found = _span(given, columns.conventions.units.get(name))
    missing = len(records.ids) - len(given)
    return f"{name}: {found}" + (f"; missing for {missing:,} of the subjects" if missing else "")
