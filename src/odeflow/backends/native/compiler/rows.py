"""Which entries of a batch's values belong to one row, with the proof that rows do not mix.

One row of a value is asked for by a stride: the distance, in row-major order, from an entry to the same entry
of the next row. None asks for the whole value, the same for every row. Each operation turns the stride of its
result into strides of its arguments, and the rows are independent exactly if y is only ever asked for row by
row.
"""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.integers import Integers
from odeflow.backends.native.compiler.invariants import Invariants
from odeflow.backends.native.compiler.operations import ELEMENTWISE, IDENTITIES
from odeflow.backends.native.compiler.program import MAX_ENTRIES, Buffer, Kind, Program, too_large
from odeflow.field.tracing.graph import TIME, AtenGraph, Use
from odeflow.field.tracing.refusal import Line, Refusal

_BLAMELESS = IDENTITIES | {"t", "transpose", "permute", "expand", "read"}


class RowsMix(Exception):
    """One row of the field depends on another, through `operation` at `line` if those are known."""

    operation: str | None = None
    line: Line | None = None


class Rows(ABC):
    """The values of a graph, each as the ids of one row in `program`.

    Args:
        is_timed: Whether derivatives by t are needed even if no time requires a gradient.

    Attributes:
        switches: Those that have been lowered so far; see switches.py.
        knots: For each of the kernel's tensors that holds a signal's knots, the value of their times.
        spread: For each row of the kernel, which of these it reads; None if they are the kernel's own.
    """

    def __init__(self, aten: AtenGraph, rows: int, dtype: torch.dtype, is_timed: bool) -> None:
        self.values = aten.values
        self.moving = aten.switches
        self._of_time = aten.untracked_time() if is_timed else set()
        self.rows = rows
        self.dtype = dtype
        self.program = Program(rows == 1)
        self.hoisted = Invariants(aten)
        self.integers = Integers(self.program, dtype)
        self.known: dict[tuple[int, int | None], np.ndarray] = {}
        self.switches: dict[Any, Any] = {}
        self.knots: dict[int, int] = {}
        self.spread: np.ndarray | None = None
        self._coarser: dict[tuple[int, int], Rows] = {}

    @abstractmethod
    def lower(self, index: int, stride: int | None) -> np.ndarray:
        """The ids of a row that has not been asked for before."""

    def forget(self) -> None:
        """What is asked for from now on shares no computed value with what was asked before."""
        self.known = {key: ids for key, ids in self.known.items() if self.values[key[0]].call is None}
        self._coarser = {}
        self.program.forget()

    def size(self, value: int, stride: int | None = None) -> int:
        return math.prod(self.values[value].shape) // (self.rows if stride else 1)

    def row(self, use: Use, stride: int | None) -> np.ndarray:
        """The flat ids of one row of a value."""
        if (use.value, stride) not in self.known:
            call = self.values[use.value].call
            try:
                self.known[use.value, stride] = self.lower(use.value, stride)
            except RowsMix as mix:
                if call and call.name not in ELEMENTWISE and call.name not in _BLAMELESS:
                    mix.operation = mix.operation or call.origin
                    mix.line = mix.line or call.line
                raise
            except Refusal as refusal:
                refusal.line = refusal.line or (call.line if call else None)
                raise
        ids = self.known[use.value, stride]
        return ids if use.live or use.value in self._of_time else -np.abs(ids)

    def entries(self, use: Use) -> np.ndarray:
        """The numbers of a value's entries, in its shape."""
        if self.size(use.value) // self.rows > MAX_ENTRIES:
            raise too_large()
        return np.arange(self.size(use.value)).reshape(self.values[use.value].shape)

    def first_row(self, index: np.ndarray, stride: int | None) -> tuple[np.ndarray, np.ndarray]:
        """From what each entry reads, `[entries, terms]`: what row 0 reads, and the step per row."""
        if stride is None:
            return index.ravel(), np.zeros(index.size, dtype=int)
        index = index.reshape(-1, self.rows, stride * index.shape[1])
        steps = np.diff(index, axis=1)
        if (steps != steps[:, :1]).any():
            raise RowsMix
        return index[:, 0].ravel(), steps[:, 0].ravel()

    def pick(self, use: Use, first: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The ids of the entries `first + row * steps` of a value."""
        ids = np.empty_like(first)
        for step in np.unique(steps).tolist():
            chosen = steps == step
            span = step * self.rows
            index = first[chosen]
            if step and (step < 0 or self.size(use.value) % span or (index % span >= step).any()):
                raise RowsMix
            ids[chosen] = self.row(use, step or None)[index // span * step + index % span if step else index]
        return ids

    def gathered(self, use: Use, index: np.ndarray, stride: int | None) -> np.ndarray:
        """One row of the entries `index` of a value."""
        try:
            places = self.first_row(index.reshape(-1, 1), stride)
        except RowsMix:
            assert stride is not None
            return self._repeated(use, index.reshape(-1, self.rows, stride), stride)
        return self.pick(use, *places)

    def _repeated(self, use: Use, index: np.ndarray, stride: int) -> np.ndarray:
        """Several rows may read the same entries, as the points of a cloud read its context."""
        _, firsts, owners = np.unique(index[0, :, 0], return_index=True, return_inverse=True)
        if not 1 < len(firsts) < self.rows or (index != index[:, firsts[owners]]).any():
            raise RowsMix
        key = len(firsts), hash(owners.tobytes())
        if key not in self._coarser:
            coarser = self._coarser[key] = copy.copy(self)
            coarser.rows = len(firsts)
            coarser.spread = owners if self.spread is None else owners[self.spread]
            coarser.known = {key: ids for key, ids in self.known.items() if key == (TIME, None)}
            coarser._coarser = {}
        return self._coarser[key].gathered(use, index[:, firsts], stride)

    def broadcast(self, argument: Any, result: int, stride: int | None) -> np.ndarray:
        """One row of an argument of an elementwise operation."""
        if not isinstance(argument, Use):
            return self.program.number(argument, self.size(result, stride))
        if self.size(argument.value) == self.size(result):
            return self.row(argument, stride)
        if self.size(argument.value) == 1:
            return self.row(argument, None).repeat(self.size(result, stride))
        return self.gathered(
            argument, np.broadcast_to(self.entries(argument), self.values[result].shape), stride
        )

    def input(self, index: int, stride: int | None) -> np.ndarray:
        """A value that depends on neither t nor y."""
        value = self.values[index]
        if value.dtype.is_complex:
            raise Refusal("computes with complex numbers", "Split them into real and imaginary parts")
        if value.pure:
            entries = self.hoisted.constant(index).flatten()
            if (entries == entries[0]).all():
                return self.program.number(entries[0].item(), self.size(index, stride))
        number = self.hoisted.number_behind(index)
        if number is not None:
            return self.program.variable(number)
        if stride and self.spread is not None:
            index = self.hoisted.derived(index, _spread, self.rows, stride, torch.from_numpy(self.spread))
        elif stride and any(known == index and other not in (None, stride) for known, other in self.known):
            raise RowsMix
        size = math.prod(value.shape) // (self.rows if stride else 1)
        buffer = self.tensor(Kind.ROW if stride else Kind.SHARED, index, size)
        buffer.stride = stride or 0
        return buffer.ids

    def tensor(self, kind: Kind, index: int, size: int) -> Buffer:
        """A buffer for one of the kernel's tensors."""
        buffer = self.program.allocate(kind, size, self.hoisted.is_active(index))
        buffer.source = self.hoisted.place(index)
        return buffer


def _spread(tensor: Tensor, rows: int, stride: int, owners: Tensor) -> Tensor:
    return tensor.reshape(-1, rows, stride).index_select(1, owners.to(tensor.device))
