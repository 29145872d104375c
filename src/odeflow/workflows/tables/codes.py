"""Numbers such as -999 that stand for "unknown"."""

from collections.abc import Sequence

import numpy as np

_LARGE = [sign * (10**digits - 1) for digits in range(2, 7) for sign in (1, -1)] + [999.9, -99.9, -999.9]
_SMALL = [-1, -9]  # these are often real, so they need more evidence
_FEWEST_OTHERS = 5
_APART = 3  # times the range of the other values


def find_codes(
    values: np.ndarray, na: Sequence[str] = (), known: Sequence[float] | None = None
) -> list[float]:
    """Returns the customary codes in a column that cannot be measurements like its other values.

    A code is the only negative number among positive ones, or lies far outside their range.

    Args:
        values: The column, NaN where it is empty.
        na: What the user declared missing. With "" among it, nothing is taken for a code.
        known: The range of the training table's values, if this table is not that one.
    """
    suspect = np.isin(values, _LARGE + _SMALL)
    if "" in na or not suspect.any():
        return []
    others = values[~suspect & ~np.isnan(values)]
    if known is None and len(np.unique(others)) < _FEWEST_OTHERS:
        return []
    low, high = known or (np.inf, -np.inf)
    low = min(low, others.min(initial=np.inf))
    high = max(high, others.max(initial=-np.inf))
    codes = []
    for code, count in zip(*np.unique(values[suspect], return_counts=True), strict=True):
        gap = max(low - code, code - high)
        # A score from -1 to 10 has whole numbers that run up to its -1, and a frosty day may be -1.0 once.
        on_scale = gap <= 1 and (others == np.rint(others)).all()
        wrong_sign = code < 0 <= low and (code in _LARGE or bool(known) or (count > 1 and not on_scale))
        if wrong_sign or gap > max(_APART * (high - low), abs(code) / 2):
            codes.append(float(code))
    return codes


def code_reason(name: str, code: float) -> str:
    return f"the {code:g} in {name!r} is taken for a code that means unknown (--na '' keeps such numbers)"
