"""Notices when stability, not accuracy, holds an explicit method's steps down."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from odeflow.control.norm import ErrorNorm
from odeflow.torch_private.transforms import to_host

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
    if norm.is_noisy:
        smallness = smallness + y.abs().mean(1, keepdim=True)
    return norm.eps**0.5 * (y.abs() + smallness) * golden.to(y.dtype)


def growth_rates(
    field: Callable[[Tensor], Tensor],
    norm: ErrorNorm,
    y: Tensor,
    slope: Tensor,
    entries: Tensor | bool = True,
) -> Iterator[np.ndarray]:
    """Per row, ever better estimates of the Jacobian's largest |λ|, by power iteration on differences.

    Each costs an evaluation. The first ones are too high where entries differ much in size.

    Args:
        entries: A mask of the entries to which the Jacobian is restricted.
    """
    sizes = nudge_sizes(norm, y)
    direction, previous = torch.ones_like(y) * entries, None
    for _ in range(_ITERATIONS):
        image = ((field(y + sizes * direction) - slope) / sizes).nan_to_num(0, 0, 0) * entries
        growth = image.abs().amax(1)
        direction = (image / growth[:, None]).nan_to_num(0, 0, 0)
        # Two rounds together, since a complex pair makes single ones alternate.
        yield to_host(growth if previous is None else growth.sqrt() * previous.sqrt()).astype(float)
        previous = growth


def spectral_radius(field: Callable[[Tensor], Tensor], norm: ErrorNorm, y: Tensor) -> np.ndarray:
    """Per row, the largest |λ| of the field's Jacobian at `y`."""
    *_, radius = growth_rates(field, norm, y, field(y))
    return radius


def is_stiff(
    size: np.ndarray, radius: np.ndarray, stability_limit: float, remaining: np.ndarray, most_steps: float
) -> np.ndarray:
    """Whether steps sit at the edge of stability, with too many of them still to go."""
    return (size * radius > _NEAR_THE_LIMIT * stability_limit) & (remaining > size * most_steps)
