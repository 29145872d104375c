"""Steps that keep their activations. The reference is the same solve with every step repeated."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import odeflow
from tests.support import TIGHT, close, double

T = double([0, 0.3, 0.35, 2])
REPEATED = odeflow.Checkpoint(states=3, memory=0)


class Field(nn.Module):
    """It notes which of its hidden activations are still alive."""

    def __init__(self, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.a = nn.Linear(3, width).double()
        self.b = nn.Linear(width, 3).double()
        self.hidden = []

    def forward(self, t, y):
        hidden = self.a(y).tanh()
        self.hidden.append(weakref.ref(hidden.untyped_storage()))
        return self.b(hidden) * (1 + t)

    def bytes_alive(self):
        return sum(storage().nbytes() for storage in self.hidden if storage() is not None)


def start(rows=4):
    return torch.linspace(-2, 2, 3 * rows, dtype=torch.float64).view(rows, 3).requires_grad_()


def gradients(solution, inputs, **options):
    found = torch.autograd.grad(solution.ys.sin().sum(), inputs, **options)
    return torch.cat([gradient.flatten() for gradient in found])


def both_ways(field, inputs, y0, gradient="checkpoint", **options):
    """The stats of the solve, once its outputs and gradients have been compared."""
    ours = odeflow.solve(field, y0, T, gradient=gradient, **options)
    reference = odeflow.solve(field, y0, T, gradient=REPEATED, **options)
    assert ours.stats.nfe == reference.stats.nfe and torch.equal(ours.ys, reference.ys)
    close(gradients(ours, inputs, retain_graph=True), gradients(reference, inputs), 1e-12)
    return ours.stats


@pytest.mark.parametrize(
    ("options", "rows", "most"),
    [
        ({}, 4, 1),
        ({}, 400, 3),
        ({"method": "bosh3", "stops": [0.5], "jumps": odeflow.Jumps([1.0], [0.5])}, 4, 1),
        ({"method": "heun", "rtol": 1e-3, "atol": 1e-3}, 4, 1),
        ({"method": "rk4", "step_size": 0.1}, 4, 5),
        ({"method": "euler", "step_size": 0.1}, 4, 2),
        ({"per_sample": True, "stops": [0.5]}, 4, 1),
    ],
)
def test_steps_that_fit_are_not_repeated(options, rows, most):
    field = Field()
    y0 = start(rows)
    assert both_ways(field, [y0, *field.parameters()], y0, **options).backward_nfe <= most


@pytest.mark.parametrize("options", [TIGHT, {"per_sample": True, **TIGHT}, {"step_size": 0.1}])
def test_the_steps_beyond_the_budget_are_repeated(options):
    field = Field()
    y0 = start()
    inputs = [y0, *field.parameters()]
    budgets = [odeflow.Checkpoint(memory=memory) for memory in (1, 400_000, 2**30)]
    none, some, every = (both_ways(field, inputs, y0, budget, **options).backward_nfe for budget in budgets)
    assert none > some > every


@pytest.mark.parametrize("steps", [50, 500])
def test_activations_stay_within_the_budget_and_go_with_the_backward_pass(steps):
    field = Field(width=1000)
    budget = 4_000_000
    options = {"method": "midpoint", "step_size": 2 / steps, "gradient": odeflow.Checkpoint(memory=budget)}
    gc.disable()
    try:
        loss = odeflow.solve(field, start(16), T, **options).ys.sum()
        assert budget / 2 < field.bytes_alive() <= budget
        loss.backward(retain_graph=True)
        assert field.bytes_alive() > budget / 2
        loss.backward()
        assert field.bytes_alive() == 0
    finally:
        gc.enable()


def test_nothing_is_kept_where_nothing_needs_a_gradient():
    field = Field().requires_grad_(False)
    solution = odeflow.solve(field, start().detach(), T)
    assert field.bytes_alive() == 0 and not solution.ys.requires_grad


def test_a_tensor_computed_from_a_parameter_counts_once_and_a_hook_fires_once():
    k = double(0.5, grad=True)
    rate = k.exp()
    offset = double(0.2, grad=True)
    calls = []
    offset.register_hook(calls.append)
    stats = both_ways(lambda t, y: k * y.cos() - rate * y + offset, [k, offset], start())
    assert stats.backward_nfe == 1 and len(calls) == 2


def test_a_hook_that_is_added_after_the_solve_fires_once():
    k = double(0.5, grad=True)
    solution = odeflow.solve(lambda t, y: -k * y, start(), T)
    calls = []
    k.register_hook(calls.append)
    gradients(solution, [k])
    assert len(calls) == 1


def test_a_constant_overwritten_behind_autograds_back_keeps_its_gradient():
    rate = double(0.5)
    y0 = start()
    expected = gradients(odeflow.solve(lambda t, y: -(rate * y), y0, T), [y0])
    solution = odeflow.solve(lambda t, y: -(rate * y), y0, T)
    rate.data.fill_(3.0)
    close(gradients(solution, [y0]), expected, 1e-12)


def test_a_constant_that_only_later_calls_read_may_not_be_overwritten():
    early = double(0.5)
    late = double(0.7)
    y0 = start()
    solution = odeflow.solve(lambda t, y: -(late if 1 < t < 1.5 else early) * y, y0, T, step_size=0.1)
    late.data.fill_(3.0)
    with pytest.raises(odeflow.GradientError, match="no longer gives"):
        gradients(solution, [y0])


def test_a_parameter_that_only_later_calls_read():
    early = double(0.5, grad=True)
    late = 2 * early
    both_ways(lambda t, y: -(late if t > 1 else early) * y, [early], start(), step_size=0.1)


def test_a_python_value_of_later_calls_is_as_it_was_or_loud():
    gain = [1.0]
    y0 = start()

    def solve():
        return odeflow.solve(lambda t, y: -(gain[0] if t > 1 else 1) * y, y0, T, step_size=0.1)

    expected = gradients(solve(), [y0])
    solution = solve()
    gain[0] = 2.0
    close(gradients(solution, [y0], retain_graph=True), expected, 1e-12)
    with pytest.raises(odeflow.GradientError, match="no longer gives"):
        gradients(solution, [y0], create_graph=True)


def test_no_finer_solve_is_made_of_a_field_that_has_changed():
    a = torch.tensor(0.0, requires_grad=True)
    gain = [1.0]

    def field(t, y):
        return (a * torch.cos(6.3 * t) - 0.2 + 0.01 * gain[0] * (t - 2).relu() ** 4 / 100) * y

    solution = odeflow.solve(field, torch.ones(1), [0, 5.25])
    solution.ys[-1].backward(retain_graph=True)
    assert solution.stats.refined > 0
    gain[0] = 3.0
    with pytest.raises(odeflow.GradientError, match="no longer gives"):
        solution.ys[-1].backward()


def test_a_rejected_trial_that_is_not_finite_spoils_no_gradient():
    k = double(1.0, grad=True)
    y0 = double([[1.0], [1e-3]], grad=True)
    options = {
        "per_sample": True,
        "controller": odeflow.Controller(first_step=0.4, max_step=0.4, check_gradient=False),
    }
    rates = double([[0.01], [25.0]])
    stats = both_ways(lambda t, y: -k * rates * y * (1 + 0.01 * y.log().tanh()), [k, y0], y0, **options)
    assert stats.rejected[1] > 0


def test_a_field_that_leaves_pytorch_can_be_solved_with_autograd_on():
    k = double(1.0, grad=True)
    seen = []

    def field(t, y):
        seen.append(y.numpy().sum())
        return -k * y

    y0 = start().detach()
    ours, reference = (odeflow.solve(field, y0, T, gradient=way) for way in ("checkpoint", REPEATED))
    assert torch.equal(ours.ys, reference.ys) and ours.stats.nfe == reference.stats.nfe


class Hoarding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.cosine = y.cos()
        return y.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return ctx.cosine * cotangent


def test_a_function_that_hides_its_activations_is_not_kept():
    y0 = start()
    stats = both_ways(lambda t, y: Hoarding.apply(y), [y0], y0)
    assert stats.backward_nfe >= 6 * stats.accepted


def test_a_solve_inside_the_field_is_not_kept():
    inner = Field()
    y0 = start()
    options = {"method": "euler", "step_size": 0.25}
    stats = both_ways(lambda t, y: -odeflow.solve(inner, y, [0, 0.1]).ys[-1], [y0], y0, **options)
    assert stats.backward_nfe >= 8


def test_a_checkpoint_around_the_solve_keeps_no_activations():
    field = Field()
    ys = checkpoint(lambda y0: odeflow.solve(field, y0, T).ys, start(), use_reentrant=False)
    assert field.bytes_alive() == 0
    ys.sum().backward()
