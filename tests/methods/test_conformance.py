"""The methods that are no plain tableau, with each of the solver's features."""

import math

import pytest
import torch
from torch.testing import assert_close

import odeflow

pytestmark = pytest.mark.parametrize("method", ["dopri8", "adams", "rodas5", "kvaerno5"])
TIGHT = {"rtol": 1e-7, "atol": 1e-9}


def close(actual, expected, tolerance=1e-5):
    assert_close(
        actual, torch.as_tensor(expected).to(actual).expand_as(actual), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("gradient", [odeflow.Checkpoint(states=6, memory=0), "adjoint", "backprop"])
def test_gradients_with_a_clock_per_sample(method, gradient):
    """y′ = -k·t·y², with one column backward in time and one that stands still."""
    k = torch.tensor([[0.5], [2.0], [1.0]], requires_grad=True)
    y0 = torch.tensor([[1.0], [0.5], [2.0]], requires_grad=True)
    t = torch.tensor([[0.0, 1.0, 0.5], [0.4, 0.8, 0.5], [1.0, 0.3, 0.5]], requires_grad=True)
    ys = odeflow.solve(lambda t, y: -k * t * y * y, y0, t, method=method, gradient=gradient, **TIGHT).ys
    exact = 1 / (1 / y0 + k * (t**2 - t[0] ** 2)[..., None] / 2)
    close(ys, exact)
    for pair in zip(*(torch.autograd.grad(y.square().sum(), [k, y0, t]) for y in (ys, exact)), strict=True):
        close(*pair, 1e-4)


def test_gradient_is_that_of_the_fixed_steps(method):
    def end(y0, w):
        t = [0, 0.5, 1.2]
        return odeflow.solve(lambda t, y: (y @ w + t).tanh(), y0, t, method=method, step_size=0.3, **TIGHT).ys

    torch.manual_seed(0)
    inputs = torch.randn(2, 2, requires_grad=True), torch.randn(2, 2, requires_grad=True)
    assert torch.autograd.gradcheck(end, inputs, atol=1e-8, rtol=1e-7, fast_mode=True)


def test_second_derivative(method):
    k = torch.tensor(1.0, requires_grad=True)
    y = odeflow.solve(lambda t, y: -k * y * y, torch.ones(1), [0, 1], method=method, rtol=1e-6).ys[-1, 0]
    (first,) = torch.autograd.grad(y, k, create_graph=True)
    close(torch.autograd.grad(first, k)[0], 0.25, 1e-4)


def test_torch_func(method):
    def end(k):
        return odeflow.solve(lambda t, y: -k * t * y, torch.ones(2), [0, 1], method=method, rtol=1e-4).ys[
            -1, 0
        ]

    k = torch.tensor([1.0, 2.0])
    close(torch.func.vmap(torch.func.grad(end))(k), -(-k / 2).exp() / 2, 1e-3)
    close(torch.func.jvp(end, (k[0],), (k[1],))[1], -math.exp(-0.5), 1e-3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_float32_in_each_mode(method, mode):
    with mode():
        k, y0 = torch.tensor([1.0, 2.0], dtype=torch.float32), torch.ones(3, 2, dtype=torch.float32)
        ys = odeflow.solve(lambda t, y: -k * t * y, y0, [0, 1], method=method).ys
        plain = odeflow.solve(
            lambda t, y: -k * t * y, y0, [0, 1], method=method, gradient="backprop", step_size=0.1
        ).ys
    assert ys.dtype == torch.float32 and not ys.requires_grad and not plain.requires_grad
    close(ys[-1], (-k / 2).exp(), 1e-4)
    close(plain[-1], (-k / 2).exp(), 1e-4)


def test_jumps_that_coincide_and_a_cost(method):
    when, dose = torch.tensor([0.5, 0.5], requires_grad=True), torch.tensor([1.0, 2.0], requires_grad=True)
    solution = odeflow.solve(
        lambda t, y: -y, torch.ones(2, 1), [0, 1], method=method, jumps=odeflow.Jumps(when, dose),
        running_cost=lambda t, y: y.sum(), **TIGHT,
    )  # fmt: skip
    exact = 2 * (1 - math.exp(-1) + (dose * (1 - (when - 1).exp())).sum())
    close(solution.cost, exact)
    for pair in zip(
        *(torch.autograd.grad(cost, [when, dose]) for cost in (solution.cost, exact)), strict=True
    ):
        close(*pair)


def test_event_and_dense_output(method):
    level = torch.tensor([0.5, 0.25], requires_grad=True)
    solution = odeflow.solve(
        lambda t, y: -y, torch.ones(2, 1), [0, 2], method=method, per_sample=True, dense=True,
        events=odeflow.Event(lambda t, y: y[:, 0] - level), **TIGHT,
    )  # fmt: skip
    close(solution.event_t, -level.log())
    close(torch.autograd.grad(solution.event_t.sum(), level)[0], -1 / level, 1e-4)
    close(solution(0.3), math.exp(-0.3))


def test_the_field_is_called_only_inside_the_span(method):
    ys = odeflow.solve(
        lambda t, y: (1 - t).sqrt().expand_as(y), torch.zeros(1), [0, 1], method=method, **TIGHT
    ).ys
    close(ys[-1], 2 / 3)


def test_one_sample_diverges(method):
    k = torch.tensor(1.0, requires_grad=True)
    solution = odeflow.solve(
        lambda t, y: k * y * y, torch.tensor([[0.1], [1.0]]), [0, 1.5], method=method, per_sample=True,
        on_failure="status", rtol=1e-3, max_steps=25, gradient="checkpoint",
    )  # fmt: skip
    assert solution.status[0] == 0 and solution.status[1] != 0
    close(torch.autograd.grad(solution.ys[-1, 0, 0], k)[0], 0.015 / 0.85**2, 1e-3)


def test_sensitivity_of_a_state_at_rest(method):
    y0 = torch.zeros(1, requires_grad=True)
    y = odeflow.solve(lambda t, y: -y, y0, [0, 10], method=method, rtol=1e-6).ys[-1, 0]
    assert torch.autograd.grad(y, y0)[0].item() == pytest.approx(math.exp(-10), rel=1e-2)


def test_tree_with_a_complex_member_and_a_constant_one(method):
    y0 = {"z": torch.ones(2, dtype=torch.complex128), "c": torch.zeros(3)}
    ys = odeflow.solve(
        lambda t, y: {"z": 1j * y["z"], "c": torch.ones(3)}, y0, [0, 1], method=method, **TIGHT
    ).ys
    close(ys["z"][-1], complex(math.cos(1), math.sin(1)))
    close(ys["c"][-1], 1)


def test_a_parameter_that_the_first_slope_does_not_read(method):
    k, options = torch.tensor(2.0, requires_grad=True), {"method": method, "gradient": "backprop", **TIGHT}
    end = odeflow.solve(lambda t, y: -k * t * y if t > 0 else 0 * y, torch.ones(1), [0, 0.25], **options).ys[
        -1
    ]
    close(torch.autograd.grad(end, k)[0], -math.exp(-1 / 16) / 32)
