"""Operations whose indices are known only as the kernel runs: searches, lookups and scattered sums.

A table that depends on neither t nor y stays in PyTorch's memory, and its length is no part of the source.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.program import Kind, Operand, Put, Search, Take, too_large
from odeflow.backends.native.compiler.rows import Rows, RowsMix
from odeflow.field.names import FIND_PIECE
from odeflow.field.tracing.graph import Call, Use
from odeflow.field.tracing.refusal import Refusal


def _indices(call: Call) -> dict[int, Use]:
    """The index for each dimension that has one."""
    if call.name == "index":
        return {dim: use for dim, use in enumerate(call.args[1]) if use is not None}
    return {call.args[1]: call.args[2]}


def _applied(call: Call, source: Tensor, indices: dict[int, Tensor]) -> np.ndarray:
    if call.name == "index":
        return call.function(source, [indices.get(dim) for dim in range(len(call.args[1]))]).numpy()
    return call.function(source, call.args[1], *indices.values()).numpy()


def take(rows: Rows, call: Call, stride: int | None) -> np.ndarray:
    """`index`, `index_select` and `gather`. The source counts as `[positions, rest]`."""
    source = call.args[0]
    shape = rows.values[source.value].shape or (1,)
    indices = {dim % len(shape): use for dim, use in _indices(call).items()}
    if any(rows.values[use.value].dtype in (torch.bool, torch.uint8) for use in indices.values()):
        raise Refusal("selects by a mask", "Use torch.where, or multiply by the mask")
    others = [1 if dim in indices else size for dim, size in enumerate(shape)]
    zeros = {
        dim: torch.zeros(rows.values[use.value].shape, dtype=torch.int64, device="cpu")
        for dim, use in indices.items()
    }
    rest = _applied(call, torch.arange(math.prod(others), device="cpu").view(others), zeros)
    first, steps = rows.first_row(rest.reshape(-1, 1), stride)
    chosen = []
    for dim, use in indices.items():  # The call itself shows which entry of an index each result uses.
        numbers = torch.as_tensor(rows.entries(use), device="cpu")
        along = numbers.reshape([-1 if at == dim else 1 for at in range(len(shape))])
        along = along.expand([-1 if at == dim else size for at, size in enumerate(others)])
        chosen.append(rows.gathered(use, _applied(call, along, zeros | {dim: numbers}), stride))
    position = _position(rows, chosen, [shape[dim] for dim in indices], wraps=call.name == "index")
    if rows.values[source.value].varies:
        return _take_cells(rows, source, list(indices), position, first, steps)
    if rows.spread is not None and steps.any():
        raise RowsMix
    table = rows.hoisted.derived(source.value, _positions_first, *indices)
    buffer = rows.tensor(Kind.TABLE, table, 1)
    operands = [Operand(buffer, first, buffer.active and source.live), rows.program.operand(position)]
    pitch = rows.program.wide(math.prod(others))
    return rows.program.add(Take, first.size, operands, pitch, steps, stride is None)


def _positions_first(table: Tensor, *dims: int) -> Tensor:
    return table.movedim(dims, tuple(range(len(dims)))).contiguous() if table.ndim else table


def _position(rows: Rows, indices: list[np.ndarray], sizes: list[int], wraps: bool) -> np.ndarray:
    """Each result's place along the indexed dimensions together. Each distinct one is computed once."""
    program = rows.program
    distinct, inverse = np.unique(np.abs(np.stack(indices)), axis=1, return_inverse=True)
    total = None
    for ids, size in zip(distinct, sizes, strict=True):
        length = program.variable(float(size)).repeat(ids.size)
        place = program.map("position", -ids, length, program.number(wraps, ids.size))
        one = program.number(1, ids.size)
        total = place if total is None else program.map("add", program.map("mul", total, length), place, one)
    assert total is not None
    if math.prod(sizes) > rows.integers.largest:
        raise too_large()
    return total[inverse.ravel()]


def _take_cells(
    rows: Rows, source: Use, dims: list[int], position: np.ndarray, first: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    entries = np.moveaxis(np.atleast_1d(rows.entries(source)), dims, range(len(dims)))
    entries = entries.reshape(math.prod(entries.shape[: len(dims)]), -1)
    columns, where, inverse = np.unique(first, return_index=True, return_inverse=True)
    if (steps != steps[where][inverse]).any():
        raise RowsMix
    by_row = entries[:, columns + np.arange(rows.rows)[:, None] * steps[where]]
    moves = np.diff(by_row, axis=1)
    if (moves != moves[:, :1]).any():
        raise RowsMix
    move = moves[:, 0] if rows.rows > 1 else np.zeros_like(by_row[:, 0])
    table = rows.program.operand(rows.pick(source, by_row[:, 0].ravel(), move.ravel()), copy=True)
    operands = [Operand(table.buffer, inverse, table.live), rows.program.operand(position)]
    return rows.program.add(Take, first.size, operands, str(len(columns)), steps * 0, False)


def search(rows: Rows, call: Call, stride: int | None) -> np.ndarray:
    """`searchsorted`, `bucketize` and a signal's `find_piece`."""
    arguments: list[Any] = [*call.args, False, True] if call.name == FIND_PIECE else call.arguments()
    first, second, _, right, *rest = arguments
    table, values = (second, first) if call.name == "bucketize" else (first, second)
    side, sorter = rest or (None, None)
    known = rows.values[table.value]
    if known.varies or sorter is not None or not isinstance(values, Use):
        raise Refusal("searches a table that varies, or has a sorter", "Sum comparisons instead")
    if known.dtype == torch.float64 != rows.dtype or known.shape[-1] > rows.integers.largest:
        raise Refusal(f"searches a table that {rows.dtype} cannot hold", "Give it the state's type")
    lines = math.prod(known.shape[:-1])
    line = np.arange(rows.size(values.value)) // (rows.size(values.value) // lines)
    start, steps = rows.first_row(line.reshape(-1, 1), stride)
    if rows.spread is not None and steps.any():
        raise RowsMix
    buffer = rows.tensor(Kind.TABLE, rows.hoisted.derived(table.value, Tensor.detach), 1)
    operands = [Operand(buffer, start, False), rows.program.operand(-np.abs(rows.row(values, stride)))]
    length = rows.program.wide(known.shape[-1])
    return rows.program.add(
        Search, start.size, operands, length, steps, stride is None, right or side == "right"
    )


def scatter_add(rows: Rows, call: Call, stride: int | None) -> np.ndarray:
    base, dim, index, source = call.args
    shape = rows.values[base.value].shape
    given = rows.values[source.value].shape
    dim %= len(shape)
    if (
        given != rows.values[index.value].shape
        or given[:dim] + given[dim + 1 :] != shape[:dim] + shape[dim + 1 :]
    ):
        raise Refusal("scatters with an index of another shape", "Expand the index to the source's shape")
    length = shape[dim]
    inner = math.prod(shape[dim + 1 :])
    own = stride
    if stride and stride % (length * inner) == 0:
        own = stride // length * given[dim]
    elif stride and inner % (stride * rows.rows) == 0:
        inner //= rows.rows
    elif stride:
        raise RowsMix
    values = rows.row(source, own)
    entry = np.arange(values.size)
    places = entry // (given[dim] * inner) * length * inner + entry % inner
    position = _position(rows, [rows.row(index, own)], [length], wraps=False)
    start = rows.row(base, stride)
    operands = [rows.program.operand(values), rows.program.operand(position)]
    sums = rows.program.add(Put, start.size, operands, places, inner)
    return rows.program.map("add", start, sums, rows.program.number(1, start.size))
