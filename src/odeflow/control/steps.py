"""Where a step ends, and how long the next one is. Each array has an entry per clock.

The kernels' controller.h follows these rules, and is given the constants of this package by name.
"""

import numpy as np

from odeflow.control.controller import Controller

LANDING_SLACK = 1e-6
"""A step lands on its stop if it falls short by this share, so that rounding splits no step in two."""

FIXED_SLACK = 1e-7
LARGEST_FIXED_SLACK = 0.01
"""The same for a fixed step, and the most that the rounding of the stop's time may raise it to."""

SMALLEST_OF_SPAN = 1e-35
SMALLEST_OF_POSITION = 4 * 2.0**-52
STUCK = 1.3
"""A clock fails when it rejects a step of at most this many of the smallest size."""

AFTER_REJECTION = 0.95
"""The largest factor by which a rejected step is tried again."""


def fixed_end(position: np.ndarray, stop: np.ndarray, size: float, rounding: float) -> np.ndarray:
    """The end of a fixed step. A time such as 0.3 is off by `rounding`, which must not cost a tiny step."""
    slack = np.minimum(FIXED_SLACK * size + rounding * np.abs(stop), LARGEST_FIXED_SLACK * size)
    return np.where(position + size >= stop - slack, stop, position + size)


def smallest_size(controller: Controller, position: np.ndarray, span: np.ndarray) -> np.ndarray:
    """The shortest step that is allowed, and that still moves a clock."""
    floor = np.maximum(SMALLEST_OF_SPAN * span, controller.min_step)
    return np.maximum(SMALLEST_OF_POSITION * np.abs(position), floor)


def adaptive_end(position: np.ndarray, stop: np.ndarray, size: np.ndarray, least: np.ndarray) -> np.ndarray:
    """The end of a step of about that size, and at least `least` unless the stop is nearer."""
    size = np.maximum(size, least)
    remaining = stop - position
    # Two even steps are more accurate than a long one and a sliver, and cost the same.
    evened = np.minimum(size, np.maximum(remaining / 2, least))
    return np.where(size * (1 + LANDING_SLACK) >= remaining, stop, position + evened)


def next_size(factor: np.ndarray, used: np.ndarray, wanted: np.ndarray, lands: np.ndarray) -> np.ndarray:
    """The size after a step that `used` so much of what was `wanted`."""
    # A step that a stop cut short says little about the next, unless it calls for a shorter one.
    return np.where(lands & (factor >= 1), np.maximum(used * factor, wanted), used * factor)
