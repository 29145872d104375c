"""Rough times for one evaluation of a field, by which a kernel that could not win is never built."""

import math

import torch

from odeflow.backends.native.compiler.lower import Lowered
from odeflow.backends.native.compiler.program import Dense, Reduce, Statement
from odeflow.field.tracing.graph import AtenGraph

_LANES = 8
_CACHED_CELLS = 2**17
"""Beyond so many numbers, the values of a block no longer stay in a core's cache."""

# Seconds, on one core of a few years ago.
_VECTOR_PRODUCT = 0.25e-9
_VECTOR_CELL = 1.0e-9
_TORCH_OPERATION = 3e-6
_TORCH_STAGE = 40e-6
_TORCH_ENTRY = 0.5e-9


def _products(step: Statement) -> int:
    if isinstance(step, Dense):
        return step.result.size * step.operands[0].index.shape[1]
    return 4 * step.operands[0].index.size if isinstance(step, Reduce) else 0


def kernel_seconds(field: Lowered, threads: int = 1) -> float:
    steps = max((branch.steps for branch in field.branches), key=len)
    cells = sum(step.result.size for step in steps) + 4 * sum(field.widths)
    lanes = _LANES * torch.float32.itemsize // field.dtype.itemsize
    is_cached = cells * (lanes if field.rows > 1 else 1) < _CACHED_CELLS
    seconds = sum(map(_products, steps)) * _VECTOR_PRODUCT + cells * _VECTOR_CELL * (1 if is_cached else 2)
    if field.rows == 1:  # Its vectors run along the row, and are less often full.
        return 2 * seconds / lanes
    return seconds * math.ceil(math.ceil(field.rows / lanes) / threads)


def eager_seconds(aten: AtenGraph, field: Lowered, threads: int) -> float:
    calls = {id(value.call): value.call for value in aten.values if value.call}.values()
    operations = len({(call.origin, call.line) for call in calls}) + len(calls) / 4
    steps = max((branch.steps for branch in field.branches), key=len)
    lanes = _LANES * torch.float32.itemsize // field.dtype.itemsize
    products = sum(map(_products, steps)) * _VECTOR_PRODUCT / lanes
    entries = (sum(step.result.size for step in steps) + 8 * sum(field.widths)) * _TORCH_ENTRY
    return _TORCH_STAGE + operations * _TORCH_OPERATION + field.rows * (products + entries) / threads


def is_worth_a_kernel(aten: AtenGraph, field: Lowered) -> bool:
    threads = torch.get_num_threads()
    if threads not in field.is_worthwhile:
        field.is_worthwhile[threads] = kernel_seconds(field, threads) < eager_seconds(aten, field, threads)
    return field.is_worthwhile[threads]
