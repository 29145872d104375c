"""Strong and weak orders, measured against closed forms along the solver's own paths."""

import math

import numpy as np
import pytest
import torch

import odeflow
from tests.noise.support import METHODS, still, wiener


def order(sizes, errors):
    return np.polyfit(np.log(sizes), np.log(np.abs(errors)), 1)[0]


def geometric(method, calculus, size, kind="diagonal", rows=1000, rate=-0.4, spread=0.6):
    """dy = rate·y dt + spread·y dW at t = 1: the method's end, and the exact one."""
    noise = odeflow.Noise(lambda t, y: spread * y, kind, calculus, seed=0)
    y0 = torch.ones(rows, 4, dtype=torch.float64)
    ys = odeflow.solve(lambda t, y: rate * y, y0, [0, 1], noise=noise, method=method, step_size=size).ys
    w = wiener((rows, 4 if kind == "diagonal" else 1), [0, 1], size)[-1]
    return ys[-1], (rate - (calculus == "ito") * spread**2 / 2 + spread * w).exp()


@pytest.mark.parametrize("kind", ["diagonal", "scalar"])
@pytest.mark.parametrize(("method", "calculus"), METHODS)
def test_the_strong_order_on_geometric_brownian_motion(method, calculus, kind):
    sizes = [1 / 16, 1 / 32, 1 / 128]
    errors = [torch.sub(*geometric(method, calculus, size, kind)).abs().mean() for size in sizes]
    assert order(sizes, errors) == pytest.approx(0.5 if method == "euler" else 1, abs=0.1)


@pytest.mark.parametrize(("method", "calculus"), METHODS)
def test_the_strong_order_where_the_diffusion_is_curved(method, calculus):
    """y = sinh(t + W + 1/2) solves dy = √(1 + y²) (dt + ∘dW)."""

    def diffusion(t, y):
        return (1 + y**2).sqrt()

    def drift(t, y):
        return diffusion(t, y) + (calculus == "ito") * y / 2

    def error(size):
        y0 = torch.full((500, 4), math.sinh(0.5), dtype=torch.float64)
        noise = odeflow.Noise(diffusion, calculus=calculus, seed=0)
        ys = odeflow.solve(drift, y0, [0, 1], noise=noise, method=method, step_size=size).ys
        return (ys[-1].asinh() - 1.5 - wiener((500, 4), [0, 1], size)[-1]).abs().mean()

    sizes = [1 / 32, 1 / 128]
    assert order(sizes, list(map(error, sizes))) == pytest.approx(0.5 if method == "euler" else 1, abs=0.12)


@pytest.mark.parametrize(("method", "calculus"), METHODS)
def test_the_weak_order_on_geometric_brownian_motion(method, calculus):
    """The exact end on the same path has the true moments, and takes most of the sampling error with it."""
    sizes = [1 / 8, 1 / 16, 1 / 32]
    ends = [geometric(method, calculus, size, rows=10_000, rate=0.5, spread=0.5) for size in sizes]
    for power in (1, 2):
        errors = [(y**power - exact**power).mean() for y, exact in ends]
        assert order(sizes, errors) == pytest.approx(1, abs=0.2)


def relaxing(method, size, rows):
    """dy = -2y dt + (1 + t) dW from y = 1: the method's end, and an exact one on the same path.

    The exact one is ∫ k(s) dW with k = (1 + s) exp(2s - 2). The method's ΔW and H of a step give the part of
    that integral in which k is straight, and the rest is independent of them.
    """
    matrix = torch.tensor([[1.0], [1], [0]], dtype=torch.float64)

    def drift(t, y):
        return torch.stack([-2 * y[:, 0], 0 * y[:, 1], y[:, 1]], 1)

    def solved(method):
        noise = odeflow.Noise(lambda t, y: matrix + t * torch.eye(3, 1), "additive", seed=0)
        y0 = torch.eye(1, 3, dtype=torch.float64).expand(rows, 3)
        return odeflow.solve(drift, y0, t, noise=noise, method=method, step_size=size).ys

    t = np.arange(0, 1 + size, size)
    _, w, integral = solved("sra1").unbind(2)
    change = w.diff(dim=0)
    area = integral.diff(dim=0) / size - w[:-1] - change / 2
    nodes, weights = np.polynomial.legendre.leggauss(6)
    s = t[:-1, None] + size * (nodes + 1) / 2
    k = (1 + s) * np.exp(2 * s - 2)
    level, tilt = k @ weights / 2, k @ (weights * nodes) * 1.5
    rest = ((k - level[:, None] - tilt[:, None] * nodes) ** 2 @ weights).sum() * size / 2
    exact = math.exp(-2) + torch.tensor(level) @ change - 2 * torch.tensor(tilt) @ area
    return solved(method)[-1, :, 0], exact + math.sqrt(rest) * torch.randn(rows)


ADDITIVE = {"sra1": 2, "euler": 1, "milstein": 1, "euler_heun": 1, "heun": 2, "midpoint": 2}
"""With their weak orders."""


def test_the_exact_end_has_the_moments_of_the_closed_form():
    exact = relaxing("sra1", 1.0, 100_000)[1]
    assert exact.mean() == pytest.approx(math.exp(-2), abs=0.01)
    assert exact.var() == pytest.approx((25 - 5 * math.exp(-4)) / 32, rel=0.015)


@pytest.mark.parametrize("method", [*ADDITIVE, "reversible_heun"])
def test_the_strong_order_on_linear_additive_noise(method):
    """With a linear drift, SRA1 has half an order more than it promises."""
    sizes = [1 / 16, 1 / 64]
    errors = [torch.sub(*relaxing(method, size, 500)).abs().mean() for size in sizes]
    assert order(sizes, errors) == pytest.approx(2 if method == "sra1" else 1, abs=0.2)


@pytest.mark.parametrize(("method", "expected"), [*ADDITIVE.items(), ("reversible_heun", 2)])
def test_the_weak_order_on_additive_noise(method, expected):
    sizes = [1 / 8, 1 / 16]
    ends = [relaxing(method, size, 20_000) for size in sizes]
    errors = [(y**2 - exact**2).mean() for y, exact in ends]
    assert order(sizes, errors) == pytest.approx(expected, abs=0.3)


def test_sra1_has_order_one_and_a_half_on_a_curved_drift():
    """∫ W² dt, against an exact one on a path that has the same ΔW and H in every step."""

    def drift(t, y):
        return torch.stack([0 * y[:, 0], y[:, 0], y[:, 0] ** 2], 1)

    def error(size):
        noise = odeflow.Noise(lambda t, y: torch.eye(3, 1), "additive", seed=0)
        y0, t = torch.zeros(4000, 3, dtype=torch.float64), np.arange(0, 1 + size, size)
        w, integral, squares = odeflow.solve(drift, y0, t, noise=noise, step_size=size).ys.unbind(2)
        change = w.diff(dim=0)
        area = integral.diff(dim=0) / size - w[:-1] - change / 2
        return (squares[-1] - size * exact_squares(w[:-1], change, area, size).sum(0)).abs().mean()

    sizes = [1 / 4, 1 / 16, 1 / 64]
    assert order(sizes, list(map(error, sizes))) == pytest.approx(1.5, abs=0.08)


def exact_squares(start, change, area, size, terms=24):
    """The mean of W² over a step. In Legendre's polynomials, W has independent coefficients but for those of
    neighbours but one (Foster, Lyons and Oberhauser 2020): ∫₀ᶿ Pₙ(2s - 1) ds = (Pₙ₊₁ - Pₙ₋₁) / (4n + 2)."""
    degree = torch.arange(terms, dtype=torch.float64)[:, None, None]
    of_noise = torch.randn(terms, *start.shape, dtype=torch.float64) * (size * (2 * degree + 1)).sqrt()
    of_noise[0], of_noise[1] = change, -6 * area
    shares = of_noise / (4 * degree + 2)
    zero = torch.zeros_like(shares[:1])
    coefficients = torch.cat([(start + shares[0])[None], shares[:-1]]) - torch.cat([shares[1:], zero])
    return (coefficients**2 / (2 * degree + 1)).sum(0)


@pytest.mark.parametrize(("method", "calculus"), [x for x in METHODS if x[0] != "milstein"])
def test_general_noise_that_does_not_commute_has_order_one_half(method, calculus):
    """∫ W₁ dW₂, in either calculus, against its sum over a far finer grid on the same path."""

    def diffusion(t, y):
        return torch.diag_embed(torch.stack([torch.ones_like(y[:, 0]), y[:, 0]], 1))

    def error(size):
        noise = odeflow.Noise(diffusion, "general", calculus, seed=0)
        y0 = torch.zeros(300, 2, dtype=torch.float64)
        ys = odeflow.solve(still, y0, [0, 1], noise=noise, method=method, step_size=size).ys
        first, second = wiener((300, 2), np.arange(0, 1 + size / 16, size / 16), size).unbind(2)
        return (ys[-1, :, 1] - ((first[1:] + first[:-1]) / 2 * second.diff(dim=0)).sum(0)).abs().mean()

    sizes = [1 / 2, 1 / 16]
    assert order(sizes, list(map(error, sizes))) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("method", "calculus"), METHODS)
def test_a_diagonal_diffusion_that_reads_other_entries_has_the_right_mean(method, calculus):
    """dy₁ = y₂ dW₁ and dy₂ = y₁ dW₂ have no drift in either calculus, and E y² = eᵗ."""
    noise = odeflow.Noise(lambda t, y: y.flip(1), calculus=calculus, seed=0)
    y0 = torch.ones(20_000, 2)
    end = odeflow.solve(still, y0, [0, 0.5], noise=noise, method=method, step_size=0.02).ys[-1]
    assert end.mean() == pytest.approx(1, abs=0.02)
    assert end.square().mean() == pytest.approx(math.exp(0.5), rel=0.04)


@pytest.mark.parametrize("calculus", ["ito", "stratonovich"])
def test_milstein_takes_the_textbook_step_where_the_diffusion_is_linear(calculus):
    change = wiener((10, 4), np.arange(5) / 4, 0.25).diff(dim=0)
    factors = 1 - 0.4 / 4 + 0.6 * change + 0.18 * (change**2 - (calculus == "ito") / 4)
    torch.testing.assert_close(geometric("milstein", calculus, 0.25, rows=10)[0], factors.prod(0))


def test_the_default_keeps_a_root_of_y_in_its_domain():
    """The Cox-Ingersoll-Ross model, which never reaches zero. Hundreds of Euler's paths here would."""
    noise = odeflow.Noise(lambda t, y: 0.3 * y.sqrt(), seed=0)
    y0 = torch.full((5000, 4), 0.04)
    end = odeflow.solve(lambda t, y: 2 * (0.04 - y), y0, [0, 1], noise=noise, step_size=0.02).ys[-1]
    assert end.var() == pytest.approx(0.04 * 0.09 / 4 * (1 - math.exp(-4)), rel=0.08)


def test_dropout_in_the_diffusion_is_not_taken_for_its_derivative():
    noise = odeflow.Noise(lambda t, y: torch.nn.functional.dropout(torch.ones_like(y)), seed=0)
    end = odeflow.solve(still, torch.zeros(5000, 4), [0, 1], noise=noise, step_size=0.1).ys[-1]
    assert end.var() == pytest.approx(2, rel=0.04)
