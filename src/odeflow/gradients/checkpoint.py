"""The exact reverse of the steps taken: with every step kept, or in bounded memory."""

import math
from dataclasses import dataclass

import torch

from odeflow.backends.protocol import Backend, Keep
from odeflow.gradients.base import Gradient, attach
from odeflow.gradients.dense import solve_dense
from odeflow.gradients.rehearsal import solve_rehearsed
from odeflow.integrate.options import Options
from odeflow.problem.errors import InputError
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome
from odeflow.torch_private.transforms import is_forward_mode, is_transformed


def check_budget(states: int) -> None:
    """Refuses a number of stored states with which no schedule exists."""
    if not isinstance(states, int) or states < 2:
        raise InputError(f"states is {states!r}. Allow a whole number of stored states, at least 2.")


class Backprop(Gradient):
    """The gradient of `Checkpoint`, in memory that grows with the steps. On eager it is plain autograd."""

    def solve(self, problem: Problem, options: Options, backend: Backend) -> Outcome:
        is_differentiated = torch.is_grad_enabled() or is_forward_mode()
        if is_differentiated and problem.schedule.dense:
            return solve_dense(problem, options, backend, Keep(everything=True))
        if is_differentiated and options.checks_gradient and is_transformed():
            return solve_rehearsed(problem, options, backend)
        keep = Keep(everything=torch.is_grad_enabled() or is_transformed())
        return attach(*backend.forward(problem, options, keep))


@dataclass(frozen=True)
class Checkpoint(Gradient):
    """`gradient="checkpoint"`, with options: the discrete adjoint, which gives plain autograd's numbers.

    With steps yₙ₊₁ = Φₙ(yₙ, θ), whose sizes count as constants, it goes from the last to the first:

        λₙ = λₙ₊₁ᵀ ∂Φₙ/∂yₙ,    ∂L/∂θ = Σₙ λₙ₊₁ᵀ ∂Φₙ/∂θ,

    and takes in the gradient of each output on the way. Steps keep their activations while those fit. The
    others are repeated from a stored state, on the online schedule of Wang, Moin and Iaccarino (2009). Under
    error control, steps that prove too long for the gradient are replaced by finer ones.

    Attributes:
        states: The most states to hold. A solve of more steps recomputes the others, each at most r times
            while it has no more than about C(states + r, r) steps.
        memory: The most bytes of activations to keep.
    """

    states: int = 64
    memory: int = 256 * 2**20

    def __post_init__(self) -> None:
        check_budget(self.states)
        if not isinstance(self.memory, int | float) or not 0 <= self.memory < math.inf:
            raise InputError(f"memory is {self.memory!r}. Allow a finite number of bytes, or 0 for none.")

    def solve(self, problem: Problem, options: Options, backend: Backend) -> Outcome:
        if not torch.is_grad_enabled() or is_transformed():  # torch.func must see each operation.
            return Backprop().solve(problem, options, backend)
        keep = Keep(self.states, memory=int(self.memory))
        if problem.schedule.dense:
            return solve_dense(problem, options, backend, keep)
        return attach(*backend.forward(problem, options, keep))
