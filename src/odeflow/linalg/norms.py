"""The Euclidean norm of a tensor, on the host."""

import math

import numpy as np
import torch
from torch import Tensor

_FEW = 8192
"""Up to so many entries NumPy is quicker, and starts no threads of its own."""

_SMALLEST = 1e-12
"""Below this norm, squares may have vanished in float32."""


def norm(tensor: Tensor) -> float:
    """No square overflows or vanishes. Every backward pass comes here, so the usual case takes few calls."""
    if tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) and tensor.layout is torch.strided:
        size = _plain_norm(tensor)
        if _SMALLEST < size < math.inf:
            return size
    sizes = tensor.detach().to_dense().abs()
    peak = float(sizes.max()) if sizes.numel() else 0.0
    return peak * float(torch.linalg.vector_norm((sizes / peak).float())) if 0 < peak < math.inf else peak


def _plain_norm(tensor: Tensor) -> float:
    if tensor.numel() > _FEW:
        return float(torch.linalg.vector_norm(tensor.detach()))
    values = tensor.numpy(force=True)
    return math.sqrt(np.vdot(values, values))
