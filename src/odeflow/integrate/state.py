"""Everything that passes from one transition to the next. Nothing here is changed in place.

Decisions are made on the host, in float64, from one read of the error per attempt. To autograd they are
constants, so a transition is an ordinary differentiable function of its `Carry`.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from odeflow.methods.base import Point


class Clocks(NamedTuple):
    """The host's side of a solve; each array has an entry per clock.

    Attributes:
        position: The time, multiplied by the clock's direction.
        size: The length of step to try next; NaN until the first is chosen.
        ratio: The error ratio of the last accepted step.
        retrying: Whether the last attempt was rejected.
        segment: The index of the next stop.
        saved: How many outputs have been written.
        fresh: Whether the method must start anew here, as after a jump.
        halted: Whether an event stopped the clock.
        checked: The position at the last check for stiffness and chatter.
        attempts: How many attempts the solve has made, on all clocks at once.
        culprit: The row with the largest error when a clock failed.
    """

    position: np.ndarray
    size: np.ndarray
    ratio: np.ndarray
    retrying: np.ndarray
    segment: np.ndarray
    saved: np.ndarray
    fresh: np.ndarray
    running: np.ndarray
    halted: np.ndarray
    status: np.ndarray
    accepted: np.ndarray
    rejected: np.ndarray
    checked: np.ndarray
    attempts: int = 0
    culprit: int | None = None

    @classmethod
    def at(cls, start: np.ndarray, size: float) -> "Clocks":
        """Clocks that have not moved yet."""
        zero, no = np.zeros(len(start), np.int64), np.zeros(len(start), bool)
        return cls(start, zero + size, zero + 1.0, no, zero, zero, ~no, ~no, no, zero, zero, zero, start)

    def retry(self, sizes: np.ndarray) -> "Clocks":
        """Rejects the step of each clock that has a positive entry in `sizes`, which it tries next."""
        again = sizes > 0
        return self._replace(
            size=np.where(again, sizes, self.size),
            retrying=self.retrying | again,
            rejected=self.rejected + again,
        )

    def fail(self, failed: np.ndarray, status: int | np.ndarray) -> "Clocks":
        """Stops those clocks. They count as fresh so that a harmless state replaces theirs."""
        return self._replace(
            running=self.running & ~failed,
            fresh=self.fresh | failed,
            status=np.where(failed, status, self.status),
        )


class Carry(NamedTuple):
    """The differentiable side of a solve.

    Attributes:
        shift: `[clocks]` zeros that carry the gradient of the current time, if any time needs one. Step
            sizes are constants, so a change in the last stop or event moves every step after it.
    """

    point: Point
    shift: Tensor | None

    def tensors(self) -> list[Tensor | None]:
        """Its parts as a flat list."""
        return [self.point.y, self.point.slope, self.shift, *self.point.memory]

    @classmethod
    def of(cls, tensors: list[Tensor | None]) -> "Carry":
        """The inverse of `tensors`."""
        y, slope, shift, *memory = tensors
        assert y is not None
        return cls(Point(y, slope, tuple(part for part in memory if part is not None)), shift)


class Plan(NamedTuple):
    """One attempt, per clock: from `start` to `end`, which is the next stop if it `lands`."""

    start: np.ndarray
    end: np.ndarray
    lands: np.ndarray
    segment: np.ndarray

    def only(self, moving: np.ndarray) -> "Plan":
        """The same plan, with all other clocks standing still."""
        return Plan(self.start, np.where(moving, self.end, self.start), self.lands & moving, self.segment)
