"""The explicit tableaus: measured orders, the paper's values, and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import odeflow
from odeflow.methods.registry import resolve_method
from tests.support import close, decay, double

# name: (order, order of the interpolant)
ORDERS = {
    "euler": (1, 1), "midpoint": (2, 2), "heun": (2, 2), "rk4": (4, 3),
    "bosh3": (3, 3), "dopri5": (5, 4), "tsit5": (5, 4),
}  # fmt: skip


def riccati(t, y):
    return torch.cos(t) * y**2


def exact(t):
    return 1 / (2 + math.sin(0.3) - math.sin(t))


def error_at(method, times, step_size):
    ys = odeflow.solve(riccati, double([0.5]), [0.3, *times], method=method, step_size=step_size).ys
    return abs(ys[1].item() - exact(times[0]))


@pytest.mark.parametrize("method", ORDERS)
def test_measured_and_derived_order(method):
    t = np.linspace(0.3, 6.3, 7)

    def error(step_size):
        ys = odeflow.solve(riccati, double(0.5), t, method=method, step_size=step_size).ys
        return np.abs(ys.numpy() - [exact(time) for time in t]).max()

    coarse, fine = error(1 / 32), error(1 / 64)
    assert math.log2(coarse / fine) == pytest.approx(ORDERS[method][0], abs=0.3)
    assert resolve_method(method).order == ORDERS[method][0]


@pytest.mark.parametrize("method", ORDERS)
def test_order_of_the_interpolant(method):
    coarse, fine = (error_at(method, [0.3 + 0.4 * h, 0.3 + h], h) for h in (0.04, 0.02))
    assert math.log2(coarse / fine) == pytest.approx(ORDERS[method][1] + 1, abs=0.3)


@pytest.mark.parametrize(("steps", "radius"), [(1, 1.414), (4, 1.129), (100, 1.005)])
def test_euler_spirals_out_of_a_circle(steps, radius):
    rotation = double([[0, 1], [-1, 0]])
    solution = odeflow.solve(
        lambda t, h: h @ rotation, double([1, 0]), [0, 1], method="euler", step_size=1 / steps
    )
    assert solution.ys[-1].norm().item() == pytest.approx(radius, abs=5e-4)
    assert solution.stats.nfe == solution.stats["accepted"] == steps


def predator_prey(t, y, stack=torch.stack):
    return stack([1.5 * y[0] - y[0] * y[1], y[0] * y[1] - 3 * y[1]])


@pytest.mark.parametrize(("ours", "theirs"), [("dopri5", "RK45"), ("tsit5", "RK45"), ("bosh3", "RK23")])
@pytest.mark.parametrize("end", [6, -6])
def test_as_accurate_and_as_cheap_as_scipy(ours, theirs, end):
    t, y0 = np.linspace(0, end, 23), [1.0, 1.0]
    common = {"t_eval": t, "args": (np.stack,)}
    truth = solve_ivp(predator_prey, (0, end), y0, "DOP853", rtol=1e-12, atol=1e-12, **common).y.T
    peer = solve_ivp(predator_prey, (0, end), y0, theirs, rtol=1e-6, atol=1e-8, **common)
    solution = odeflow.solve(predator_prey, double(y0), t, method=ours, rtol=1e-6, atol=1e-8)
    assert np.abs(solution.ys.numpy() - truth).max() < 2 * np.abs(peer.y.T - truth).max()
    assert solution.stats.nfe < 1.2 * peer.nfev


def test_a_users_tableau_has_its_orders_derived():
    ssp3 = odeflow.Tableau([[1], [1 / 4, 1 / 4]], [1 / 6, 1 / 6, 2 / 3], embedded=[1 / 2, 1 / 2, 0])
    assert (ssp3.order, ssp3.error_order, ssp3.c.tolist()) == (3, 2, [0, 1, 0.5])
    t = double([0, 0.123, 1])
    close(odeflow.solve(decay, double(1.0), t, method=ssp3, rtol=1e-7).ys, torch.exp(-t))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ([[1]], [0.5, 0.4], "sum to 1"),
        ([[0.5, 0], [0, 0.5]], [0.5, 0.5], "explicit"),
        ([], [0.5, 0.2, 0.3], "rows"),
    ],
)
def test_a_faulty_tableau_is_refused(a, b, message):
    with pytest.raises(odeflow.InputError, match=message):
        odeflow.Tableau(a, b)


def test_pi_control_rejects_fewer_steps_at_the_edge_of_stability():
    def rejections(controller):
        solution = odeflow.solve(
            lambda t, y: -300 * (y - t.cos()),
            double([0.0]),
            [0, 3],
            method="dopri5",
            rtol=1e-3,
            controller=controller,
        )
        close(solution.ys[-1], math.cos(3) + math.sin(3) / 300, 3e-3)
        return solution.stats.rejected.item()

    assert rejections(odeflow.Controller(proportional=0.4, integral=0.3)) < rejections(None) / 3


def test_the_controller_bounds_the_steps():
    seen = []
    controller = odeflow.Controller(first_step=0.01, max_step=0.1)
    solution = odeflow.solve(
        lambda t, y: seen.append(t.item()) or -y, double([1.0]), [0, 1], controller=controller
    )
    assert seen[6] == pytest.approx(0.01)
    assert solution.stats.accepted == 11
