"""From a traced field and the shapes of its state to a lowered program, once for each."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from odeflow.backends.native.compiler.lower import Lowered, RowsMix, lower
from odeflow.backends.native.compiler.program import MAX_CELLS, too_large
from odeflow.backends.native.compiler.recording import record
from odeflow.field.pure import PureField
from odeflow.problem.errors import BackendError
from odeflow.problem.layout import shared_rows
from odeflow.torch_private.capture import calls_subgraphs, dependent_sizes

_SIZES = 512
"""How many batch sizes a field keeps programs for."""


def lowered(
    field: PureField, inputs: Sequence[Any], leaves: list[Tensor], per_sample: bool | None
) -> Lowered:
    """The field's program. Raises `BackendError` if it has none."""
    programs = field.compiled.setdefault(Lowered, {})
    # Dynamo does not guard the shape of a leaf that the field ignores.
    key = tuple([getattr(x, "shape", x) for x in ([*leaves, *inputs] if field.is_dynamic else leaves)])
    if key not in programs:
        if len(programs) == _SIZES:
            del programs[next(iter(programs))]
        try:
            programs[key] = _lower(field, inputs, leaves, per_sample)
        except BackendError as error:
            programs[key] = str(error)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            cause = str(error).partition("\n")[0]
            programs[key] = f"the field could not be compiled ({type(error).__name__}: {cause})"
    if isinstance(programs[key], str):
        raise BackendError(programs[key])
    return programs[key]


def _check(field: PureField, inputs: Sequence[Any], leaves: list[Tensor], per_sample: bool | None) -> None:
    if calls_subgraphs(field.graph):
        raise BackendError("the field uses a custom autograd function, a hook or cond. Use plain operations")
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if any(type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided for x in tensors):
        raise BackendError("the field reads a sparse tensor, or a subclass of Tensor. Use plain dense ones")
    rows = shared_rows(leaves)
    if any(leaf.ndim > 1 for leaf in leaves):
        if rows is None:
            raise BackendError("the members of the state differ in their number of rows")
        if rows > 1 and per_sample is False:
            raise BackendError("per_sample=False asks for one clock, but each row has its own here")
    # Recording runs the field and keeps all that it computes. Copies take no cells, hence the margin.
    sizes = [size / field.rows for size in dependent_sizes(field.graph, field.varying)]
    if max(sizes, default=0) > MAX_CELLS or sum(sizes) > 4 * MAX_CELLS:
        raise too_large()


def _lower(field: PureField, inputs: Sequence[Any], leaves: list[Tensor], per_sample: bool | None) -> Lowered:
    """With a clock per row if the rows are independent; else as one system, if the state is one."""
    _check(field, inputs, leaves, per_sample)
    aten = record(field.graph, inputs, {at for at in field.varying if at is not None})
    aten.outputs = [aten.outputs[at] for at in field.order]
    if [aten.values[use.value].shape for use in aten.outputs] != [leaf.shape for leaf in leaves]:
        raise BackendError("the field's output is not shaped like y0")
    needed = {at for at, x in enumerate(inputs) if getattr(x, "requires_grad", False)}
    active = needed if torch.is_grad_enabled() else set()
    for_rows = partial(lower, aten, field.varying[0], field.varying[1:], active, leaves[0].dtype)
    rows = shared_rows(leaves) or 1
    try:
        return for_rows(1 if per_sample is False else rows)
    except RowsMix as mix:
        if rows == 1 or (not per_sample and all(leaf.ndim <= 1 for leaf in leaves)):
            return for_rows(1)
        cause = mix.operation or "by its shapes"
        raise BackendError(f"the field mixes rows ({cause}), but each has its own clock here") from None
