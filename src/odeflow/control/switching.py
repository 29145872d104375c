"""How a clock approaches a switch of the field, whose time is not known ahead.

A step in which a switch changes sides must be very short, so an attempt that is not is cut to end just before
the switch. kernels/switches.h follows these rules.
"""

from typing import NamedTuple

import numpy as np

SHORT_OF = 0.98
"""How much of the way to the switch a cut attempt goes. The first guess is rough, as its stages crossed."""

LEAST_CUT = 0.02
MOST_CUT = 0.9
ROUNDINGS = 16
"""A crossing may always last so many roundings of its time."""

STATE_ROUNDINGS = 4
"""It may also last while an entry of the state moves so many roundings, if that is all the way to the switch.
Shorter steps would leave the entry where it is, and time would pass without it."""

MOST_REFUSED = 30
"""A clock fails once so many attempts in a row were refused for a jump that close."""

SLIDING_GROWTH = 30.0
SLIDING_GAP = 100.0
SLIDING_SHARE = 0.01
"""A state that slides along a switch crosses it again and again. A crossing that follows another within so
many of its sizes may be so many times longer, up to that share of the longest attempt."""


class Crossings(NamedTuple):
    """Per clock, the longest attempt so far, and the end and the size of the latest step across a switch.

    Attributes:
        refused: The attempts since then whose error came from a jump a few roundings away.
    """

    longest: np.ndarray
    position: np.ndarray
    size: np.ndarray
    refused: np.ndarray

    @classmethod
    def none(cls, clocks: int) -> "Crossings":
        return cls(*np.zeros((4, clocks)))

    def allowed(self, position: np.ndarray, rtol: float, eps: float) -> np.ndarray:
        """The longest step from there that may cross, for times with the relative rounding `eps`."""
        is_sliding = position - self.position <= SLIDING_GAP * self.size
        sliding = np.minimum(SLIDING_GROWTH * self.size, SLIDING_SHARE * self.longest) * is_sliding
        least = np.maximum(max(rtol, eps) * self.longest, ROUNDINGS * eps * np.abs(position))
        return np.maximum(sliding, least)


def cut(size: np.ndarray, theta: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The size to try after one in which a switch seemed to lie at the fraction `theta`."""
    return np.maximum(size * np.clip(SHORT_OF * theta, LEAST_CUT, MOST_CUT), MOST_CUT * allowed)
