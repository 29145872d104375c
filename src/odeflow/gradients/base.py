"""The one `autograd.Function` through which every reverse pass of odeflow's own enters autograd."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from odeflow.field.ambient import outside_compile
from odeflow.field.binding import changed_in_place
from odeflow.gradients.higher import differentiable_reverse
from odeflow.problem.errors import GradientError
from odeflow.problem.problem import Outcome, Problem, Run
from odeflow.torch_private.transforms import graph_is_retained, is_batched, version

Start: TypeAlias = Callable[[Problem], Run]
"""Puts a problem on a backend."""

Reverse: TypeAlias = Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]


class Gradient(ABC):
    """A strategy for the gradient of a solve."""

    @abstractmethod
    def solve(self, problem: Problem, start: Start) -> Outcome:
        """Runs the problem, and gives outputs that autograd can differentiate."""


def attach(run: Run, outcome: Outcome, reverse: Reverse) -> Outcome:
    """The outcome of `run`, with `reverse` as the backward pass of its tensors."""
    inputs = [*run.problem.inputs(), *run.reached]
    if not any(tensor is not None and tensor.requires_grad for tensor in inputs):
        return outcome
    outputs = _Solve.apply(run, outcome, reverse, *inputs)
    count = len(outcome.ys)
    return replace(outcome, ys=outputs[:count], event_t=outputs[count] if len(outputs) > count else None)


class _Solve(torch.autograd.Function):
    """The solve has already run: only then is it known which tensors the field reads."""

    @staticmethod
    def forward(
        ctx: Any, run: Run, outcome: Outcome, reverse: Reverse, *inputs: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.run, ctx.outcome, ctx.reverse = run, outcome, reverse
        ctx.versions = [(tensor, version(tensor)) for tensor in inputs if tensor is not None]
        return tuple(tensor.detach() for tensor in [*outcome.ys, outcome.event_t] if tensor is not None)

    @staticmethod
    @outside_compile
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        run, outcome, reverse, versions = ctx.run, ctx.outcome, ctx.reverse, ctx.versions
        if run is None:
            raise GradientError(
                "This solve was already differentiated. Pass retain_graph=True the first time."
            )
        if not graph_is_retained():  # A loss that is kept for logging must not keep the checkpoints.
            ctx.run = ctx.outcome = ctx.reverse = ctx.versions = None
        for tensor, then in versions:
            if version(tensor) != then:
                raise changed_in_place(tensor)
        if torch.is_grad_enabled() or any(is_batched(part) for part in cotangents if part is not None):
            return None, None, None, *differentiable_reverse(run, outcome, cotangents)
        return None, None, None, *reverse(cotangents)
