"""The range that a column's samples may have.

The tails that keep an outlier's score sensible would now and then give an absurd sample, such as 103%.
"""

import math

import numpy as np

from odeflow.workflows.density.rounding import Grid

_MARGIN = 0.1
_NATURAL = np.array([0.0, 1.0, 100.0])
"""The ends of amounts, of proportions and of percentages."""
_FEWEST_IN_A_PILE = 3


def sample_limits(values: np.ndarray, grids: list[Grid]) -> list[list[float]]:
    """The lowest and the highest values: each column's range, widened at the ends where the data thin out."""
    limits = []
    for column, grid in zip(np.sort(values, 0).T, grids, strict=True):
        low = -_upper_limit(-column[::-1], -_NATURAL)
        limits.append(grid.within(low, _upper_limit(column, _NATURAL)))
    return np.transpose(limits).tolist()


def _upper_limit(ordered: np.ndarray, natural: np.ndarray) -> float:
    highest = ordered[-1]
    widened = highest + _MARGIN * np.ptp(ordered)
    crosses = ((highest <= natural) & (natural <= widened)).any()
    return float(highest if crosses or _piles_up(ordered) else widened)


def _piles_up(ordered: np.ndarray) -> bool:
    """Whether the last few values, for any few, lie at least half as densely as all do over their range."""
    counts = np.arange(_FEWEST_IN_A_PILE, math.isqrt(len(ordered)) + 1)
    spans = ordered[-1] - ordered[-counts]
    return bool((spans <= 2 * (counts - 1) / len(ordered) * np.ptp(ordered)).any())
