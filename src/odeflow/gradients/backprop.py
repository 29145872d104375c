"""The chain rule through every step, with nothing computed twice."""

import torch

from odeflow.backends.protocol import Backend, Keep
from odeflow.gradients.base import Gradient, attach
from odeflow.integrate.options import Options
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome
from odeflow.torch_private.transforms import is_transformed


class Backprop(Gradient):
    """The gradient of `Checkpoint`, in memory that grows with the steps. On eager it is plain autograd."""

    def solve(self, problem: Problem, options: Options, backend: Backend) -> Outcome:
        keep = Keep(everything=torch.is_grad_enabled() or is_transformed())
        return attach(*backend.forward(problem, options, keep))
