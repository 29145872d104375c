"""Everything that passes from one step to the next. Nothing here is changed in place.

Decisions are made on the host, in float64, from one read of the error per attempt. To autograd they are
constants, so a step is an ordinary differentiable function of its `Carry`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from odeflow.field.state import Snapshot
from odeflow.integrate.events.locator import Hits
from odeflow.integrate.events.sides import Sides
from odeflow.integrate.outputs import LocalInterpolation, Saved
from odeflow.integrate.switches.approach import Watch
from odeflow.integrate.timeline import Interval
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
        zero = np.zeros(len(start), np.int64)
        no = zero > 0
        return cls(start, zero + size, zero + 1.0, no, zero, zero, ~no, ~no, no, zero, zero, zero, start)

    def retry(self, sizes: np.ndarray) -> "Clocks":
        """Rejects the step of each clock that has a positive entry in `sizes`, which it tries next."""
        again = sizes > 0
        size = np.where(again, sizes, self.size)
        return self._replace(size=size, retrying=self.retrying | again, rejected=self.rejected + again)

    def fail(self, failed: np.ndarray, status: int | np.ndarray) -> "Clocks":
        """Stops those clocks, if there are any. They count as fresh, so a harmless state replaces theirs."""
        if not failed.any():
            return self
        status = np.where(failed, status, self.status)
        return self._replace(running=self.running & ~failed, fresh=self.fresh | failed, status=status)


class Carry(NamedTuple):
    """The differentiable side of a solve.

    Attributes:
        variation: δt, `[clocks]` zeros that carry the gradient of the current time, if any time needs one.
            Step sizes are constants, so a change in the last stop or event moves every step after it.
    """

    point: Point
    variation: Tensor | None

    def tensors(self) -> list[Tensor | None]:
        """Its parts as a flat list."""
        return [self.point.y, self.point.slope, self.variation, *self.point.memory]


class State(NamedTuple):
    """A solve between two steps. `sides` is the events' own, and `watch` the switches'."""

    clocks: Clocks
    carry: Carry
    sides: Sides | None = None
    watch: Watch | None = None


class Record(NamedTuple):
    """What it takes to repeat a step without deciding anything again.

    Attributes:
        state: The carry from before it, beside clocks and watches that already reflect its decisions.
        field_states: The field's own state before the step's first evaluation, and before its attempt.
            Rejected attempts and the guards' probes lie between the two.
        crosses: Per clock, whether the step is one across a switch of the field.
    """

    state: State
    interval: Interval
    accepted: np.ndarray
    field_states: tuple[Snapshot | None, Snapshot | None]
    hits: Hits | None = None
    crosses: np.ndarray | None = None


class Move(NamedTuple):
    """The result of a step.

    Attributes:
        covered: Per clock, the position below which `path` holds.
        deviation: As in `Trial`.
    """

    state: State
    saved: list[Saved]
    record: Record | None = None
    path: LocalInterpolation | None = None
    covered: np.ndarray | None = None
    deviation: Callable[[], Tensor] | None = None
