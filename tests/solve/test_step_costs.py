"""What makes an eager step cheap, and that it changes no result."""

import numpy as np
import pytest
import torch

import odeflow
from benchmarks.operations import SOLVERS, per_step
from odeflow.integrate import loop
from odeflow.integrate.controlled import ControlledStepper
from tests.support import close, double


@pytest.mark.parametrize("name", ["odeflow.solve", "drop-in odeint"])
@pytest.mark.parametrize(
    ("rows", "outputs", "forward", "with_gradient"), [(1, 0, 35, 90), (1024, 10, 42, 78)]
)
def test_operations_and_host_reads(name, rows, outputs, forward, with_gradient):
    for has_gradient, most in ((False, forward), (True, with_gradient)):
        counts = per_step(SOLVERS[name], rows, outputs, has_gradient)
        assert 12 < counts.operations <= most
        assert 0.9 < counts.reads <= 1.3


def van_der_pol(t, y):
    return torch.stack([y[1], 3 * (1 - y[0] ** 2) * y[1] - y[0]])


@pytest.mark.parametrize("t", [np.linspace(0, 8, 30), np.linspace(0.5, 0, 3)], ids=["forward", "backward"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "bosh3", "rtol": 1e-7, "atol": 1e-7},
        {"stops": [0.1, 0.1001, 0.4]},
        {"controller": odeflow.Controller(max_step=0.2, min_step=1e-3, max_factor=2, integral=0.8)},
        {"controller": odeflow.Controller(proportional=0.4, integral=0.3)},
        {"max_steps": 3, "on_failure": "status"},
        {"step_size": 0.07},
    ],
)
def test_one_clock_takes_the_steps_that_the_arrays_decide_on(monkeypatch, t, options):
    def solved():
        times = []
        solution = odeflow.solve(lambda t, y: (times.append(t), van_der_pol(t, y))[1], y0, t, **options)
        return torch.stack(times), solution.ys, solution.status, solution.stats.rejected

    y0 = double([2.0, 0.0])
    ours = solved()
    monkeypatch.setattr(loop, "OneClockStepper", ControlledStepper)
    for actual, expected in zip(ours, solved(), strict=True):
        close(actual, expected, 1e-8)


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("method", ["tsit5", "heun", "dopri8"])
def test_a_field_may_write_into_its_input_and_reuse_its_output(method, is_recorded):
    output = torch.empty(2, 2, dtype=torch.float64)

    def field(t, y):
        return y.mul_(-1) if is_recorded else output.copy_(y.mul_(-1))

    y0 = double([[1.0, 2.0], [3.0, 4.0]], grad=is_recorded)
    ours, plain = (odeflow.solve(f, y0, [0, 0.5, 1], method=method).ys for f in (field, lambda t, y: -y))
    assert torch.equal(ours, plain)
