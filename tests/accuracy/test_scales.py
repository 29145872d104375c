"""States that are small, and entries that are few among many."""

import math

import pytest
import torch

import odeflow
from odeflow.linalg.norms import norm
from tests.support import close, double


def transfer(t, y):
    return torch.stack([-y[0], y[0] - 0.2 * y[1]])


@pytest.mark.parametrize("unit", [1, 1e-3, 2e-9, 1e-15])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_units_of_the_state_do_not_matter(route, unit, dtype):
    ys = route(transfer, torch.tensor([unit, 0], dtype=dtype), [0, 10])
    close(ys[-1, 1] / unit / ((math.exp(-2) - math.exp(-10)) / 0.8), 1, 1e-5)


def test_a_small_state_that_starts_at_zero(route):
    ys = route(lambda t, y: 1e-12 * (3 * t).cos() - y, double([0]), [0, 10])
    close(ys[-1] * 1e12, (math.cos(30) + 3 * math.sin(30) - math.exp(-10)) / 10, 1e-4)


def test_a_small_dose(backend):
    jumps = odeflow.Jumps([1.0], double([[2e-9, 0]]))
    ys = odeflow.solve(transfer, double([0, 0]), [0, 11], jumps=jumps, backend=backend).ys
    close(ys[-1, 1] / 2e-9, (math.exp(-2) - math.exp(-10)) / 0.8, 1e-5)


def test_one_case_in_a_billion_beside_the_rest(route):
    def epidemic(t, y):
        return 0.5 * y[0] * y[1] * double([-1, 1])

    close(
        route(epidemic, double([1 - 1e-9, 1e-9]), [0, 40])[-1, 1], 1 / (1 + (1e9 - 1) * math.exp(-20)), 1e-4
    )


def test_members_and_rows_in_other_units(backend):
    def field(t, y):
        return -0.01 * y[0], y[1].flip(1) * double([3, -3])

    y0 = double([[5], [5]]), double([[0, 1e-9], [0, 1e-14]])
    ys = odeflow.solve(field, y0, [0, 10], per_sample=True, backend=backend).ys[1]
    close(ys[-1, :, 0] / y0[1][:, 1], math.sin(30), 1e-3)


def test_an_implicit_equation():
    ys = odeflow.solve_implicit(lambda t, y, ydot: ydot + y, double([1e-9]), [0, 5]).ys
    close(ys[-1] / 1e-9 / math.exp(-5), 1, 1e-3)


def test_an_atol_that_is_given_is_obeyed(backend):
    def steps(**options):
        return odeflow.solve(transfer, double([2e-9, 0]), [0, 10], backend=backend, **options).stats.accepted

    assert steps(atol=1e-7) < steps(atol=2e-16) == steps()


def test_a_start_that_is_mere_rounding_does_no_harm():
    """The source jumps where nothing can see it, and no step crosses that to one part in 1e40."""
    ys = odeflow.solve(lambda t, y: float(t.numpy() > 1) + 0 * y, double([1e-33]), [0, 2], backend="eager").ys
    close(ys[-1], 1, 1e-4)


@pytest.mark.parametrize("options", [{"backend": "eager"}, {}, {"per_sample": True}], ids=str)
def test_one_fast_entry_does_not_hide_in_a_wide_row(options):
    def error(width):
        frequencies = torch.full((width,), 0.01, dtype=torch.float64)
        frequencies[0] = 30

        def field(t, y):
            x, v = y.chunk(2, 1)
            return torch.cat([frequencies * v, -frequencies * x], 1)

        ys = odeflow.solve(field, double([[1] * width + [0] * width]), [0, 3], **options).ys
        return abs(ys[-1, 0, 0] - math.cos(90))

    assert error(5000) < 1.5e-3


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("entries", [0, 4, 10_000])
def test_no_square_of_a_gradient_overflows_or_vanishes(scale, entries):
    assert norm(torch.full((entries,), scale * 1.0)) == pytest.approx(scale * entries**0.5, rel=1e-5, abs=0)
