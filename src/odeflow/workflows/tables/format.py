"""The user's answers to what a file leaves open."""

from collections.abc import Sequence
from dataclasses import dataclass

from odeflow.problem.errors import InputError
from odeflow.workflows.tables.durations import time_unit


@dataclass(frozen=True)
class TableFormat:
    """What a file may not say about itself. `None` takes it from the file, or refuses if that is ambiguous.

    Attributes:
        separator: The character between cells.
        decimal: `"."` or `","`.
        header_row: The row that names the columns, counted from 1.
        date_format: A `strptime` pattern such as `"%d/%m/%Y"`.
        encoding: The text encoding.
        sheet: The worksheet of an xlsx file.
        na: More spellings of a missing value, such as `"-1"`. With `""` among them, no other number is taken
            for a code.
        time_unit: The unit of times that are plain numbers, such as `"h"`.
        lloq: The limit that `BLQ` stands for: a number, or the name of a column.
        id_case: Whether ids such as `P0` and `p0` are one subject, `"merge"`, or two, `"keep"`.
    """

    separator: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    date_format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    na: Sequence[str] = ()
    time_unit: str | None = None
    lloq: float | str | None = None
    id_case: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.na, str):
            object.__setattr__(self, "na", [self.na])
        if self.time_unit is not None and time_unit(self.time_unit) is None:
            raise InputError(
                f"there is no time unit {self.time_unit!r}. Use s, min, h, days, weeks or years."
            )
        if self.id_case not in (None, "merge", "keep"):
            raise InputError(f"id_case is {self.id_case!r}. Choose 'merge' or 'keep'.")
