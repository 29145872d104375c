"""Turns spellings into numbers. Whatever cannot be read for certain raises `BadCell`."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

_MISSING_WORDS = ("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "missing", "\\n")
MISSING_TEXT = frozenset(["", ".", "?", *_MISSING_WORDS])
# Among numbers these mean that there is none. Among words they are levels: HER2 "-", treatment "None".
MISSING = MISSING_TEXT | {"-", "--", "–", "—", "none"}
BELOW = -1
ABOVE = 1
_BELOW_WORDS = "blq|bql|bloq|blloq|blod|bld|bdl|(?:<|below) ?(?:l?lo[qd]|[lm]?dl|ql)"
_ABOVE_WORDS = "alq|aql|aloq|(?:>|above) ?u?loq"
_CENSORED = {
    BELOW: re.compile(rf"(?:{_BELOW_WORDS})(?: ?\(?<? ?([\d.,]+)\)?)?|(?:<=?|≤) ?(.+)"),
    ABOVE: re.compile(rf"(?:{_ABOVE_WORDS})(?: ?\(?>? ?([\d.,]+)\)?)?|(?:>=?|≥) ?(.+)"),
}
_NUMERIC = re.compile(r"[-+−]?[.,]?\d[\d.,\s']*([eE][-+]?\d+)?")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands} ']\d{{3}})+)"
    return re.compile(rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


class BadCell(Exception):
    """The spelling at `index` cannot be read; `problem` completes the sentence "<cell> ..."."""

    def __init__(self, index: int, problem: str):
        self.index = index
        self.problem = problem


def looks_numeric(text: str) -> bool:
    return _NUMERIC.fullmatch(text.strip()) is not None


def plain(text: str) -> str:
    """Returns `text` with ordinary digits, spaces and minus signs."""
    # NFKC would turn 10² into 102, so only full-width forms and spaces go through it.
    if text.isascii():
        return text
    wide = (unicodedata.normalize("NFKC", c) if c.isspace() or "！" <= c <= "～" else c for c in text)
    return "".join(wide).replace("−", "-")


def split_censored(text: str) -> tuple[int, str]:
    """Returns `BELOW` and "0.5" for `<0.5`, `BELOW` and "" for `BLQ`, and 0 and itself for any other text."""
    if not text[:1].isdigit():
        for side, pattern in _CENSORED.items():
            match = pattern.fullmatch(plain(text).lower())
            if match:
                return side, match[1] or match[2] or ""
    return 0, text


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """Returns the decimal marks that these spellings prove: 1,5 proves the comma, and 1,500 nothing."""
    marks = set()
    for text in map(plain, texts):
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
    texts = [plain(text) for text in texts]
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
    own = decimal_marks(texts)
    if own:
        return min(own, key=lambda mark: (-sum(mark in text for text in texts), mark))
    doubtful = [index for index, text in enumerate(texts) if _EITHER_WAY.fullmatch(text)]
    used = {texts[index][-4] for index in doubtful}
    if not doubtful or (len(used) == 1 and used == elsewhere):
        return used.pop() if used else "."
    raise BadCell(doubtful[0], "may have a decimal or a thousands mark. Pass --decimal . or --decimal ,")
