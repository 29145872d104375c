"""h(t, y, y′) = 0."""

import math

import pytest
import torch
from torch.testing import assert_close

import odeflow

stiff = pytest.mark.parametrize("method", ["rodas5", "kvaerno5"])


def check(actual, exact, inputs):
    assert_close(actual, exact, rtol=1e-4, atol=1e-6)
    assert_close(
        *(torch.autograd.grad(y.square().sum(), inputs) for y in (actual, exact)), rtol=1e-3, atol=1e-5
    )


@stiff
@pytest.mark.parametrize("per_sample", [False, True])
def test_gradients_through_the_residual_and_the_initial_condition(method, per_sample):
    k, t = torch.tensor([[0.5], [2.0]], requires_grad=True), torch.tensor([0, 0.3, 1])
    solution = odeflow.solve_implicit(
        lambda t, y, ydot, k: ydot.sinh() + (k * y).sinh(), torch.ones(2, 1), t, lambda y0, k: y0**3 - k,
        args=(k,), method=method, per_sample=per_sample,
    )  # fmt: skip
    check(solution.ys, k ** (1 / 3) * (-k * t[:, None, None]).exp(), k)


@stiff
@pytest.mark.parametrize("initial", [None, "algebraic", "both"])
def test_index_one(method, initial):
    k, t = torch.tensor(2.0, requires_grad=True), torch.tensor([0, 0.2, 0.5])

    def residual(t, y, ydot):
        return torch.stack([ydot[0] + y[1], y[1] - k * y[0]])

    conditions = {None: None, "algebraic": lambda y: y[1] - k, "both": lambda y: y - torch.stack([k / k, k])}
    y0 = torch.tensor([1.0 if initial is None else 7.0, 0])
    ys = odeflow.solve_implicit(residual, y0, t, conditions[initial], method=method).ys
    check(ys, torch.stack([(-k * t).exp(), k * (-k * t).exp()], -1), k)


@stiff
@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_a_null_space_that_depends_on_a_parameter(method, weight):
    """(a + w·b)′ = -a and b = a."""
    w, t = torch.tensor(weight, requires_grad=True), torch.tensor([0, 1.0])
    ys = odeflow.solve_implicit(
        lambda t, y, v: (v[0] + w * v[1] + y[0], y[1] - y[0]),
        (torch.ones(2), torch.ones(2)),
        t,
        method=method,
    ).ys
    check(ys[1], (-t / (1 + w)).exp()[:, None].expand(2, 2), w)


def test_the_guess_chooses_the_root():
    def end(guess):
        ydot0 = torch.tensor([guess])
        return (
            odeflow.solve_implicit(lambda t, y, v: v * v - y * y, torch.ones(1), [0, 1], ydot0=ydot0)
            .ys[-1]
            .item()
        )

    assert [end(3.0), end(-0.2)] == pytest.approx([math.e, 1 / math.e], rel=1e-4)


def test_options_see_the_users_state():
    solution = odeflow.solve_implicit(
        lambda t, y, v: {"x": v["x"] + y["x"]}, {"x": torch.ones(2)}, [[0, 0], [3, 3]], dense=True,
        jumps=odeflow.Jumps([0.0], {"x": torch.tensor([[0, 1.0]])}), running_cost=lambda t, y: y["x"],
        events=odeflow.Event(lambda t, y: y["x"] - 0.5),
    )  # fmt: skip
    assert_close(solution.event_t, torch.tensor([2.0, 4.0]).log(), rtol=1e-4, atol=0)
    assert_close(solution.cost, torch.tensor([0.5, 1.5]), rtol=1e-4, atol=0)
    assert_close(solution(0.5)["x"], torch.tensor([1.0, 2.0]) * math.exp(-0.5), rtol=1e-4, atol=0)


@stiff
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_robertson_with_its_conservation_law(method, dtype):
    def residual(t, y, v):
        lost = 0.04 * y[0] - 1e4 * y[1] * y[2]
        return torch.stack([v[0] + lost, v[1] - lost + 3e7 * y[1] ** 2, y.sum() - 1])

    with torch.inference_mode():
        y0 = torch.tensor([1, 0, 0.1], dtype=dtype)
        solution = odeflow.solve_implicit(residual, y0, [0, 40], method=method, rtol=1e-4, atol=1e-6)
    assert solution.ys[-1].tolist() == pytest.approx([0.7158271, 9.185535e-6, 0.2841637], rel=2e-3)
    assert solution.stats.accepted < 100


def test_torch_func():
    def end(k):
        return odeflow.solve_implicit(lambda t, y, v: v + k * y, torch.ones(1), [0, 1], lambda y: y - k).ys[
            -1, 0
        ]

    assert torch.func.grad(end)(torch.tensor(2.0)).item() == pytest.approx(-math.exp(-2), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"initial": lambda y: y * y + 1}, "No first state"),
        ({"initial": lambda y: torch.stack([y - 1, y - 2], -1)}, "No first state"),
        ({"initial": lambda y: y[0] - 1}, "do not determine"),
        ({"method": "tsit5"}, "rodas5"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(odeflow.InputError, match=message):
        odeflow.solve_implicit(lambda t, y, v: v + y, torch.tensor([2.0, 3.0]), [0, 1], **options)


def test_higher_index_is_refused():
    with pytest.raises(odeflow.InputError, match="index is higher than 1"):
        odeflow.solve_implicit(
            lambda t, y, v: torch.stack([v[0] - y[1], y[0] - t.sin()]), torch.zeros(2), [0, 1]
        )
