"""Notices a state that slides along a discontinuity of the field, as a block under dry friction does.

On each side the field points at the other. Every step then crosses, and none can be longer than the
tolerance allows a jump in the field to last, whatever the method.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from odeflow.field.system import System
from odeflow.torch_private.transforms import to_host

LOOK_AHEAD = 16
"""How many steps ahead to look for the discontinuity."""

MOST_OF_MEAN = 4
"""The step counts as at most so many mean steps, since it grows far between two harmless switches."""

HALVINGS = 8

RETURN = 8
"""How many times as long the way back may take as the overshoot did."""


class Probe(NamedTuple):
    """The field around a point.

    Attributes:
        field: `field(ahead, y)` is the state's velocity, that far ahead of each clock.
        slope: That at `y` itself.
        scale: The unit in which each entry is measured.
    """

    system: System
    field: Callable[[np.ndarray, Tensor], Tensor]
    y: Tensor
    slope: Tensor
    scale: Tensor

    def size(self, velocity: Tensor) -> np.ndarray:
        """Per clock, the largest entry."""
        return self.system.per_clock(to_host((velocity / self.scale).abs().nan_to_num(0, 0).amax(1)))

    def onward(self, ahead: np.ndarray) -> Tensor:
        """Where the slope leads."""
        return self.y + self.system.column(ahead) * self.slope


class Jump(NamedTuple):
    """Per clock, two times ahead with the velocities at both; and whether those differ by a jump."""

    low: np.ndarray
    high: np.ndarray
    near: Tensor
    far: Tensor
    found: np.ndarray


def chatters(probe: Probe, step: np.ndarray) -> np.ndarray:
    """Per clock, whether the field jumps within a few steps of that size, and on the far side leads back."""
    jump = _find_jump(probe, LOOK_AHEAD * step)
    return jump.found & _leads_back(probe, jump) if jump.found.any() else jump.found


def _find_jump(probe: Probe, reach: np.ndarray) -> Jump:
    """A smooth change halves with the interval, and a jump does not."""
    low = 0 * reach
    high = reach
    near = probe.slope
    far = probe.field(high, probe.onward(high))
    whole = probe.size(far - near)
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        between = probe.field(middle, probe.onward(middle))
        is_early = probe.size(between - near) >= probe.size(far - between)
        low = np.where(is_early, low, middle)
        high = np.where(is_early, middle, high)
        near = near.where(probe.system.column(is_early), between)
        far = between.where(probe.system.column(is_early), far)
        found = probe.size(far - near) > whole / 4
        if not found.any():
            break
    return Jump(low, high, near, far, found)


def _leads_back(probe: Probe, jump: Jump) -> np.ndarray:
    column = probe.system.column
    width = jump.high - jump.low
    change = jump.far - jump.near
    height = probe.size(change)
    beyond = probe.onward(jump.high)
    # Other entries may have discontinuities of their own close by.
    jumped = (change / probe.scale).abs() > column(height / 2)

    def is_undone(later: np.ndarray, nudge: Tensor) -> np.ndarray:
        velocity = probe.field(jump.high + later, beyond + nudge)
        return probe.size((velocity - jump.near).where(jumped, 0)) < height / 2

    # The jump is the state's, not a switch in time, if nudges of two sizes both undo just that much.
    small, large = (is_undone(0 * width, column(size * width) * change) for size in (2, 8))
    # Far enough to undo the overshoot, and not so far as to meet another discontinuity.
    speed = probe.size(jump.near)
    later = RETURN * width * speed / np.maximum(probe.size(jump.far), speed + 1e-300)
    return small & large & is_undone(later, column(later) * jump.far)
