"""The grid on which a solve with noise steps, and by which its random numbers are counted.

Its *cells* are one step long, from each clock's start. A stop cuts a cell in two and does not move the later
ones, so the Wiener process is the same function of time whatever the stops and the outputs are. The kernels'
cells.h follows these rules.
"""

from typing import NamedTuple

import numpy as np

from odeflow.control.steps import FIXED_SLACK, LARGEST_FIXED_SLACK
from odeflow.problem.schedule import Schedule, directions

_PHASES = 2**20
_SCATTER = 0x9E3779B1


class Cells(NamedTuple):
    """Each array has an entry for every column of output times.

    Attributes:
        start: The position of the first cell's beginning.
        size: The step size; or the span, where that is much shorter.
        first: That cell's number, modulo 2³². Cells are numbered from time zero, so a solve that goes on from
            another, or goes back over it, has the same path.
        label: 32 bits that tell this grid from one of another size or phase, whose numbers are unrelated.
    """

    start: np.ndarray
    size: np.ndarray
    first: np.ndarray
    label: np.ndarray
    direction: np.ndarray
    rounding: float

    @classmethod
    def of(cls, schedule: Schedule, step_size: float) -> "Cells":
        t0, end = schedule.times[[0, -1]]
        direction = directions(schedule.times)
        span = np.abs(end - t0)
        size = np.where((span > 0) & (span < step_size / 2), span, step_size)
        from_zero = _snapped(t0 / size, schedule.rounding * np.abs(t0) / size)
        nearest = np.floor(from_zero + 0.5)
        phase = np.rint((from_zero - nearest) * _PHASES).astype(np.int64)
        label = size.astype(np.float32).view(np.int32) ^ phase * _SCATTER
        first = (nearest - (direction < 0)) % 2**32
        return cls(t0 * direction, size, first.astype(np.int64), label % 2**32, direction, schedule.rounding)

    def before(self, position: np.ndarray) -> np.ndarray:
        """How many cells lie before each position `[..., clocks]`, with the fraction of one more."""
        reach = np.maximum(np.abs(position), np.abs(self.start))
        return _snapped((position - self.start) / self.size, self.rounding * reach / self.size)

    def step_end(self, position: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """The end of the present cell, or the stop if that is no later."""
        at_start, at_stop = self.before(np.array([position, stop]))
        following = np.floor(at_start) + 1
        return np.where(at_stop <= following, stop, self.start + following * self.size)

    def number(self, passed: np.ndarray) -> np.ndarray:
        """That of the cell after so many whole ones."""
        return self.first + (self.direction * passed).astype(np.int64)

    def fraction(self, count: np.ndarray, passed: np.ndarray) -> np.ndarray:
        """Where in that cell a count of cells ends, from its earlier end in time."""
        along = count - passed
        return np.where(self.direction < 0, 1 - along, along)


def _snapped(count: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """A time such as 0.3 is off by a rounding, which must not cost a tiny step."""
    whole = np.rint(count)
    return np.where(
        np.abs(count - whole) <= np.minimum(FIXED_SLACK + rounding, LARGEST_FIXED_SLACK), whole, count
    )
