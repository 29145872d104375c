"""Radau, Gauss and the other implicit methods on fixed steps, through `solve`."""

import math

import pytest
import torch

import odeflow
from tests.support import close

ORDERS = {"implicit_euler": (1, 1), "implicit_midpoint": (2, 2), "trapezoid": (2, 2), "sdirk2": (2, 2)}
ORDERS |= {"trbdf2": (2, 2), "radauIIA3": (3, 3), "radauIIA5": (5, 4), "gl4": (4, 3), "gl6": (6, 4)}
"""The order at the steps' ends, and that of the error between them."""


@pytest.mark.parametrize(("method", "orders"), ORDERS.items())
def test_orders_at_and_between_the_steps(method, orders):
    def errors(steps):
        t = torch.cat([torch.zeros(1), (torch.arange(steps) + 0.3) / steps, torch.ones(1)])
        ys = odeflow.solve(
            lambda t, y: -2 * t * y * y - y, torch.ones(1), t, method=method, step_size=1 / steps
        ).ys
        error = (ys[:, 0] - 1 / (3 * t.exp() - 2 * t - 2)).abs()
        return torch.stack([error[-1], error.max()])

    assert (errors(16) / errors(32)).log2().tolist() == pytest.approx(orders, abs=0.35)


@pytest.mark.parametrize("gradient", [odeflow.Checkpoint(states=3, memory=0), "adjoint", "backprop"])
def test_a_clock_per_sample_with_a_jump(gradient):
    """One row runs backward, one stands still, and they differ a thousandfold in size."""
    k = torch.tensor([[0.5], [2.0], [1.0]], requires_grad=True)
    y0 = torch.tensor([[1e3], [0.5], [2.0]], requires_grad=True)
    t = torch.tensor([[0.0, 1.0, 0.5], [1.0, 0.3, 0.5]], requires_grad=True)
    options = {"method": "radauIIA5", "step_size": 0.07, "jumps": odeflow.Jumps([0.2], [1.0])}
    end = odeflow.solve(lambda t, y: -k * y, y0, t, gradient=gradient, **options).ys[-1]
    exact = y0 * (-k * (t[1] - t[0])[:, None]).exp() + torch.eye(3)[:, :1] * (-k * (t[1, 0] - 0.2)).exp()
    close(end, exact)
    for pair in zip(*(torch.autograd.grad(y.sum(), [k, y0, t]) for y in (end, exact)), strict=True):
        close(*pair, 1e-5)


def test_a_stiff_system_too_large_for_a_dense_jacobian():
    rates = torch.tensor([1.0, 1e3, 1e6]).repeat(3000)
    options = {"method": "radauIIA5", "step_size": 0.1}
    end = odeflow.solve(
        lambda t, y: -rates * (y - y.mean()), torch.arange(9000.0) % 3 - 1, [0, 1], **options
    ).ys[-1]
    small = torch.tensor([1.0, 1e3, 1e6])
    exact = torch.linalg.matrix_exp(small[:, None] * (1 / 3 - torch.eye(3))) @ torch.tensor([-1.0, 0, 1])
    close(end, exact.repeat(3000), 1e-5)


def test_stages_without_a_solution_fail():
    with pytest.raises(odeflow.SolveError, match="step_size"):
        odeflow.solve(lambda t, y: y * y, torch.ones(1), [0, 0.5], method="implicit_euler", step_size=0.5)


def test_a_parameter_that_only_a_later_stage_reads():
    k = torch.tensor(2.0, requires_grad=True)
    options = {"method": "implicit_euler", "step_size": 1, "gradient": "backprop"}
    end = odeflow.solve(lambda t, y: -k * y if t > 0 else 0 * y, torch.ones(1), [0, 1], **options).ys[-1]
    close(torch.autograd.grad(end, k)[0], -1 / 9)


def test_torch_func_is_refused_by_name():
    def end(y0):
        return odeflow.solve(lambda t, y: -y, y0, [0, 1], method="gl4", step_size=0.5).ys[-1]

    with pytest.raises(odeflow.GradientError, match="gl4"):
        torch.func.grad(end)(torch.tensor(math.e))
