"""A column of times, in whichever notation it has: numbers, clock times, durations or dates."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from odeflow.workflows.tables import dates
from odeflow.workflows.tables.durations import SECONDS, Duration, parse_duration, time_unit
from odeflow.workflows.tables.numbers import BadCell, looks_numeric, plain
from odeflow.workflows.tables.table import Table

_SAMPLE = 200  # spellings that vote on the notation
_DOTTED_DATE = re.compile(r"\d+\.\d+\.\d")


class Times(NamedTuple):
    """Times as numbers, NaN where there is none.

    Attributes:
        values: In `unit`. Dates are days since 1970.
        notation: How they were written.
        unit: A key of `SECONDS`, or `None` for numbers whose unit the table does not give.
        pattern: The `strptime` pattern of dates that were text.
    """

    values: np.ndarray
    notation: Literal["numbers", "clock", "durations", "dates"]
    unit: str | None
    pattern: str | None = None

    def to(self, unit: str | None) -> np.ndarray:
        """The values in another unit; as they are if either unit is unknown."""
        if unit is None or self.unit in (None, unit):
            return self.values
        return self.values * SECONDS[self.unit or unit] / SECONDS[unit]


def looks_like_time(text: str) -> bool:
    """Says whether one cell could be a time in some notation."""
    text = plain(text)
    return bool(looks_numeric(text) or parse_duration(text) or dates.looks_like_date(text))


def stated_unit(table: Table, name: str) -> str | None:
    """The unit of time that a column's heading gives: `Time (h)`, `time_h`, `Hours`, or a row of units."""
    words = re.findall("[a-z]+", table.name(name).lower())
    # A lone letter is a unit after another word, as in time_d. But age_m may be in months.
    named = [time_unit(word) for k, word in enumerate(words) if len(word) > 1 or (k > 0 and word != "m")]
    return time_unit(table.unit(name)) or next(filter(None, named), None)


def read_times(table: Table, name: str, usual_pattern: str | None = None, digits: bool = True) -> Times:
    """Reads a column of times.

    Args:
        table: The table.
        name: The column.
        usual_pattern: The date pattern to prefer where several fit.
        digits: Whether whole numbers such as 20240131 may be dates.
    """
    column = table.column(name)
    form = table.form
    if types.is_datetime64_any_dtype(column):
        return Times(dates.to_days(column), "dates", "days")
    if types.is_timedelta64_dtype(column):
        seconds = column.dt.total_seconds().to_numpy(float, na_value=np.nan)
        written = "h" if np.nansum(seconds % SECONDS["days"]) else "days"  # as pandas would write them
        return Times(seconds / SECONDS[written], "durations", written)
    stated = stated_unit(table, name)
    unit = stated or time_unit(form.time_unit)
    notation = _notation([plain(table.spell(cell)) for cell in column.drop_duplicates().head(_SAMPLE)])
    if notation == "durations" and not re.search("%[HI]", form.date_format or ""):
        with table.parsing(name) as (codes, texts):
            times = _durations(texts, unit, minutes_first=stated == "min")
        return times._replace(values=times.values[codes])
    # A number has the shape of %Y%m%d or %Y.%m, and of no pattern such as %d/%m/%Y.
    numeric_pattern = digits and re.fullmatch(r"(%\w)+(\.(%\w)+)?", form.date_format or "")
    if notation in ("dates", "durations") or (notation == "numbers" and numeric_pattern):
        with table.parsing(name) as (codes, texts):
            days, pattern = dates.parse_dates(texts, form.date_format, usual_pattern)
        return Times(days[codes], "dates", "days", pattern)
    numbers = table.numbers(name)
    if digits and notation and dates.may_be_digit_dates(numbers):
        with table.parsing(name) as (codes, texts):
            dated = dates.digit_dates(texts, usual_pattern, doubt=unit is None)
        if dated:
            return Times(dated[0][codes], "dates", "days", dated[1])
    return Times(numbers, "numbers", unit)


def _notation(sample: Sequence[str]) -> str | None:
    """What most cells look like. A duration wins over numbers, since `0` is how people write `0:00`."""
    given = [text for text in sample if text]
    numbers = sum(looks_numeric(text) and not _DOTTED_DATE.match(text) for text in given)
    durations = sum(parse_duration(text) is not None for text in given)
    if 2 * (numbers + durations) < len(given):
        return "dates"
    return "durations" if durations else "numbers" if given else None


def _durations(texts: Sequence[str], stated: str | None, minutes_first: bool) -> Times:
    read = [parse_duration(plain(text)) for text in texts]
    units = {duration.unit for duration in read if duration}
    if units == {None} and minutes_first:  # as 1:30 has under "Time (min)"
        read = [
            Duration(d.seconds / 60, None) if d and text.count(":") == 1 else d
            for d, text in zip(read, texts, strict=True)
        ]
    unit = stated or _common_unit(units)
    values = np.array([np.nan if d is None else d.seconds / SECONDS[unit] for d in read])
    for index, text in enumerate(texts):
        if text and read[index] is None:
            values[index] = _bare_number(index, text, bool(stated) or units == {None})
    return Times(values, "clock" if units == {None} else "durations", unit)


def _common_unit(units: set[str | None]) -> str:
    if len(units) == 1:
        return next(iter(units)) or "h"
    return "days" if all(SECONDS[unit or "h"] >= SECONDS["days"] for unit in units) else "h"


def _bare_number(index: int, text: str, unit_is_known: bool) -> float:
    number = pd.to_numeric(plain(text).replace(",", "."), errors="coerce")
    if not np.isfinite(number):
        raise BadCell(index, "is not a time like the column's others. Correct it.")
    if number and not unit_is_known:
        raise BadCell(index, "has no unit, unlike the column's other times. Add it, or pass --time-unit.")
    return float(number)
