"""The exact reverse of the steps taken, in bounded memory."""

from dataclasses import dataclass

import torch

from odeflow.gradients.backprop import Backprop
from odeflow.gradients.base import Gradient, Start, attach
from odeflow.problem.errors import InputError
from odeflow.problem.problem import Outcome, Problem
from odeflow.torch_private.transforms import is_transformed


def check_budget(states: int) -> None:
    """Refuses a number of stored states with which no schedule exists."""
    if not isinstance(states, int) or states < 2:
        raise InputError(f"states is {states!r}. Allow a whole number of stored states, at least 2.")


@dataclass(frozen=True)
class Checkpoint(Gradient):
    """`gradient="checkpoint"`, with options. It gives the same numbers as plain autograd.

    Attributes:
        states: The most states to hold. A solve of more steps recomputes the others, each at most r times
            while it has no more than about C(states + r, r) steps.
    """

    states: int = 64

    def __post_init__(self) -> None:
        check_budget(self.states)

    def solve(self, problem: Problem, start: Start) -> Outcome:
        # A dense solution keeps every step anyway, and torch.func must see each operation.
        if not torch.is_grad_enabled() or problem.dense or is_transformed():
            return Backprop().solve(problem, start)
        run = start(problem)
        return attach(run, run.forward(self.states), run.reverse)
