"""Notices when stability, not accuracy, holds an explicit method's steps down."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from odeflow.control.norm import ErrorNorm
from odeflow.torch_private.transforms import to_host

CHECK_EVERY = 500
"""Attempts between two checks, each of which costs a few evaluations."""

PATIENCE = 0.1
"""The share of `max_steps` that a stiff or chattering clock may go on to use."""

ITERATIONS = 6
NEAR_THE_LIMIT = 0.7
WIDER = 8
STEADY = 0.5
"""A rate that falls below this share on differences so many times wider is that of a jump."""

GOLDEN = 0.6180339887
SMALLEST_NUDGE = 1e-12


def nudge_sizes(norm: ErrorNorm, y: Tensor) -> Tensor:
    """Per entry, a change that is small against the state, and large against its rounding.

    The sizes are uneven, so that they do not line up with an eigenvector of a regular grid.
    """
    golden = torch.arange(y.numel(), device=y.device).mul(GOLDEN).frac().add(0.5).view(y.shape)
    smallness = (norm.atol / norm.rtol).clamp(SMALLEST_NUDGE, 1)
    if norm.is_noisy:
        smallness = smallness + y.abs().mean(1, keepdim=True)
    return norm.eps**0.5 * (y.abs() + smallness) * golden.to(y.dtype)


def growth_rate(
    field: Callable[[Tensor], Tensor], norm: ErrorNorm, y: Tensor, times: float = 1
) -> np.ndarray:
    """Per row, the Jacobian's largest |λ|, by power iteration on so many `times` the usual differences."""
    slope = field(y)
    sizes = times * nudge_sizes(norm, y)
    direction = torch.ones_like(y)
    growths = []
    for _ in range(ITERATIONS):
        image = ((field(y + sizes * direction) - slope) / sizes).nan_to_num(0, 0, 0)
        growths.append(image.abs().amax(1))
        direction = (image / growths[-1][:, None]).nan_to_num(0, 0, 0)
    # Two rounds together, since a complex pair makes single ones alternate.
    return to_host(growths[-1].sqrt() * growths[-2].sqrt()).astype(float)
