"""Partial derivatives by everything that a solve reads, summed over many small backward passes."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from odeflow.field.watch import upstream
from odeflow.problem.errors import GradientError
from odeflow.problem.problem import Inputs, Problem
from odeflow.problem.tree import rebuild
from odeflow.torch_private.transforms import is_transformed, pulled_back

Pairs: TypeAlias = Iterable[tuple[Tensor | None, Tensor | None]]
"""Outputs, each with its cotangent."""


class Partials:
    """Stand-ins for a problem's inputs, and the gradients that they collect.

    Args:
        connected: Whether the stand-ins keep a graph back to the originals, for higher derivatives.
        given: Stand-ins that some parameters already have, in graphs that are to be pulled through.

    Attributes:
        problem: The problem on its stand-ins. `Binding.replaying` takes those of the parameters.
    """

    def __init__(
        self, problem: Problem, parameters: Sequence[Tensor], connected: bool, given: Mapping[Tensor, Tensor]
    ) -> None:
        self.connected = connected
        self._parameters = parameters
        own = problem.inputs(()).map(self._stand_in)
        self.stand_ins = own._replace(parameters=[given.get(x, self._stand_in(x)) for x in parameters])
        self._own = own.flat()
        self.problem = problem.with_inputs(self.stand_ins)
        self._flat = self.stand_ins.flat()
        self.clear()

    def twin(self) -> "Partials":
        """The same stand-ins, with totals of their own."""
        twin = copy(self)
        twin.clear()
        return twin

    def clear(self) -> None:
        """Sets the totals to zero."""
        self._totals: list[Tensor | None] = [None] * len(self._flat)

    @property
    def totals(self) -> Inputs:
        """What `pull` has added up."""
        return rebuild(self.stand_ins, self._totals)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        with torch.enable_grad():
            return tensor.view_as(tensor) if self.connected else tensor.detach().requires_grad_()

    def vjp(self, pairs: Pairs, local: Sequence[Tensor | None]) -> tuple[list[Any], list[Any]]:
        """The gradients of `local`, and those of the parameters."""
        # TorchScript and custom autograd functions slip past the swap, and use the originals.
        originals = [] if self.connected else self._parameters
        if self.connected:
            pairs = list(pairs)
            self._check_swapped([output for output, _ in pairs if output is not None])
        gradients = vjp(pairs, [*local, *self.stand_ins.parameters, *originals], self.connected)
        end = len(local) + len(self._parameters)
        of_parameters = gradients[len(local) : end]
        for index, gradient in enumerate(gradients[end:]):
            if gradient is not None:
                self._check_independent(originals[index], gradient)
                of_parameters[index] = summed(of_parameters[index], gradient)
        return gradients[: len(local)], of_parameters

    def pull(self, pairs: Pairs, local: Sequence[Tensor | None] = ()) -> list[Tensor | None]:
        """The gradients of `local`. Those of all the inputs are added to the totals."""
        gradients, of_parameters = self.vjp(pairs, [*local, *self._own])
        parts = [*gradients[len(local) :], *of_parameters]
        self._totals = [summed(total, part) for total, part in zip(self._totals, parts, strict=True)]
        return gradients[: len(local)]

    def _check_swapped(self, outputs: Sequence[Tensor]) -> None:
        """The gradient of an original includes that of a connected stand-in, so the two cannot be added."""
        originals = {get_gradient_edge(tensor).node for tensor in self._parameters}
        stand_ins = {tensor.grad_fn for tensor in self._flat if tensor is not None}
        if any(node in originals for node in upstream(outputs, stand_ins)):
            raise GradientError(
                "The field hands a tensor to TorchScript or to a custom autograd function, and only plain "
                'autograd can take second derivatives through that. Use gradient="backprop".'
            )

    def _check_independent(self, original: Tensor, gradient: Tensor) -> None:
        """The gradient of an original flows on to what it was computed from, which would count it twice."""
        if original.is_leaf or not gradient.any():
            return
        others = [tensor for tensor in self._parameters if tensor is not original]
        nodes = {get_gradient_edge(tensor).node for tensor in others} - {original.grad_fn}
        if any(node in nodes for node in upstream([original], nodes)):
            raise GradientError(
                "The field hands TorchScript or a custom autograd function a tensor that was computed from "
                'another which it also reads. Pass that tensor through args, or use gradient="backprop".'
            )


def summed(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Of two gradients, where None is zero."""
    return second if first is None else first if second is None else first + second


def vjp(pairs: Pairs, inputs: Sequence[Tensor | None], create_graph: bool) -> list[Tensor | None]:
    """`torch.autograd.grad`, with None wherever there is nothing to differentiate."""
    live = [(y, of_y) for y, of_y in pairs if y is not None and of_y is not None and y.requires_grad]
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    if not live or not wanted:
        return [None] * len(inputs)
    outputs, cotangents = zip(*live, strict=True)
    # The graph is kept because parts of it, such as the variations of the times, serve every step.
    if create_graph or is_transformed():
        gradients = torch.autograd.grad(outputs, wanted, cotangents, True, create_graph, allow_unused=True)
    else:
        gradients = pulled_back(outputs, wanted, cotangents)
    found = iter(gradients)
    return [next(found) if tensor is not None and tensor.requires_grad else None for tensor in inputs]
