"""A `Method` with nothing but `attempt` runs in the same loop, and has the gradient of its steps."""

import numpy as np
import pytest
import torch

import odeflow
from odeflow.methods.base import Interpolant, Method, Point, Trial
from tests.support import close, double


class ExponentialEuler(Method):
    """Exact for y′ = ky."""

    name, order = "exponential_euler", 1

    def attempt(self, step, start):
        end = start.y * (step.h * start.slope / start.y).exp()
        return Trial(Point(end), lambda: Interpolant([(end - start.y) / step.h], np.ones((1, 1))))


@pytest.mark.parametrize("gradient", [odeflow.Checkpoint(states=3, memory=0), "backprop"])
def test_its_values_and_its_gradient(gradient):
    rate = double(0.4, grad=True)
    options = {"method": ExponentialEuler(), "step_size": 0.1, "gradient": gradient}
    end = odeflow.solve(lambda t, y: rate * y, double([[2.0]]), [0, 1], **options).ys[-1]
    close(end, 2 * rate.exp(), 1e-12)
    close(torch.autograd.grad(end, rate)[0], 2 * rate.exp(), 1e-12)
