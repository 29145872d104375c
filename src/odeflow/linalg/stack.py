"""Tensors of one shape as the rows of a matrix, so that a weighted sum of them is one operation."""

import torch
from torch import Tensor

from odeflow.torch_private.transforms import is_transformed


class Stack:
    """Copies of up to `capacity` tensors like the `first`.

    Attributes:
        matrix: `[n, entries]`, those so far.
    """

    def __init__(self, first: Tensor, capacity: int) -> None:
        self._shape = first.shape
        self._length = 1
        self._room: Tensor | None = None
        self.matrix = first.reshape(1, -1)
        # Under autograd, each write into one buffer would cost a copy of all of it on the way back.
        if not (torch.is_grad_enabled() or is_transformed()):
            self._room = first.new_empty(capacity, first.numel())
            self._places = iter(self._room.view(capacity, *first.shape).unbind())
            next(self._places).copy_(first)

    def append(self, tensor: Tensor) -> None:
        self._length += 1
        if self._room is None:
            self.matrix = torch.cat([self.matrix, tensor.reshape(1, -1)])
        else:
            next(self._places).copy_(tensor)
            self.matrix = self._room[: self._length]

    def sum(self, weights: Tensor) -> Tensor:
        """Σⱼ weights[0, j] · tensors[j]."""
        return weights.mm(self.matrix).view(*self._shape)

    def tensors(self) -> Tensor:
        """`[n, *shape]`."""
        return self.matrix.view(-1, *self._shape)
