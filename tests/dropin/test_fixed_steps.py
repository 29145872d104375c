"""On fixed steps, values and gradients are torchdiffeq's to rounding."""

import itertools
import math

import pytest
import torch
import torchdiffeq

import odeflow
import odeflow.torchdiffeq as dropin
from tests.dropin.fields import F64, FIXED, Decay, Driven, distance, results, start, tensor

EVEN = [0.1 + 0.15 * index for index in range(7)]
UNEVEN = [0.1, 0.33, 0.52, 1.04]
IMPLICIT = {"implicit_euler": 1, "implicit_midpoint": 2, "trapezoid": 2, "radauIIA3": 3, "radauIIA5": 5}
IMPLICIT |= {"gl4": 4, "gl6": 6, "sdirk2": 2, "trbdf2": 2}


def difference(function, times, **arguments):
    return distance(*(results(getattr(lib, function), times, **arguments) for lib in (dropin, torchdiffeq)))


def nine_points(func, y0, t):
    assert func(t[0], y0).shape == y0.shape
    return torch.cat([t[0] + (t[-1] - t[0]) * torch.arange(8, dtype=F64) / 8, t[-1:]])


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("method", FIXED)
@pytest.mark.parametrize(("timed", "order"), [(False, 1), (False, -1), (True, 1), (True, -1)])
def test_every_method_on_the_outputs_and_with_a_step_size(function, method, timed, order):
    arguments = {"method": method, "timed": timed, "rtol": 1e-3, "atol": 1e-5}
    if function == "odeint_adjoint" and "adams" in method:
        # With so loose a tolerance both libraries stop the corrector after one round.
        arguments |= {"adjoint_rtol": 1e3, "adjoint_atol": 1e3}
    assert difference(function, EVEN[::order], **arguments) < 1e-11
    assert difference(function, UNEVEN[::order], options={"step_size": 0.1}, **arguments) < 1e-11


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("rk4", {"step_size": 0.1, "interp": "cubic"}),
        ("euler", {"step_size": torch.tensor(0.125), "interp": "cubic", "perturb": True}),
        ("midpoint", {"grid_constructor": nine_points}),
        ("explicit_adams", {"step_size": 0.05, "max_order": 5, "interp": "cubic"}),
    ],
)
def test_options(function, timed, method, options):
    assert difference(function, UNEVEN, method=method, options=options, timed=timed) < 1e-11


def test_a_corrector_that_does_not_converge_warns_and_lowers_its_order():
    arguments = {"method": "implicit_adams", "options": {"step_size": 0.1, "max_iters": 1}}
    with pytest.warns(UserWarning, match="converge") as caught:
        assert difference("odeint", UNEVEN, **arguments) < 1e-11
    assert odeflow.OdeflowWarning in [warning.category for warning in caught]


@pytest.mark.parametrize("method", ["euler", "heun2", "rk4", "explicit_adams"])
@pytest.mark.parametrize("perturb", [False, True])
def test_the_field_is_called_at_the_same_times(method, perturb):
    fields = Driven(), Driven()
    for library, field in zip((dropin, torchdiffeq), fields, strict=True):
        options = {"step_size": 0.25, "perturb": perturb}
        library.odeint(field, start(), tensor([1.0, 0.0]), method=method, options=options)
    assert fields[0].times == pytest.approx(fields[1].times, abs=1e-15)
    assert [time % 0.25 == 0 for time in fields[0].times] == [time % 0.25 == 0 for time in fields[1].times]


def test_perturb_keeps_the_backward_solve_off_the_grid():
    field, options = Driven(), {"step_size": 0.5, "perturb": True}
    results(dropin.odeint_adjoint, [0.0, 1.0], False, field, method="rk4", options=options)
    assert len(field.times) >= 16 and not {0.0, 0.5, 1.0} & set(field.times)


def test_a_float32_grid_under_a_float64_state():
    t, options = torch.tensor([0.0, 0.35, 0.9]), {"step_size": 0.1}
    ours, theirs = (
        lib.odeint(Decay(), start(), t, method="rk4", options=options) for lib in (dropin, torchdiffeq)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7)


def test_nan_passes_through_and_spares_the_other_rows():
    ys = dropin.odeint(Decay(), tensor([1.0, math.nan]), tensor([0.0, 0.5, 1.0]), method="euler")
    assert ys[-1, 0] == 0.25 and ys[-1, 1].isnan()


@pytest.mark.parametrize(("method", "order"), IMPLICIT.items())
def test_implicit_methods_have_their_order(method, order):
    def error(steps):
        t = torch.linspace(0, 1, steps + 1, dtype=F64)
        ys = dropin.odeint(lambda t, y: -2 * t * y.square() - y, tensor([1.0]), t, method=method)
        return abs(ys[-1].item() - 1 / (3 * math.e - 4))

    assert math.log2(error(6) / error(12)) == pytest.approx(order, abs=0.35)


@pytest.mark.parametrize("method", IMPLICIT)
def test_implicit_methods_have_exact_gradients(method):
    def solve(y0, t, weight):
        return dropin.odeint(lambda t, y: torch.tanh(y @ weight) * t.cos(), y0, t, method=method)

    inputs = tensor([0.5, -1.0], True), tensor([0.0, 0.7], True), Driven().weight
    assert torch.autograd.gradcheck(solve, inputs, fast_mode=True)
    if method == "radauIIA3":
        assert torch.autograd.gradgradcheck(solve, inputs, fast_mode=True)


def test_implicit_euler_on_a_stiff_coupled_system():
    matrix = tensor([[-1e4, 5e3, 0], [10, -20, 1], [0, 3, -1]], grad=True)
    ys = dropin.odeint(
        lambda t, y: matrix @ y, tensor([1.0, 2, 3]), tensor([0, 0.5, 1]), method="implicit_euler"
    )
    step = torch.linalg.inv(torch.eye(3) - matrix / 2)
    exact = step @ step @ tensor([1.0, 2, 3])
    torch.testing.assert_close(ys[-1], exact, rtol=1e-9, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), matrix)[0] for y in (ys[-1], exact)))


def test_an_implicit_method_under_the_adjoint():
    arguments = {"method": "gl4", "options": {"step_size": 0.25}}
    assert (
        distance(*(results(f, [0.0, 1.0], **arguments) for f in (dropin.odeint, dropin.odeint_adjoint)))
        < 1e-4
    )


def test_implicit_stages_that_do_not_converge_warn():
    with pytest.warns(odeflow.OdeflowWarning, match="max_iters"):
        dropin.odeint(Driven(), start(), tensor([0, 1.0]), method="sdirk2", options={"max_iters": 1})


@pytest.mark.parametrize(("order", "states"), list(itertools.product([1, -1], [[0.0, 1.0], UNEVEN])))
def test_recovery_from_drift_repeats_the_same_steps(order, states):
    times, arguments = states[::order], {"method": "rk4", "options": {"step_size": 0.03}, "timed": False}
    with pytest.warns(odeflow.DriftWarning):
        recovered = results(dropin.odeint_adjoint, times, field=_Cubic(order), **arguments)
    assert distance(recovered, results(torchdiffeq.odeint, times, field=_Cubic(order), **arguments)) < 1e-12


class _Cubic(Decay):
    def forward(self, t, y):
        return -15 * self.rate * (y**3 + y - torch.cos(5 * t))


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
def test_asking_for_the_gradient_of_t_changes_no_other_bit(function):
    def run(timed):
        field, t = Driven().float(), torch.tensor([0.0, 0.45, 2.1], requires_grad=timed)
        ys = getattr(dropin, function)(field, start().float(), t, method="rk4", options={"step_size": 0.3})
        return ys.detach(), *torch.autograd.grad(ys[-1].square().sum(), list(field.parameters()))

    assert distance(run(True), run(False)) == 0
