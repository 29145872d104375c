"""A fractional power of an entry at zero, and a penalty that the field keeps on itself."""

import math

import pytest
import torch
from torch import nn

import odeflow
from tests.support import close, double


@pytest.mark.filterwarnings("ignore::odeflow.DriftWarning")
def test_a_power_of_an_entry_that_stays_at_zero(route):
    p = double([2, 0.7], grad=True)

    def field(t, y):
        return torch.stack([p[0] * (t >= 1) + 0 * y[0], y[0] ** p[1] + y[0].sqrt()])

    exact = sum(p[0] ** power * 2 ** (power + 1) / (power + 1) for power in (p[1], 0.5))
    end = route(field, double([0, 0]), [0, 3])[-1, 1]
    close(*(torch.autograd.grad(value, p)[0] for value in (end, exact)), 1e-3)


@pytest.mark.parametrize(
    "options", [{"backend": "graph", "step_size": 0.5}, {"method": "euler", "step_size": 0.5}]
)
def test_on_fixed_steps_too(options):
    y0 = double([0, 1], grad=True)
    ys = odeflow.solve(lambda t, y: y**0.7 * double([1, 0]), y0, [0, 1], **options).ys
    close(torch.autograd.grad(ys[-1].sum(), y0)[0], 1)


class Penalised(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.k = nn.Parameter(double(1.5))
        self.keep = keep
        self.penalty = 0
        self.calls = 0

    def forward(self, t, y):
        self.calls += 1
        self.penalty = self.keep(self.penalty, self.k, y)
        return -self.k * y


def by_k(field, solve):
    end = solve(field, double([1]), [0, 1])[-1, 0]
    calls = field.calls
    return torch.autograd.grad(end + field.penalty, field.k)[0] + math.exp(-1.5), calls


def test_a_penalty_on_a_weight_has_its_gradient(route):
    close(by_k(Penalised(lambda _, k, y: k**2), route)[0], 3, 1e-5)


@pytest.mark.parametrize("gradient", ["checkpoint", "adjoint"])
def test_so_has_one_that_every_call_adds_to(gradient):
    field = Penalised(lambda total, k, y: total + k**2)
    found, calls = by_k(field, lambda *given: odeflow.solve(*given, gradient=gradient).ys)
    close(found, 3 * calls, 1e-5)


@pytest.mark.parametrize("options", [{"backend": "native"}, {"backend": "eager", "gradient": "backprop"}])
def test_a_penalty_on_the_last_state_has_its_gradient(options):
    found, _ = by_k(
        Penalised(lambda _, k, y: y.square().sum()), lambda *given: odeflow.solve(*given, **options).ys
    )
    close(found, -2 * math.exp(-3), 1e-5)


@pytest.mark.parametrize("options", [{"backend": "eager"}, {"backend": "native", "method": "heun"}])
def test_or_else_it_raises(options):
    field = Penalised(lambda _, k, y: y.square().sum())
    with pytest.raises(odeflow.GradientError, match="running_cost"):
        by_k(field, lambda *given: odeflow.solve(*given, **options).ys)
