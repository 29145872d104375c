"""Events in the kernel, against closed forms and against eager."""

import math

import pytest
import torch

import odeflow
from odeflow import Event
from tests.native.compare import agree
from tests.support import TIGHT, close, double


def fall(t, y, gravity, restitution):
    return torch.stack([y[..., 1], -gravity.expand_as(y[..., 0])], -1)


def height(t, y, *_):
    return y[..., 0]


def bounce(t, y, gravity, restitution):
    return torch.stack([y[..., 0], -restitution * y[..., 1]], -1)


def solved(field, y0, t, **options):
    solution = odeflow.solve(field, y0, t, **options)
    assert solution.backend == "native", solution.backend_reason
    return solution


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_ball_bounces_on_its_own_clock(dtype):
    drop = torch.linspace(1, 2, 21, dtype=dtype).requires_grad_()
    args = [torch.tensor(value, dtype=dtype, requires_grad=True) for value in (2.0, 0.8)]
    y0 = torch.stack([drop, 0 * drop], 1)
    end = solved(fall, y0, [0, 2], args=args, events=[Event(height, bounce, -1)], per_sample=True).ys[
        -1, :, 0
    ]
    gravity, restitution = args
    landing = (2 * drop / gravity).sqrt()
    exact = restitution * gravity * landing * (2 - landing) - gravity * (2 - landing) ** 2 / 2
    close(end, exact, 1e-5)
    for ours, theirs in zip(
        *(torch.autograd.grad(x.sum(), [drop, *args]) for x in (end, exact)), strict=True
    ):
        close(ours, theirs, 1e-4)


def test_the_time_of_an_event_has_first_and_second_derivatives():
    level, k = double(0.5, grad=True), double(1.5, grad=True)
    solution = solved(
        lambda t, y: -k * y, double([1.0]), [0, 0.1, 5], events=[Event(lambda t, y: y - level)], **TIGHT
    )
    close(solution.event_t, math.log(2) / 1.5, 1e-8)
    close(solution.ys[:, 0], [1, math.exp(-0.15), 0.5], 1e-8)
    of_level, of_k = torch.autograd.grad(solution.event_t + solution.ys[-1, 0], [level, k], retain_graph=True)
    close(of_level, 1 - 1 / 0.75, 1e-7)
    close(of_k, -math.log(2) / 1.5**2, 1e-7)
    (of_k,) = torch.autograd.grad(solution.event_t, k, create_graph=True)
    close(torch.autograd.grad(of_k, k)[0], 2 * math.log(2) / 1.5**3, 1e-6)


@pytest.mark.parametrize("method", ["dopri8", "rodas5"])
def test_events_beside_jumps_a_switch_and_a_cost_match_eager(method):
    gain, level = double(0.7, grad=True), double(1.2, grad=True)
    y0 = double([[0.1, 0.0], [0.5, 0.3], [0.9, -0.2]], grad=True)
    t = double([0, 0.7, 1.9, 3], grad=True)
    events = [
        Event(lambda t, y: y[:, 0] - level, lambda t, y: gain * y * t.cos() ** 2, 1),
        Event(lambda t, y: t[:, 0] * y[:, 1] - 2 * gain),
    ]

    def field(t, y):
        return torch.stack(
            [1 + t[:, 0].sin() * y[:, 1], torch.where(y[:, 0] > 0.6, y[:, 0], -gain * y[:, 1])], 1
        )

    options = {
        "jumps": odeflow.Jumps([1.0], double([[0.05, 0.1]])),
        "running_cost": lambda t, y: y.square().sum(1),
    }
    options |= {"events": events, "per_sample": True, "method": method, "rtol": 1e-9, "atol": 1e-9}
    native, eager = agree(field, y0, t, [gain, level, t], 1e-6, **options)
    torch.testing.assert_close(native.event_t, eager.event_t, equal_nan=True)


def test_roots_within_one_step_and_at_one_time_each_fire_once():
    def count(column):
        return lambda t, y: y + torch.eye(2, dtype=y.dtype)[column]

    events = [Event(lambda t, y: (20 * t).sin(), count(0)), Event(lambda t, y: (10 * t).sin(), count(1))]
    assert solved(lambda t, y: 0 * y, double([0, 0]), [0, 3], events=events).ys[-1].tolist() == [19, 9]


def test_a_ball_that_comes_to_rest_is_an_error():
    args = (torch.tensor(2.0), torch.tensor(0.0))
    with pytest.raises(odeflow.SolveError, match="pile up"):
        odeflow.solve(
            fall,
            torch.tensor([1.0, 0]),
            [0, 9],
            args=args,
            events=[Event(height, bounce, -1)],
            backend="native",
        )


def test_an_action_with_an_effect_runs_once_for_each_event():
    times = []

    def reset(t, y):
        times.append(float(t))
        return 0 * y

    with torch.no_grad():
        solution = odeflow.solve(
            lambda t, y: 1 + 0 * y, double([0.0]), [0, 2.5], events=[Event(lambda t, y: y - 1, reset)]
        )
    assert solution.backend == "eager" and times == pytest.approx([1, 2])


def test_an_action_may_fail_where_its_event_has_not_fired():
    def reset(t, y):
        assert y.item() > 0.9
        return 0 * y

    close(
        odeflow.solve(
            lambda t, y: 1 + 0 * y, double([0.0]), [0, 1.5], events=[Event(lambda t, y: y - 1, reset)]
        ).ys[-1],
        0.5,
    )


def test_a_changed_threshold_or_direction_is_seen():
    for level, direction, time in [(0.5, 0, 1 / 6), (0.5, -1, 5 / 6), (0.5**0.5, -1, 3 / 4)]:
        event = Event(lambda t, y, level=level: y - level, direction=direction)
        solution = solved(lambda t, y: t.cos().expand_as(y), double([0.0]), [0, 3], events=[event], **TIGHT)
        close(solution.event_t, math.pi * time, 1e-7)
