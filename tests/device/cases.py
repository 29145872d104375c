"""What runs on the host runs on the test device, to the same result. test_device.py starts these."""

import math
from unittest import mock

import pandas as pd
import pytest
import torch
import torchdiffeq
from torch import nn

import odeflow
import odeflow.torchdiffeq as dropin
from odeflow.backends.native.compiler.lower import lower
from odeflow.backends.native.compiler.lowered import Form
from odeflow.backends.native.compiler.rewrites import simplifier
from odeflow.control import stiffness
from odeflow.field.tracing.recorder import Recorder
from odeflow.problem.tree import leaves_of
from odeflow.workflows import density, series
from odeflow.workflows.series.simulator import network
from tests.support import DEVICE, HAS_FLOAT64, close


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, t, y):
        return self.net(y) * t.cos() - 0.3 * y


def assert_same_as_on_the_host(solved, tolerance=2e-3):
    """`solved(field, y0, t)` gives tensors, which must be on the state's device."""
    results = []
    for device in ("cpu", DEVICE):
        field, y0 = Field().to(device), torch.linspace(0.6, 1.5, 6).view(3, 2).to(device).requires_grad_()
        t = torch.tensor([0, 0.45, 1], device=device, requires_grad=True)
        outputs = leaves_of(solved(field, y0, t))
        assert all(output.device == y0.device for output in outputs)
        loss = sum(output.nan_to_num().square().sum() for output in outputs)
        gradients = torch.autograd.grad(loss, [y0, t, *field.parameters()], allow_unused=True)
        results.append([x.detach().cpu() for x in (*outputs, *gradients) if x is not None])
    for on_host, on_device in zip(*results, strict=True):
        close(on_device, on_host, tolerance)


BOUNCE = odeflow.Event(lambda t, y: t.squeeze() - 0.3, lambda t, y: -y)
STOP = odeflow.Event(lambda t, y: y[..., 0].mean() + 0 * t.sum() - 0.9)
SOLVES = {
    **{method: {"method": method} for method in ("dopri8", "adams", "rodas5", "kvaerno5")},
    "fixed adams": {"method": "adams", "step_size": 0.1},
    "adjoint": {"gradient": "adjoint", "stops": [0.2]},
    "events": {"events": [BOUNCE, BOUNCE, STOP], "stops": [0.3]},
    "an event per row": {"events": BOUNCE, "per_sample": True, "gradient": "backprop"},
    "jumps": {"jumps": odeflow.Jumps([[0.2, 0.5, 0.7]], [[1.0, 2]]), "gradient": "adjoint"},
    "tolerances": {"atol": [1e-6, 1e-5]},
    "mass": {"mass": [[2.0, 1], [0, 1]]},
    "singular mass": {"mass": [[1.0, 0], [0, 0]], "method": "rodas5", "rtol": 1e-4},
    "auto": {"backend": "auto"},
}


@pytest.mark.parametrize("times", ["on the device", "on the host"])
@pytest.mark.parametrize("name", SOLVES)
def test_solve(name, times):
    def solved(field, y0, t):
        t = t if times == "on the device" else t.cpu().double()
        solution = odeflow.solve(field, y0, t, **SOLVES[name])
        return solution.ys, solution.event_t.nan_to_num().sum()

    assert_same_as_on_the_host(solved)


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_noise(backend):
    def solved(field, y0, t):
        options = {"noise": odeflow.Noise(field, seed=0), "step_size": 0.2, "stops": [0.3]}
        return odeflow.solve(field, y0, t.detach(), backend=backend, **options).ys

    assert_same_as_on_the_host(solved, 1e-4)


OTHERS = {
    "dense": lambda f, y0, t: odeflow.solve(f, y0, t, dense=True)([0.1, 0.7]),
    "dense at learned times": lambda f, y0, t: odeflow.solve(f, y0, [0, 1], dense=True)(t),
    "learned stops": lambda f, y0, t: odeflow.solve(f, y0, [0.0, t[2]], stops=[t[1], 0.6]).ys,
    "cost": lambda f, y0, t: odeflow.solve(f, y0, t, running_cost=lambda t, y: y.sum(1)).cost,
    "implicit": lambda f, y0, t: (
        odeflow.solve_implicit(lambda t, y, v: v - f(t, y), y0, [0, 1], rtol=1e-4).ys
    ),
    "shooting": lambda f, y0, t: odeflow.multiple_shooting(f, y0[:2], t, [0, 1])[:2],
    "block": lambda f, y0, t: odeflow.nn.ODEBlock(f, t=(0, t[2]))(y0),
    "flow": lambda f, y0, t: odeflow.nn.CNF(f, 2).to(y0.device).log_prob(y0),
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_built_on_solve(name):
    assert_same_as_on_the_host(OTHERS[name])


@pytest.mark.skipif(HAS_FLOAT64, reason="they go to a device that has float64")
def test_times_far_from_zero_stay_on_the_host():
    def field(t, y):
        return torch.ones_like(y) * (t - 1.7e9).cos()

    y0, t = torch.zeros(2, 1, device=DEVICE), [1.7e9, 1.7e9 + 10]
    stop = odeflow.Event(lambda t, y: t - (1.7e9 + 9))
    close(odeflow.solve(field, y0, t).ys[-1], math.sin(10), 1e-4)
    close(odeflow.solve(field, y0, t, events=stop).event_t - 1.7e9, 9, 1e-4)
    with pytest.raises(odeflow.InputError, match="count time from the start"):
        odeflow.solve(field, y0, t, per_sample=True)


def test_chatter_is_named(monkeypatch):
    monkeypatch.setattr(stiffness, "CHECK_EVERY", 50)  # The steps before a check are like any others.
    with pytest.raises(odeflow.SolveError, match="chatters"):
        odeflow.solve(lambda t, y: -y.sign(), torch.full((2,), 1e-3, device=DEVICE), [0, 9], method="bosh3")


SINGLE = {"dtype": torch.float32}
CALLS = {
    **{name: {"method": name, "options": SINGLE} for name in ("dopri5", "dopri8", "bosh3")},
    "no options": {},
    "jump_t": {"options": {"jump_t": [0.3], "step_t": torch.tensor([0.6]), **SINGLE}},
    "on the outputs": {"method": "rk4"},
    "a step size": {"method": "midpoint", "options": {"step_size": 0.1, "interp": "cubic", "perturb": True}},
    "implicit_adams": {"method": "implicit_adams", "options": {"step_size": 0.1}},
    "gl4": {"method": "gl4"},
    "scipy_solver": {"method": "scipy_solver"},
}


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("name", CALLS)
def test_the_drop_in(function, name):
    assert_same_as_on_the_host(lambda *given: getattr(dropin, function)(*given, rtol=1e-5, **CALLS[name]))


@pytest.mark.parametrize("arguments", [{"options": SINGLE}, {"method": "rk4", "options": {"step_size": 0.1}}])
def test_the_drop_in_with_an_event(arguments):
    def event_fn(t, y):
        return y.mean() + t - 1.4

    assert_same_as_on_the_host(
        lambda f, y0, t: dropin.odeint_event(f, y0, t[0], event_fn=event_fn, **arguments)
    )


def test_the_drop_in_with_dense_output():
    assert_same_as_on_the_host(lambda f, y0, t: dropin.odeint_dense(f, y0, t[0], t[2], options=SINGLE)(t[1]))


@pytest.mark.skipif(DEVICE == "simulated", reason="it is about the threads of a real one")
def test_a_field_that_differentiates_inside_is_solved_again_for_its_gradient():
    """A GPU's backward passes, the field's own too, would each run on a thread of their own."""

    def solved(net, y0, t):
        rate = t[0] * 1

        def field(t, y):
            with torch.enable_grad():
                y = y.requires_grad_()
                (force,) = torch.autograd.grad(net(t, y).square().sum(), y, create_graph=True)
            return rate * (30 * t).cos() - force

        return dropin.odeint(field, y0, t.detach(), rtol=1e-5, options=SINGLE)

    assert_same_as_on_the_host(solved)


@pytest.mark.parametrize("library", [dropin, torchdiffeq], ids=["ours", "theirs"])
def test_callbacks_get_times_of_the_type_that_was_asked_for(library):
    field, seen = Field().to(DEVICE), set()
    field.callback_step = field.callback_accept_step_adjoint = lambda t0, y0, dt: seen.add(
        (dt.dtype, dt.device)
    )
    y0, t = torch.ones(3, 2, device=DEVICE), torch.tensor([0.0, 1], device=DEVICE)
    library.odeint_adjoint(field, y0, t, rtol=1e-4, options=SINGLE).sum().backward()
    assert seen == {(torch.float32, y0.device)}


@pytest.mark.parametrize("gradient", ["checkpoint", "adjoint"])
def test_convolutions_are_as_precise_as_the_tolerance_needs(gradient):
    def work(device):
        torch.manual_seed(0)
        conv, y0 = nn.Conv2d(4, 4, 3, padding=1).to(device), torch.randn(2, 4, 5, 5).to(device)
        solution = odeflow.solve(lambda t, y: conv(y).tanh(), y0, [0, 1], rtol=1e-6, gradient=gradient)
        solution.ys[-1].square().sum().backward()
        return solution.stats.nfe + solution.stats.backward_nfe

    assert work(DEVICE) <= 1.2 * work("cpu")
    assert torch.backends.cudnn.allow_tf32


def test_the_native_compiler_keeps_constants_on_their_device():
    def field(y, k):
        rates = torch.zeros_like(y)
        rates[:, [1, 0]] = y[:, torch.tensor([0, 2], device=y.device)]
        matrix = y.new_zeros(3, 3)
        matrix[0] = k
        return rates + y @ (matrix + torch.ones(3, device=y.device))

    k = torch.arange(3.0, device=DEVICE)
    y, recorder = torch.ones(4, 3, device=DEVICE), Recorder(simplifier)
    recorder.begin(y.new_zeros(()), [y])
    recorder.declare(k, 0)
    with recorder:
        rates = field(y, k)
    recorder.end([rates])
    lowered = lower(recorder.graph, k.dtype, 4, Form(per_sample=False, one_clock=False))
    (matrix,) = lowered.hoisted.run([k], False).tensors
    close(matrix, [[1, 2, 3], [1, 1, 1], [1, 1, 1]])


def test_a_neural_cde_and_a_shifted_signal():
    def results(device):
        torch.manual_seed(0)
        layer = odeflow.nn.NeuralCDE(1, 2, width=3, counts=True, backend="eager").to(device)
        times = torch.tensor([[0, 0], [0.2, 0.3], [0.4, math.nan]], device=device, requires_grad=True)
        values = torch.randn(3, 2, 1).to(device).requires_grad_()
        u = odeflow.Signal([0, 0.5], [1.0, 2.0], "hold")
        ys = odeflow.solve(
            lambda t, y: u(t) * u(t - 0.1) * y, layer(times, values), [0, 1], backend="eager"
        ).ys
        return ys, *torch.autograd.grad(ys[-1].sum(), [times, values])

    for found, expected in zip(results(DEVICE), results("cpu"), strict=True):
        close(found, expected, 1e-3)


def test_a_series_is_fitted_and_forecast(tmp_path):
    rows = [(f"s{i}", t, (1 + i / 9) * math.exp(-t / 3), 1.0 * (t == 0)) for i in range(8) for t in range(5)]
    table = pd.DataFrame(rows, columns=["id", "t", "y", "dose"])
    table["y"] = table.y.astype(object).mask(table.y < 0.4, "<0.4")
    options = {"id": "id", "time": "t", "values": ["y"], "dose": "dose", "steps": 2}
    series.fit(table, device=DEVICE, out=tmp_path / "model", **options)
    means = [
        torch.tensor(
            series.Forecaster.load(tmp_path / "model", device)
            .forecast(table, at=table[["id", "t"]])["mean"]
            .values
        )
        for device in ("cpu", DEVICE)
    ]
    close(*means, 1e-2)


def test_a_driven_series_is_fitted_whatever_the_device(tmp_path):
    table = pd.DataFrame({"t": range(12), "u": [0, 1, 1] * 4, "y": [1.0, 2, 3] * 4})
    with mock.patch.object(network, "ACTIVATIONS", [torch.tanh]):
        series.fit(table, time="t", values="y", inputs="u", steps=1, device=DEVICE, out=tmp_path / "m")
        forecast = series.Forecaster.load(tmp_path / "m", DEVICE).forecast(table[:9], at=table[9:])
    close(torch.tensor(forecast["mean"].values), [1, 2, 3], 0.3)


def test_a_density_is_fitted_and_scored():
    torch.manual_seed(0)
    table = pd.DataFrame(torch.randn(120, 2).numpy(), columns=["a", "b"])
    model = density.fit(table, steps=2, device=DEVICE)
    assert len(model.sample(5, 0)) == 5
