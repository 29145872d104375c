"""The rewrites of operations that slide a window over a grid. Each takes the arguments of its schema."""

import math
from typing import Any

import torch
from torch import Tensor

from odeflow.backends.native.compiler.program import too_large

_MOST_WINDOWS = 2**23
"""Entries in all the windows of a convolution. The compiler numbers each."""


def _per_dimension(sizes: int | list[int], count: int) -> list[int]:
    return [sizes] * count if isinstance(sizes, int) else list(sizes) * (count // len(sizes))


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """A product of the weights with every window, of which none is copied."""
    count = x.ndim - 2
    strides, paddings, dilations = (_per_dimension(sizes, count) for sizes in settings[:3])
    is_transposed, _, groups = settings[3:]
    if is_transposed:
        return NotImplemented
    if any(paddings):
        x = torch.constant_pad_nd(x, [side for padding in reversed(paddings) for side in (padding, padding)])
    windows = torch.alias_copy(x)
    for dim, size in enumerate(weight.shape[2:]):
        reach = (size - 1) * dilations[dim] + 1
        windows = windows.unfold(2 + dim, reach, strides[dim])[..., :: dilations[dim]]
    if windows.numel() > _MOST_WINDOWS:
        raise too_large()
    windows = windows.movedim(1, 1 + count)
    grid = windows.shape[: 1 + count]
    pairs = zip(windows.chunk(groups, 1 + count), weight.chunk(groups), strict=True)
    products = [part.reshape(grid.numel(), -1).mm(own.flatten(1).t()) for part, own in pairs]
    result = torch.cat(products, 1) if groups > 1 else products[0]
    result = result if bias is None else result + bias
    return result.view(*grid, -1).movedim(-1, 1).contiguous()


def convolution_backward(g: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Any:
    """By the input, which is all that a trace or a force needs: a convolution with the mirrored weights."""
    strides, paddings, dilations = (_per_dimension(sizes, x.ndim - 2) for sizes in settings[:3])
    is_transposed, _, groups, wanted = settings[3:]
    if is_transposed or groups > 1 or max(strides) > 1 or any(wanted[1:]):
        return NotImplemented
    triples = zip(weight.shape[2:], dilations, paddings, strict=True)
    paddings = [(size - 1) * dilation - padding for size, dilation, padding in triples]
    mirrored = weight.transpose(0, 1).flip(list(range(2, x.ndim)))
    return convolution(g, mirrored, None, strides, paddings, dilations, False, None, 1), None, None


def average_pool(x: Tensor, sizes: list[int], strides: list[int], paddings: list[int], *rest: Any) -> Any:
    rounds_up, counts_padding, divisor = rest
    paddings = _per_dimension(paddings, 2)
    if rounds_up or divisor or (any(paddings) and not counts_padding):
        return NotImplemented
    window = _per_dimension(sizes, 2)
    weight = x.new_full((1, 1, *window), 1 / math.prod(window))
    planes = x.reshape(-1, 1, *x.shape[-2:])
    result = convolution(planes, weight, None, strides or sizes, paddings, [1], False, None, 1)
    return result.view(*x.shape[:-2], *result.shape[-2:])
