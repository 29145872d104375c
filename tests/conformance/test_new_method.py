"""A method that odeflow does not have, added in this file alone, on every backend with every gradient."""

import math

import pytest
import torch

import odeflow
from tests.support import HAS_FLOAT64, close, double

# Cash and Karp 1990.
CASH_KARP = odeflow.Tableau(
    [
        [1 / 5],
        [3 / 40, 9 / 40],
        [3 / 10, -9 / 10, 6 / 5],
        [-11 / 54, 5 / 2, -70 / 27, 35 / 27],
        [1631 / 55296, 175 / 512, 575 / 13824, 44275 / 110592, 253 / 4096],
    ],
    [37 / 378, 0, 250 / 621, 125 / 594, 0, 512 / 1771],
    embedded=[2825 / 27648, 0, 18575 / 48384, 13525 / 55296, 277 / 14336, 1 / 4],
    name="cash_karp",
)


def logistic(t, y, rate):
    return rate * y * (1 - y)


def exact(t, y0, rate):
    return 1 / (1 + (1 / y0 - 1) * torch.exp(-rate * t[:, None, None]))


def test_values_and_gradients(solve, backend):
    y0, rate, t = double([[0.1], [0.7]], grad=True), double(1.5, grad=True), double([0, 0.8, 2])
    solution = solve(logistic, y0, t, args=(rate,), method=CASH_KARP)
    assert solution.backend == backend
    close(solution.ys, exact(t, y0, rate), 1e-5)
    ours, true = (torch.autograd.grad(ys.sum(), [y0, rate]) for ys in (solution.ys, exact(t, y0, rate)))
    for pair in zip(ours, true, strict=True):
        close(*pair, 1e-4)


@pytest.mark.skipif(not HAS_FLOAT64, reason="float32 rounds the errors away")
def test_it_is_this_method_that_runs(backend):
    y0, rate, t = double([[0.1], [0.7]], grad=True), double(1.5, grad=True), double([0, 2])
    errors = []
    for steps in (40, 80):
        options = {"args": (rate,), "method": CASH_KARP, "step_size": 2 / steps, "backend": backend}
        solution = odeflow.solve(logistic, y0, t, **options)
        assert solution.stats.nfe == 6 * steps  # The built-in methods of its order take one more.
        errors.append((solution.ys - exact(t, y0, rate)).abs().max().item())
    assert math.log2(errors[0] / errors[1]) == pytest.approx(5, abs=0.3)
