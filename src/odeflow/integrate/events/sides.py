"""What is known of the events' conditions between two steps. All on the host."""

from typing import NamedTuple

import numpy as np

from odeflow.integrate.events.crossings import Bracket

MARGIN = 16
"""How many times its rounding a condition, or the time, must move between two firings."""


class Sides(NamedTuple):
    """Each array is `[events, clocks]`.

    Attributes:
        value: The latest value, less `offset`.
        side: The side of zero that it is on, or is leaving toward; 0 if unknown.
        peak: The farthest from zero that it has been since it was last due, and `reach` ever.
        offset: Where it restarted, if that was just short of the side that it is leaving toward.
        blur: How near to zero it was known to be when it was last due.
        last: The position at which it was.
        due: Whether it is still to fire at the clock's present position.
    """

    value: np.ndarray
    side: np.ndarray
    peak: np.ndarray
    offset: np.ndarray
    blur: np.ndarray
    reach: np.ndarray
    last: np.ndarray
    due: np.ndarray

    @classmethod
    def unknown(cls, events: int, clocks: int) -> "Sides":
        """Before the first step."""
        zero = np.zeros((events, clocks))
        return cls(zero, zero, zero, zero, zero, zero, zero - np.inf, zero > 0)

    def at_zero(self, value: np.ndarray) -> np.ndarray:
        """Which conditions are zero, or have not measurably left the root at which they were due."""
        return (value == 0) | (np.fmax(self.peak, np.abs(value)) <= self.blur)

    def restarted(self, fresh: np.ndarray, value: np.ndarray, heading: np.ndarray) -> "Sides":
        """After a discontinuity on the `fresh` clocks. A condition at zero takes the side it heads for."""
        at_zero = self.at_zero(value)
        side = np.where(at_zero, np.where(heading == 0, self.side, heading), np.sign(value))
        offset = np.where(at_zero & (np.sign(value) != side), value, 0)
        return self._replace(
            value=np.where(fresh, value - offset, self.value),
            side=np.where(fresh, side, self.side),
            offset=np.where(fresh, offset, self.offset),
        )

    def bracket(self) -> Bracket:
        """The whole of the next step."""
        zero = np.zeros(self.value.shape[1])
        peak = np.fmax(self.peak, np.abs(self.value))
        return Bracket(zero, zero + 1, self.value, self.value, self.side, peak)

    def moved_to(self, bracket: Bracket) -> "Sides":
        """At the bracket's lower end. Far from zero the offset is dropped, so that a root cannot creep."""
        kept = np.where(np.abs(bracket.before) > MARGIN * self.blur, 0, self.offset)
        return self._replace(
            value=bracket.before + (self.offset - kept),
            side=bracket.side,
            peak=bracket.peak,
            offset=kept,
            reach=np.fmax(self.reach, bracket.peak),
        )

    def falling_due(
        self, due: np.ndarray, position: np.ndarray, rounding: np.ndarray, noise: np.ndarray
    ) -> tuple["Sides", np.ndarray]:
        """With the conditions `due` at their roots; and which of those have stalled.

        Args:
            rounding: The step by which each crossed zero, and `noise` the rounding of its arguments.
        """
        # Firing again without having left zero, or with no time gone by, would never end.
        stalled = (self.peak <= MARGIN * rounding) & (self.last > -np.inf)
        stalled |= position - self.last <= MARGIN * np.spacing(np.abs(position))
        sides = self._replace(
            peak=np.where(due, 0, self.peak),
            blur=np.where(due, 2 * (rounding + noise + np.abs(self.offset)), self.blur),
            last=np.where(due, position, self.last),
            due=self.due | due,
        )
        return sides, due & stalled
