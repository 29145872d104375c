"""Puts a call on a backend, under a gradient strategy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from odeflow.backends.choice import BackendChoice
from odeflow.backends.eager import EagerRun
from odeflow.gradients.base import Gradient
from odeflow.gradients.checkpoint import Checkpoint
from odeflow.methods.explicit.runge_kutta import ExplicitRungeKutta
from odeflow.problem.errors import BackendError, InputError
from odeflow.problem.problem import Outcome, Problem, Run
from odeflow.problem.tree import leaves_of, rebuild
from odeflow.torchdiffeq.errors import check_outcome
from odeflow.torchdiffeq.norms import state_norm
from odeflow.torchdiffeq.recipe import UNLIMITED, Recipe
from odeflow.torchdiffeq.states import LenientField, flatten, unflatten

_COMPILED_STEPS = 100_000
"""A compiled solve that needs more, or fails otherwise, is repeated eagerly, under the drop-in's rules."""


@dataclass(slots=True)
class Call:
    """A posed problem, and how to solve it.

    Attributes:
        parameters: Those of an adjoint. Any other `nn.Parameter` was left out on purpose.
        needs_eager: Why no compiled backend will do, if the recipe does not show it.
    """

    problem: Problem
    recipe: Recipe
    backend: str
    gradient: Gradient
    parameters: Sequence[Tensor] | None = None
    needs_eager: str | None = None

    def solve(self) -> tuple[Outcome, Run]:
        """The outcome, if the solve succeeds."""
        if self.backend != "eager" and (solved := self._compiled()):
            return solved
        problem, recipe, runs = self.problem, self.recipe, []
        dtype = leaves_of(problem.y0)[0].dtype
        lowered = dtype if recipe.is_fixed and dtype in (torch.float16, torch.bfloat16) else None

        def start(problem: Problem) -> Run:
            runs.append(_ListedRun(problem, recipe.steppers(), self.parameters))
            return runs[0]

        problem = replace(recipe.applied(problem), field=LenientField(problem.field, problem.y0, lowered))
        outcome = self.gradient.solve(problem, start)
        check_outcome(outcome)
        return outcome, runs[0]

    def _compiled(self) -> tuple[Outcome, Run] | None:
        choice, recipe = BackendChoice(self.backend), self.recipe
        step_size = recipe.step_size or _even_step(self.problem) if recipe.is_fixed else None
        if obstacle := self.needs_eager or _obstacle(recipe, self.problem, step_size):
            if self.backend == "auto":
                return None
            raise BackendError(
                f'The {self.backend} backend cannot run with {obstacle}. Use backend="auto" or "eager".'
            )
        limit = UNLIMITED if recipe.is_fixed else min(recipe.max_num_steps, _COMPILED_STEPS)
        problem = replace(recipe.applied(self.problem), step_size=step_size, max_steps=limit, per_sample=None)
        try:
            solved = choice.settle(lambda: _solve_compiled(choice, problem))
        except InputError:  # The eager path takes outputs of more shapes.
            if self.backend == "auto":
                return None
            raise
        if solved is None:
            return None
        outcome, run = solved
        if outcome.status.any() or len(_listed(run.reached, self.parameters)) < len(run.reached):
            return None
        return solved


def _solve_compiled(choice: BackendChoice, problem: Problem) -> tuple[Outcome, Run] | None:
    run = choice(problem)
    return None if choice.name == "eager" else (Checkpoint().solve(problem, lambda _: run), run)


def _even_step(problem: Problem) -> float | None:
    """The distance between the output times, if it is one and the same and they need no gradient."""
    times = problem.times[:, 0]
    off = np.abs(times - np.linspace(times[0], times[-1], len(times))).max()
    is_even = off <= 2 * torch.finfo(problem.t.dtype).eps * np.abs(times).max()
    return (
        math.fabs(times[-1] - times[0]) / (len(times) - 1)
        if is_even and not problem.t.requires_grad
        else None
    )


def _obstacle(recipe: Recipe, problem: Problem, step_size: float | None) -> str | None:
    obstacles = {
        "callbacks": any(recipe.callbacks),
        "a custom norm": recipe.norm is not state_norm,
        "min_step": recipe.min_step,
        "an event or dense output": problem.events or problem.dense,
        "grid_constructor or perturb": recipe.is_fixed and (recipe.grid_constructor or recipe.perturb),
        "this method or interpolation": recipe.scipy
        or (recipe.is_fixed and not isinstance(recipe.method, ExplicitRungeKutta)),
        "steps on output times that are uneven or need gradients": recipe.is_fixed and step_size is None,
    }
    return next((name for name, is_present in obstacles.items() if is_present), None)


def _listed(reached: Sequence[Tensor], parameters: Sequence[Tensor] | None) -> Sequence[Tensor]:
    if parameters is None:
        return reached
    listed = set(parameters)
    return [tensor for tensor in reached if tensor in listed or not isinstance(tensor, nn.Parameter)]


class _ListedRun(EagerRun):
    def __init__(
        self, problem: Problem, stepper: Callable[..., Any], parameters: Sequence[Tensor] | None
    ) -> None:
        super().__init__(problem, stepper)
        self._parameters = parameters

    def forward(self, states: int | None) -> Outcome:
        outcome = super().forward(states)
        # As in torchdiffeq, listed parameters call for a backward solve even if the field reads none.
        self.reached = _listed(self.reached or list(self._parameters or ()), self._parameters)
        return outcome


def declared(
    outcome: Outcome, run: Run, parameters: Sequence[Tensor], adjoint_options: dict[str, Any]
) -> Sequence[Tensor]:
    """The outputs of an adjoint, with a gradient of zero for each parameter that the field never read."""
    reached, y0 = set(run.reached), run.problem.y0
    unread = [parameter for parameter in parameters if parameter not in reached]
    if isinstance(y0, Tensor):
        return [_Declare.apply(outcome.ys[0], adjoint_options, *unread)]
    flat = _Declare.apply(flatten(outcome.ys, (len(outcome.ys[0]),)), adjoint_options, *unread)
    return leaves_of(rebuild(y0, unflatten(flat, [leaf.shape for leaf in leaves_of(y0)])))


class _Declare(torch.autograd.Function):
    """The identity. As in torchdiffeq, its node shows `adjoint_options`, whose norm may still be replaced."""

    @staticmethod
    def forward(ctx: Any, ys: Tensor, adjoint_options: dict[str, Any], *unread: Tensor) -> Tensor:
        ctx.adjoint_options, ctx.unread = adjoint_options, unread
        return ys.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return cotangent, None, *map(torch.zeros_like, ctx.unread)
