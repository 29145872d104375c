"""Dense output from the kernel."""

import pytest
import torch

import odeflow
from tests.support import TIGHT, close, double


def dense(field, y0, t, **options):
    solution = odeflow.solve(field, y0, t, dense=True, **options)
    assert solution.backend == "native", solution.backend_reason
    return solution


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("end", [2.0, -2.0])
def test_it_gives_what_outputs_would_at_jumps_too(per_sample, end):
    k = torch.rand(19, 1, dtype=torch.float64).requires_grad_()
    y0 = torch.randn(19, 2, dtype=torch.float64).requires_grad_()
    deltas = double([[0.5, 1], [1, 0], [0, 2]], grad=True)
    options = {"jumps": odeflow.Jumps([0, end / 2, end], deltas), "per_sample": per_sample}
    times = end * torch.linspace(0, 1, 13, dtype=torch.float64)

    def field(t, y):
        return k * y.flip(1).sin() * t.cos()

    results = [
        dense(field, y0, [0, end], **options)(times.flip(0)).flip(0),
        odeflow.solve(field, y0, times, **options).ys,
    ]
    close(*results, 1e-13)
    for ours, theirs in zip(
        *(torch.autograd.grad(ys.cos().sum(), [k, y0, deltas]) for ys in results), strict=True
    ):
        close(ours, theirs, 1e-10)


def test_derivatives_by_time_have_gradients_too():
    k = double(0.7, grad=True)
    times = double([0.0, 0.4, 1.3, 2.0], grad=True)
    ys = dense(lambda t, y: -k * y, double([1.0]), [0, 2], **TIGHT)(times)
    (slopes,) = torch.autograd.grad(ys.sum(), times, create_graph=True)
    exact = -k * (-k * times).exp()
    close(slopes, exact, 1e-6)
    close(*(torch.autograd.grad(x.sum(), k)[0] for x in (slopes, exact)), 1e-6)


def test_a_gradient_that_needs_finer_steps_gets_them():
    """The state is at rest, so one step would do for it."""
    k = double(0.0, grad=True)
    solution = dense(lambda t, y: -3 * y + k * (5 * t).cos(), double([0.0]), [0, 4])
    time = double(3.1)
    exact = (3 * (5 * time).cos() + 5 * (5 * time).sin() - 3 * (-3 * time).exp()) / 34
    close(torch.autograd.grad(solution(time).sum(), k)[0] / exact, 1, 1e-3)


def test_it_holds_after_an_event_and_is_nan_after_a_failure():
    level = double(3.0, grad=True)
    y0 = double([[1.0], [0.1], [torch.nan]])
    options = {"events": [odeflow.Event(lambda t, y: y - level)], "per_sample": True, "on_failure": "status"}
    ys = dense(lambda t, y: y**2, y0, [0, 2], **options, **TIGHT)([0.5, 1.5])[..., 0]
    close(ys[:, :2], [[2, 1 / 9.5], [3, 1 / 8.5]], 1e-7)
    assert ys[:, 2].isnan().all()
    close(torch.autograd.grad(ys[:, :2].sum(), level)[0], 1, 1e-7)


@pytest.mark.parametrize(("longest", "tolerance"), [(1.0, 3e-6), (0.01, 1e-5)])
def test_long_steps_of_dopri8_and_many_keep_float32_s_digits(longest, tolerance):
    rotation = torch.tensor([[0.0, 1], [-1, 0]])
    options = {"method": "dopri8", "controller": odeflow.Controller(max_step=longest)}
    solution = dense(lambda t, y: y @ rotation, torch.tensor([1.0, 0]), [0, 3], **options)
    times = torch.linspace(0, 3, 997, dtype=torch.float64)
    close(solution(times)[:, 1], times.sin(), tolerance)
    with pytest.raises(odeflow.InputError, match="outside the solve"):
        solution(31.0)
