"""What code written for torchdiffeq leans on."""

import inspect
import json
import math
import re
import subprocess
import sys

import pytest
import torch
import torchdiffeq
from torch import nn
from torchdiffeq._impl.odeint import SOLVERS as THEIR_SOLVERS

import odeflow
import odeflow.torchdiffeq as dropin
from odeflow.torchdiffeq._impl.odeint import SOLVERS
from tests.dropin.fields import F64, Decay, Driven, distance, results, start, tensor

T = tensor([0.0, 1.0])


@pytest.mark.parametrize("name", ["odeint", "odeint_adjoint", "odeint_event", "odeint_dense"])
def test_signatures(name):
    def described(library):
        parameters = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.kind, getattr(p.default, "__name__", p.default)) for p in parameters]

    assert described(dropin) == described(torchdiffeq)


def test_every_method_name_is_listed():
    assert set(THEIR_SOLVERS) < set(SOLVERS) == set(dropin._impl.odeint.SOLVERS)


def test_it_overrides_no_private_method_of_the_core():
    modules = [module for name, module in sys.modules.items() if name.startswith("odeflow.torchdiffeq.")]
    classes = [x for module in modules for x in vars(module).values() if inspect.isclass(x)]
    own = [x for x in classes if x.__module__.startswith("odeflow.torchdiffeq")]
    assert any(x.__base__.__module__.startswith("odeflow.control") for x in own)
    for kind in own:
        private = {name for name, x in vars(kind).items() if re.match("_[a-z]", name) and callable(x)}
        bases = [base for base in kind.__mro__[1:] if base.__module__.startswith("odeflow")]
        assert not any(private & vars(base).keys() for base in bases), kind


class Flow(nn.Module):
    """A continuous flow as its users write one: autograd inside, a call counter, noise drawn once."""

    def __init__(self):
        super().__init__()
        self.field, self.noise = Driven(), None
        self.register_buffer("calls", torch.tensor(0.0))

    def forward(self, t, state):
        y = state[0].view(-1).view(3, 2)
        self.calls += 1
        if self.noise is None:
            self.noise = torch.randn(y.shape, dtype=F64, generator=torch.Generator().manual_seed(0))
        with torch.enable_grad():
            y.requires_grad_(True), t.requires_grad_(True)
            slope = self.field(t, y)
            trace = (torch.autograd.grad(slope, y, self.noise, create_graph=True)[0] * self.noise).sum(1)
        return [slope, -trace, slope.square().mean()][: len(state)]


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("members", [2, 3])
def test_a_flow_with_a_tuple_state_and_listed_tolerances(function, members):
    def run(library):
        flow, y0 = Flow(), (start(), torch.zeros(3, 1), tensor(0.0))[:members]
        arguments = {"rtol": [1e-7, 1e-7, 1e20][:members], "atol": [1e-8, 1e-8, 1e20][:members]}
        if function == "odeint_adjoint":
            arguments |= {"adjoint_rtol": 1e-7, "adjoint_atol": 1e-8}
        with torch.no_grad():
            quiet = getattr(library, function)(flow, y0, T, **arguments)
        ys = getattr(library, function)(flow, y0, T, **arguments)
        assert isinstance(ys, tuple) and not quiet[0].requires_grad
        gradients = torch.autograd.grad(sum(y[-1].view(-1).sum() for y in ys), [y0[0], *flow.parameters()])
        return [*quiet, *(y.detach() for y in ys), *gradients]

    assert distance(run(dropin), run(torchdiffeq)) < 1e-4


@pytest.mark.parametrize("tolerance", [[1e-6], [1e-6, 1e-5], tensor([[1e-6], [1e-5], [1e-7]])])
def test_listed_tolerances_for_one_tensor(tolerance):
    ys = dropin.odeint(Decay(), start(), T, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(ys[-1], start() / math.e, rtol=0, atol=1e-4)


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
def test_a_complex_state_with_a_real_parameter(function):
    field = Decay()
    ys = getattr(dropin, function)(field, torch.tensor([1 + 2j], dtype=torch.complex128), T)
    assert torch.autograd.grad(ys[-1].imag, field.rate)[0].item() == pytest.approx(-2 / math.e, rel=1e-5)


def test_unread_parameters_get_zero_and_unlisted_ones_nothing():
    field = Driven()
    field.unread = nn.Parameter(tensor([1.0]))
    dropin.odeint_adjoint(field, start(), T, adjoint_params=(field.drive, field.unread)).sum().backward()
    assert field.weight.grad is None and field.unread.grad == 0 and field.drive.grad != 0


@pytest.mark.parametrize(
    ("field", "y0", "end", "cause"),
    [
        (lambda t, y: y.square(), [0.1, 1.0], 2.0, "in sample 1: .* the solution probably blows up"),
        (lambda t, y: y.log(), [1.0, -1.0], 1.0, "in sample 1: the field returned NaN"),
        (lambda t, y: -y, [math.nan, 1.0], 1.0, "in sample 0: y0 holds NaN"),
    ],
)
def test_failures_are_assertions_that_name_the_cause(field, y0, end, cause):
    with pytest.raises(AssertionError, match=f"^underflow in dt.*{cause}") as caught:
        dropin.odeint(field, tensor(y0), tensor([0, end]), rtol=1e-3)
    assert isinstance(caught.value, odeflow.SolveError)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (ValueError, {"method": "rk5"}),
        (AssertionError, {"t": tensor([0, 2, 1.0])}),
        (AssertionError, {"t": tensor([[0, 1.0]])}),
        (AssertionError, {"rtol": tensor(1e-3, True)}),
        (ValueError, {"method": "rk4", "options": {"step_size": 0.1, "grid_constructor": lambda f, y, t: t}}),
        (AssertionError, {"method": "rk4", "options": {"grid_constructor": lambda f, y, t: t / 2}}),
        (ValueError, {"method": "rk4", "options": {"interp": "quintic"}}),
        (AssertionError, {"method": "explicit_adams", "options": {"max_order": 13}}),
        (ValueError, {"options": {"step_t": T / 2, "jump_t": T / 2}}),
        (ValueError, {"event_fn": lambda t, y: t - 1, "t": tensor([0, 1, 2.0])}),
        (AssertionError, {"event_fn": lambda t, y: t - 1, "method": "euler"}),
        (ValueError, {"func": lambda t, y: y}),
        (ValueError, {"adjoint_method": "euler", "options": {}}),
    ],
)
def test_bad_arguments_raise_what_callers_catch(kind, arguments):
    for library in (torchdiffeq, dropin):
        with pytest.raises(kind) as caught:
            library.odeint_adjoint(**{"func": Decay(), "y0": start(), "t": T, **arguments})
    assert isinstance(caught.value, odeflow.InputError)


def test_unknown_options_warn():
    with pytest.warns(odeflow.OdeflowWarning, match="Unexpected arguments.*step_size"):
        dropin.odeint(Decay(), start(), T, options={"step_size": 0.1})


@pytest.mark.parametrize("method", ["dopri5", "rk4", "scipy_solver"])
def test_one_time_repeated_times_and_an_empty_batch(method):
    assert torch.equal(dropin.odeint(Decay(), start(), T[:1], method=method), start()[None])
    assert dropin.odeint(Decay(), start()[:0], T, method=method).shape == (2, 0, 2)
    ys = dropin.odeint_adjoint(
        Decay(), y0 := tensor(1.0, True), t := [0, 0, 0.1, 0.1, 0.2, 0.2], method=method
    )
    torch.testing.assert_close(ys, tensor(t).neg().exp(), rtol=0, atol=1e-6)
    assert torch.autograd.grad(ys.sum(), y0)[0].item() == pytest.approx(ys.sum().item(), rel=1e-5)


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("arguments", [{}, {"method": "rk4", "options": {"step_size": 0.1}}])
def test_function_transforms_and_inference_mode(function, arguments):
    def end(y0):
        return getattr(dropin, function)(Decay(), y0, T, **arguments)[-1]

    slopes = torch.func.vmap(torch.func.grad(end))(tensor([1.0, 2.0]))
    with torch.inference_mode():
        values = [*slopes.tolist(), end(tensor(1.0)).item()]
    assert values == pytest.approx([1 / math.e] * 3, rel=1e-5)


def test_inside_a_compiled_model():
    field = Decay()
    model = torch.compile(lambda y0: 2 * dropin.odeint_adjoint(field, y0, T)[-1], backend="eager")
    assert torch.autograd.grad(model(tensor(1.0)), field.rate)[0].item() == pytest.approx(
        -2 / math.e, rel=1e-5
    )


def test_the_auto_backend_falls_back_and_a_named_one_says_why():
    options = {"norm": lambda error: error.abs().max()}
    auto = results(dropin.odeint, [0.0, 1.0], options={**options, "backend": "auto"})
    assert distance(auto, results(dropin.odeint, [0.0, 1.0], options=options)) == 0
    with pytest.raises(odeflow.BackendError, match="a custom norm"):
        dropin.odeint(Decay(), start(), T, options={**options, "backend": "native"})


@pytest.mark.parametrize(("function", "method"), [("odeint_adjoint", "dopri5"), ("odeint", "rk4")])
def test_the_native_backend(function, method):
    times, arguments = [0.0, 0.25, 0.5], {"method": method, "timed": False}
    ours = results(
        getattr(dropin, function), times, field=Decay(), options={"backend": "native"}, **arguments
    )
    theirs = results(getattr(torchdiffeq, function), times, field=Decay(), **arguments)
    assert distance(ours, theirs) < (1e-12 if method == "rk4" else 1e-6)


_CDE = """
import json, sys, torch
import odeflow.torchdiffeq as dropin

def run():
    import torchcde
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    net, path = torch.nn.Linear(3, 6), torch.randn(2, 4, 2, requires_grad=True)
    field, z0, found = lambda t, z: net(z).tanh().view(2, 3, 2), torch.randn(2, 3), {}
    for adjoint in (False, True):
        for method in ("rk4", "dopri5"):
            coefficients = torchcde.hermite_cubic_coefficients_with_backward_differences(path)
            spline = torchcde.CubicSpline(coefficients)
            options = {"step_size": 0.25} if method == "rk4" else {"jump_t": spline.grid_points}
            listed = {"adjoint_params": (*net.parameters(), coefficients)} if adjoint else {}
            z = torchcde.cdeint(spline, field, z0, spline.interval, adjoint, method=method, options=options,
                                rtol=1e-6, atol=1e-8, **listed)
            parts = z, *torch.autograd.grad(z.square().sum(), [path, *net.parameters()])
            found.setdefault(method, []).extend(torch.cat([x.flatten() for x in parts]).tolist())
    return torchcde.solver.torchdiffeq.__name__, found

theirs = run()
for name in [name for name in sys.modules if name.startswith(("torchcde", "torchdiffeq"))]:
    del sys.modules[name]
dropin.install()
from torchdiffeq._impl.odeint import SOLVERS
assert "gl4" in SOLVERS
for private in ("misc", "solvers", "rk_common"):
    try:
        __import__("torchdiffeq._impl." + private)
        sys.exit(private + " was imported")
    except ImportError as error:
        assert "solvers, and their helpers, are not supported" in str(error), error
print(json.dumps([theirs, run()]))
"""


def test_torchcde_gives_the_same_results_through_install():
    pytest.importorskip("torchcde")
    output = subprocess.run([sys.executable, "-c", _CDE], capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    (before, theirs), (after, ours) = json.loads(output.stdout)
    assert (before, after) == ("torchdiffeq", "odeflow.torchdiffeq")
    assert ours["rk4"] == pytest.approx(theirs["rk4"], abs=1e-10)
    assert ours["dopri5"] == pytest.approx(theirs["dopri5"], abs=1e-3)
