"""What a field keeps on itself, such as a penalty, when the solve runs without autograd.

Its calls then run with autograd after all. A function of its parameters alone then has its whole gradient.
One of y would lack the part that runs through the solve, so differentiating it raises.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from odeflow.field.survey import Survey
from odeflow.field.watch import Inspection
from odeflow.problem.errors import GradientError
from odeflow.problem.tree import Tree, leaves_of, rebuild
from odeflow.torch_private.transforms import is_view, node_number


def has_kept(inspection: Inspection, survey: Survey, own_nodes: range, carries_over: bool) -> bool:
    """Whether a tensor that a call has computed, and that a loss might be made of, outlives it.

    Args:
        own_nodes: The numbers of the autograd nodes that the call made.
        carries_over: Whether later calls need the graph of what earlier ones have left.
    """
    for tensor in inspection.versions:  # The graph of a buffer that it reuses would keep them alive too.
        is_scratch = not (carries_over or tensor in survey.accumulators or is_view(tensor))
        if is_scratch and node_number(tensor.grad_fn) in own_nodes:
            tensor.detach_()
    made = [x for x in inspection.made.alive() if x not in inspection.versions]
    kept = [*made, *survey.accumulators.alive()]
    return any(node_number(x.grad_fn) in own_nodes or x in survey.sources.state for x in kept)


def with_marked_state(field: Callable[..., Tree], inputs: Sequence[Tensor]) -> Callable[..., Tree]:
    """The field on a y whose gradient by any of the solve's `inputs` raises."""

    def marked(t: Tensor, y: Tree, *args: Any) -> Tree:
        leaves = [_Unrecorded.apply(leaf, *inputs).clone() for leaf in leaves_of(y)]
        return field(t, rebuild(y, leaves), *args)

    return marked


class _Unrecorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[None, ...]:
        if cotangent is None or not cotangent.any():
            return (None,) * len(ctx.needs_input_grad)
        raise GradientError(
            "The loss depends on a tensor that the field computed from y and kept, and the solve has no "
            'graph for that y. Pass the penalty as running_cost, or use gradient="backprop", which in the '
            "drop-in is odeint."
        )
