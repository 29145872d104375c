"""Turns spellings into numbers and dates. Whatever cannot be read for certain raises `BadCell`."""

import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

_MISSING_WORDS = ("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "missing", "\\n")
MISSING = frozenset(["", ".", "-", "--", "–", "—", "?", *_MISSING_WORDS])
_NUMERIC = re.compile(r"[-+−]?[.,]?\d[\d.,\s']*([eE][-+]?\d+)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands} ']\d{{3}})+)"
    return re.compile(rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


class BadCell(Exception):
    """The spelling at `index` cannot be read; `problem` completes the sentence "<cell> ..."."""

    def __init__(self, index: int, problem: str):
        self.index, self.problem = index, problem


def fold(name: object) -> str:
    """Returns the form in which names are compared: without padding, case or Unicode variants."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def looks_numeric(text: str) -> bool:
    return _NUMERIC.fullmatch(text.strip()) is not None


def _plain(text: str) -> str:
    # NFKC would turn 10² into 102, so only full-width forms and spaces go through it.
    if text.isascii():
        return text
    wide = (unicodedata.normalize("NFKC", c) if c.isspace() or "！" <= c <= "～" else c for c in text)
    return "".join(wide).replace("−", "-")


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """Returns the decimal marks that these spellings prove: 1,5 proves the comma, and 1,500 nothing."""
    marks = set()
    for text in map(_plain, texts):
        fitting = [mark for mark, grammar in _GRAMMARS.items() if grammar.fullmatch(text)]
        if len(fitting) == 1:
            marks.add(fitting[0])
    return marks


def parse_numbers(texts: Sequence[str], decimal: str | None, elsewhere: set[str]) -> np.ndarray:
    """Parses one column's spellings; an empty one is NaN.

    Args:
        texts: The spellings, stripped.
        decimal: The decimal mark, if the user gave it.
        elsewhere: The marks that the table's other columns prove.
    """
    texts = [_plain(text) for text in texts]
    decimal = decimal or _choose_decimal(texts, elsewhere)
    grammar = _GRAMMARS[decimal]
    to_python = str.maketrans({".": None, ",": None, " ": None, "'": None} | {decimal: "."})
    numbers = np.full(len(texts), np.nan)
    for index, text in enumerate(texts):
        if grammar.fullmatch(text):
            numbers[index] = float(text.translate(to_python))
        elif decimal_marks([text]):
            raise BadCell(index, f"does not use '{decimal}' as its decimal mark. Use one mark throughout.")
        elif text:
            raise BadCell(index, "is not a number. Correct it, or declare it a missing value with --na.")
    return numbers


def _choose_decimal(texts: Sequence[str], elsewhere: set[str]) -> str:
    if "," not in elsewhere and not any("," in text for text in texts):
        return "."
    if own := decimal_marks(texts):
        return min(own, key=lambda mark: (-sum(mark in text for text in texts), mark))
    doubtful = [index for index, text in enumerate(texts) if _EITHER_WAY.fullmatch(text)]
    used = {texts[index][-4] for index in doubtful}
    if not doubtful or (len(used) == 1 and used <= elsewhere and (used == {"."} or len(elsewhere) == 1)):
        return used.pop() if used else "."
    raise BadCell(doubtful[0], "may have a decimal or a thousands mark. Pass --decimal . or --decimal ,")


def parse_dates(texts: Sequence[str], date_format: str | None) -> np.ndarray:
    """Parses one column's spellings as days since 1970, in UTC if they name a zone; an empty one is NaN."""
    given = np.array([bool(text) for text in texts])
    first = int(given.argmax())
    formats = [date_format] if date_format else _date_formats(texts[first])
    if not formats:
        raise BadCell(first, "is neither a number nor a date. Correct it, or pass --date-format.")
    try:
        readings = [
            to_days(pd.to_datetime(pd.Series(texts), format=f, errors="coerce", utc=True)) for f in formats
        ]
    except (ValueError, re.error) as error:
        raise BadCell(first, f"cannot be read with this --date-format: {error}.") from error
    unread = [given & np.isnan(days) for days in readings]
    whole = [days for days, failed in zip(readings, unread, strict=True) if not failed.any()]
    if not whole:
        index = int(min(unread, key=np.sum).argmax())
        raise BadCell(index, "is not a date of the column's form. Correct it, or pass --date-format.")
    if (differing := given & (whole[0] != whole[-1])).any():
        raise BadCell(
            int(differing.argmax()),
            f"may have the day or the month first. Pass --date-format '{formats[0]}' or '{formats[-1]}'.",
        )
    return whole[0]


def _date_formats(text: str) -> list[str]:
    if re.match(r"\d{4}-\d\d", text):
        return ["ISO8601"]
    orders = [False] if re.match(r"\d{4}", text) else [True, False]
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(text, dayfirst=order) for order in orders]
    formats = list(dict.fromkeys(guess for guess in guesses if guess))
    if len(formats) == 1 and formats[0][:2] + formats[0][3:5] in ("%d%m", "%m%d"):
        formats.append(formats[0][3:5] + formats[0][2] + formats[0][:2] + formats[0][5:])
    return formats


def to_days(dates: pd.Series) -> np.ndarray:
    """Returns days since 1970."""
    since = pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    return (since / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)


def from_days(days: np.ndarray) -> pd.DatetimeIndex:
    """Inverts `to_days`, to the millisecond."""
    return pd.DatetimeIndex(np.round(days * 86_400_000).astype("int64").astype("datetime64[ms]"))
