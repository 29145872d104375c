"""What a field keeps on itself, such as a penalty, when the solve runs without autograd.

Its calls then run with autograd after all. A function of its parameters alone has its whole gradient that way.
One of y would lack the part that runs through the solve, so differentiating it raises.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from odeflow.problem.errors import GradientError
from odeflow.problem.tree import Tree, leaves_of, rebuild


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
            "The loss depends on a tensor that the field computed from y and kept, and the solve has no graph "
            'for that y. Pass the penalty as running_cost, or use gradient="backprop" (odeint, in the drop-in).'
        )
