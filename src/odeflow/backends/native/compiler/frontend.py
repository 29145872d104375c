"""From a traced field to a lowered program: the choice of what counts as a row."""

import math
from collections.abc import Sequence

import torch

from odeflow.backends.native.compiler.cost import kernel_seconds
from odeflow.backends.native.compiler.lower import lower, state_shapes
from odeflow.backends.native.compiler.lowered import Form, Lowered
from odeflow.backends.native.compiler.program import TooLarge
from odeflow.backends.native.compiler.rows import RowsMix
from odeflow.field.tracing.graph import AtenGraph
from odeflow.field.tracing.pure import PureField
from odeflow.field.tracing.refusal import Refusal
from odeflow.problem.errors import BackendError

_ENOUGH_ROWS = 16
"""With fewer, lanes or threads may stand idle, and a coarser division into rows cannot be faster."""


def lowered(field: PureField, dtype: torch.dtype, form: Form) -> Lowered:
    """The field's program. Raises `BackendError` if it has none."""
    key = Lowered, form
    if key not in field.compiled:
        try:
            field.compiled[key] = _lower(field.graph, dtype, form)
        except Refusal as refusal:
            field.compiled[key] = refusal.cause, refusal.remedy, refusal.line
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            cause = str(error).partition("\n")[0]
            field.compiled[key] = (
                f"could not be compiled ({type(error).__name__}: {cause})",
                "Report it",
                None,
            )
    if isinstance(field.compiled[key], tuple):
        raise Refusal(*field.compiled[key])
    return field.compiled[key]


def _divisions(shapes: Sequence[tuple[int, ...]]) -> list[int]:
    """The numbers of rows that the leaves' common leading dimensions allow, most first."""
    depth = 0
    while all(len(shape) > depth and shape[depth] == shapes[0][depth] for shape in shapes):
        depth += 1
    depth = min(depth, max(1, max(map(len, shapes)) - 1))  # The last dimension holds the features.
    return sorted({math.prod(shapes[0][:count]) for count in range(depth + 1)}, reverse=True)


def _lower(aten: AtenGraph, dtype: torch.dtype, form: Form) -> Lowered:
    if form.events and aten.paths[0].guards:
        raise Refusal("or one of its events branches in Python", "Use torch.where")
    shapes = state_shapes(aten, form)
    divisions = _divisions(shapes)
    if not form.one_clock:
        leading = shapes[0][0] if len(divisions) > 1 else 1
        divisions = [leading] if form.per_sample else [1] if form.events else [leading, 1]
    if form.noise:  # A kernel's row holds one of the noise's, or all.
        divisions = [rows for rows in divisions if rows in (form.noise.rows, 1)]
    programs: list[Lowered] = []
    failure: BackendError | None = None
    for rows in divisions:
        # The smaller a row, the smaller its Jacobian.
        if programs and (rows < _ENOUGH_ROWS or not form.one_clock or form.is_linearized):
            break
        try:
            programs.append(lower(aten, dtype, rows, form))
        except TooLarge as error:
            failure = error
        except RowsMix as mix:
            cause = f"mixes rows ({mix.operation or 'by its shapes'}), but each has its own clock"
            failure = Refusal(cause, "Give all rows the same times, and leave out per_sample", mix.line)
    if failure and not programs:
        raise failure
    return min(programs, key=kernel_seconds)
