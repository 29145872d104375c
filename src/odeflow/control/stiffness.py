"""Notices when stability, not accuracy, holds an explicit method's steps down."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from odeflow.control.norm import ErrorNorm
from odeflow.core.torch_private.transforms import to_host

CHECK_EVERY = 500
"""Attempts between two checks, each of which costs a few evaluations."""

_ITERATIONS = 6
_NEAR_THE_LIMIT = 0.7


def nudge_sizes(norm: ErrorNorm, y: Tensor) -> Tensor:
    """Per entry, a change that is small against the state, and large against its rounding.

    The sizes are uneven, so that they do not line up with an eigenvector of a regular grid.
    """
    golden = torch.arange(y.numel(), device=y.device).mul(0.6180339887).frac().add(0.5).view(y.shape)
    smallness = (norm.atol / norm.rtol).clamp(1e-12, 1)
    return norm.eps**0.5 * (y.abs() + smallness) * golden.to(y.dtype)


def spectral_radius(field: Callable[[Tensor], Tensor], norm: ErrorNorm, y: Tensor) -> np.ndarray:
    """Per row, the largest |λ| of the field's Jacobian at `y`, by power iteration on differences."""
    sizes, slope = nudge_sizes(norm, y), field(y)
    direction, growths = torch.ones_like(y), []
    for _ in range(_ITERATIONS):
        image = (field(y + sizes * direction) - slope) / sizes
        growths.append(image.abs().amax(1))
        direction = (image / growths[-1][:, None]).nan_to_num(0, 0, 0)
    # Two rounds together, since a complex pair makes single ones alternate.
    return np.nan_to_num(to_host((growths[-1] * growths[-2]).sqrt()).astype(float), posinf=0)


def is_stiff(
    size: np.ndarray, radius: np.ndarray, stability_limit: float, remaining: np.ndarray, max_steps: int
) -> np.ndarray:
    """Whether steps sit at the edge of stability, with too many of them still to go."""
    return (size * radius > _NEAR_THE_LIMIT * stability_limit) & (remaining > size * (max_steps / 10))
