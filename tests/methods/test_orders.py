"""The measured order of each method and of its interpolant."""

import math

import numpy as np
import pytest
import torch

import odeflow


def path(t):
    return torch.stack([t.sin().exp(), 1 / (1 + t)], -1)


def field(t, y):
    """Nonlinear, coupled and dependent on time, with the solution `path`."""
    a, b = y.unbind(-1)
    return torch.stack([a * t.cos() * b * (1 + t), -b * b * a / t.sin().exp()], -1)


def slope(sizes, errors):
    return np.polyfit(np.log(sizes), np.log(errors), 1)[0]


def end_error(size, field=field, **options):
    t = torch.arange(5) / 2
    return (odeflow.solve(field, path(t[0]), t, step_size=size, **options).ys - path(t)).abs().max()


@pytest.mark.parametrize(
    ("method", "order", "size"),
    [("dopri8", 8, 0.25), ("adams", 5, 0.025), ("rodas5", 5, 0.1), ("kvaerno5", 5, 0.1)],
)
def test_order(method, order, size):
    sizes = [2 * size, size, size / 2]
    assert slope(sizes, [end_error(h, method=method) for h in sizes]) == pytest.approx(order, abs=0.5)


@pytest.mark.parametrize(
    ("method", "order", "size"), [("dopri8", 7, 0.1), ("rodas5", 4, 0.02), ("kvaerno5", 4, 0.02)]
)
def test_interpolant_order(method, order, size):
    def error(h):
        t = torch.linspace(0, h, 8)
        return (odeflow.solve(field, path(t[0]), t, method=method, step_size=h).ys - path(t)).abs().max()

    assert slope([size, size / 2], [error(size), error(size / 2)]) == pytest.approx(order + 1, abs=0.5)


def test_adams_interpolant_has_the_order_of_its_steps():
    def error(h):
        t = torch.linspace(0, 2, 301)
        return (odeflow.solve(field, path(t[0]), t, method="adams", step_size=h).ys - path(t)).abs().max()

    assert slope([0.025, 0.0125], [error(0.025), error(0.0125)]) == pytest.approx(5, abs=0.5)


def test_adams_raises_its_order_as_the_tolerance_falls():
    def run(tolerance):
        t = torch.tensor([0.0, 20.0])
        solution = odeflow.solve(
            lambda t, y: y.flip(0) * torch.tensor([1, -1]), torch.tensor([0.0, 1.0]), t,
            method="adams", rtol=tolerance, atol=tolerance,
        )  # fmt: skip
        return int(solution.stats.accepted), abs(solution.ys[-1, 0].item() - math.sin(20))

    steps, errors = zip(run(1e-7), run(1e-12), strict=True)
    assert slope(steps, errors) < -10


@pytest.mark.parametrize("method", ["rodas5", "kvaerno5"])
def test_order_when_the_field_turns_t_into_a_number(method):
    def opaque(t, y):
        return field(torch.tensor(float(t)), y)

    errors = [end_error(h, opaque, method=method) for h in (0.1, 0.05)]
    assert slope([0.1, 0.05], errors) == pytest.approx(5, abs=0.5)


@pytest.mark.parametrize("method", ["rodas5", "kvaerno5"])
def test_order_with_an_algebraic_equation(method):
    def constrained(t, y):
        a, b = y.unbind(-1)
        return torch.stack([a * t.cos() * b * (1 + t), (b * (1 + t)) ** 3 * a - t.sin().exp()], -1)

    errors = [end_error(h, constrained, method=method, mass=[[1, 0], [0, 0]]) for h in (0.1, 0.05)]
    assert slope([0.1, 0.05], errors) > 4.5


@pytest.mark.parametrize("method", ["dopri8", "adams", "rodas5", "kvaerno5"])
def test_outputs_inside_steps_are_near_the_tolerance(method):
    t = torch.linspace(0, 1, 41)
    solution = odeflow.solve(lambda t, y: -y, torch.ones(1), t, method=method, rtol=1e-10, atol=1e-10)
    assert (solution.ys[:, 0] - (-t).exp()).abs().max() < 1e-9


@pytest.mark.parametrize("method", ["rodas5", "kvaerno5"])
def test_outputs_inside_steps_on_a_stiff_slow_path(method):
    """The ends of a step of any length are exact here, so only the interpolant's error can limit it."""
    t = torch.linspace(0, 6, 61)
    solution = odeflow.solve(
        lambda t, y: -1e9 * (y - t.sin()) + t.cos(), torch.zeros(1), t, method=method, atol=1e-5
    )
    assert (solution.ys[:, 0] - t.sin()).abs().max() < 2e-4
