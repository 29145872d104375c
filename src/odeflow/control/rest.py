"""Keeps steps short enough for the sensitivity of entries that do not move.

Error control sees only what moves. On y′ = -y from y = 0 every step is exact, so steps grow without
bound, and the derivative of those steps is far from the derivative of the ODE. An entry is *dormant* while
it has barely moved since the start or the last stop. As long as there are any, and only when a gradient is
needed, one more evaluation per step measures how fast a nudge to them grows or decays.
"""

import math

import numpy as np
from torch import Tensor

from odeflow.control.norm import ErrorNorm

STEPS_AT_REST = 32
"""A clock whose whole state is dormant takes at least this many steps: nothing else tells its time scale."""


def dormant_entries(norm: ErrorNorm, y: Tensor, slope: Tensor, span: Tensor, rtol: float) -> Tensor:
    """The entries that, at this speed, would move by too few tolerances for their error to be seen."""
    return slope.abs() * span <= norm.scale(y, y) / math.sqrt(min(max(rtol, 1e-8), 1e-2))


def longest_step(rate: np.ndarray, rtol: float, order: int, elapsed: np.ndarray | None) -> np.ndarray:
    """The size that resolves `rate` to about `rtol`.

    Args:
        elapsed: The time since the last stop, for an implicit method. It damps fast modes once they are
            resolved, so its steps may then grow geometrically.
    """
    reach = min(1.0, 3 * max(rtol, 1e-12) ** (1 / (min(order, 8) + 1)))
    size = reach / np.maximum(rate, 1e-300)
    return size if elapsed is None else np.maximum(size, reach / 4 * elapsed)
