"""Finds the grid to which a column was rounded.

Without noise that fills the grid's cells, the likelihood of a density has no upper bound: it grows spikes on
the recorded values (Theis, van den Oord and Bethge 2016).
"""

import math
from typing import NamedTuple

import numpy as np

_ON_GRID = 0.8
_FEWEST_CELLS = 10
_NEAR = 1e-3  # Of a step.


class Grid(NamedTuple):
    """The values `origin + k·step`. With no origin, only ties show the step; a step of 0 is no rounding."""

    step: float
    origin: float | None = None

    def within(self, low: float, high: float) -> tuple[float, float]:
        """The outermost values of the grid from `low` to `high`, which `snap` never leaves."""
        if self.origin is None:
            return low, high
        first = math.ceil((low - self.origin) / self.step - _NEAR)
        last = math.floor((high - self.origin) / self.step + _NEAR)
        return self.origin + first * self.step, self.origin + last * self.step

    def snap(self, values: np.ndarray) -> np.ndarray:
        """Rounds to the grid, and to few enough digits that 0.3 is not written as 0.30000000000000004."""
        if self.origin is None:
            return values
        snapped = self.origin + np.rint((values - self.origin) / self.step) * self.step
        if self.step % 1 == self.origin % 1 == 0 and np.abs(snapped).max() < 2**53:
            return snapped.astype(np.int64)
        return np.round(snapped, 4 - math.floor(math.log10(self.step))) + 0.0


def find_grid(values: np.ndarray) -> Grid:
    """Returns the coarsest grid that holds most of a column, which has at least two values.

    Most, not all: where a few rows have one digit more, the finer grid would leave a comb of spikes.
    """
    distinct, counts = np.unique(values, return_counts=True)
    mode = counts.argmax()
    # The commonest value lies on every grid through it, so it has no vote.
    offsets = np.delete(distinct - distinct[mode], mode)
    votes = np.delete(counts, mode)
    gap = float(np.quantile(np.diff(distinct), 0.5, method="lower"))
    decade = math.floor(math.log10(gap))
    steps = {float(f"{m}e{decade + k}") for k in range(-2, 3) for m in (1, 2, 2.5, 5)}
    steps.add(float(f"{gap:.10g}"))
    for step in sorted(steps, reverse=True):
        cells = offsets / step
        fits = (np.abs(cells - np.rint(cells)) < _NEAR) & (np.abs(cells) > 0.5)
        most = fits.sum() >= _FEWEST_CELLS and votes[fits].sum() >= _ON_GRID * votes.sum()
        if fits.all() or most:
            return Grid(step, float(distinct[mode]))
    return Grid(gap if counts[mode] > 1 else 0.0)


def dequantize(values: np.ndarray, grids: list[Grid], rng: np.random.Generator) -> np.ndarray:
    """Moves each value of `[rows, columns]` to a random place in its cell."""
    return values + (rng.random(values.shape) - 0.5) * [grid.step for grid in grids]
