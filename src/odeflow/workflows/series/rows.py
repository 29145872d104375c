"""Opens any of the three tables, for training, history or queries, and finds what all of them have.

That is a subject and a time for each row, and the doses.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from odeflow.problem.errors import TableError
from odeflow.workflows.series import compartments, dosing, timing
from odeflow.workflows.series.columns import Columns, rejoined
from odeflow.workflows.series.events import read_events
from odeflow.workflows.series.items import without_comments
from odeflow.workflows.series.subjects import read_ids
from odeflow.workflows.series.values import NAMELESS, variable_of_rows
from odeflow.workflows.series.wide import lengthened
from odeflow.workflows.tables import Table, TableFormat, TableSource, read_table
from odeflow.workflows.tables.durations import time_unit
from odeflow.workflows.tables.names import fold
from odeflow.workflows.tables.summaries import without_summaries
from odeflow.workflows.tables.times import Times


@dataclass(frozen=True, eq=False)
class Rows:
    """A table with a row for each subject and time.

    Attributes:
        ids: The subjects, sorted.
        subject: Each row's index into `ids`; −1 if it lacks an id or a time.
        owner: The same, but also for a row with no time, which may still hold a covariate.
        time: In the model's unit.
        written: The times as the table has them.
        first: Each subject's earliest time.
        amounts: Each row's dose from each column of doses, 0 where there is none.
        unmeasured: Masks of the rows whose value is no measurement, by the reason.
        route: Where each row's doses go, as an index into the model's routes.
    """

    table: Table
    ids: list[str]
    subject: np.ndarray
    owner: np.ndarray
    time: np.ndarray
    written: Times
    first: np.ndarray
    amounts: np.ndarray
    unmeasured: dict[str, np.ndarray]
    route: np.ndarray

    @property
    def dosed(self) -> np.ndarray:
        return self.amounts.sum(1) > 0

    def require_keys(self, columns: Columns, needed: np.ndarray) -> None:
        """Raises if one of the `needed` rows lacks an id or a time."""
        lacking = needed & (self.subject < 0)
        if not lacking.any():
            return
        position = int(lacking.argmax())
        row = self.table.rows(np.arange(len(needed)) == position)
        empty = [name for name in columns.id if row.text(name, keep_na=True).isna()[0]]
        times = [name for name in columns.time if name in row]
        name = times[0] if np.isnan(self.time[position]) else empty[0]
        self.table.refuse(name, lacking, "is missing, and the row needs it. Fill it in or drop the row.")

    def doses(self, columns: Columns) -> pd.DataFrame:
        """The doses, as `Records` has them."""
        self.require_keys(columns, self.dosed)
        compartments.check_resets(self.table, columns, self.subject, self.time)
        rows, column = np.nonzero(self.amounts)
        written = pd.DataFrame({"subject": self.subject[rows], "time": self.time[rows], "row": rows})
        written["kind"] = self.route[rows] * len(columns.dose) + column
        written["amount"] = self.amounts[rows, column]
        return dosing.scheduled(
            self.table, columns, written[~self._listed_twice(written, columns)], self.dosed
        )

    def _listed_twice(self, doses: pd.DataFrame, columns: Columns) -> np.ndarray:
        """A table with a row for each variable repeats a time's dose on each of those rows."""
        if not (columns.names and columns.names in self.table):
            return np.zeros(len(doses), bool)
        variable = variable_of_rows(self.table, columns.names, [*columns.variables, *columns.ignored])
        doses = doses.assign(variable=variable[doses.row])
        keys = ["subject", "time", "kind", "amount"]
        doses["nth"] = doses.groupby([*keys, "variable"]).cumcount()
        return (doses.duplicated([*keys, "nth"]) & (doses.variable != NAMELESS)).to_numpy()


def open_table(source: TableSource, columns: Columns, form: TableFormat | None) -> Table:
    """Reads the file, with the answers that the training table was given."""
    form = form or TableFormat()
    id_case = form.id_case or columns.conventions.id_case
    form = replace(form, na=[*columns.conventions.na, *form.na], id_case=id_case)
    return read_table(source, columns.all(), form)


def tidied(table: Table, columns: Columns) -> tuple[Table, Columns]:
    """Returns the table with a row for each subject and time, and no comments or summaries."""
    columns = columns if columns.trained else rejoined(columns, table)
    for name in columns.id:
        table.name(name)
    table = without_comments(table, columns)
    for name in [*columns.id, *columns.time]:
        if name in table and len(table):
            table = without_summaries(table, name, lone_mean=not columns.trained)
    if not len(table):
        raise TableError(f"{table.source} has only comments. Export it again with its rows.")
    table = lengthened(table, columns)
    _check_units(table, columns)
    return table, columns


def read_rows(table: Table, columns: Columns) -> tuple[Rows, Columns]:
    """Also returns the columns, with what the training table shows of its times."""
    ids = read_ids(table, columns)
    written, names = timing.read_row_times(table, columns, ids)
    if not columns.trained:
        dates = written.notation == "dates"
        stated = time_unit(table.form.time_unit)
        columns = replace(columns, time=names, dates=dates).settle(
            time_unit="days" if dates else stated or written.unit,
            date_pattern=written.pattern,
            times_of_day=timing.is_time_of_day(written) and not stated,
        )
    time = timing.in_model_unit(table, names[0], written, columns)
    timed = ~np.isnan(time)
    ids = ids.set_categories(ids[timed].remove_unused_categories().categories)
    owner = ids.codes.astype(np.int32)
    subject = owner if timed.all() else np.where(timed, owner, np.int32(-1))
    first = pd.Series(time).groupby(subject).min().drop(-1, errors="ignore").to_numpy()
    amounts, unmeasured = read_events(table, columns)
    route, routes = compartments.read_routes(table, columns, amounts.sum(1) > 0)
    rows = Rows(table, list(ids.categories), subject, owner, time, written, first, amounts, unmeasured, route)
    return rows, columns.settle(routes=routes)


def read_units(table: Table, columns: Columns) -> dict[str, str]:
    names = [*columns.values, *columns.explaining, *columns.dose]
    units = {name: table.unit(name) for name in names if name in table}
    return {name: unit for name, unit in units.items() if unit}


def _check_units(table: Table, columns: Columns) -> None:
    def spelling(unit: str) -> str:
        return fold(unit).replace("μ", "u").replace(" ", "")

    for name, unit in read_units(table, columns).items():
        trained = columns.conventions.units.get(name, unit)
        if spelling(unit) != spelling(trained):
            raise TableError(
                f"{table.source} gives {name!r} in {unit!r}, and the model was fitted in {trained!r}. "
                "Convert the column, or spell the unit alike if the two are the same."
            )
