"""The Euclidean norms of several tensors, on the host."""

import math
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor


def norms(tensors: list[Tensor]) -> np.ndarray:
    """No square overflows or vanishes. Every backward pass comes here, so the usual case takes few calls."""
    if not all(x.is_cpu and x.dtype is torch.float32 and x.layout is torch.strided for x in tensors):
        return np.array([_norm(tensor) for tensor in tensors])
    squares = np.square(torch.cat([x.flatten() for x in tensors]).numpy(force=True), dtype=float)
    ends = list(accumulate((x.numel() for x in tensors), initial=0))
    sums = np.add.reduceat(np.append(squares, 0), ends[:-1])
    return np.sqrt(sums * (np.diff(ends) > 0))


def _norm(tensor: Tensor) -> float:
    if tensor.is_cpu and tensor.dtype is torch.float64 and tensor.layout is torch.strided:
        size = float(torch.linalg.vector_norm(tensor.detach()))
        if 0 < size < math.inf:
            return size
    sizes = tensor.detach().to_dense().abs()
    peak = float(sizes.max()) if sizes.numel() else 0.0
    return peak * float(torch.linalg.vector_norm((sizes / peak).float())) if 0 < peak < math.inf else peak
