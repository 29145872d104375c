"""A spectral norm improves its estimate at each call of the field. A kernel takes the converged one."""

import numpy as np
import torch
from torch import Tensor

from odeflow.field.tracing.refusal import Refusal
from odeflow.torch_private.dispatch import PowerIteration

_MOST_ITERATIONS = 100


class SpectralNorms:
    """Those of one solve.

    Args:
        tolerance: The change of the vectors at which to stop. With 0 they must have converged already,
            since nothing else would make fixed steps agree with eager's.

    Attributes:
        before: The vectors that have been changed, each with a copy from before.
    """

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self.before: dict[Tensor, Tensor] = {}

    def converge(self, norm: PowerIteration) -> None:
        """Updates its vectors in place, the first time that it is met."""
        if norm.u in self.before:
            return
        matrix, u, v = (tensor.numpy(force=True) for tensor in norm)
        enough = max(self._tolerance, 32 * np.finfo(matrix.dtype).eps)
        for _ in range(_MOST_ITERATIONS if self._tolerance else 1):
            v = _normalised(u @ matrix)
            before = u
            u = _normalised(matrix @ v)
            change = u - before
            if change @ change <= enough**2:
                break
        if not self._tolerance and change @ change > enough**2:
            raise Refusal("has a spectral norm that has not converged", "Call eval() to hold it", lasts=False)
        for vector, values in [(norm.u, u), (norm.v, v)]:
            self.before[vector] = vector.clone()
            vector.data.copy_(torch.from_numpy(values))

    def undo(self) -> None:
        for vector, values in self.before.items():
            vector.data.copy_(values)


def _normalised(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(vector @ vector) ** 0.5, 1e-12)
