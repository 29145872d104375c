"""Through the drop-in, a kernel takes eager's steps, and keeps its counts, warnings and errors."""

import pytest
import torch
import torchdiffeq
from torch import nn

import odeflow
import odeflow.torchdiffeq as dropin
from odeflow.backends.eager.backward import Sweep
from tests.support import close, double

UNEVEN = [0, 0.1, 0.15, 0.5, 0.9, 1.0]


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 3)).double()
        self.nfe = 0

    def forward(self, t, state):
        self.nfe += 1
        return self.net(3 * state[0]) * torch.cos(2 * t), state[0].square().sum(1)


def solved(library, function, times, timed=False, **arguments):
    """The values and gradients, and the counts of either pass."""
    field, t = Field(), double(times, grad=timed)
    y0 = (torch.randn(21, 3).double() * torch.logspace(-1, 1, 21)[:, None]).requires_grad_()
    ys = getattr(library, function)(field, (y0, y0.new_ones(21)), t, **arguments)
    forward = field.nfe
    gradients = torch.autograd.grad(ys[0].cos().sum() + ys[1].sum(), [y0, *field.parameters(), *[t] * timed])
    return [*ys, *gradients], (forward, field.nfe - forward)


def on(backend, *given, options=(), **arguments):
    return solved(dropin, *given, options={**dict(options), "backend": backend}, **arguments)


def assert_same(ours, theirs, tolerance=1e-9):
    for actual, expected in zip(ours, theirs, strict=True):
        close(actual, expected, tolerance)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"rtol": [1e-5, 1e-2], "atol": [1e-6, 1e20]}, {"options": {"jump_t": [0.3], "max_num_steps": 20}}],
)
@pytest.mark.parametrize("times", [UNEVEN, UNEVEN[::-1]])
def test_adaptive_steps(arguments, times):
    (ours, count), (theirs, true_count) = (
        on(name, "odeint", times, **arguments) for name in ("native", "eager")
    )
    assert_same(ours, theirs)
    assert count == true_count


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("norm", [{}, {"norm": "seminorm"}])
def test_the_adjoint_stays_an_adjoint(timed, norm, monkeypatch):
    """Its loose tolerance leaves an error that the reverse of the steps would not have."""
    arguments = {"adjoint_rtol": 1e-4, "adjoint_atol": 1e-4, "adjoint_options": norm}
    theirs, true_count = on("eager", "odeint_adjoint", [0, 1], timed, **arguments)
    exact, _ = on("native", "odeint", [0, 1], timed)
    monkeypatch.delattr(Sweep, "gradients")
    ours, count = on("native", "odeint_adjoint", [0, 1], timed, **arguments)
    assert_same(ours, theirs)
    assert (ours[2] - exact[2]).abs().max() > 1e-6
    assert count == (
        true_count[0],
        true_count[1] - 2 - 3 * timed,
    )  # Eager also checks that the field is the same.


def squares(func, y0, t):
    return torch.lerp(t[0], t[-1], torch.linspace(0, 1, 30).double() ** 2)


@pytest.mark.parametrize(
    "options", [{}, {"step_size": 0.07}, {"grid_constructor": squares}, {"perturb": True}]
)
@pytest.mark.parametrize(
    ("function", "timed"), [("odeint", False), ("odeint", True), ("odeint_adjoint", False)]
)
def test_fixed_steps_are_torchdiffeqs(options, function, timed):
    ours, count = on("native", function, UNEVEN, timed, method="rk4", options=options)
    theirs, true_count = solved(torchdiffeq, function, UNEVEN, timed, method="rk4", options=options)
    assert_same(ours, theirs)
    assert count == true_count


def test_a_learned_grid_has_first_and_second_derivatives():
    inner, results = double([0.2, 0.3, 0.7], grad=True), []
    for odeint, options in [(dropin.odeint, {"backend": "native"}), (torchdiffeq.odeint, {})]:
        options["grid_constructor"] = lambda func, y0, t: torch.cat([t[:1], inner, t[1:]])
        end = odeint(
            lambda t, y: (t - y).sin(), double([1, 2]), double([0, 1]), method="midpoint", options=options
        )
        (plain,) = torch.autograd.grad(end[-1].sum(), inner, retain_graph=True)
        (first,) = torch.autograd.grad(end[-1].sum(), inner, create_graph=True)
        results.append([plain, first, *torch.autograd.grad(first.square().sum(), inner)])
    assert_same(*results)


@pytest.mark.parametrize(("method", "times"), [("euler", [0, 0.1, 0.3, 0.35]), ("rk4", [0.5, 0.3])])
def test_a_few_evaluations_need_no_kernel(method, times, compilations):
    layer, results = nn.Linear(3, 3).double(), []
    for odeint in (dropin.odeint, torchdiffeq.odeint):
        ys = odeint(lambda t, y: layer(y).tanh() * t, torch.ones(2, 3).double(), double(times), method=method)
        results.append([ys, *torch.autograd.grad(ys.sum(), layer.weight)])
    assert_same(*results)
    assert not compilations


def test_a_parameter_that_is_not_listed_gets_no_gradient():
    field = Field()
    listed = [field.net[2].bias]
    y0 = (torch.ones(21, 3).double().requires_grad_(), torch.ones(21).double())
    ys = dropin.odeint_adjoint(
        field, y0, double([0, 1]), adjoint_params=listed, options={"backend": "native"}
    )
    ys[0].sum().backward()
    assert [parameter.grad is not None for parameter in field.parameters()] == [False, False, False, True]


def test_warnings_and_errors():
    def decay(rate, times, **arguments):
        options = {**arguments.pop("options", {}), "backend": "native"}
        return dropin.odeint(
            lambda t, y: -rate * y, double([1, 2]), double(times), options=options, **arguments
        )

    with pytest.raises(AssertionError, match="max_num_steps exceeded"):
        decay(3.0, [0, 0.1, 5], options={"max_num_steps": 5})
    with pytest.warns(odeflow.OdeflowWarning, match="stiff"):
        close(decay(1e5, [0, 1])[-1], 0)
    with pytest.warns(odeflow.OdeflowWarning, match="too long"):
        decay(30.0, [0, 0.1, 1], method="rk4")
    ys = dropin.odeint(lambda t, y: y.log(), double([0.5]), torch.linspace(0, 3, 9).double(), method="euler")
    assert ys[-1].isnan()
