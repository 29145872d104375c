"""Gradients along the paths."""

import pytest
import torch
from torch import nn

import odeflow
from odeflow.integrate.tape import Tape
from tests.noise.support import CASES, Equation, still, wiener, with_gradients
from tests.support import close, double

STRATEGIES = ["checkpoint", odeflow.Checkpoint(states=2, memory=0), "adjoint", "backprop"]


@pytest.mark.parametrize(("method", "calculus", "kind"), CASES)
def test_every_strategy_agrees_with_finite_differences(method, calculus, kind):
    equation = Equation(kind)
    y0, deltas, values = (
        torch.randn(shape).double().requires_grad_() for shape in [(2, 3), (1, 2, 3), (3, 3)]
    )
    tensors = [y0, deltas, values, *equation.parameters()]

    def loss(gradient="checkpoint"):
        u = odeflow.Signal([0, 0.27, 0.9], values)
        options = {"jumps": odeflow.Jumps([0.45], deltas), "running_cost": lambda t, y: y.square().sum(1)}
        options |= {"noise": equation.noise(calculus), "method": method, "gradient": gradient}
        solution = odeflow.solve(
            lambda t, y: equation(t, y) + u(t), y0, [0, 0.33, 0.8], step_size=0.2, **options
        )
        return solution.ys.sin().sum() + solution.cost.sum()

    directions = [torch.randn_like(x) for x in tensors]
    ends = []
    with torch.no_grad():
        for move in (1e-6, -2e-6, 1e-6):
            for tensor, direction in zip(tensors, directions, strict=True):
                tensor += move * direction
            ends.append(loss())
    for gradient in STRATEGIES:
        found = torch.autograd.grad(loss(gradient), tensors, materialize_grads=True)
        close(sum(map(torch.sum, map(torch.mul, found, directions))), (ends[0] - ends[1]) / 2e-6, 1e-7)


def test_the_gradient_converges_to_that_of_the_exact_path():
    rate, spread = (torch.full((50, 1), x, dtype=torch.float64, requires_grad=True) for x in (0.3, 0.5))
    noise = odeflow.Noise(lambda t, y, rate, spread: spread * y, seed=0)
    options = {"args": (rate, spread), "noise": noise, "step_size": 1 / 256}
    ys = odeflow.solve(lambda t, y, rate, spread: rate * y, torch.ones(50, 1).double(), [0, 1], **options).ys
    exact = (rate - spread**2 / 2 + spread * wiener((50, 1), [0, 1], 1 / 256)[-1]).exp()
    for pair in zip(*(torch.autograd.grad(y.sum(), [rate, spread]) for y in (ys[-1], exact)), strict=True):
        close(*pair, 0.015)


def test_the_reverse_pass_holds_no_more_states_than_it_may(monkeypatch):
    tapes, start = [], Tape.__init__
    monkeypatch.setattr(Tape, "__init__", lambda tape, *given: (start(tape, *given), tapes.append(tape))[0])
    spread = double(0.5, True)
    options = {"noise": odeflow.Noise(lambda t, y: spread * y, seed=0), "step_size": 1 / 64}
    few = odeflow.solve(still, double([[1.0]]), [0, 1], gradient=odeflow.Checkpoint(5, 0), **options).ys
    assert [tape.budget for tape in tapes] == [5]
    plain = odeflow.solve(still, double([[1.0]]), [0, 1], gradient="backprop", **options).ys
    close(*(torch.autograd.grad(ys[-1], spread)[0] for ys in (few, plain)), 1e-12)


@pytest.mark.parametrize("gradient", STRATEGIES[:2])
def test_a_diffusion_with_dropout_is_repeated_as_it_was(gradient):
    net = nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Linear(8, 2)).double()

    def results(gradient):
        torch.manual_seed(1)
        options = {"noise": odeflow.Noise(lambda t, y: net(y)), "step_size": 0.1, "gradient": gradient}
        ys = odeflow.solve(lambda t, y: -y, torch.ones(3, 2).double(), [0, 0.55, 1], **options).ys
        return with_gradients([ys], net.parameters())

    for pair in zip(results(gradient), results("backprop"), strict=True):
        close(*pair, 1e-12)


def test_a_change_of_the_diffusion_before_the_backward_pass_does_not_go_unseen():
    scale, rate = torch.ones(2), torch.ones(2, requires_grad=True)
    options = {"noise": odeflow.Noise(lambda t, y: scale * y, seed=0), "step_size": 0.1}

    def gradient(change):
        scale.fill_(1)
        strategy = odeflow.Checkpoint(memory=0)
        ys = odeflow.solve(lambda t, y: -rate * y, torch.ones(3, 2), [0, 1], gradient=strategy, **options).ys
        scale.mul_(change)
        return torch.autograd.grad(ys.sum(), rate)[0]

    close(gradient(2), gradient(1))


def test_a_root_of_a_state_at_zero_has_a_finite_gradient():
    """As in the Cox-Ingersoll-Ross model, whose steps overshoot zero."""
    spread, y0 = torch.tensor(1.0, requires_grad=True), torch.zeros(64, 1, requires_grad=True)
    noise = odeflow.Noise(lambda t, y: spread * y.clamp(min=0).sqrt(), seed=0)
    ys = odeflow.solve(lambda t, y: 0.1 - y, y0, [0, 1], noise=noise, step_size=0.05).ys
    assert all(x.isfinite().all() for x in torch.autograd.grad(ys.sum(), [spread, y0]))


def test_higher_derivatives_and_torch_func():
    w = wiener((3, 1), torch.arange(5) / 4, 0.25).diff(dim=0)

    def solved(spread):
        options = {"noise": odeflow.Noise(lambda t, y: spread * y, seed=0), "method": "euler"}
        return odeflow.solve(still, torch.ones(3, 1).double(), [0, 1], step_size=0.25, **options).ys[-1].sum()

    def exact(spread):
        return (1 + spread * w).prod(0).sum()

    spread = double(0.7)
    close(*(torch.autograd.functional.hessian(f, spread) for f in (solved, exact)), 1e-12)
    close(*(torch.func.jacfwd(torch.func.grad(f))(spread) for f in (solved, exact)), 1e-12)
    close(*(torch.func.vmap(f)(double([0.1, 0.2])) for f in (solved, exact)), 1e-12)


def test_the_times_of_a_continuous_signal_have_a_gradient():
    times = double([0.1, 0.47, 0.8], True)
    u = odeflow.Signal(times, double([0.0, 1, 0]))
    noise = odeflow.Noise(lambda t, y: 0.3, calculus="stratonovich")
    end = odeflow.solve(lambda t, y: u(t), double([0.0]), [0, 1], noise=noise, step_size=0.01).ys[-1]
    close(torch.autograd.grad(end, times)[0], [-0.5, 0, 0.5], 1e-9)


def test_a_block_learns_its_diffusion():
    class Spread(nn.Linear):
        def forward(self, t, y):
            return super().forward(y)

    block = odeflow.nn.ODEBlock(still, noise=odeflow.Noise(Spread(2, 2)), step_size=0.1).double()
    block(torch.ones(4, 2).double()).square().sum().backward()
    assert [x.grad.abs().sum() > 0 for x in block.parameters()] == [True, True]
