"""Rough times for one evaluation of a field, by which a kernel that could not win is never built.

They are fitted to `python -m benchmarks.large` or, on CUDA, `benchmarks.crossover`. Only their
ratios matter.
"""

import math

import torch

from odeflow.backends.native.compiler.lowered import Lowered
from odeflow.backends.native.compiler.program import Dense, Map, Reduce, Statement
from odeflow.field.tracing.graph import AtenGraph

_VECTOR_BYTES = 32
_CACHED = 2**17
"""Beyond so many numbers, a matrix or a block's values no longer stay in a core's cache."""

_BY_LANE = {"pow", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "fmod", "remainder"}

# Seconds on one core.
_PRODUCT = 0.25e-9  # a vector's multiplication and addition
_CELL = 1e-9  # a vector's elementwise operation
_TORCH_ENTRY = 0.8e-9
_TORCH_OPERATION = 3e-6
_TORCH_STAGE = 40e-6

# On an H100, with the gradient, in the time that a thread takes for one multiplication by a weight.
_CUDA_CELL = 8
_CUDA_TORCH_OPERATION = 700
_CUDA_TORCH_STAGE = 10_000
_WARP_SHARE = 0.4  # of a thread's time for the same row
_THREADS_AT_ONCE = 4096  # The rows beyond which a kernel's time grows with them.
_WARPS_AT_ONCE = 300

_MARGIN = 1.1
_PRODUCTS_PER_KEPT_CELL = 40


def _steps(field: Lowered) -> list[Statement]:
    return [step for term in field.all_terms for step in max((branch.steps for branch in term), key=len)]


def _lanes(field: Lowered) -> int:
    return _VECTOR_BYTES // field.dtype.itemsize


def _products(step: Statement) -> int:
    return step.result.size * step.operands[0].index.shape[1] if isinstance(step, Dense) else 0


def _entries(step: Statement) -> int:
    return step.operands[0].index.size if isinstance(step, Reduce) else step.result.size


def _fills_vectors(step: Statement) -> bool:
    """In a single system, where they run along the row."""
    if not isinstance(step, Map):
        return isinstance(step, Dense)
    heads = [operand.index[:8] for operand in step.operands]
    return step.name not in _BY_LANE and all(head[-1] - head[0] in (0, len(head) - 1) for head in heads)


def kernel_seconds(field: Lowered, threads: int = 1) -> float:
    steps = _steps(field)
    lanes = _lanes(field)
    products = sum(
        _products(x) * (1.7 if x.operands[0].index.size > _CACHED else 1) for x in steps if _products(x)
    )
    cells = sum(map(_entries, steps)) + 4 * sum(field.widths)
    if field.rows == 1:
        scalars = sum(_entries(step) for step in steps if not _fills_vectors(step))
        return (1.5 * products * _PRODUCT + 2 * cells * _CELL) / lanes + scalars * _CELL / 2
    block = products * _PRODUCT + cells * _CELL * (1 if cells * lanes < _CACHED else 2)
    return block * math.ceil(math.ceil(field.rows / lanes) / threads)


def _operations(aten: AtenGraph) -> float:
    return len({id(value.call) for value in aten.values}) / 2  # Many are parts of one, or views.


def eager_seconds(aten: AtenGraph, field: Lowered, threads: int) -> float:
    operations = _operations(aten)
    steps = _steps(field)
    products = sum(map(_products, steps)) * _PRODUCT / _lanes(field)
    entries = (sum(map(_entries, steps)) + 8 * sum(field.widths)) * _TORCH_ENTRY
    return _TORCH_STAGE + operations * _TORCH_OPERATION + field.rows * (products + entries) / threads


def is_worth_keeping(field: Lowered, cells: int) -> bool:
    """Whether so many cells of an evaluation go to memory and back sooner than they are computed again."""
    return sum(map(_products, _steps(field))) > _PRODUCTS_PER_KEPT_CELL * cells


def is_worth_a_cuda_kernel(aten: AtenGraph, field: Lowered, by_warps: bool) -> bool:
    """On a GPU, eager's time for so small a field is that of its launches, whatever the batch."""
    steps = _steps(field)
    row = sum(map(_products, steps)) + _CUDA_CELL * (sum(map(_entries, steps)) + 4 * sum(field.widths))
    share, at_once = (_WARP_SHARE, _WARPS_AT_ONCE) if by_warps else (1, _THREADS_AT_ONCE)
    eager = _CUDA_TORCH_STAGE + _operations(aten) * _CUDA_TORCH_OPERATION
    return share * row * max(1, field.rows / at_once) < eager


def is_worth_a_kernel(aten: AtenGraph, field: Lowered) -> bool:
    # Jacobians and events cost eager far more than the field does.
    if field.form.is_linearized or field.form.events:
        return True
    threads = torch.get_num_threads()
    if threads not in field.is_worthwhile:
        seconds = _MARGIN * kernel_seconds(field, threads)
        field.is_worthwhile[threads] = seconds < eager_seconds(aten, field, threads)
    return field.is_worthwhile[threads]
