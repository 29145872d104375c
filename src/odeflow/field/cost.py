"""An integral loss as one more member of the state: c′ = cost(t, y), c(t0) = 0."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.problem.checks import tightest
from odeflow.problem.errors import InputError
from odeflow.problem.hybrid import Event
from odeflow.problem.problem import Problem
from odeflow.problem.tree import Tree, leaves_of, rebuild


class FieldWithCost:
    """The field of the state `(y, c)`."""

    def __init__(self, field: Callable[..., Tree], cost: Callable[..., Tensor]) -> None:
        self.field, self.cost = field, cost

    def __call__(self, t: Tensor, state: Tree, *args: Any) -> Tree:
        y, _ = state
        # The cost has its own copy, so that neither function can change what the other sees.
        rate = self.cost(t, rebuild(y, [leaf.clone() for leaf in leaves_of(y)]), *args)
        return self.field(t, y, *args), rate


def with_cost(problem: Problem, cost: Callable[..., Tensor]) -> Problem:
    """The problem on the state `(y, c)`."""
    total = _initial_total(problem, cost)

    def extended(tolerance: Any) -> Any:
        return (
            tolerance
            if isinstance(tolerance, float)
            else [*tolerance, total.new_tensor(tightest(tolerance)).real]
        )

    deltas = problem.jump_deltas
    return replace(
        problem,
        field=FieldWithCost(problem.field, cost),
        y0=(problem.y0, total),
        rtol=extended(problem.rtol),
        atol=extended(problem.atol),
        jump_deltas=[*deltas, total.expand(len(deltas[0]), *total.shape)] if deltas else (),
        events=[_beside_cost(event) for event in problem.events],
    )


def _initial_total(problem: Problem, cost: Callable[..., Tensor]) -> Tensor:
    """Zeros of the cost's shape, which one call reveals."""
    system = System(problem)
    layout = system.layout
    (t0,) = system.times(problem.times[:1] + np.zeros(system.clocks))
    rate = system.binding.call_field(
        cost, t0, lambda: layout.tree(layout.pack(leaves_of(problem.y0)).clone())
    )
    if not isinstance(rate, Tensor) or (problem.per_sample and rate.shape[:1] != (layout.rows,)):
        found = f"shape {tuple(rate.shape)}" if isinstance(rate, Tensor) else f"a {type(rate).__name__}"
        wanted = f", with a row for each of the {layout.rows} clocks" if problem.per_sample else ""
        raise InputError(f"running_cost gave {found}. Return one tensor{wanted}.")
    dtype = layout.dtype.to_complex() if rate.is_complex() else layout.dtype
    return torch.zeros(rate.shape, dtype=dtype, device=layout.device)


def _beside_cost(event: Event) -> Event:
    def condition(t: Tensor, state: Tree, *args: Any) -> Tensor:
        return event.condition(t, state[0], *args)

    def action(t: Tensor, state: Tree, *args: Any) -> Tree:
        assert event.action is not None
        return event.action(t, state[0], *args), state[1]

    return Event(condition, action if event.action else None, event.direction)
