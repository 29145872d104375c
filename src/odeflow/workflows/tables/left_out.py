"""Rows that play no part in a result, and how users are told of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types


class LeftOut(NamedTuple):
    """Some rows, by their numbers, and why.

    Attributes:
        surprising: Whether the file did not ask for it itself, so that a warning is due.
    """

    rows: pd.Index
    reason: str
    surprising: bool = False

    def describe(self, most: int | None = None) -> str:
        """Such as "rows 3, 7-9: MDV is not 0", with no more than `most` runs of rows."""
        rows = self.rows.unique()
        firsts, lasts = _runs(rows)
        runs = [f"{a}" if a == b else f"{a}-{b}" for a, b in zip(firsts[:most], lasts[:most], strict=True)]
        rest = f" and others, {len(rows):,} in all" if len(runs) < len(firsts) else ""
        return f"row{'s' * (len(rows) > 1)} {', '.join(runs)}{rest}: {self.reason}"


def _runs(rows: pd.Index) -> tuple[Sequence[object], Sequence[object]]:
    """The first and the last of each run of consecutive rows."""
    if not types.is_integer_dtype(rows):
        return list(rows), list(rows)
    numbers = np.sort(rows.to_numpy())
    starts = np.append(True, np.diff(numbers) > 1)
    return numbers[starts].tolist(), numbers[np.roll(starts, -1)].tolist()
