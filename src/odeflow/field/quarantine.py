"""Keeps the NaN of a failed row out of the gradients that it shares with the others.

The field still computes a failed row, whose cotangent is zero; but zero times NaN is NaN, and a shared
parameter sums over the rows. So that row is given a healthy one's data. Which tensors hold data by row is
found by trial, since a field may reach them in any way, and a weight's size may equal the batch's by chance.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.errors import GradientError


class Axis(NamedTuple):
    """A dimension of a tensor that may run over the rows."""

    tensor: Tensor
    dim: int


def axes_of_size(tensors: Iterable[Tensor], rows: int) -> list[Axis]:
    """Every dimension of that size."""
    dense = [tensor for tensor in tensors if tensor.layout == torch.strided]
    return [Axis(tensor, dim) for tensor in dense for dim, size in enumerate(tensor.shape) if size == rows]


def with_donors(value: Tensor, original: Tensor, axes: Iterable[Axis], donors: np.ndarray) -> Tensor:
    """`value`, which stands for `original`, with row i replaced by row `donors[i]` on each of its `axes`."""
    for tensor, dim in axes:
        if tensor is original:
            index = torch.from_numpy(donors).to(value.device)
            is_own = index == torch.arange(len(index), device=value.device)
            is_own = is_own.view(-1, *[1] * (value.ndim - dim - 1))
            value = value.where(is_own, value.detach().index_select(dim, index))
    return value


def find_cure(
    suspects: Sequence[Axis], is_harmless: Callable[[Axis], bool], cures: Callable[[list[Axis]], bool]
) -> list[Axis] | None:
    """Axes whose replacement changes no healthy row and `cures` the others, with none to spare; or None."""
    axes = [axis for axis in suspects if is_harmless(axis)]
    if not cures(axes):
        return None
    for axis in list(axes):
        others = [other for other in axes if other is not axis]
        axes = others if cures(others) else axes
    return axes


def are_finite(gradients: Iterable[Tensor | None]) -> bool:
    return all(gradient.isfinite().all() for gradient in gradients if gradient is not None)


def check_unspoiled(gradients: Iterable[Tensor | None]) -> None:
    """Raises if a row for which there was no cure has put NaN into a gradient."""
    if not are_finite(gradients):
        raise GradientError(
            "The field is NaN on a row that failed, and that spoils the gradients which it shares with the "
            "others. Its data were not found in a tensor with a dimension for the rows. Pass them in args as "
            "one, or leave the row out."
        )


class Quarantine:
    """The failed rows of one solve on which the field is not finite, with the data that each borrows.

    Attributes:
        axes: Those along which they borrow.
        incurable: Whether the field stayed NaN on some row, whatever it borrowed.
        failed: The clocks that have failed, at the step that is being taken or repeated.
    """

    def __init__(self, rows: int) -> None:
        self.axes: list[Axis] = []
        self.incurable = False
        self.failed = np.zeros(rows, bool)
        self.admitted = np.zeros(rows, bool)
        self._donors = np.arange(rows)
        self._times = np.zeros(rows)

    def admit(self, rows: np.ndarray, donor: int, time: float) -> None:
        """From their failure on, those rows stand where the donor does now."""
        self.admitted |= rows
        self._donors[rows] = donor
        self._times[rows] = time

    def times(self, times: np.ndarray) -> np.ndarray:
        """The times `[n, rows]` at which the field is called."""
        return np.where(self.failed & self.admitted, self._times, times)

    def shelter(self, value: Tensor, original: Tensor) -> Tensor:
        """What the field gets for a tensor."""
        donors = np.where(self.failed, self._donors, range(len(self.failed)))
        return with_donors(value, original, self.axes, donors)
