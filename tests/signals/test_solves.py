"""A signal inside a solve. Fields are shared between tests where they can be, to spare kernels."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import odeflow
import odeflow.torchdiffeq
from odeflow import Signal
from tests.signals import reference
from tests.support import TIGHT, close, double

backends = pytest.mark.parametrize("backend", ["eager", "native"])
STEP = [0, 50, 50.05], [0, 20, 0], "hold"
SPIKE = [0, 50, 50.025, 50.05], [0, 0, 40, 0], "linear"
"""Two pulses of area 1."""


def integral(u, backend="eager", y0=None, t=(0, 100), **options):
    y0 = double([0.0]) if y0 is None else y0
    return odeflow.solve(lambda t, y: u(t), y0, t, backend=backend, **options)


def check_response(kind, own_times, span, learned, **options):
    times, values = reference.irregular(0, own_times=own_times)
    rate = double(0.7)
    inputs = [x.requires_grad_() for x in (values, rate, times)[:learned]]
    field = reference.driven(Signal(times, values, kind), rate)
    solution = odeflow.solve(field, double([[0, 0]] * 3), span, **TIGHT, **options)
    ends = solution.ys[-1], reference.response(times, values, kind, rate, *span)
    close(*ends)
    weights = torch.arange(1, 7).view(3, 2)
    for found, expected in zip(
        *(torch.autograd.grad((y * weights).sum(), inputs) for y in ends), strict=True
    ):
        close(found, expected, 1e-5)
    return solution


@backends
@pytest.mark.parametrize(
    ("kind", "own_times", "span", "per_sample", "gradient"),
    [
        ("hold", True, (0, 3), None, "checkpoint"),
        ("hold", True, (0, 3), None, "adjoint"),
        ("cubic", True, (0, 3), True, "backprop"),
        ("cubic", True, (0, 3), True, "adjoint"),
        ("linear", False, (2.5, 0), False, odeflow.Checkpoint(states=3, memory=0)),
        ("linear", False, (2.5, 0), False, odeflow.Adjoint(interpolated=True)),
    ],
)
def test_the_response_and_its_gradients(backend, kind, own_times, span, per_sample, gradient):
    check_response(kind, own_times, span, 3, backend=backend, per_sample=per_sample, gradient=gradient)


def test_the_kernel_s_adjoint_takes_each_row_s_own_knots():
    solution = check_response("cubic", True, (0.3, 2), 2, backend="native", gradient="adjoint")
    assert solution.stats.gradient == "adjoint"


def test_the_graph_backend(monkeypatch):
    monkeypatch.setenv("ODEFLOW_GRAPH_COMPILER", "eager")
    check_response("linear", True, (0, 3), 3, backend="graph", gradient="backprop")


@backends
@pytest.mark.parametrize("pulse", [STEP, SPIKE], ids=["step", "spike"])
@pytest.mark.parametrize("options", [{}, {"step_size": 7}], ids=["adaptive", "fixed"])
def test_a_pulse_is_not_missed(backend, pulse, options):
    close(integral(Signal(*pulse), backend, **options).ys[-1], 1, 1e-10)
    close(integral(Signal(*pulse), backend, t=(100, 0), **options).ys[-1], -1, 1e-10)


def test_nor_by_a_single_step_or_on_the_drop_in_s_grid():
    values = double(STEP[1], True)
    u = Signal(STEP[0], values, "hold")
    close(integral(u, "auto", method="euler", step_size=100).ys[-1], 1)
    for method in ("dopri5", "rk4", "scipy_solver"):
        options = {"method": method, "options": {"backend": "eager"}, "adjoint_params": [values]}
        ys = odeflow.torchdiffeq.odeint_adjoint(
            lambda t, y: u(t), double([0]), double([0, 30, 100]), **options
        )
        close(ys[-1], 1)
        close(torch.autograd.grad(ys[-1], values)[0], [50, 0.05, 49.95])


FIELDS = {
    "on a later branch": lambda u: lambda t, y: u(t) if t > 20 else 0 * y,
    "beside NumPy": lambda u: lambda t, y: u(t) + 0 * y.numpy().sum(),
    "made in the field": lambda u: lambda t, y: Signal(*SPIKE)(t),
    "under a transform": lambda u: lambda t, y: torch.func.grad(lambda y: (y * u(t)).sum())(y),
    "shifted": lambda u: lambda t, y: u(t - 3),
    "shifted beside NumPy": lambda u: lambda t, y: u(t - 3) + 0 * y.numpy().sum(),
    "periodic": lambda u: lambda t, y: u(2 * t % 60) * 2 / 3,
    "at a Python number": lambda u: lambda t, y: u(float(t)),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "eager") for name in FIELDS), *((name, "native") for name in list(FIELDS)[2:5])],
)
def test_nor_however_the_field_reads_it(name, backend):
    field = FIELDS[name](Signal(*SPIKE))
    close(odeflow.solve(field, double([0]), [0, 100], backend=backend, **TIGHT).ys[-1], 1)


@pytest.mark.parametrize("span", [(1, 3), (3, 1)])
def test_a_shifted_jump_at_either_end_stays_outside(span):
    u = Signal([0, 1, 2], [1, 2, 1000], "hold")
    close(integral(lambda t: u(t - 1), t=span, step_size=9).ys[-1].abs(), 3, 1e-12)


def test_a_time_that_is_shifted_in_place_is_no_longer_the_solve_s_own():
    u = Signal(*SPIKE)
    field = lambda t, y: u(t.sub_(3))  # noqa: E731
    solution = odeflow.solve(field, double([0]), [0, 52, 100], **TIGHT)
    close(solution.ys[:, 0], [0, 0, 1])
    assert "cannot be looked at ahead" in solution.backend_reason
    with torch.inference_mode():
        close(odeflow.solve(field, double([0]), [0, 52, 100], backend="eager", **TIGHT).ys[:, 0], [0, 0, 1])


def test_a_cost_and_a_dense_output_follow_it():
    u = Signal(*STEP)
    cost = {"running_cost": lambda t, y: u(t).sum(), "backend": "eager"}
    close(odeflow.solve(lambda t, y: 0 * y, double([0]), [0, 100], **cost).cost, 1)
    close(integral(u, dense=True)(double([49, 50.025, 70]))[:, 0], [0, 0.5, 1])


@backends
def test_an_event_and_its_action_read_it(backend):
    u = Signal(*SPIKE)
    event = odeflow.Event(lambda t, y: u(t)[0] - 30, lambda t, y: y + u(t) * t, direction=1)
    solution = odeflow.solve(lambda t, y: 0 * y, double([0]), [0, 100], events=event, backend=backend)
    close(solution.ys[-1], 30 * 50.01875)


@backends
def test_a_stiff_method_takes_its_slope(backend):
    u = Signal([0, 1, 2], [0, 1, 0])
    solution = odeflow.solve(
        lambda t, y: 1e4 * (u(t) - y), double([0]), [0, 1.5], method="rodas5", backend=backend
    )
    close(solution.ys[-1], 0.5001)
    assert solution.stats.accepted < 100


@backends
def test_times_that_coincide_keep_their_own_gradients(backend):
    """Two signals, two samples, a jump and a comparison all change at 1 or at 2."""
    own = double([[0, 0], [1, 1], [2, 2]], True)
    shared = double([0, 1, 2], True)
    dose = double([1], True)
    u = Signal(own, double([[[0], [0]], [[1], [2]], [[3], [7]]]), "hold")
    v = Signal(shared, [0, 10, 30], "hold")
    jumps = odeflow.Jumps(dose, torch.ones(1))
    solution = odeflow.solve(
        lambda t, y: u(t) + v(t) + 100 * (t <= 2), torch.zeros(2, 1), [0, 3], jumps=jumps, backend=backend
    )
    found = torch.autograd.grad(solution.ys[-1].sum(), [own, shared, dose])
    for gradient, expected in zip(found, [[[0, 0], [-1, -2], [-2, -5]], [0, -20, -40], 0], strict=True):
        close(gradient, expected, 1e-4)


def test_so_do_equal_times_that_a_later_branch_reads():
    first, second = double([0, 1, 2], True), double([0, 1, 2], True)
    u, v = (Signal(times, [0, 1, 3], "hold") for times in (first, second))
    total = integral(lambda t: u(t) if t < 1.5 else v(t), t=(0, 3)).ys[-1]
    close(torch.stack(torch.autograd.grad(total, [first, second])), [[0, -1, 0], [0, 0, -2]])


def test_a_fixed_step_of_the_samples_spacing_leaves_no_slivers():
    u = Signal(torch.linspace(0, 5, 51), torch.ones(51))
    assert integral(u, t=(0, 5), method="euler", step_size=0.1).stats.accepted == 50


@backends
def test_a_delay_has_its_gradient(backend):
    delay = double(0.3, True)
    u = Signal([0, 1, 2], [0, 1, 3], "hold")
    solution = integral(lambda t: u(t - delay), backend, t=(0, 3))
    close(solution.ys[-1], 3.1)
    close(torch.autograd.grad(solution.ys[-1], delay)[0], -3)
    with pytest.raises(odeflow.InputError, match="Shift its own times"):
        integral(lambda t: u(t - delay), backend, t=(0, 3), step_size=0.5)


def test_only_independent_rows_keep_to_their_own_knots():
    times = torch.arange(10.0, dtype=torch.float64)[:, None] + torch.arange(8) / 8
    u = Signal(times, torch.eye(10)[:, 4], "hold")
    y0 = double([[0]] * 8)
    apart = integral(u, "native", y0, t=(0, 10), step_size=5)
    together = integral(lambda t: u(t).mean(0).expand(8, 1), "native", y0, t=(0, 10), step_size=5)
    close(torch.stack([apart.ys[-1], together.ys[-1]]), 1, 1e-12)
    assert (apart.stats.accepted.item(), together.stats.accepted.item()) == (11, 80)


@pytest.mark.parametrize(("backend", "count", "start"), [("native", 100_000, 0), ("eager", 50, 1.7e9)])
def test_float32_takes_as_many_steps_far_from_zero_as_near_it(backend, count, start):
    values = np.random.default_rng(0).normal(size=count)
    u = Signal(start + np.arange(count), values)
    solution = odeflow.solve(
        lambda t, y: u(t) - y, torch.zeros(1), [start, start + count - 1], backend=backend
    )
    weights = np.exp(-np.arange(count - 1.0))[::-1]
    close(solution.ys[-1], weights @ (values[1:] / math.e + values[:-1] * (1 - 2 / math.e)), 1e-5)
    assert count < solution.stats.accepted < 4 * count


def test_each_clock_lands_within_its_own_span():
    t = [[0, 0, 60], [100, 50.025, 40]]
    close(integral(Signal(*STEP), y0=double([[0]] * 3), t=t).ys[-1, :, 0], [1, 0.5, -1])


@backends
def test_parameters_are_read_anew_in_each_solve(backend):
    u = Signal(nn.Parameter(double([0, 1])), nn.Parameter(double([1, 0])), "hold")
    for area in (1, 4, 9, 16):
        u.zero_grad()
        total = integral(u, backend, t=(0, 5)).ys[-1]
        total.backward()
        close(total, area)
        close(torch.stack([u.times.grad[1], u.values.grad[0]]), area**0.5)
        u.times.data[1] += 1
        u.values.data[0] += 1
    u.times.data[0] = 9
    with pytest.raises(odeflow.InputError, match="not sorted"):
        integral(u, backend)


def test_transforms_and_second_derivatives():
    def area(times, values):
        return integral(Signal(times, values, "hold"), t=(0, 3)).ys[-1, 0]

    times, values = double([0, 1, 2]), double([0, 1, 3])
    close(torch.func.grad(area)(times, values), [0, -1, -2])
    close(torch.func.jvp(area, (times, values), (times, values * 0))[1], -5)
    close(torch.vmap(area, (None, 0))(times, torch.stack([values, 2 * values])), [4, 8])
    (of_values,) = torch.autograd.grad(
        area(times.requires_grad_(), values.requires_grad_()), values, create_graph=True
    )
    close(torch.autograd.grad(of_values[1], times)[0], [0, -1, 1])


def test_a_long_learned_signal_is_reversed_from_checkpoints():
    values = torch.zeros(2, 5000, dtype=torch.float64, requires_grad=True)
    u = Signal([0, 1], values)
    solution = integral(lambda t: u(t)[:1], t=(0, 1), gradient="adjoint")
    solution.ys[-1].backward()
    close(values.grad[:, 0], 0.5)
    assert solution.stats.gradient == "checkpoint"


@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_what_a_solve_cannot_use_is_named(backend):
    with pytest.raises(odeflow.InputError, match="3 samples, but the state has 2 rows"):
        integral(Signal([0], torch.zeros(1, 3, 1)), backend, torch.zeros(2, 1), per_sample=True)
    u = Signal([0, 1, 2], torch.tensor([0, math.nan, 1]))
    u.values[1] = 5
    with pytest.raises(odeflow.InputError, match="make a new Signal"):
        integral(u, backend)
    with pytest.raises(odeflow.InputError, match="other times at every call"):
        integral(lambda t: Signal(torch.rand(1), [1])(t), backend)
