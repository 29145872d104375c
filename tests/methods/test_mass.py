"""M·y′ = f, with M regular or singular."""

import math

import pytest
import torch
from torch.testing import assert_close

import odeflow

stiff = pytest.mark.parametrize("method", ["rodas5", "kvaerno5"])
HALF = [[1.0, 0], [0, 0]]


def decay(t, y, k=1.0):
    """a′ = -b and 0 = b³ - (ka)³: a decays at the rate k."""
    a, b = y.unbind(-1)
    return torch.stack([-b, b**3 - (k * a) ** 3], -1)


@pytest.mark.parametrize(
    ("method", "gradient"),
    [("tsit5", "checkpoint"), ("tsit5", "adjoint"), ("adams", "backprop"), ("rodas5", "checkpoint")],
)
@pytest.mark.parametrize(("shape", "batch"), [((2,), ()), ((3, 2), ()), ((3, 4, 2), (3,))])
def test_regular(method, gradient, shape, batch):
    torch.manual_seed(0)
    mass, y0 = (2 * torch.eye(2) + torch.rand(*batch, 2, 2)).requires_grad_(), torch.randn(shape)
    y = odeflow.solve(lambda t, y: -y, y0, [0, 1], mass=mass, method=method, gradient=gradient, rtol=1e-8).ys[
        -1
    ]
    exact = y0 @ torch.linalg.matrix_exp(-mass.inverse()).mT
    assert_close(y, exact, rtol=1e-6, atol=1e-6)
    assert_close(*(torch.autograd.grad(x.square().sum(), mass) for x in (y, exact)), rtol=1e-5, atol=1e-5)


def test_a_small_row_is_not_singular():
    scale = torch.tensor([1, 1e-20])
    ys = odeflow.solve(lambda t, y: -scale * y, torch.ones(2), [0, 1], mass=scale.diag()).ys
    assert_close(ys[-1], torch.full((2,), math.exp(-1)), rtol=1e-5, atol=0)


@stiff
@pytest.mark.parametrize("gradient", ["checkpoint", "backprop"])
@pytest.mark.parametrize("per_sample", [False, True])
def test_inconsistent_start_and_jump(method, gradient, per_sample):
    k, y0 = (
        torch.tensor([1.0, 0.5], requires_grad=True),
        torch.tensor([[1.0, 5], [2, 0.3]], requires_grad=True),
    )
    when, t = torch.tensor([0.25], requires_grad=True), torch.tensor([0, 0.1, 0.5])
    solution = odeflow.solve(
        decay, y0, t, args=(k,), mass=HALF, method=method, gradient=gradient, per_sample=per_sample,
        jumps=odeflow.Jumps(when, torch.tensor([[1.0, 0]])), running_cost=lambda t, y, k: y[:, 1], rtol=1e-6,
    )  # fmt: skip
    a = y0[:, 0] * (-k * t[:, None]).exp() + ((when - t)[:, None] * k).exp() * (t > when)[:, None]
    exact = torch.stack([a, k * a], -1)
    assert_close(solution.ys, exact, rtol=2e-5, atol=0)
    assert_close(solution.cost, y0[:, 0] + 1 - a[-1], rtol=1e-5, atol=0)
    gradients = (torch.autograd.grad(y.square().sum(), [k, y0, when]) for y in (solution.ys, exact))
    assert_close(*gradients, rtol=1e-3, atol=1e-6)


@stiff
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_singular_without_a_zero_row(method, dtype):
    mix = torch.tensor([[0.3, 0.7], [-1.1, 0.9]], dtype=dtype)
    solution = odeflow.solve(
        lambda t, y: mix @ decay(t, y), torch.tensor([1, 2], dtype=dtype), [0, 1], method=method,
        mass=mix @ torch.tensor(HALF, dtype=dtype), running_cost=lambda t, y: y.sum(),
    )  # fmt: skip
    assert_close(
        solution.ys, torch.tensor([[1.0], [math.exp(-1)]], dtype=dtype).expand(2, 2), rtol=1e-4, atol=0
    )
    assert solution.cost.item() == pytest.approx(2 - 2 / math.e, rel=1e-4)


@stiff
def test_gradient_of_a_singular_mass(method):
    def path(left, right):
        y0, mass = torch.tensor([1.0, 1.2]), left.outer(right)
        return odeflow.solve(decay, y0, [0, 0.3, 0.4], mass=mass, method=method, step_size=0.2, rtol=1e-9).ys

    for factors in ([[2, 0.3], [1, 0.2]], [[1.0, 0], [1.0, 0]]):
        inputs = [torch.tensor(factor, requires_grad=True) for factor in factors]
        assert torch.autograd.gradcheck(path, inputs, atol=1e-5, rtol=1e-5, fast_mode=True)


@stiff
def test_gradient_of_a_zero_on_the_diagonal(method):
    """ε·b′ = sin t - b lags by ε: b = sin t - ε·cos t + O(ε²)."""
    mass = torch.zeros(1, 1, requires_grad=True)
    y = odeflow.solve(lambda t, y: t.sin() - y, torch.zeros(1), [0, 1], mass=mass, method=method).ys[-1, 0]
    assert torch.autograd.grad(y, mass)[0].item() == pytest.approx(-math.cos(1), rel=1e-3)


@stiff
def test_a_mass_per_sample_some_singular(method):
    mass = torch.stack([torch.tensor(HALF), torch.eye(2)])
    ys = odeflow.solve(lambda t, y: -y, torch.ones(2, 3, 2), [0, 1], mass=mass, method=method).ys
    assert_close(ys[-1], torch.tensor([[[1.0, 0]], [[1, 1]]]).expand(2, 3, 2) / math.e, rtol=1e-4, atol=1e-9)


@stiff
def test_an_output_at_a_last_jump_is_consistent(method):
    jumps = odeflow.Jumps([1.0], torch.tensor([[1.0, 0]]))
    with torch.inference_mode():
        ys = odeflow.solve(decay, torch.ones(2), [0, 1], mass=HALF, method=method, jumps=jumps).ys
    assert_close(ys[-1], torch.full((2,), 1 + 1 / math.e), rtol=1e-4, atol=0)


@stiff
@pytest.mark.parametrize("gradient", ["checkpoint", "backprop"])
def test_a_sample_without_a_consistent_state(method, gradient):
    k = torch.tensor(1.0, requires_grad=True)

    def run(**options):
        def field(t, y):
            return torch.stack([-k * y[:, 0], y[:, 1] ** 2 - k * y[:, 0]], -1)

        y0 = torch.tensor([[1.0, 2], [-1, 2]])
        return odeflow.solve(
            field, y0, [0, 1], mass=HALF, method=method, per_sample=True, gradient=gradient, **options
        )

    with pytest.raises(odeflow.SolveError, match=r"sample 1.*algebraic equations"):
        run()
    solution = run(on_failure="status")
    assert solution.status.tolist() == [0, odeflow.Status.INCONSISTENT]
    assert torch.autograd.grad(solution.ys[-1, 0, 0], k)[0].item() == pytest.approx(-1 / math.e, rel=1e-4)


@stiff
def test_higher_index_is_refused(method):
    with pytest.raises(odeflow.InputError, match="index is higher than 1"):
        odeflow.solve(
            lambda t, y: torch.stack([y[1], y[0] - t.sin()]), torch.zeros(2), [0, 1], mass=HALF, method=method
        )


@pytest.mark.parametrize(
    ("y0", "mass", "options", "message"),
    [
        (torch.ones(2), HALF, {}, "singular.*rodas5"),
        (torch.ones(2), HALF, {"method": "adams"}, "singular.*rodas5"),
        (torch.ones(3, 2), [1, 2], {}, r"Give \(2, 2\) or \(3, 2, 2\)"),
        ((torch.ones(2),), HALF, {}, "one tensor"),
        (torch.ones(2), [[1, 0], [0, math.nan]], {}, "NaN"),
        (torch.ones(2), torch.eye(2), {"per_sample": True}, "its own clock"),
    ],
)
def test_bad_input(y0, mass, options, message):
    with pytest.raises(odeflow.InputError, match=message):
        odeflow.solve(lambda t, y: y, y0, [0, 1], mass=mass, **options)
