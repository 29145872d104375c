"""The size of the first step (Hairer, Nørsett and Wanner, Solving ODEs I, section II.4)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from odeflow.control.norm import ErrorNorm
from odeflow.field.system import System
from odeflow.torch_private.transforms import to_host

NEGLIGIBLE = 1e-5
FLAT = 1e-15
FALLBACK = 1e-6
SHARE = 0.01
CAUTION = 1e-3
LEAST_OF_SPAN = 1e-20


def first_step(
    system: System,
    norm: ErrorNorm,
    y: Tensor,
    slope: Tensor,
    euler: Callable[[np.ndarray], Tensor],
    span: np.ndarray,
    order: int,
) -> np.ndarray:
    """A size per clock at which the local error should be near the tolerance.

    Args:
        euler: Gives the field after an Euler step of the given sizes.
        span: How far each clock may go.
        order: That of the method's error estimate.
    """
    scale = norm.scale(y, y)

    def sizes(*values: Tensor) -> np.ndarray:
        rows = to_host(norm.size(torch.stack(values) / scale)).astype(float)
        return system.per_clock(np.nan_to_num(rows, nan=1e100, posinf=1e100))

    state, speed = sizes(y, slope)
    is_negligible = np.minimum(state, speed) < NEGLIGIBLE
    guess = np.where(is_negligible, FALLBACK, SHARE * state / np.maximum(speed, NEGLIGIBLE))
    guess = np.maximum(guess, LEAST_OF_SPAN * span)
    probe = np.minimum(guess, span)
    curvature = sizes(euler(probe) - slope)[0] / np.maximum(probe, 1e-100)
    change = np.maximum(speed, curvature)
    size = (SHARE / (change + 1e-100)) ** (1 / (order + 1))
    return np.minimum(guess / SHARE, np.where(change <= FLAT, np.maximum(FALLBACK, CAUTION * guess), size))
