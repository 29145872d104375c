"""What a kernel's field has met as it ran; kernels/notes.h writes it."""

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.integers import inexact
from odeflow.backends.native.compiler.lowered import Lowered
from odeflow.backends.native.compiler.program import Kind
from odeflow.field.tracing.calls import Point

_INEXACT, _MISSED, _VISITED = range(3)


def blank_notes(field: Lowered, like: Tensor) -> list[Tensor]:
    """The kernel's last tensor, if it takes one."""
    size = _VISITED + len(field.branches) + (sum(field.widths) + 1) * field.has_branches
    return [like.new_zeros(size)] if field.takes_notes else []


def missed_point(field: Lowered, tensors: list[Tensor], leaves: list[Tensor]) -> Point | None:
    """Where no recorded branch held, if that happened. Raises if an integer was out of range."""
    if not field.takes_notes:
        return None
    notes = tensors[-1].cpu().numpy()
    if not notes[_MISSED]:
        if notes[_INEXACT]:
            raise inexact(field.dtype)
        return None
    *parts, time = np.split(notes[_VISITED + len(field.branches) :], np.cumsum(field.widths))
    if field.rows > 1:  # Then no guard depends on y.
        return Point(float(time[0]), ())
    pairs = zip(parts, leaves, strict=True)
    return Point(
        float(time[0]), [torch.from_numpy(part).view(leaf.shape).to(leaf.device) for part, leaf in pairs]
    )


def with_gradients(field: Lowered, tensors: list[Tensor]) -> set[int]:
    """The kernel's tensors that have one: not those which only a branch reads that was never taken."""
    if not field.has_branches:
        return field.active
    visits = tensors[-1][_VISITED:][: len(field.branches)].tolist()
    taken = [term[place] for term in field.all_terms for place in np.flatnonzero(visits)]
    operands = [x for step in field.guards for x in step.operands] + [
        x for branch in taken for x in branch.operands()
    ]
    buffers = {operand.buffer for operand in operands if operand.live}
    return {buffer.source for buffer in buffers if buffer.kind is not Kind.CELL}
