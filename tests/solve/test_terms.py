"""A controlled term is one more increment of the same loop, under the same gradients."""

import numpy as np
import pytest
import torch

import odeflow
from odeflow.backends.choice import resolve_backend
from odeflow.gradients.checkpoint import Backprop
from odeflow.integrate.options import Options
from odeflow.methods.base import Interpolant, Method, Point, Trial
from odeflow.problem.pose import pose
from odeflow.problem.problem import ControlTerm
from tests.support import close, double


class EulerMaruyama(Method):
    name, order = "euler_maruyama", 1

    def attempt(self, step, start):
        (t,), terms = step.times(np.zeros(1)), step.system.problem.terms.controlled
        fields = [start.slope, *(step.system.call(term.field, t, start.y) for term in terms)]
        change = sum(field * increment for field, increment in zip(fields, step.increments, strict=True))
        return Trial(Point(start.y + change), lambda: Interpolant([change / step.h], np.ones((1, 1))))


@pytest.mark.parametrize("gradient", [odeflow.Checkpoint(states=3, memory=0), odeflow.Adjoint(), Backprop()])
def test_a_driven_equation_and_its_gradient(gradient):
    """dy = -y dt + σ·y dX with X = sin 3t, whose Euler steps are a product."""
    sigma, grid = double(0.4, grad=True), torch.linspace(0, 1, 11, dtype=torch.float64)
    term = ControlTerm(lambda t, y: sigma * y, lambda t0, t1: double(np.sin(3 * t1) - np.sin(3 * t0)))
    problem = pose(lambda t, y: -y, double([[2.0]]), [0, 1]).with_terms(controlled=[term])
    settings = {"rtol": 0.0, "atol": 0.0, "max_steps": 10, "controller": odeflow.Controller()}
    options = Options(method=EulerMaruyama(), step_size=0.1, **settings)
    (ys,) = gradient.solve(problem, options, resolve_backend("auto")).ys
    exact = 2 * (0.9 + sigma * (3 * grid).sin().diff()).prod()
    close(ys[-1], exact, 1e-12)
    close(torch.autograd.grad(ys[-1], sigma)[0], torch.autograd.grad(exact, sigma)[0], 1e-12)
