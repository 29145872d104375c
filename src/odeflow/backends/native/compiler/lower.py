"""From a graph for the whole batch to a program for one row, with the proof that rows do not mix.

The lowering works back from the outputs. It asks for one row of a value by giving a stride: the distance, in
row-major order, from an entry to the same entry of the next row. None asks for the whole value, the same for
every row. Each operation turns the stride of its result into strides of its arguments, and the rows are
independent exactly if y is only ever asked for row by row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch

from odeflow.backends.native.compiler.integers import Integers
from odeflow.backends.native.compiler.invariants import Invariants
from odeflow.backends.native.compiler.operations import ELEMENTWISE, IDENTITIES, MOVES, VIEWS, is_primitive
from odeflow.backends.native.compiler.program import MAX_ENTRIES, Buffer, Kind, Map, Operand, Program
from odeflow.backends.native.compiler.recording import AtenGraph, Call, Use, replace
from odeflow.problem.errors import BackendError

_BLAMELESS = IDENTITIES | {"t", "transpose", "permute", "expand", "read"}


class RowsMix(Exception):
    """One row of the field depends on another, through `operation` if that is known."""

    operation: str | None = None


@dataclass(eq=False)
class Lowered:
    """A field, ready to be written as C++.

    Attributes:
        outputs: The pieces of the derivative: their places in the row, and what they are.
        rows: The number of clocks. With 1, the whole state is a single row.
        widths: Entries per row in each leaf of the state.
        norm_widths: Per leaf, how many entries the error norm averages over.
        kernels: What has been compiled from it, or the reason why it could not be.
        schemas: The formats of its jobs' structures, by name.
    """

    program: Program
    hoisted: Invariants
    time: Buffer
    state: Buffer
    outputs: list[tuple[np.ndarray, Operand]]
    dtype: torch.dtype
    rows: int
    widths: list[int]
    norm_widths: list[int]
    kernels: dict[Any, Any] = field(default_factory=dict)
    schemas: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def has_integers(self) -> bool:
        """Whether the kernel takes one more tensor, in which it flags an integer that it cannot hold."""
        return any(isinstance(step, Map) and step.name == "within" for step in self.program.steps)

    @cached_property
    def active(self) -> set[int]:
        """Which of the kernel's tensors it gives a gradient for."""
        return {b.source for b in self.program.buffers if b.active and b.kind is not Kind.CELL}


def lower(
    aten: AtenGraph,
    time: int | None,
    leaves: Sequence[int | None],
    active: set[int],
    dtype: torch.dtype,
    rows: int,
) -> Lowered:
    """`time` and `leaves` are the inputs that are t and y, if they are used; `active` ones need gradients."""
    widths = [math.prod(aten.values[use.value].shape) // rows for use in aten.outputs]
    lowering = _Lowering(aten, rows, active, dtype)
    program = lowering.program
    t = program.allocate(Kind.CELL, 1, True)
    y = program.allocate(Kind.CELL, sum(widths), True)
    strides = [width if rows > 1 else None for width in widths]
    if time is not None:
        lowering.known[time, 1 if math.prod(aten.values[time].shape) > 1 else None] = t.ids
    for leaf, stride, ids in zip(leaves, strides, np.split(y.ids, np.cumsum(widths)), strict=False):
        if leaf is not None:
            lowering.known[leaf, stride] = ids
    ids = np.concatenate(list(map(lowering.row, aten.outputs, strides)))
    lowering.hoisted.trim()
    norm_widths = [math.prod(aten.values[use.value].shape[1:]) for use in aten.outputs]
    outputs = program.pieces(ids)
    program.prune_gradients(operand for _, operand in outputs)
    return Lowered(program, lowering.hoisted, t, y, outputs, dtype, rows, widths, norm_widths)


def _check_size(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise BackendError(f"the field is too large: a tensor has over {MAX_ENTRIES} entries for one sample")


class _Lowering:
    def __init__(self, aten: AtenGraph, rows: int, active: set[int], dtype: torch.dtype) -> None:
        self.values = aten.values
        self.rows = rows
        self.dtype = dtype
        self.program = Program()
        self.hoisted = Invariants(aten)
        self.integers = Integers(self.program, dtype)
        self.known: dict[tuple[int, int | None], np.ndarray] = {}
        self.active = set(active)
        for index, value in enumerate(self.values):
            uses = value.call.uses() if value.call and value.dtype.is_floating_point else []
            if any(use.live and use.value in self.active for use in uses):
                self.active.add(index)

    def size(self, value: int, stride: int | None = None) -> int:
        return math.prod(self.values[value].shape) // (self.rows if stride else 1)

    def row(self, use: Use, stride: int | None) -> np.ndarray:
        """The flat ids of one row of a value."""
        if (use.value, stride) not in self.known:
            call = self.values[use.value].call
            try:
                self.known[use.value, stride] = self._lower(use.value, stride)
            except RowsMix as mix:
                if call and call.name not in ELEMENTWISE and call.name not in _BLAMELESS:
                    mix.operation = mix.operation or call.origin
                raise
        ids = self.known[use.value, stride]
        return ids if use.live else -np.abs(ids)

    def _lower(self, index: int, stride: int | None) -> np.ndarray:
        value = self.values[index]
        call = value.call
        if not self.size(index):
            return np.zeros(0, dtype=int)
        _check_size(self.size(index, stride))
        if not value.varies and (value.pure or call is None or not self._is_view(call)):
            return self._input(index, stride)
        if call is None:
            raise RowsMix
        is_other_float = value.dtype.is_floating_point and value.dtype not in (self.dtype, torch.float32)
        if is_other_float or value.dtype.is_complex:
            raise BackendError(f"the field computes in {value.dtype}, but the state is {self.dtype}")
        if call.name not in ("read", "write") and not is_primitive(call.function):
            raise BackendError(f"the field uses {call.origin}, which has no native form")
        if call.name in IDENTITIES:
            return self._identity(call, value.dtype, stride)
        if call.name in MOVES:
            return self._move(call, index, stride)
        if call.name in ELEMENTWISE:
            return self._elementwise(call, index, stride)
        if call.name == "cumsum":
            return self._scan(call, stride)
        return self._matmul(call, stride) if call.name.endswith("mm") else self._reduce(call, index, stride)

    def _is_view(self, call: Call) -> bool:
        """Whether the kernel can read this constant straight from the one that it is made from."""
        if call.name not in VIEWS and not (call.name in IDENTITIES and is_primitive(call.function)):
            return False
        source = call.args[0].value
        is_small = self.size(source) <= MAX_ENTRIES
        return is_small and self.values[source].dtype == self.values[call.results[0]].dtype == self.dtype

    def _input(self, index: int, stride: int | None) -> np.ndarray:
        if self.values[index].dtype.is_complex:
            raise BackendError("the field computes with complex numbers")
        if self.values[index].pure:
            entries = self.hoisted.constant(index).flatten()
            if (entries == entries[0]).all():
                return self.program.number(entries[0].item(), self.size(index, stride))
        if stride and any(value == index and other not in (None, stride) for value, other in self.known):
            raise RowsMix
        kind = Kind.ROW if stride else Kind.SHARED
        buffer = self.program.allocate(kind, self.size(index, stride), index in self.active)
        buffer.source = self.hoisted.place(index)
        buffer.stride = stride or 0
        return buffer.ids

    def _identity(self, call: Call, dtype: torch.dtype, stride: int | None) -> np.ndarray:
        ids = self.row(call.args[0], stride)
        source = self.values[call.args[0].value].dtype
        if dtype == torch.bool and source != dtype:
            return self.program.map("ne", ids, self.program.number(0, ids.size))
        if source.is_floating_point and not dtype.is_floating_point:
            ids = self.program.map("trunc", ids)
        return ids if source == dtype else self.integers.stored(ids, dtype)

    def _terms(self, call: Call, ids: np.ndarray, count: int, factors: int = 1) -> np.ndarray:
        """The entries of an argument, of which `call` sums `count` products."""
        source, result = (self.values[value].dtype for value in (call.args[0].value, call.results[0]))
        if result.is_floating_point or source == torch.bool:
            return ids
        if source.is_floating_point or result != torch.int64:
            raise BackendError(f"the field sums in {result} ({call.origin}). Sum int64 or floating tensors")
        return self.integers.exact(ids, count, factors)

    def _first_row(self, index: np.ndarray, stride: int | None) -> tuple[np.ndarray, np.ndarray]:
        """From what each entry reads, `[entries, terms]`: what row 0 reads, and the step per row."""
        if stride is None:
            return index.ravel(), np.zeros(index.size, dtype=int)
        index = index.reshape(-1, self.rows, stride * index.shape[1])
        steps = np.diff(index, axis=1)
        if (steps != steps[:, :1]).any():
            raise RowsMix
        return index[:, 0].ravel(), steps[:, 0].ravel()

    def _pick(self, use: Use, first: np.ndarray, steps: np.ndarray) -> np.ndarray:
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

    def _entries(self, use: Use) -> np.ndarray:
        _check_size(self.size(use.value) // self.rows)
        return np.arange(self.size(use.value)).reshape(self.values[use.value].shape)

    def _broadcast(self, argument: Any, result: int, stride: int | None) -> np.ndarray:
        if not isinstance(argument, Use):
            return self.program.number(argument, self.size(result, stride))
        if self.size(argument.value) == self.size(result):
            return self.row(argument, stride)
        index = np.broadcast_to(self._entries(argument), self.values[result].shape)
        return self._pick(argument, *self._first_row(index.reshape(-1, 1), stride))

    def _elementwise(self, call: Call, result: int, stride: int | None) -> np.ndarray:
        arguments = call.arguments()
        ids = [self._broadcast(argument, result, stride) for argument in arguments]
        dtype = self.values[result].dtype
        if not dtype.is_floating_point and not any(map(self._is_floating, arguments)):
            if call.name == "pow" and arguments[1] not in range(9):
                raise BackendError("the field raises an integer to a large or varying power. Use floats")
            pairs = zip(arguments, ids, strict=True)
            ids = [self.integers.exact(array) if self._may_be_large(x) else array for x, array in pairs]
        if call.name == "pow" and not isinstance(arguments[1], Use):
            return self.integers.stored(self._power(ids[0], arguments[1]), dtype)
        if call.name == "add" and dtype == torch.bool:
            return self.program.map("logical_or", *ids[:2])
        return self.integers.stored(self.program.map(call.name, *ids), dtype)

    def _is_floating(self, argument: Any) -> bool:
        if isinstance(argument, Use):
            return self.values[argument.value].dtype.is_floating_point
        return isinstance(argument, float)

    def _may_be_large(self, argument: Any) -> bool:
        if isinstance(argument, Use):
            return self.values[argument.value].dtype != torch.bool
        return abs(argument) > self.integers.largest

    def _power(self, base: np.ndarray, exponent: float) -> np.ndarray:
        if exponent in (0.5, -0.5):
            return self.program.map("sqrt" if exponent > 0 else "rsqrt", base)
        if exponent not in range(-8, 9):
            return self.program.map("pow", base, self.program.number(exponent, base.size))
        if not exponent:
            return self.program.number(1, base.size)
        factor = base if exponent > 0 else self.program.map("reciprocal", base)
        return reduce(lambda a, b: self.program.map("mul", a, b), [factor] * int(abs(exponent)))

    def _move(self, call: Call, result: int, stride: int | None) -> np.ndarray:
        """Runs the operation itself on the numbers of the entries, counted from 1, to see where they go."""
        sources: list[tuple[Use, int]] = []

        def numbered(use: Use) -> torch.Tensor:
            sources.append((use, 1 + sum(self.size(source.value) for source, _ in sources)))
            return torch.as_tensor(self._entries(use) + sources[-1][1])

        def fixed(use: Use) -> torch.Tensor:
            if not self.values[use.value].pure:
                raise BackendError(
                    f"the field indexes with a tensor ({call.origin}). Use slices, lists or where"
                )
            return self.hoisted.constant(use.value).cpu()

        moved = MOVES[call.name]
        args = [replace(arg, Use, numbered if at in moved else fixed) for at, arg in enumerate(call.args)]
        if call.name == "index_put" and call.arguments()[3]:
            raise BackendError(f"the field uses {call.origin} to accumulate, which has no native form")
        filler = 0
        if call.name == "constant_pad_nd":
            args = args[:2]
            filler = call.arguments()[2]
        index = call.function(*args, **call.kwargs)
        index = index if isinstance(index, torch.Tensor) else index[call.results.index(result)]
        first, steps = self._first_row(index.numpy().reshape(-1, 1), stride)
        if steps[first == 0].any():
            raise RowsMix
        ids = self.program.number(filler, first.size)
        for use, start in sources:
            chosen = (first >= start) & (first < start + self.size(use.value))
            ids[chosen] = self._pick(use, first[chosen] - start, steps[chosen])
        return ids

    def _reduce(self, call: Call, result: int, stride: int | None) -> np.ndarray:
        use, dims = call.arguments()[:2]
        index = self._entries(use)
        if not index.size:
            return self.program.number(0, self.size(result, stride))
        dims = dims if isinstance(dims, list) and dims and index.ndim else list(range(index.ndim))
        index = np.moveaxis(index, dims, range(-len(dims), 0)).reshape(self.size(result), -1)
        ids = self._pick(use, *self._first_row(index, stride)).reshape(-1, index.shape[1])
        if call.name == "sum":
            return self.program.reduce("sum", self._terms(call, ids, ids.shape[1]))
        return self.program.reduce("max", ids)

    def _scan(self, call: Call, stride: int | None) -> np.ndarray:
        use, dim = call.args[:2]
        shape = self.values[use.value].shape or (1,)
        length = shape[dim]
        step = math.prod(shape[dim:][1:])
        if stride and length > 1 and stride % (length * step):
            if step % (stride * self.rows):
                raise RowsMix
            step //= self.rows
        lines = self.row(use, stride).reshape(-1, length, step if length > 1 else 1).swapaxes(1, 2)
        sums = self.program.scan(self._terms(call, lines.reshape(-1, length), length))
        return sums.reshape(lines.shape).swapaxes(1, 2).ravel()

    def _matmul(self, call: Call, stride: int | None) -> np.ndarray:
        a, b = call.args
        batch, m, k = (1, *self.values[a.value].shape)[-3:]
        n = self.values[b.value].shape[-1]
        strides: tuple[int | None, int | None]
        if stride is None:
            strides = None, None
        elif n % (stride * self.rows) == 0:
            strides = None, stride
            n //= self.rows
        elif stride % n == 0 and m * n % (stride * self.rows) == 0:
            strides = stride // n * k, None
            m //= self.rows
        elif stride % (m * n) == 0:
            strides = stride // n * k, stride // m * k
            batch //= self.rows
        else:
            raise RowsMix
        if not k:
            return self.program.number(0, batch * m * n)
        left, right = (self._terms(call, self.row(*pair), k, 2) for pair in zip((a, b), strides, strict=True))
        return self.program.matmul(left.reshape(batch, m, k), right.reshape(batch, k, n))
