"""An integral loss as one more member of the state: c′ = cost(t, y), c(t0) = 0."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.problem.checks import tightest
from odeflow.problem.errors import InputError
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import wrapped
from odeflow.problem.tree import Tree, cloned


class FieldWithCost:
    """The field of the state `(y, c)`."""

    def __init__(self, field: Callable[..., Tree], cost: Callable[..., Tensor]) -> None:
        self.field = self.__wrapped__ = field
        self.cost = cost

    def __call__(self, t: Tensor, state: Tree, *args: Any) -> Tree:
        y, _ = state
        # The cost has its own copy, so that neither function can change what the other sees.
        rate = self.cost(t, cloned(y), *args)
        return self.field(t, y, *args), rate


def with_cost(problem: Problem, cost: Callable[..., Tensor]) -> Problem:
    """The problem on the state `(y, c)`."""
    total = _initial_total(problem, cost)
    deltas = problem.schedule.jump_deltas
    problem = problem.with_schedule(
        jump_deltas=[*deltas, total.expand(len(deltas[0]), *total.shape)] if deltas else (),
        events=[wrapped(event, _of_y, _keeping_cost) for event in problem.schedule.events],
    )
    noise = problem.terms.noise
    problem = problem.with_terms(
        field=FieldWithCost(problem.terms.field, cost),
        noise=noise and noise._replace(diffusion=_of_y(noise.diffusion)),
        has_cost=True,
    )
    return problem._replace(y0=(problem.y0, total))


def cost_tolerance(tolerance: float | Sequence[Tensor]) -> float | Sequence[Tensor]:
    """A tolerance of y as one of `(y, c)`."""
    if isinstance(tolerance, float):
        return tolerance
    return [*tolerance, tolerance[0].new_tensor(tightest(tolerance))]


def _initial_total(problem: Problem, cost: Callable[..., Tensor]) -> Tensor:
    """Zeros of the cost's shape, which one call reveals."""
    system = System(problem)
    layout = system.layout
    t0, y0 = system.initial()
    rate = system.binding.call_field(cost, t0, lambda: layout.tree(y0.clone()))
    if not isinstance(rate, Tensor) or (problem.schedule.per_sample and rate.shape[:1] != (layout.rows,)):
        found = f"shape {tuple(rate.shape)}" if isinstance(rate, Tensor) else f"a {type(rate).__name__}"
        wanted = f", with a row for each of the {layout.rows} clocks" if problem.schedule.per_sample else ""
        raise InputError(f"running_cost gave {found}. Return one tensor{wanted}.")
    dtype = layout.dtype.to_complex() if rate.is_complex() else layout.dtype
    return torch.zeros(rate.shape, dtype=dtype, device=layout.device)


def _of_y(function: Callable[..., Tree]) -> Callable[..., Tree]:
    return lambda t, state, *args: function(t, state[0], *args)


def _keeping_cost(action: Callable[..., Tree]) -> Callable[..., Tree]:
    return lambda t, state, *args: (action(t, state[0], *args), state[1])
