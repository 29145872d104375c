"""Plain autograd."""

import torch

from odeflow.backends.eager import EagerRun
from odeflow.gradients.base import Gradient, Start, attach
from odeflow.problem.problem import EVERY_STATE, Outcome, Problem
from odeflow.torch_private.transforms import is_transformed


class Backprop(Gradient):
    """Keeps every step. On the eager backend autograd records them; a compiled one reverses them itself."""

    def solve(self, problem: Problem, start: Start) -> Outcome:
        run = start(problem)
        if not torch.is_grad_enabled() and not is_transformed():
            return run.forward(None)
        if isinstance(run, EagerRun):
            return run.backprop()
        return attach(run, run.forward(EVERY_STATE), run.reverse)
