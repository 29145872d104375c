"""Under error control, the drop-in is about as accurate as torchdiffeq or more, and heeds its options."""

import functools
import math

import pytest
import torch
import torchdiffeq

import odeflow
import odeflow.torchdiffeq as dropin
from tests.dropin.fields import ADAPTIVE, Decay, Driven, distance, results, start, tensor

TIMES = (0.1, 0.45, 0.8, 2.0)
NAMES = ("callback_step", "callback_accept_step", "callback_reject_step")


@functools.cache
def exact(order=1):
    return results(torchdiffeq.odeint, TIMES[::order], rtol=1e-10, atol=1e-11)


def watched(suffix=""):
    field, log = Driven(), {name: [] for name in NAMES}
    for name in NAMES:
        setattr(
            field, name + suffix, lambda t0, y0, dt, name=name: log[name].append((t0.item(), y0, dt.item()))
        )
    return field, log


def steps(library, times=(0.0, 2.0), **options):
    field, log = watched()
    with torch.no_grad():
        library.odeint(field, start(), tensor(times), rtol=1e-6, atol=1e-8, options=options)
    return [[(t0, dt) for t0, _, dt in log[name]] for name in NAMES]


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize(("method", "order"), [*((name, 1) for name in ADAPTIVE), ("dopri5", -1)])
def test_values_and_gradients(function, method, order):
    rtol = 1e-7 if "dopri" in method else 1e-4 if method != "adaptive_heun" else 1e-3
    ours, theirs = (
        results(getattr(library, function), TIMES[::order], method=method, rtol=rtol, atol=rtol / 100)
        for library in (dropin, torchdiffeq)
    )
    for mine, peer, truth in zip(ours, theirs, exact(order), strict=True):
        assert distance([mine], [truth]) < 3 * distance([peer], [truth]) + 10 * rtol


def test_tsit5():
    assert distance(results(dropin.odeint, TIMES, method="tsit5"), exact()) < 1e-4


@pytest.mark.parametrize("solver", ["LSODA", "RK45", "Radau"])
def test_scipy_solver_gives_the_values_and_also_a_gradient(solver):
    arguments = {"method": "scipy_solver", "options": {"solver": solver, "max_step": 0.5}}
    ours = results(dropin.odeint, TIMES[::-1], **arguments)
    assert (
        distance(ours[:1], [torchdiffeq.odeint(Driven(), start(), tensor(TIMES[::-1]), **arguments)]) < 1e-6
    )
    assert distance(ours, exact(-1)) < 1e-4


def test_scipy_solver_refuses_a_second_derivative():
    ys = dropin.odeint(Decay(), y0 := start(), tensor([0, 1.0]), method="scipy_solver")
    with pytest.raises(odeflow.GradientError, match="dopri5"):
        torch.autograd.grad(ys.square().sum(), y0, create_graph=True)


@pytest.mark.parametrize(
    "options",
    [
        {"first_step": 1e-3, "ifactor": 2.0},
        {"first_step": 0.03, "safety": 0.5},
        {"first_step": 1.0, "dfactor": 0.8},
        {"max_step": 0.05, "dtype": torch.float32},
        {"min_step": 0.5, "max_step": 0.5},
        {"min_step": 0.45},
        {"first_step": 0.01, "norm": lambda error: 100 * error.abs().max()},
    ],
)
def test_the_first_attempts_have_torchdiffeqs_sizes(options):
    ours, theirs = (steps(library, (0.0, 4.0), **options)[0][:2] for library in (dropin, torchdiffeq))
    torch.testing.assert_close(tensor(ours), tensor(theirs), rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", ["step_t", "jump_t"])
@pytest.mark.parametrize("order", [1, -1])
def test_steps_land_on_the_given_times(name, order):
    _, accepted, _ = steps(dropin, (0.0, 2.0)[::order], **{name: tensor([1.3, 0.0, 0.7, 2.0, 5.0])})
    assert {0.7, 1.3} <= {t0 for t0, _ in accepted} and min(dt for _, dt in accepted) > 0


@pytest.mark.parametrize("function", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_declared_pulse_has_its_value_and_gradient(function, order):
    class Pulse(Decay):
        def forward(self, t, y):
            return 10 * self.rate * torch.ones_like(y) * bool(5 <= t < 5.1)

    field, t = Pulse(), tensor([0.0, 10.0][::order])
    end = getattr(dropin, function)(field, tensor(0.0), t, options={"jump_t": [5.0, 5.1]})[-1]
    assert (end.item(), torch.autograd.grad(end, field.rate)[0].item()) == pytest.approx((order, order))


def test_a_forced_step_that_rounding_lengthens_is_still_accepted():
    field, log = watched()
    dropin.odeint(
        field, start(), tensor([0, 1 + 1e-7]), rtol=1e-12, options={"min_step": 1.0, "max_num_steps": 3}
    )
    assert len(log["callback_accept_step"]) == 1


def test_max_num_steps_counts_from_each_output():
    options = {"max_step": 0.05, "max_num_steps": 9}
    for library in (dropin, torchdiffeq):
        library.odeint(Decay(), start(), torch.linspace(0, 1, 5), options=options)
        with pytest.raises(AssertionError, match=r"^max_num_steps"):
            library.odeint(Decay(), start(), tensor([0, 0.25, 1]), options=options)
        ys = library.odeint_adjoint(Decay(), start(), tensor([0, 1.0]), adjoint_options=options)
        with pytest.raises(AssertionError, match=r"^max_num_steps"):
            ys.sum().backward()


def test_callbacks_see_each_attempt_once():
    attempted, accepted, rejected = steps(dropin, first_step=2.0)
    assert rejected and sorted(attempted) == sorted(accepted + rejected)
    assert sum(dt for _, dt in accepted) == pytest.approx(2)


def test_adjoint_callbacks_see_real_time_and_the_augmented_state():
    logs = []
    for library in (dropin, torchdiffeq):
        field, log = watched("_adjoint")
        ys = library.odeint_adjoint(field, start(), tensor([0.5, 2.0]), adjoint_options={"first_step": 0.01})
        assert not log["callback_step"]
        (7 * ys[-1]).sum().backward()
        logs.append(log["callback_accept_step"])
    assert sum(dt for *_, dt in logs[0]) == pytest.approx(1.5)
    (t0, ours, dt), (time, theirs, size) = logs[0][1][:2] + logs[0][0][2:], logs[1][1][:2] + logs[1][0][2:]
    assert (t0, dt) == pytest.approx((time, size))
    assert [x.shape for x in ours] == [x.shape for x in theirs] and distance(ours[1:], theirs[1:]) < 1e-6


@pytest.mark.parametrize(
    ("method", "name"), [("rk4", "callback_accept_step"), ("scipy_solver", "callback_step")]
)
def test_unsupported_callbacks_warn(method, name):
    field = Decay()
    setattr(field, name, lambda *_: pytest.fail("It was called."))
    with pytest.warns(odeflow.OdeflowWarning, match=f"does not support callbacks.*{name}"):
        dropin.odeint(field, start(), tensor([0, 1.0]), method=method)


def test_fixed_steps_call_back_in_both_directions():
    field, seen = Decay(), []
    field.callback_step = field.callback_step_adjoint = lambda t0, y0, dt: seen.append((t0.item(), dt.item()))
    results(dropin.odeint_adjoint, [0.0, 1.0], False, field, method="rk4", options={"step_size": 0.5})
    assert seen == [(0, 0.5), (0.5, 0.5), (1, 0.5), (0.5, 0.5)]


@pytest.mark.parametrize("is_tuple", [False, True])
def test_norms_are_given_torchdiffeqs_structures(is_tuple):
    def structures(library):
        seen, unread = set(), torch.zeros(4, 1, dtype=torch.float64, requires_grad=True)

        def norm(state):
            leaves = state if isinstance(state, tuple) else [state]
            seen.add((type(state), *(leaf.shape for leaf in leaves)))
            return max(leaf.abs().max() for leaf in leaves)

        decay, y0 = Decay(), (tensor(1.0), start()) if is_tuple else start()
        field = (lambda t, y: (decay(t, y[0]), -y[1])) if is_tuple else decay
        arguments = {"options": {"norm": norm}, "adjoint_params": (unread, decay.rate), "rtol": 1e-3}
        for options in ({"norm": norm}, {"norm": "seminorm"}):
            ys = library.odeint_adjoint(field, y0, tensor([0, 1.0]), adjoint_options=options, **arguments)
            ys[0].sum().backward()
        return seen

    assert structures(dropin) == structures(torchdiffeq)


def test_the_adjoints_own_settings_take_effect():
    def backward_calls(**arguments):
        field = Driven()
        ys = dropin.odeint_adjoint(field, start(), tensor([0, 3.0]), **arguments)
        field.times.clear()
        ys[-1].sum().backward()
        return len(field.times)

    usual = backward_calls()
    assert backward_calls(adjoint_options={"norm": "seminorm"}) < usual
    assert backward_calls(adjoint_rtol=1e-3, adjoint_atol=1e-3) < usual / 2
    arguments = {"adjoint_method": "rk4", "adjoint_options": {"step_size": 0.1}, "rtol": 1e-9, "atol": 1e-11}
    assert distance(*(results(x.odeint_adjoint, TIMES, **arguments) for x in (dropin, torchdiffeq))) < 1e-7


@pytest.mark.parametrize("method", ["dopri5", "dopri8", "tsit5", "bosh3", "implicit_adams", "gl4"])
def test_float32_at_the_default_tolerances_is_quiet(method):
    field, options = Driven().float(), {"step_size": 0.05} if method in ("implicit_adams", "gl4") else None
    ys = dropin.odeint_adjoint(
        field, start().float(), torch.tensor([0.1, 0.45]), method=method, options=options
    )
    ys[-1].sum().backward()
    assert distance([ys[1].detach()], [exact()[0][1]]) < 1e-5 and math.isfinite(field.drive.grad)
