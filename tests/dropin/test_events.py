import math

import pytest
import torch
import torchdiffeq

import odeflow
import odeflow.torchdiffeq as dropin
from tests.dropin.fields import Decay, Driven, distance, start, tensor


class Ball(Decay):
    def forward(self, t, state):
        return state[1], -self.rate.expand_as(state[1])


def landing(library, interface, reverse, **arguments):
    ball, height, speed, t0 = Ball(9.8), tensor([10.0], True), tensor([1.0], True), tensor(0.5, True)
    time, (heights, speeds) = library.odeint_event(
        ball, (height, speed), t0, event_fn=lambda t, state: state[0], reverse_time=reverse,
        odeint_interface=getattr(library, interface), **arguments,
    )  # fmt: skip
    gradients = torch.autograd.grad(time + 0.3 * speeds[-1, 0], [ball.rate, height, speed, t0])
    return [time.detach(), heights.detach(), speeds.detach(), *gradients]


@pytest.mark.parametrize("interface", ["odeint", "odeint_adjoint"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "arguments", [{}, {"method": "rk4", "options": {"step_size": 0.1, "interp": "cubic"}}]
)
def test_a_landing_and_its_gradients(interface, reverse, arguments):
    ours, theirs = (landing(library, interface, reverse, **arguments) for library in (dropin, torchdiffeq))
    assert [x.shape for x in ours] == [x.shape for x in theirs]
    assert distance(ours, theirs) < 1e-6


@pytest.mark.parametrize("method", ["euler", "implicit_adams", "bosh3", "dopri8"])
def test_the_first_of_several_conditions_ends_the_solve_past_the_last_time(method):
    def event_fn(t, y):
        return torch.stack([y[0, 0] - 0.01, 0.4 - y[0, 0], t - 9])

    options = {"step_size": 0.05} if method in ("euler", "implicit_adams") else None
    ours, theirs = (
        lib.odeint(
            Decay(), start(), tensor([0, 0.1]), event_fn=event_fn, method=method, options=options, rtol=1e-6
        )
        for lib in (dropin, torchdiffeq)
    )
    if options:
        assert distance(ours, theirs) < 1e-6
    assert ours[0].item() == pytest.approx(-math.log(0.4), rel=0.03 if options else 1e-5)


def test_a_threshold_gets_its_gradient():
    level = tensor(0.5, True)
    time, _ = dropin.odeint_event(Decay(), tensor(1.0), tensor(0.0), event_fn=lambda t, y: y - level)
    assert torch.autograd.grad(time, level)[0].item() == pytest.approx(-2, rel=1e-5)


def test_an_event_at_the_start_ends_there_with_a_warning():
    with pytest.warns(odeflow.OdeflowWarning, match="zero at the start"):
        time, ys = dropin.odeint_event(Decay(), tensor(1.0), tensor(2.0), event_fn=lambda t, y: y - 1)
    assert (time, *ys) == (2, 1, 1)


def test_an_event_that_never_fires_raises():
    with pytest.raises(odeflow.SolveError, match="not crossed zero"):
        dropin.odeint_event(lambda t, y: y * 0 + 1, tensor(1.0), tensor(0.0), event_fn=lambda t, y: y)


def test_dense_output():
    ours, theirs = (
        lib.odeint_dense(Driven(), start(), tensor(0.0), tensor(2.0)) for lib in (dropin, torchdiffeq)
    )
    times = tensor([0.0, 0.3, 1.9])
    torch.testing.assert_close(ours(times[1]), theirs(times[1]), rtol=0, atol=1e-6)
    torch.testing.assert_close(ours(times), torch.stack([theirs(time) for time in times]), rtol=0, atol=1e-6)
