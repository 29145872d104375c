"""The continuous adjoint's backward solve in a kernel."""

import math

import pytest
import torch
from torch import nn

import odeflow
from odeflow.backends.eager.backward import Sweep
from tests.native.compare import randn, results
from tests.support import TIGHT, close, double


@pytest.fixture(autouse=True)
def no_eager_sweep(monkeypatch):
    monkeypatch.delattr(Sweep, "gradients")


@pytest.mark.parametrize(
    ("rows", "options"),
    [(9, {}), (9, {"gradient": odeflow.Adjoint(seminorm=True)}), (9, {"step_size": 0.02}), (1, {})],
)
def test_it_agrees_with_the_reverse_of_the_steps(rows, options):
    net = nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 3)).double()
    y0, rates, deltas = randn(rows, 3), randn(rows, 1), randn(4, rows, 3)
    t, times = torch.rand(5, rows).double().sort(0).values, torch.rand(4, rows).double()
    t[-1], t[:, ::2] = t[-2], t[:, ::2].flip(0)
    t[:, 3:4] = 0.5
    times[0], times[1], times[2, 4:] = t[0], t[2], t[-1, 4:]

    def field(t, y, rates):
        return net(y) * t.cos() - rates.sigmoid() * y

    def gradients(**options):
        cost, jumps = lambda t, y, rates: (y * rates).square().sum(1), odeflow.Jumps(times, deltas)
        options = {"args": (rates,), "stops": [0.4], "jumps": jumps, "running_cost": cost, **options}
        return results(
            field, y0, t, [y0, rates, deltas, *net.parameters()], "native", rtol=1e-9, atol=1e-9, **options
        )[1]

    for actual, expected in zip(gradients(**{"gradient": "adjoint", **options}), gradients(), strict=True):
        close(actual, expected, 1e-6)


def test_the_error_control_sees_a_gradient_that_the_state_hides():
    w = double(0.0, grad=True)
    solution = odeflow.solve(
        lambda t, y: 1 + w * torch.cos(200 * t).expand_as(y),
        double([0.0]),
        [0, 1],
        backend="native",
        gradient="adjoint",
        **TIGHT,
    )
    close(torch.autograd.grad(solution.ys[-1], w)[0], math.sin(200) / 200)


def test_drift_is_noticed_and_mended():
    w = double(1.0, grad=True)

    def field(t, y):
        return torch.stack([-100 * y[0], w * y[0]])

    end = odeflow.solve(field, double([1, 0]), [0, 1], backend="native", gradient="adjoint", **TIGHT).ys[
        -1, 1
    ]
    with pytest.warns(odeflow.DriftWarning):
        close(torch.autograd.grad(end, w)[0], 0.01)
