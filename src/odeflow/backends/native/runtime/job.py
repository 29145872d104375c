"""The `Job` and `Pullback` of kernels/state.h, packed as bytes."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.lower import Lowered
from odeflow.backends.native.stops import Stops
from odeflow.problem.problem import Problem

EPSILON = {dtype: torch.finfo(dtype).eps for dtype in (torch.float32, torch.float64)}


class Arrays(NamedTuple):
    """The tensors of a `Job`: contiguous, on the kernel's device, and of the state's type.

    Attributes:
        report: `[5, rows]` of int64: status, accepted, rejected, evaluations, the last time's bits.
    """

    report: Tensor
    tape: Tensor | None
    y0: Sequence[Tensor]
    ys: Sequence[Tensor]
    deltas: Sequence[Tensor]
    tensors: Sequence[Tensor]


class Job:
    """`packed` is the structure, and is valid for as long as this object lives.

    Args:
        adjoint: For a backward solve: how many of its jumps are outputs, and the adjoint's rtol and atol.
    """

    def __init__(
        self,
        problem: Problem,
        field: Lowered,
        stops: Stops | None,
        arrays: Arrays,
        budget: int = 0,
        adjoint: tuple[int, float, float] = (0, 0, 0),
    ) -> None:
        self.arrays, self.stops, control = arrays, stops, problem.controller
        report, tape, y0, ys, deltas, tensors = arrays
        host = [problem.times, stops.positions, stops.jumps, stops.last] if stops else [problem.times]
        self._schedule = [_uploaded(array, report) for array in host]
        first = report.data_ptr()
        pointers = [*addresses(self._schedule), 0, 0, 0][:4]
        pointers += [first, first + 32 * field.rows, *addresses([tape, *y0, *ys])]
        pointers += addresses(deltas, len(ys)) + addresses(tensors)
        numbers = field.program.numbers or [0.0]
        self.packed = struct.pack(
            f"7q14d{len(pointers)}Q{len(numbers)}d",
            field.rows, *problem.times.shape, stops.columns if stops else 1,
            min(problem.max_steps, 2**31 - 2), budget, adjoint[0],
            problem.rtol, problem.atol, *adjoint[1:],
            problem.step_size or 0, 2 * EPSILON.get(problem.t.dtype, 0),
            control.proportional, control.integral, control.safety, control.min_factor, control.max_factor,
            control.first_step or 0, control.min_step, control.max_step,
            *pointers, *numbers,
        )  # fmt: skip


def _uploaded(array: np.ndarray, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(array.copy())
    return tensor if like.is_cpu else tensor.to(like.device)


def pullback(members: Sequence[Tensor | None], tensors: Sequence[Tensor | None]) -> bytes:
    """From the structure's members up to its `tensors`, and those."""
    pointers = addresses(members) + addresses(tensors)
    return struct.pack(f"{len(pointers)}Q", *pointers)


def addresses(tensors: Sequence[Tensor | None], length: int = 1) -> list[int]:
    """Null for None. An empty list stands for an array of `length` nulls."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors] or [0] * length


def dense(tensor: Tensor, like: Tensor) -> Tensor:
    """The values of `tensor` as a kernel for the state `like` reads them; itself, if it is so already."""
    fits = tensor.dtype is like.dtype and tensor.is_cpu == like.is_cpu and tensor.is_contiguous()
    return tensor if fits and not tensor.is_neg() and tensor.data_ptr() else copied(tensor, like)


def copied(tensor: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(tensor.shape).copy_(tensor.detach())
