"""Integer arithmetic in a kernel, whose cells are all of the state's floating type.

That is exact for the counts and indices that fields use, but not for an integer of more digits than the type
has, nor for one that wraps around. The kernel checks each as it goes, and gives the solve up if it meets one.
"""

import numpy as np
import torch

from odeflow.backends.native.compiler.program import Program
from odeflow.problem.errors import BackendError


def inexact(dtype: torch.dtype) -> BackendError:
    """The refusal of a kernel that has met such an integer."""
    return BackendError(
        f"the field has an index out of range, or an integer that overflows or that {dtype} cannot hold "
        "exactly. Clamp the index; or subtract a common offset first, or use a wider type"
    )


class Integers:
    """Adds the checks to a program. Each method takes and returns an array of ids.

    Attributes:
        largest: The sum of two integers up to this size is exact.
    """

    def __init__(self, program: Program, dtype: torch.dtype) -> None:
        self.program = program
        self.largest = 1 / torch.finfo(dtype).eps

    def exact(self, ids: np.ndarray, terms: int = 1, factors: int = 1) -> np.ndarray:
        """Arguments of an integer operation, which may sum so many products of so many of them."""
        bound = (self.largest / terms) ** (1 / factors)
        return self._within(ids, -bound, bound)

    def stored(self, ids: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        """Results of that type, which PyTorch would wrap around if they did not fit."""
        if dtype.is_floating_point or dtype in (torch.bool, torch.int64):
            return ids
        limits = torch.iinfo(dtype)
        return self._within(ids, max(limits.min, -self.largest), min(limits.max, self.largest))

    def _within(self, ids: np.ndarray, low: float, high: float) -> np.ndarray:
        bounds = [self.program.number(bound, ids.size) for bound in (low, high)]
        return self.program.map("within", ids.ravel(), *bounds).reshape(ids.shape)
