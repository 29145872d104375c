"""Stiff problems, and the structure of their Jacobians."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from torch.testing import assert_close

import odeflow
from odeflow.linalg import linearization as linear

pytestmark = pytest.mark.parametrize("method", ["rodas5", "kvaerno5"])
RATES = [0.04, 3e7, 1e4]


def robertson(t, y, k):
    (a, b, c), (k1, k2, k3) = y.unbind(-1), k.unbind(-1)
    return torch.stack([k3 * b * c - k1 * a, k1 * a - k2 * b * b - k3 * b * c, k2 * b * b], -1)


def radau(k, t):
    def field(t, y):
        lost, made = k[0] * y[0] - k[2] * y[1] * y[2], k[1] * y[1] ** 2
        return [-lost, lost - made, made]

    return solve_ivp(field, (0, t[-1]), [1, 0, 0], "LSODA", t, rtol=1e-11, atol=1e-15).y.T


@pytest.fixture
def matrices(monkeypatch):
    """The shapes of the matrices that are factorized."""
    shapes, factorized = set(), linear._factorized
    monkeypatch.setattr(linear, "_factorized", lambda matrix: shapes.add(matrix.shape) or factorized(matrix))
    return shapes


def test_robertson_and_its_gradient(method):
    k, t = torch.tensor(RATES, requires_grad=True), [0, 0.4, 4, 40]
    solution = odeflow.solve(robertson, torch.tensor([1.0, 0, 0]), t, args=(k,), method=method, atol=1e-10)
    assert_close(solution.ys.detach(), torch.tensor(radau(RATES, t)), rtol=1e-4, atol=1e-9)
    assert solution.stats.accepted < 150
    moved = [
        [radau(RATES * (1 + sign * 1e-4 * unit), t)[:, 0].sum() for unit in np.eye(3)] for sign in (1, -1)
    ]
    expected = torch.tensor(np.subtract(*moved) / 2e-4)
    assert_close(torch.autograd.grad(solution.ys[:, 0].sum(), k)[0] * k.detach(), expected, rtol=1e-3, atol=0)


def test_robertson_in_float32(method):
    k, y0 = torch.tensor([RATES], dtype=torch.float32), torch.tensor([[1, 0, 0]], dtype=torch.float32)
    ys = odeflow.solve(robertson, y0, [0, 40], args=(k,), method=method).ys
    assert_close(ys[-1, 0].double(), torch.tensor(radau(RATES, [0, 40])[-1]), rtol=1e-3, atol=0)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("cost", [None, "each", "total"])
def test_a_block_per_sample(method, per_sample, cost, matrices):
    if per_sample and cost == "total":
        pytest.skip("A clock per sample needs a cost per sample.")
    k = torch.linspace(1e3, 1e4, 50)[:, None].requires_grad_()
    costs = {None: None, "each": lambda t, y: y.sum(1), "total": lambda t, y: y.sum()}
    solution = odeflow.solve(
        lambda t, y: -k * y, torch.ones(50, 2), [0, 1], method=method, per_sample=per_sample,
        running_cost=costs[cost], rtol=1e-3, atol=1e-5,
    )  # fmt: skip
    assert solution.ys[-1].abs().max() < 1e-5
    if cost:
        assert_close(solution.cost.sum(), (2 / k).sum(), rtol=1e-4, atol=0)
        assert_close(torch.autograd.grad(solution.cost.sum(), k)[0], -2 / k.detach() ** 2, rtol=1e-3, atol=0)
    assert matrices == {(50, 2 + (cost == "each"), 2 + (cost == "each"))}


def test_coupled_rows_get_one_matrix(method, matrices):
    """The heat equation on a ring, whose columns sum to zero as those of a constant field do."""
    x = torch.arange(40) * (2 * torch.pi / 40)
    solution = odeflow.solve(
        lambda t, y: 1e3 * (y.roll(1) - 2 * y + y.roll(-1)), 1 + x.sin(), [0, 0.1], method=method
    )
    assert_close(solution.ys[-1], 1 + x.sin() * (200 * (x[1].cos() - 1)).exp(), rtol=1e-4, atol=0)
    assert matrices == {(1, 40, 40)} and solution.stats.accepted < 30


def test_gradient_of_a_coupling_that_is_zero(method):
    def end(w):
        y0 = torch.tensor([1.0, 2.0, 3.0])
        return odeflow.solve(
            lambda t, y: w @ y - y * y, y0, [0, 1], method=method, step_size=0.5, rtol=1e-9
        ).ys

    assert torch.autograd.gradcheck(
        end, torch.zeros(3, 3, requires_grad=True), atol=1e-7, rtol=1e-7, fast_mode=True
    )


def test_too_many_coupled_unknowns_are_refused(method):
    with pytest.raises(odeflow.InputError, match="couple 10000 unknowns"):
        odeflow.solve(lambda t, y: y.roll(1), torch.ones(10_000), [0, 1], method=method)


def test_a_module_that_differentiates_inside(method):
    def field(t, y):
        return -torch.autograd.grad(500 * y.square().sum(), y, create_graph=True)[0]

    solution = odeflow.solve(field, torch.ones(2, 6), [0, 1], method=method, atol=1e-4)
    assert solution.ys[-1].abs().max() < 1e-4 and solution.stats.accepted < 60


def test_a_network_under_inference_mode(method):
    torch.manual_seed(0)
    net, y0 = (
        torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 6)),
        torch.randn(4, 6),
    )
    with torch.inference_mode():
        ys = [
            odeflow.solve(lambda t, y: net(y), y0, [0, 1], method=name, rtol=1e-7).ys
            for name in (method, "tsit5")
        ]
    assert_close(*ys, rtol=1e-5, atol=1e-5)


def test_an_infinite_derivative_at_the_start(method):
    ys = odeflow.solve(lambda t, y: 1 + y.sqrt(), torch.zeros(1), [0, 2 - 2 * np.log(2)], method=method).ys
    assert ys[-1].item() == pytest.approx(1, abs=1e-4)


def test_few_rejections_on_the_way_into_a_sharp_turn(method):
    def van_der_pol(t, y):
        return torch.stack([y[:, 1], 100 * (1 - y[:, 0] ** 2) * y[:, 1] - y[:, 0]], -1)

    stats = odeflow.solve(
        van_der_pol, torch.tensor([[2.0, 0]]), [0, 100], method=method, rtol=1e-4, atol=1e-6
    ).stats
    assert stats.rejected < 0.4 * stats.accepted
