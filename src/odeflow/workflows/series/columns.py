"""Which column holds what, and what the training table settled for the tables that come after it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from odeflow.problem.errors import InputError, TableError
from odeflow.workflows.tables import Table
from odeflow.workflows.tables.names import fold, rejoin, some

MAX_VARIABLES = 500
MAX_COVARIATES = 500
MAX_INPUTS = 50
MAX_KINDS = 8  # of dose
_LISTS = ("id", "time", "values", "covariates", "dose", "variables", "inputs")  # roles with several names


@dataclass(frozen=True)
class Conventions:
    """How the training table was kept. A history is often too short to show it for itself.

    Attributes:
        time_unit: The unit of the model's times, if it is known.
        date_pattern: How dates were written.
        times_of_day: Whether times were read off a clock, with no date.
        units: The unit of each column that had one.
        na: What the user declared to mean "missing".
        id_case: As in `TableFormat`.
        limits: For each variable, what `BLQ` and `ALQ` stand for.
        ranges: The least and the greatest value of each variable and numeric covariate.
        placeholders: For each variable with values on the rows of doses, whether those were mere zeros.
        troughs: Whether most samples at the time of a dose came before it.
        compartments: The samples' CMT, under "cmt", and their "dvid".
        routes: The doses' CMT, ADM or ROUTE, if the table had such a column.
    """

    time_unit: str | None = None
    date_pattern: str | None = None
    times_of_day: bool = False
    units: dict[str, str] = field(default_factory=dict)
    na: Sequence[str] = ()
    id_case: str | None = None
    limits: dict[str, list[float | None]] = field(default_factory=dict)
    ranges: dict[str, list[float]] = field(default_factory=dict)
    placeholders: dict[str, bool] = field(default_factory=dict)
    troughs: bool = False
    compartments: dict[str, str] = field(default_factory=dict)
    routes: Sequence[str] = ()


@dataclass(frozen=True)
class Columns:
    """The roles of a table's columns. Fitting fills in `variables` and what follows `origin`.

    Attributes:
        id: The columns that together name a series; none for a single series.
        time: One column, or a date and a time of day.
        dose: The columns of amounts. Each of them, by each route, is a kind of dose.
        variables: What is modelled: the `values` columns, or entries of the `names` column.
        inputs: What acts on the system and is known in advance.
        origin: The column that holds each subject's time 0.
        ignored: The other entries of the `names` column.
        text: The covariates that are text.
        dates: Whether times are dates.
        trained: False while the training table is being read.
    """

    id: Sequence[str]
    time: Sequence[str]
    values: Sequence[str]
    names: str | None = None
    covariates: Sequence[str] = ()
    dose: Sequence[str] = ()
    variables: Sequence[str] = ()
    inputs: Sequence[str] = ()
    origin: str | None = None
    ignored: Sequence[str] = ()
    text: Sequence[str] = ()
    dates: bool = False
    conventions: Conventions = field(default_factory=Conventions)
    trained: bool = False

    def __post_init__(self) -> None:
        for role in _LISTS:
            names = getattr(self, role)
            object.__setattr__(self, role, [names] if isinstance(names, str) else list(names or ()))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Columns":
        return replace(cls(**config), conventions=Conventions(**config["conventions"]))

    def settle(self, **conventions: Any) -> "Columns":
        return replace(self, conventions=replace(self.conventions, **conventions))

    def all(self) -> list[str]:
        """Every name with a role."""
        single = [name for name in (self.names, self.origin) if name]
        return [*self.id, *self.time, *self.values, *self.explaining, *self.dose, *single]

    @property
    def explaining(self) -> list[str]:
        """The covariates and inputs. With `names`, each may be one of the names instead of a column."""
        return [*self.covariates, *self.inputs]

    @property
    def kinds(self) -> int:
        return len(self.dose) * max(len(self.conventions.routes), 1)

    def taken(self, table: Table) -> set[str]:
        """The table's columns that have a role."""
        return {table.name(name) for name in self.all() if name in table}

    def unused(self, table: Table) -> list[str]:
        """The table's columns that have no role."""
        taken = self.taken(table)
        return [name for name, count in Counter(table.columns).items() if name not in taken and count == 1]

    def check_counts(self) -> None:
        """Refuses, before any file is read, more columns than a model takes."""
        limits = {"values": MAX_VARIABLES, "variables": MAX_VARIABLES, "covariates": MAX_COVARIATES}
        limits |= {"inputs": MAX_INPUTS, "dose": MAX_KINDS}
        for role, most in limits.items():
            count = len(getattr(self, role))
            if count > most:
                raise InputError(f"--{role} names {count:,}, and a model takes at most {most}. Choose fewer.")


def rejoined(columns: Columns, table: Table) -> Columns:
    """Mends the names that hold a comma, which the command line took for two."""
    entries = set()
    if columns.names and columns.names in table:
        entries = {*map(fold, table.text(columns.names, keep_na=True).categories)}
    mended: dict[str, Any] = {
        role: rejoin(getattr(columns, role), lambda name: name in table or fold(name) in entries)
        for role in _LISTS
    }
    return replace(columns, **mended)


def require(table: Table, columns: Columns) -> None:
    """Raises unless the table has a column of its own for each role."""
    if not columns.values or (columns.names and len(columns.values) > 1):
        raise InputError("--values needs at least one column, and with --names exactly one.")
    if len(columns.time) not in (1, 2):
        raise InputError("--time takes one column, or two: a date and a time of day.")
    # One column may hold both the date and the time of day that the training table kept apart.
    optional = columns.explaining if columns.names else []
    optional += columns.dose if columns.trained and any(name in table for name in columns.dose) else []
    optional += columns.time if columns.trained and any(name in table for name in columns.time) else []
    seen = set()
    for name in columns.all():
        found = fold(name) if name in optional and name not in table else table.name(name)
        if found in seen:
            raise InputError(f"the column {found!r} is named twice. Give each column one role.")
        seen.add(found)


def with_variables(table: Table, columns: Columns) -> Columns:
    """Finds, in the training table, what is to be modelled and which covariates are text."""
    if columns.variables and not columns.names:
        raise InputError("--variables chooses among the entries of --names. Without --names, use --values.")
    text = [name for name in columns.covariates if name in table and not table.is_numeric(name)]
    if not columns.names:
        return replace(columns, text=text, variables=list(columns.values))
    # "Na" is sodium here, not a missing value.
    spelled = table.text(columns.names, keep_na=True).value_counts().sort_values(kind="stable")
    found = {fold(name): str(name) for name in spelled.index}  # the commonest spelling wins
    for name in (*columns.variables, *(c for c in columns.explaining if c not in table)):
        if fold(name) not in found:
            raise TableError(
                f"{table.source} has no column or variable {name!r}. Its variables are "
                f"{some(sorted(found.values()))}. Check the spelling."
            )
    chosen = {*map(fold, columns.variables or found)} - {*map(fold, [*columns.explaining, *columns.id])}
    if not 0 < len(chosen) <= MAX_VARIABLES:
        raise TableError(
            f"the column {columns.names!r} names {len(chosen)} variables, and a model takes 1 to "
            f"{MAX_VARIABLES}. Check --names, or choose some with --variables."
        )
    ignored = [found[name] for name in sorted(found.keys() - chosen)]
    return replace(columns, text=text, variables=[found[name] for name in sorted(chosen)], ignored=ignored)
