"""Clock times such as `8:30 AM`, and lengths of time such as `1:30`, `90 min` or `Day 3`."""

import re
from typing import NamedTuple

SECONDS = {"s": 1, "min": 60, "h": 3600, "days": 86_400, "weeks": 604_800}
SECONDS |= {"months": 2_629_800, "years": 31_557_600}  # of the Julian year
_SPELLINGS = {
    "s": "s sec secs second seconds",
    "min": "m min mins minute minutes mm:ss m:ss",
    "h": "h hr hrs hour hours hh:mm h:mm hh:mm:ss h:mm:ss",
    "days": "d day days",
    "weeks": "w wk wks week weeks",
    "months": "mo month months",
    "years": "y yr yrs year years",
}
_UNITS = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_NUMBER = r"(?:\d+(?:[.,]\d+)?|\.\d+)"
CLOCK = r"(?:\d+:[0-5]\d(?::[0-5]\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\.?)?|\d\d? ?[ap]\.?m\.?)"
_CLOCK = re.compile(rf"[-+]?{CLOCK}")
_PART = rf"({_NUMBER}) ?([a-z]+)\.?,? ?"
_PARTS = re.compile(rf"(-?)((?:{_PART})+)(?P<rest>\+?{CLOCK}|[0-5]\d)?")
_LABELLED = re.compile(rf"([a-z]+)[ _.]?(-?{_NUMBER})")
_LONGEST = 60  # characters


class Duration(NamedTuple):
    """A length of time, with the unit in which it was written. A clock's unit is `None`."""

    seconds: float
    unit: str | None


def time_unit(spelling: str | None) -> str | None:
    """Returns the key of `SECONDS` that a word such as "hr" stands for, if there is one."""
    return _UNITS.get((spelling or "").strip().lower())


def parse_clock(text: str) -> float | None:
    """Returns the seconds in `h:mm` or `h:mm:ss`, on a 12-hour clock if it ends in AM or PM."""
    text = text.lower()
    if len(text) > _LONGEST or not _CLOCK.fullmatch(text):
        return None
    fields = [_number(field) for field in re.findall(_NUMBER, text)]
    half = re.search("[ap]", text)
    if half:
        if fields[0] > 12:
            return None
        fields[0] = fields[0] % 12 + 12 * (half[0] == "p")
    seconds = sum(field * size for field, size in zip(fields, (3600, 60, 1), strict=False))
    return -seconds if text[0] == "-" else seconds


def parse_duration(text: str) -> Duration | None:
    """Reads a clock, `1 h 30 min`, `1h30`, `Week 2`, ISO 8601's `PT90M`, or pandas' `1 days 06:00:00`."""
    if len(text) > _LONGEST:
        return None
    seconds = parse_clock(text)
    if seconds is not None:
        return Duration(seconds, None)
    text = text.lower()
    if re.match(r"p(\d+d)?t\d|p\d+[dw]$", text):
        text = text[1:].replace("t", "")
    labelled = _LABELLED.fullmatch(text)
    if labelled:
        text = f"{labelled[2]} {labelled[1]}"
    match = _PARTS.fullmatch(text)
    written = re.findall(_PART, match[2]) if match else []
    parts = [(_number(size), _UNITS.get(word, "")) for size, word in written]
    if not match or not all(unit for _, unit in parts):
        return None
    seconds = sum(size * SECONDS[unit] for size, unit in parts)
    sign = -1 if match[1] else 1
    rest = match["rest"]
    last = parts[-1][1]
    if not rest:
        return Duration(sign * seconds, last if len(parts) == 1 else "h")
    if rest.isdigit():
        return Duration(sign * (seconds + 60 * int(rest)), "h") if last == "h" else None
    clock = parse_clock(rest)
    # In pandas' "-1 days +23:00:00" the sign belongs to the days alone.
    return None if clock is None else Duration(sign * seconds + clock, "h")


def _number(text: str) -> float:
    return float(text.replace(",", "."))
