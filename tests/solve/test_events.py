"""Events, against closed forms."""

import math

import pytest
import torch

import odeflow
from odeflow import Event
from tests.support import TIGHT, close, decay, double

GRADIENTS = ["checkpoint", odeflow.Checkpoint(3, memory=0), "adjoint", "backprop"]


def fall(t, y, *_):
    return torch.stack([y[..., 1], torch.full_like(y[..., 1], -2.0)], -1)


def height(t, y, *_):
    return y[..., 0]


def bounce(t, y, restitution):
    return torch.stack([y[..., 0], -restitution * y[..., 1]], -1)


@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.parametrize("end", [5, -5])
def test_the_gradient_of_a_threshold(gradient, end):
    level, k = double(0.5 if end > 0 else 2.0, grad=True), double(1.0, grad=True)
    stop = Event(lambda t, y, k: y - level)
    solution = odeflow.solve(
        decay, double(1.0), [0, end / 10, end], args=(k,), events=[stop], gradient=gradient, **TIGHT
    )
    close(solution.event_t, -level.log())
    close(solution.ys, [1, math.exp(-end / 10), level.item()])
    of_time = torch.autograd.grad(solution.event_t, [level, k], retain_graph=True)
    close(torch.stack(of_time), [-1 / level.item(), level.log().item()], 2e-5)
    close(torch.stack(torch.autograd.grad(solution.ys[-1], [level, k])), [1, 0], 1e-9)


@pytest.mark.parametrize("gradient", ["checkpoint", "backprop"])
def test_second_derivatives_of_an_event_time(gradient):
    level = double(0.5, grad=True)
    stop = Event(lambda t, y: y - level)
    time = odeflow.solve(
        decay, double(1.0), [0, 5], events=[stop], gradient=gradient, rtol=1e-10, atol=1e-12
    ).event_t
    (first,) = torch.autograd.grad(time, level, create_graph=True)
    close(torch.autograd.grad(first, level)[0], 4, 1e-4)


def after_two_bounces(drop, restitution, t):
    first = drop.sqrt()
    since = t - first * (1 + 2 * restitution)
    return 2 * first * restitution**2 * since - since**2


@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.parametrize("direction", [0, -1])
def test_a_bouncing_ball_per_row(gradient, direction):
    drop, restitution = double([1, 1.2, 0.9], grad=True), double([0.8, 0.75, 0.9], grad=True)
    y0, event = torch.stack([drop, 0 * drop], 1), Event(height, bounce, direction)
    solution = odeflow.solve(
        fall, y0, [0, 3], args=(restitution,), events=[event], per_sample=True, gradient=gradient
    )
    ours, exact = solution.ys[-1, :, 0], after_two_bounces(drop, restitution, 3)
    close(ours, exact, 1e-9)
    assert solution.event_t.isnan().all()
    for mine, true in zip(
        *(torch.autograd.grad(x.sum(), [drop, restitution]) for x in (ours, exact)), strict=True
    ):
        close(mine, true, 1e-8)


@pytest.mark.parametrize("frequency", [1, 10, 50, 1000])
@pytest.mark.parametrize("options", [{}, {"method": "rk4", "step_size": 20}])
def test_the_first_of_many_roots_in_one_step(frequency, options):
    stop = Event(lambda t, y: torch.sin(frequency * y) + 0.95)
    solution = odeflow.solve(lambda t, y: torch.ones_like(y), double(0.0), [0, 20], events=[stop], **options)
    close(solution.event_t, (math.pi + math.asin(0.95)) / frequency, 1e-10)


def test_a_ball_that_barely_reaches_a_ceiling():
    solution = odeflow.solve(fall, double([0, 2]), [0, 50], events=[Event(lambda t, y: y[0] - (1 - 1e-8))])
    close(solution.event_t, 1 - 1e-4, 1e-9)


def test_starting_at_zero_is_no_event_and_one_may_never_come():
    solution = odeflow.solve(
        fall, double([[0, 1], [0, 9], [0, 1e-5]]), [0, 2], events=[Event(height)], per_sample=True
    )
    close(solution.event_t, [1, math.nan, 1e-5], 1e-10)
    close(solution.ys[-1], [[0, -1], [14, 5], [0, -1e-5]], 1e-9)


@pytest.mark.parametrize(("direction", "time"), [(0, 0.5), (1, 0.5), (-1, 1.5)])
def test_directions(direction, time):
    stop = Event(lambda t, y: y[0] - 0.75, direction=direction)
    close(odeflow.solve(fall, double([0, 2]), [0, 3], events=stop).event_t, time)


def test_events_at_one_time_each_fire_once():
    def adding(amount):
        return Event(lambda t, y: t - 0.5, lambda t, y: y + amount)

    for options in ({}, {"method": "euler", "step_size": 0.25}):
        solution = odeflow.solve(
            lambda t, y: 0 * y, double(0.0), [0, 1], events=[adding(1), adding(10)], **options
        )
        close(solution.ys[-1], 11)


def test_a_reset_far_from_the_threshold():
    spike = Event(lambda t, y: y - 1, lambda t, y: 0 * y)
    close(
        odeflow.solve(lambda t, y: 1 + 0 * y, double(0.0), [0, 0.5, 7.25], events=[spike]).ys, [0, 0.5, 0.25]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("floor", [0.0, 1.0])
@pytest.mark.parametrize("restitution", [0.0, 0.5])
def test_events_that_pile_up_are_an_error(dtype, floor, restitution):
    event = Event(lambda t, y, _: y[0] - floor, bounce, -1)
    with pytest.raises(odeflow.SolveError, match="pile up") as caught:
        odeflow.solve(
            fall, torch.tensor([floor + 1, 0], dtype=dtype), [0, 9], args=(restitution,), events=[event]
        )
    assert caught.value.time == pytest.approx((1 + restitution) / (1 - restitution), abs=1e-2)


def test_a_cost_stops_with_its_clock():
    stop = Event(lambda t, y: y - 0.5)
    solution = odeflow.solve(decay, double(1.0), [0, 5], events=[stop], running_cost=lambda t, y: y, **TIGHT)
    close(solution.cost, 0.5)


def test_events_under_inference_mode_and_torch_func():
    def time(level):
        return odeflow.solve(fall, double([0, 2]), [0, 3], events=[Event(lambda t, y: y[0] - level)]).event_t[
            0
        ]

    with torch.inference_mode():
        close(time(double(0.0)), 2)
    close(torch.func.grad(time)(double(0.75)), 1)
    close(torch.func.jvp(time, (double(0.75),), (double(1.0),))[1], 1)
