"""Partial derivatives by everything that a solve reads, summed over many small backward passes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from odeflow.field.watch import upstream
from odeflow.problem.errors import GradientError
from odeflow.problem.problem import Problem


class Partials:
    """Stand-ins for a problem's inputs and its reached tensors, and the gradients that they collect.

    Args:
        connected: Whether the stand-ins keep a graph back to the originals, for higher derivatives.

    Attributes:
        problem: The problem on its stand-ins.
        stand_ins: Those of the reached tensors, for `Binding.replaying`.
    """

    def __init__(self, problem: Problem, reached: Sequence[Tensor], connected: bool = False) -> None:
        self.connected, self._reached = connected, list(reached)
        self._all = [
            None if tensor is None else self._stand_in(tensor) for tensor in [*problem.inputs(), *reached]
        ]
        self._first_reached = len(self._all) - len(reached)
        self.problem = problem.with_inputs(self._all[: self._first_reached])
        self.stand_ins = [tensor for tensor in self._all[self._first_reached :] if tensor is not None]
        self._totals: list[Tensor | None] = [None] * len(self._all)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        with torch.enable_grad():
            return tensor.view_as(tensor) if self.connected else tensor.detach().requires_grad_()

    def vjp(
        self, pairs: Sequence[tuple[Tensor | None, Tensor | None]], local: Sequence[Tensor | None]
    ) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """From (output, cotangent) pairs, the gradients of `local` and those of the inputs and reached."""
        # TorchScript and custom autograd functions slip past the swap, and use the originals.
        originals = [] if self.connected else self._reached
        if self.connected:
            self._check_swapped([output for output, _ in pairs if output is not None])
        gradients = _vjp(pairs, [*local, *self._all, *originals], self.connected)
        own, shared = gradients[: len(local)], gradients[len(local) : len(local) + len(self._all)]
        for index, gradient in enumerate(gradients[len(local) + len(self._all) :]):
            if gradient is not None:
                self._check_independent(originals[index], gradient)
                shared[self._first_reached + index] = _sum(shared[self._first_reached + index], gradient)
        return own, shared

    def pull(
        self, pairs: Sequence[tuple[Tensor | None, Tensor | None]], local: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Like `vjp`, but adds the second part to the totals."""
        own, shared = self.vjp(pairs, local)
        self._totals = [_sum(total, part) for total, part in zip(self._totals, shared, strict=True)]
        return own

    def totals(self) -> list[Tensor | None]:
        """The gradients of the problem's inputs, then of the reached tensors."""
        return self._totals

    def _check_swapped(self, outputs: Sequence[Tensor]) -> None:
        """The gradient of an original includes that of a connected stand-in, so the two cannot be added."""
        originals = {get_gradient_edge(tensor).node for tensor in self._reached}
        stand_ins = {tensor.grad_fn for tensor in self._all if tensor is not None}
        if any(node in originals for node in upstream(outputs, stand_ins)):
            raise GradientError(
                "The field hands a tensor to TorchScript or to a custom autograd function, and only plain "
                'autograd can take second derivatives through that. Use gradient="backprop".'
            )

    def _check_independent(self, original: Tensor, gradient: Tensor) -> None:
        """The gradient of an original flows on to what it was computed from, which would count it twice."""
        if original.is_leaf or not gradient.any():
            return
        others = [tensor for tensor in self._reached if tensor is not original]
        nodes = {get_gradient_edge(tensor).node for tensor in others} - {original.grad_fn}
        if any(node in nodes for node in upstream([original], nodes)):
            raise GradientError(
                "The field hands TorchScript or a custom autograd function a tensor that was computed from "
                'another which it also reads. Pass that tensor through args, or use gradient="backprop".'
            )


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _vjp(
    pairs: Sequence[tuple[Tensor | None, Tensor | None]], inputs: Sequence[Tensor | None], create_graph: bool
) -> list[Tensor | None]:
    """`torch.autograd.grad`, with None wherever there is nothing to differentiate."""
    live = [
        (y, cotangent)
        for y, cotangent in pairs
        if y is not None and cotangent is not None and y.requires_grad
    ]
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    if not live or not wanted:
        return [None] * len(inputs)
    outputs, cotangents = zip(*live, strict=True)
    # The graph is kept because parts of it, such as the shifts of the times, serve every step.
    found = iter(
        torch.autograd.grad(
            outputs, wanted, cotangents, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    )
    return [next(found) if tensor is not None and tensor.requires_grad else None for tensor in inputs]
