"""Test vectors that need no random generator."""

import torch
from torch import Tensor


def scattered(like: Tensor, seed: int = 0) -> Tensor:
    """Numbers in [-1, 1) without a pattern, shaped like `like`. They leave the random generators alone."""
    index = torch.arange(1, like.numel() + 1, device=like.device) + 7919 * seed
    for _ in range(2):
        index = (index * index + 48271 * index + 11) % 2147483647
    return (index % 65536 / 32768 - 1).reshape(like.shape).to(like.dtype)
