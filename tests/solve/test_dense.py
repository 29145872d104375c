"""Dense output."""

import math

import pytest
import torch

import odeflow
from tests.support import TIGHT, close, decay, double


@pytest.mark.parametrize("end", [2, -2])
@pytest.mark.parametrize("gradient", ["checkpoint", "adjoint", "backprop"])
def test_any_times_in_any_order_with_gradients(end, gradient):
    k, times = double(1.0, grad=True), (end * double([0.9, 0, 0.31, 1, 0.31])).requires_grad_()
    solution = odeflow.solve(
        decay, double([1.0]), [0, end], args=(k,), dense=True, gradient=gradient, rtol=1e-9, atol=1e-11
    )
    values, exact = solution(times)[:, 0], torch.exp(-k * times)
    close(values, exact)
    for ours, true in zip(*(torch.autograd.grad(x.sum(), [k, times]) for x in (values, exact)), strict=True):
        close(ours, true)
    assert solution(end / 2).shape == (1,) and solution([]).shape == (0, 1)


def test_it_agrees_with_outputs_across_jumps_events_and_clocks():
    t = double([[0, 3], [0.25, 2.5], [0.5, 1], [1.9, 0.5], [2, 0]])
    options = {
        "jumps": odeflow.Jumps(double([[0, 1], [0.5, 0], [0.5, 3]]), ({"y": double([1, 0.5, 0.25])},)),
        "events": [odeflow.Event(lambda t, y: t - 1.5, direction=1)],
        "running_cost": lambda t, y: y[0]["y"],
    }
    solution = odeflow.solve(
        lambda t, y: ({"y": -y[0]["y"]},), ({"y": double([1, 1])},), t, dense=True, **options
    )
    close(solution(t)[0]["y"], solution.ys[0]["y"], 1e-12)
    close(solution.event_t, [1.5, math.nan])


def test_a_failed_clock_is_nan_from_there_on():
    solution = odeflow.solve(
        lambda t, y: y**2, double([0.1, 1]), [0, 2], per_sample=True, on_failure="status", dense=True, **TIGHT
    )
    close(solution([0.5, 2]), [[0.1 / 0.95, 2], [0.125, math.nan]])


def test_misuse_is_named():
    with pytest.raises(odeflow.InputError, match="dense=True"):
        odeflow.solve(decay, double(1.0), [0, 1])(0.5)
    with pytest.raises(odeflow.InputError, match="outside the solve, from 0 to 1"):
        odeflow.solve(decay, double(1.0), [0, 1], dense=True)([0.5, 1.1])
