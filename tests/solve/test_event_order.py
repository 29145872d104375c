"""Events that meet each other, a stop or a jump: all that are due fire, in the order listed."""

import math
import random

import pytest
import torch

import odeflow
import odeflow.torchdiffeq as dropin
from odeflow import Event, Jumps
from tests.support import close, decay, double

TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
GRADIENTS = pytest.mark.parametrize("gradient", ["checkpoint", odeflow.Checkpoint(3, memory=0), "backprop"])
STEPS = [{}, {"method": "dopri5"}, {"method": "bosh3"}, {"method": "rk4", "step_size": 0.25}]
SPELLINGS = [
    lambda x, level: x - level,
    lambda x, level: level - x,
    lambda x, level: x / 3 - level / 3,
    lambda x, level: (x + 10) ** 2 - (level + 10) ** 2,
    lambda x, level: (x + 100) - (level + 100),
    lambda x, level: (x / 4).exp() - math.exp(level / 4),
]


def rising(t, y):
    """The first entry grows at rate 1, and the others keep what events and jumps give them."""
    return torch.zeros_like(y) + y.new_tensor([1, 0, 0])


def signing(digit):
    """An action that appends a digit to the second entry, which so records the order of all actions."""
    return lambda t, y: y * y.new_tensor([1, 8, 1]) + y.new_tensor([0, digit, 0])


@TYPES
@pytest.mark.parametrize("seed", range(24))
def test_a_schedule_of_events_stops_and_jumps(dtype, seed):
    rng = random.Random(seed)
    moments = [round(rng.uniform(0.1, 2.9), rng.choice([1, 2, 5])) for _ in range(2)] + [1.0, 2.5]
    direction, times = rng.choice([1, -1]), [rng.choice(moments) for _ in range(6)]

    def event(digit, time):
        spelling, of_time = rng.choice(SPELLINGS), rng.random() < 0.5
        return Event(lambda t, y: spelling(t if of_time else y[0], time), signing(digit))

    doses = rng.sample(moments, 2)
    solution = odeflow.solve(
        rising,
        torch.tensor([0.0 if direction > 0 else 3.0, 0, 0], dtype=dtype),
        [0, 3][::direction],
        events=[event(digit, time) for digit, time in enumerate(times, 1)],
        stops=rng.sample(moments, 2),
        jumps=Jumps(doses, [[0.0, 0, 1]] * 2),
        **rng.choice(STEPS),
    )
    order = sorted(range(1, 7), key=lambda digit: direction * times[digit - 1])
    _, record, dosed = solution.ys[-1].tolist()
    assert (f"{round(record):o}", dosed) == ("".join(map(str, order)), 2 * direction)


@TYPES
@pytest.mark.parametrize("seed", range(16))
def test_an_action_takes_no_root_from_an_event_that_is_due(dtype, seed):
    rng = random.Random(seed)
    level, period = rng.uniform(0.5, 3), rng.uniform(0.3, 0.5)
    reset = lambda t, y: y - y.new_tensor([period, 0, 0])  # noqa: E731
    actions = [reset, lambda t, y: y + y.new_tensor([0, 1, 0]), lambda t, y: y + y.new_tensor([0, 0, 1])]
    rng.shuffle(actions)
    pairs = zip(rng.choices(SPELLINGS, k=3), actions, strict=True)
    events = [Event(lambda t, y, f=spelling: f(y[0], level), action) for spelling, action in pairs]
    y0 = torch.zeros(3, dtype=dtype)
    solution = odeflow.solve(rising, y0, [0, level + 6.5 * period], events=events, **rng.choice(STEPS))
    close(solution.ys[-1], [level - period / 2, 7, 7], 1e-4)


@TYPES
@pytest.mark.parametrize("seed", range(8))
def test_a_counter_beside_a_bounce_counts_each_once(dtype, seed):
    rng = random.Random(seed)
    floor, fall = rng.choice([0, 1.7]), rng.uniform(0.5, 2)
    bounce = Event(lambda t, y: y[0] - floor, lambda t, y: y * y.new_tensor([1, -1, 1]))
    count = Event(lambda t, y: 2 * y[0] - 2 * floor, lambda t, y: y + y.new_tensor([0, 0, 1]))
    solution = odeflow.solve(
        lambda t, y: torch.stack([y[1], 0 * y[1] - 2, 0 * y[2]]),
        torch.tensor([floor + fall**2, 0, 0], dtype=dtype),
        [0, 12 * fall],
        events=[bounce, count][:: rng.choice([1, -1])],
        **rng.choice(STEPS),
    )
    close(solution.ys[-1], [floor + fall**2, 0, 6], 1e-3)


@TYPES
@pytest.mark.parametrize("level", [0.3, 0.7, 1.0, 1.1])
def test_an_event_comes_before_a_dose_that_would_take_its_root(dtype, level):
    doubling = Event(lambda t, y: y[0] - level, lambda t, y: y * y.new_tensor([1, 2, 1]))
    y0, dose = torch.tensor([0, 1, 0], dtype=dtype), Jumps([level], [[-5.0, 1, 0]])
    close(odeflow.solve(rising, y0, [0, 2], events=doubling, jumps=dose).ys[-1], [-3, 3, 0], 1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_a_clock_stops_after_the_actions_that_are_due(order):
    events = [Event(lambda t, y: y[0] - 1), Event(lambda t, y: y[0] - 1, lambda t, y: y + 5)]
    solution = odeflow.solve(rising, double([0, 0, 0]), [0, 2], events=events[::order])
    close(solution.event_t, 1)
    close(solution.ys[-1], [6, 5, 5])


def test_a_state_that_creeps_toward_a_threshold_does_not_fire_at_a_stop():
    event = Event(lambda t, y: y - (1 + 4e-7), lambda t, y: 0 * y)
    options = {"events": event, "stops": [18, 19], "method": "rk4", "step_size": 0.5}
    close(odeflow.solve(lambda t, y: 1 - y, torch.zeros(1), [0, 20], **options).ys[-1], 1)


@GRADIENTS
@pytest.mark.parametrize("backend", ["eager", "graph"])
def test_each_of_two_events_at_one_moment_keeps_its_own_gradient(gradient, backend, monkeypatch):
    monkeypatch.setenv("ODEFLOW_GRAPH_COMPILER", "aot_eager")
    drops, flips = double([1, 1], grad=True), double([[1, 1, -0.8, 1], [1, 1, 1, -0.5]])
    events = [Event(lambda t, y, i=i: y[i], lambda t, y, i=i: y * flips[i], -1) for i in (0, 1)]
    ours = odeflow.solve(
        lambda t, y: torch.cat([y[2:], 0 * y[2:] - 2]),
        torch.cat([drops, 0 * drops]),
        [0, 1.5],
        events=events,
        gradient=gradient,
        backend=backend,
    ).ys[-1, :2]
    since = 1.5 - drops.sqrt()
    exact = 2 * double([0.8, 0.5]) * drops.sqrt() * since - since**2
    close(ours, exact, 1e-9)
    firsts = [torch.autograd.grad(x.sum(), drops, create_graph=True)[0] for x in (ours, exact)]
    close(*firsts, 1e-8)
    close(*(torch.autograd.grad(first.sum(), drops)[0] for first in firsts), 1e-7)


@GRADIENTS
@pytest.mark.parametrize("order", [1, -1])
def test_the_gradient_of_a_threshold_that_two_events_share(gradient, order):
    level = double(1.0, grad=True)
    halve = Event(lambda t, y: y[0] - level, lambda t, y: y * y.new_tensor([0.5, 1, 1]))
    stamp = Event(lambda t, y: y[0] - level, lambda t, y: y + t * y.new_tensor([0, 1, 0]))
    ys = odeflow.solve(
        rising, double([0, 0, 0]), [0, 1.75], events=[halve, stamp][::order], gradient=gradient
    ).ys
    close(ys[-1], [0.75, 2.5, 0])
    close(torch.stack([torch.autograd.grad(y, level, retain_graph=True)[0] for y in ys[-1, :2]]), [-1, 2.5])


@TYPES
@GRADIENTS
def test_the_gradient_of_an_event_on_a_stop(dtype, gradient):
    s = torch.tensor(0.7, dtype=dtype, requires_grad=True)
    end = odeflow.solve(
        lambda t, y: torch.where(t < s, 2.0, 0.0) + 0 * y,
        torch.zeros(1, dtype=dtype),
        [0, 2],
        stops=s[None],
        events=Event(lambda t, y: t - s, lambda t, y: 3 * y),
        gradient=gradient,
    ).ys[-1, 0]
    close(torch.stack([end, *torch.autograd.grad(end, s)]), [4.2, 6], 1e-5)


@TYPES
def test_rows_with_their_own_clocks_meet_their_own_doses(dtype):
    times = torch.tensor([0.3, 0.7, 1.9], dtype=dtype)
    events = [Event(lambda t, y: t[:, 0] - times, signing(digit)) for digit in (1, 2)]
    doses = Jumps(times[None], [[0.0, 100, 0]])
    ys = odeflow.solve(rising, torch.zeros(3, 3, dtype=dtype), [0, 2], events=events, jumps=doses).ys
    close(ys[-1], [2, 0o12 + 100, 0], 1e-5)


@TYPES
@pytest.mark.parametrize(
    "arguments",
    [
        {"options": {"jump_t": [1.2]}},
        {"options": {"step_t": [0.4, 1.2]}},
        {"method": "rk4", "options": {"step_size": 0.3, "perturb": True}},
    ],
)
def test_the_drop_in_finds_an_event_on_a_stop(dtype, arguments):
    y0 = torch.ones(1, dtype=dtype)
    time, _ = dropin.odeint_event(decay, y0, y0[0] * 0, event_fn=lambda t, y: t - 1.2, **arguments)
    close(time, 1.2)


@pytest.mark.parametrize("backend", ["eager", "graph"])
def test_float32_bounces_keep_their_energy(backend, monkeypatch):
    monkeypatch.setenv("ODEFLOW_GRAPH_COMPILER", "aot_eager")
    torch.manual_seed(0)
    drop, gravity = 1 + 8 * torch.rand(8), 5 + 10 * torch.rand(8)
    height, speed = (
        odeflow.solve(
            lambda t, y: torch.stack([y[:, 1], -gravity], 1),
            torch.stack([drop, 0 * drop], 1),
            [0, 60],
            events=Event(lambda t, y: y[:, 0], lambda t, y: y * torch.tensor([1, -1])),
            per_sample=True,
            backend=backend,
        )
        .ys[-1]
        .T
    )
    close((height + speed**2 / (2 * gravity)) / drop, 1, 1e-4)


@pytest.mark.parametrize("gradient", ["checkpoint", "backprop"])
@pytest.mark.parametrize("through", ["an event", "implicit stages"])
def test_a_derivative_beyond_the_exact_ones_is_an_error(gradient, through):
    x, options = double(0.5, grad=True), {"gradient": gradient, "rtol": 1e-10, "atol": 1e-12}
    if through == "an event":
        stop = Event(lambda t, y: y - x)
        value, third = odeflow.solve(decay, double(1.0), [0, 5], events=stop, **options).event_t[0], -16
    else:
        ys = odeflow.solve(
            decay, double(1.0), [0, 1], args=(x,), method="kvaerno5", step_size=0.25, **options
        ).ys
        value, third = ys[-1], -math.exp(-0.5)
    for _ in range(3):
        (value,) = torch.autograd.grad(value, x, create_graph=True)
    close(value, third, 1e-2)
    with pytest.raises(odeflow.GradientError, match="up to order 3"):
        torch.autograd.grad(value, x)
