"""How a backward pass tells whether it has the field that was solved."""

from collections.abc import Callable, Container
from typing import NamedTuple

import torch
from torch import Tensor

from odeflow.field.state import Snapshot
from odeflow.field.watch import Inspection
from odeflow.problem.errors import GradientError
from odeflow.problem.tree import Tree, leaves_of
from odeflow.torch_private.transforms import version


def field_changed() -> GradientError:
    """The error for a backward pass that does not find the forward pass's field."""
    return GradientError(
        "The field no longer gives the values that it gave during the solve, so its gradient would be wrong. "
        "Call backward() before you change the field or its tensors, or pass what varies through args. "
        'If the field is not deterministic, or has a state that affects its output, use gradient="backprop".'
    )


def changed_in_place(tensor: Tensor) -> GradientError:
    """The error for a backward pass that finds other values in one of the forward pass's tensors."""
    return GradientError(
        f"A tensor of shape {tuple(tensor.shape)} that the solve read was changed in place before "
        "backward(), as by an optimizer's step. Call backward() first, or change a copy."
    )


class TypicalCall(NamedTuple):
    """One call of the field during the solve, by which a backward pass recognises it."""

    field: Callable[..., Tree]
    t: Tensor
    y: Tree
    state: Snapshot | None
    inspection: Inspection
    result: Tree

    def former(self, repeat: Inspection, written: Container[Tensor]) -> dict[Tensor, Tensor] | None:
        """For each tensor that a `repeat` of the call read, what this one read there, if that differs.

        This undoes a reassigned attribute, the end of a `torch.func.functional_call`, and a write into a
        constant. None means that the two calls cannot be paired.

        Args:
            written: The tensors that the field itself writes into.
        """
        before = self.inspection
        if repeat.functions != before.functions or len(repeat.reads) != len(before.reads):
            return None
        pairs: dict[Tensor, Tensor] = {}
        for now, then in zip(repeat.reads, before.reads, strict=True):
            if now is None or then is None or then in written:
                continue
            if pairs.setdefault(now, then) is not then:
                raise field_changed()
        values = {now: _as_it_was(then, before) for now, then in pairs.items()}
        return {now: then for now, then in values.items() if now is not then}

    def gave(self, results: Tree, autocast: torch.dtype | None) -> bool:
        """Whether its result was that one, up to rounding."""
        for result, value in zip(leaves_of(results), leaves_of(self.result), strict=True):
            is_inexact = value.is_floating_point() or value.is_complex()
            if is_inexact and not is_same(result, value, torch.finfo(autocast or value.dtype).eps):
                return False
        return True


def is_same(result: Tensor, value: Tensor, eps: float) -> bool:
    """Whether a repeated call's `result` is the `value` of the first, up to rounding."""
    if result.shape != value.shape:
        return False
    if result.dtype == value.dtype and result.equal(value):
        return True
    slack = eps**0.6 * value.abs().nan_to_num(0, 0).sum()
    return not (result - value).abs().nan_to_num(0, 0).sum() > slack


def _as_it_was(tensor: Tensor, inspection: Inspection) -> Tensor:
    """The tensor, or its copy if it has been overwritten since that call."""
    if tensor not in inspection.values and version(tensor) != inspection.versions[tensor]:
        raise changed_in_place(tensor)
    return inspection.values[tensor] if inspection.has_changed(tensor) else tensor
