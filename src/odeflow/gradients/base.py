"""The one `autograd.Function` through which every reverse pass of odeflow's own enters autograd."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from odeflow.backends.protocol import Backend, Cotangents, Residuals
from odeflow.field.ambient import outside_compile
from odeflow.field.recognition import changed_in_place
from odeflow.gradients.refinement import irregular, refined_reverse
from odeflow.integrate.options import Options
from odeflow.problem.errors import GradientError
from odeflow.problem.problem import Inputs, Problem
from odeflow.problem.solution import Outcome
from odeflow.torch_private.transforms import graph_is_retained, is_batched, untransformed, version


class Gradient(ABC):
    """A strategy for the gradient of a solve."""

    @abstractmethod
    def solve(self, problem: Problem, options: Options, backend: Backend) -> Outcome:
        """Runs the problem, and gives outputs that autograd can differentiate."""


def attach(
    outcome: Outcome, residuals: Residuals | None, reverse: Callable[[Cotangents], Inputs] | None = None
) -> Outcome:
    """The outcome, with `reverse` or else that of its steps as the backward pass of its tensors."""
    if residuals is None:
        return outcome
    inputs = residuals.problem.inputs(residuals.parameters)
    if not (residuals.parameters or inputs.need_gradients()):
        return outcome
    *ys, event_t = _Solve.apply(residuals, reverse, *inputs.flat())
    residuals.attached(ys)
    return outcome._replace(ys=ys, event_t=event_t)


class _Solve(torch.autograd.Function):
    """The solve has already run: only then is it known which tensors the field reads."""

    @staticmethod
    def forward(ctx: Any, residuals: Residuals, reverse: Any, *inputs: Tensor | None) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        ctx.held = residuals, reverse, [(tensor, version(tensor)) for tensor in inputs if tensor is not None]
        outcome = residuals.outcome
        return tuple(None if tensor is None else tensor.detach() for tensor in [*outcome.ys, outcome.event_t])

    @staticmethod
    @outside_compile
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(part is None for part in given):
            return (None,) * len(ctx.needs_input_grad)
        if ctx.held is None:
            raise GradientError(
                "This solve was already differentiated. Pass retain_graph=True the first time."
            )
        residuals, reverse, versions = ctx.held
        if not graph_is_retained():  # A loss that is kept for logging must not keep the checkpoints.
            ctx.held = None
        for tensor, then in versions:
            if version(tensor) != then:
                raise changed_in_place(tensor)
        cotangents = Cotangents(given[:-1], given[-1])
        if torch.is_grad_enabled() or any(is_batched(part) for part in given if part is not None):
            gradients = residuals.reverse_with_graph(cotangents, _finer_for(residuals, cotangents))
        else:
            gradients = reverse(cotangents) if reverse else refined_reverse(residuals, cotangents).gradients
        return None, None, *gradients.flat()


def _finer_for(residuals: Residuals, cotangents: Cotangents) -> Options | None:
    """The options that a plain reverse pass comes to, with shorter steps yet for the higher derivatives."""
    if not residuals.options.checks_gradient:
        return None
    with torch.no_grad(), untransformed():
        finer = refined_reverse(residuals, _plain(cotangents, residuals.outcome)).finer
    return finer and finer._replace(
        controller=replace(finer.controller, max_step=finer.controller.max_step / 2)
    )


def _plain(cotangents: Cotangents, outcome: Outcome) -> Cotangents:
    """Irregular ones stand for a batch, and for zeros that are only there to be differentiated."""
    given = [*cotangents.ys, cotangents.event_t]
    present = [part for part in given if part is not None]
    if not any(map(is_batched, present)) and any(part.any() for part in present):
        return cotangents
    *ys, event_t = [
        None if part is None else irregular(y)
        for part, y in zip(given, [*outcome.ys, outcome.event_t], strict=True)
    ]
    return Cotangents(ys, event_t)
