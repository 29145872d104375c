"""The default atol, in the units of the state.

The usual value suits a state of about one. A member that is much smaller gets one in proportion, and so does
an entry that starts far below the others, such as the first case of an epidemic.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.problem import Problem
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import is_transformed, to_host

_SMALL_MEMBER = 1e6
_SMALL_ENTRY = 1e3
"""How many times its atol each must be, to keep it."""

_GAP = 1e3
"""Small entries count only if all others are so many times larger, unlike the tail of a bump."""

_SMALLEST_SHARE = 1e-6


class DefaultAtol(float):
    """An atol that the user has not given."""


def fitted_atol(usual: float, sizes: Sequence[np.ndarray], like: Tensor) -> float | list[Tensor]:
    """For members whose entries are about as large as those of `sizes`."""
    if all(_is_usual(size, usual) for size in sizes):
        return usual
    tops = [float(size.max(initial=0)) for size in sizes]
    # A member that is zero has no size of its own.
    units = [top or max(tops) for top in tops]
    members = [usual * unit if 0 < unit < _SMALL_MEMBER * usual else usual for unit in units]
    atols = [_by_entry(usual, atol, size) for atol, size in zip(members, sizes, strict=True)]
    if all(isinstance(atol, float) for atol in atols) and len(set(members)) == 1:
        return members[0]
    dtype = torch.promote_types(like.real.dtype, torch.float32)
    return [torch.tensor(atol, dtype=dtype, device=like.device) for atol in atols]


def _is_usual(size: np.ndarray, usual: float) -> bool:
    if not size.size:
        return False
    # On short arrays, argmin and argmax take a fraction of the time of min and max.
    return (
        size.item(size.argmax()) >= _SMALL_MEMBER * usual and size.item(size.argmin()) >= _SMALL_ENTRY * usual
    )


def _by_entry(usual: float, atol: float, size: np.ndarray) -> float | np.ndarray:
    is_small = size < _SMALL_ENTRY * atol
    largest = size.max(initial=0, where=is_small)
    if not largest or size.min(initial=np.inf, where=~is_small) < _GAP * largest:
        return atol
    if size.ndim > 1:  # An entry that is zero has the units of its row.
        size = np.where(size > 0, size, size.max(tuple(range(1, size.ndim)), keepdims=True))
    is_scaled = (size > 0) & (size <= largest)
    return np.where(is_scaled, usual * np.maximum(size.astype(float), _SMALLEST_SHARE * largest), atol)


def known_sizes(problem: Problem) -> list[np.ndarray]:
    """How large each entry is at the start, or is made by a jump."""
    sizes = [_size(leaf) for leaf in leaves_of(problem.y0)]
    for place, deltas in enumerate(problem.schedule.jump_deltas):
        sizes[place] = np.fmax(sizes[place], peak(deltas))
    return sizes


def peak(path: Tensor) -> np.ndarray:
    """The largest size of each entry along the first dimension."""
    return np.fmax.reduce(_size(path), 0, initial=0)


def _size(tensor: Tensor) -> np.ndarray:
    if tensor.dtype not in (torch.float32, torch.float64) or is_transformed():
        tensor = tensor.detach().abs().to(torch.promote_types(tensor.real.dtype, torch.float32))
    return np.asarray(np.abs(to_host(tensor)))
