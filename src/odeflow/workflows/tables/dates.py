"""Dates, with or without a time of day, as days since 1970."""

import calendar
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from odeflow.workflows.tables.durations import CLOCK, SECONDS, parse_clock
from odeflow.workflows.tables.numbers import BadCell

_ISO = "ISO8601"
_TIME_OF_DAY = re.compile(rf"(?:[ ,T]+|(?<=\d{{4}}):)({CLOCK}) ?(?:Z|UTC|GMT)?([-+]\d\d(?::?\d\d)?)?$", re.I)
_ORDINAL = re.compile(r"(?<=\d)(st|nd|rd|th)\b")
_WEEKDAYS = {name[:3].lower() for name in calendar.day_name}
_DIGITS = {
    6: ["%Y%m"],
    8: ["%Y%m%d", "%d%m%Y", "%m%d%Y"],
    12: ["%Y%m%d%H%M"],
    14: ["%Y%m%d%H%M%S"],
}
_ERA = (-25_567, 47_482)  # 1900 and 2100: digits that mean another year are a number


def to_days(dates: pd.Series) -> np.ndarray:
    """Returns days since 1970."""
    since = pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    return (since / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)


def from_days(days: np.ndarray) -> pd.DatetimeIndex:
    """Inverts `to_days`, to the millisecond."""
    return pd.DatetimeIndex(np.round(days * 86_400_000).astype("int64").astype("datetime64[ms]"))


def parse_dates(texts: Sequence[str], pattern: str | None, usual: str | None) -> tuple[np.ndarray, str]:
    """Parses one column's spellings, in UTC if they name a zone; an empty one is NaN.

    Args:
        texts: The spellings.
        pattern: The user's `strptime` pattern. It may leave out the time of day.
        usual: The pattern to prefer where several fit, such as a model's training table had.

    Returns:
        The days, and the pattern that was used.
    """
    given = np.array([bool(text) for text in texts])
    first = int(given.argmax())
    # A year-first date with hyphens has one reading, whatever pattern the table's other dates need.
    if re.match(r"\d{4}-\d\d", texts[first]) and not (pattern or "").startswith("%Y"):
        days = _read(texts, _ISO)
        if not np.isnan(days[given]).any():
            return days, _ISO
        pattern = None
    time_of_day = np.zeros(len(texts))
    if not (pattern and re.search("%[HIXTc]", pattern)):
        texts, time_of_day = _split_time_of_day(texts)
    patterns = [pattern] if pattern else _patterns(texts[first])
    if not patterns:
        raise BadCell(first, "is not a number, a date or a time. Correct it, or pass --date-format.")
    try:
        readings = {p: _read(texts, p) + time_of_day for p in patterns}
    except (ValueError, re.error) as error:
        raise BadCell(first, f"cannot be read with this --date-format: {error}.") from error
    return _only_reading(readings, given, usual)


def looks_like_date(text: str) -> bool:
    """Says whether a cell has the shape of a date, in one reading or more."""
    (date,), _ = _split_time_of_day([text])
    patterns = [] if re.fullmatch(r"\d*[.,]?\d*", date) else _patterns(date)
    return any(not np.isnan(_read([date], pattern)[0]) for pattern in patterns)


def may_be_digit_dates(numbers: np.ndarray) -> bool:
    """A quick look that spares `digit_dates` most columns, seconds since 1970 among them."""
    size = len(f"{np.nanmax(numbers, initial=0):.0f}")
    return bool(size + (size == 7) in _DIGITS and np.nanmin(numbers) >= 1e4)


def digit_dates(texts: Sequence[str], usual: str | None, doubt: bool) -> tuple[np.ndarray, str] | None:
    """Reads a column such as 20240131 as dates, if every entry is one. No count or clock is by chance.

    With `doubt`, a column such as 240131 is refused, since it has too many readings.
    """
    given = np.array([bool(text) for text in texts])
    size = max(map(len, texts))
    size += size == 7  # a spreadsheet drops the zero from 01022024
    if size not in _DIGITS or not all(t.isdigit() and len(t) >= size - (size == 8) for t in texts if t):
        return None
    padded = [text and text.zfill(size) for text in texts]
    readings = {pattern: _read(padded, pattern) for pattern in _DIGITS[size]}
    readings = {p: d for p, d in readings.items() if ((d >= _ERA[0]) & (d < _ERA[1]))[given].all()}
    if readings:
        return _only_reading(readings, given, usual)
    if doubt and size == 6 and given.sum() >= 5:
        for pattern in ("%y%m%d", "%d%m%y", "%m%d%y"):
            if not np.isnan(_read(padded, pattern)[given]).any():
                problem = f"may be a date. Pass --date-format '{pattern}' or the like, or else --time-unit."
                raise BadCell(int(given.argmax()), problem)
    return None


def _read(texts: Sequence[str], pattern: str) -> np.ndarray:
    return to_days(pd.to_datetime(pd.Series(texts, dtype=object), format=pattern, errors="coerce", utc=True))


def _split_time_of_day(texts: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Returns the dates alone, and the rest as parts of a day."""
    dates = []
    seconds = np.zeros(len(texts))
    for index, text in enumerate(texts):
        match = _TIME_OF_DAY.search(text) if len(text) < 100 else None
        clock = parse_clock(match[1]) if match else None
        if match and clock is not None:
            text = text[: match.start()]
            seconds[index] = clock - _zone_seconds(match[2])
        dates.append(_ORDINAL.sub("", text))
    return dates, seconds / SECONDS["days"]


def _zone_seconds(zone: str | None) -> int:
    if zone is None:
        return 0
    digits = zone[1:].replace(":", "").ljust(4, "0")
    return int(f"{zone[0]}1") * (3600 * int(digits[:2]) + 60 * int(digits[2:]))


def _patterns(date: str) -> list[str]:
    """Every `strptime` pattern with the shape of `date`."""
    pieces = re.split(r"(\d+|[^\W\d_]+)", date.replace("%", "%%"))
    fields = [k for k in range(1, len(pieces), 2) if pieces[k][:3].lower() not in _WEEKDAYS]
    for k in set(range(1, len(pieces), 2)) - set(fields):
        pieces[k] = "%a" if len(pieces[k]) == 3 else "%A"
    patterns = []
    for order in ("dmy", "mdy", "ymd", "mY", "Ym"):
        for month_name in ("%b", "%B") if len(order) == len(fields) else ():
            codes = {k: _code(pieces[k], role, month_name) for k, role in zip(fields, order, strict=True)}
            if all(codes.values()):
                patterns.append("".join(codes.get(k, piece) for k, piece in enumerate(pieces)))
    return list(dict.fromkeys(patterns))


def _code(field: str, role: str, month_name: str) -> str:
    """The `strptime` code that reads `field` as a day, month or year; empty if it cannot be one."""
    if not field.isdigit():
        return month_name if role == "m" else ""
    if len(field) == 4:
        return "%Y" if role in "yY" else ""
    return f"%{role}" if len(field) <= 2 and role != "Y" else ""


def _only_reading(
    readings: dict[str, np.ndarray], given: np.ndarray, usual: str | None
) -> tuple[np.ndarray, str]:
    """Returns the one way to read the whole column."""
    unread = {pattern: given & np.isnan(days) for pattern, days in readings.items()}
    whole = {pattern: days for pattern, days in readings.items() if not unread[pattern].any()}
    if not whole:
        index = int(min(unread.values(), key=np.sum).argmax())
        raise BadCell(index, "is not a date of the column's form. Correct it, or pass --date-format.")
    if usual in whole:
        return whole[usual], usual
    chosen, days = next(iter(whole.items()))
    for pattern, other in whole.items():
        # Nearly any 31/01/24 could be a day of 2031, which is a rival only if it brings the dates closer.
        rival = not pattern.startswith("%y") or np.ptp(other[given]) < np.ptp(days[given])
        differing = given & (other != days)
        if rival and differing.any():
            first = "year" if pattern.startswith("%y") else "month"
            problem = f"may have the day or the {first} first. Pass --date-format '{chosen}' or '{pattern}'."
            raise BadCell(int(differing.argmax()), problem)
    return days, chosen
