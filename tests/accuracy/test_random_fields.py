"""Random small fields from the starts that people use, against finite differences of a tight solve."""

import random

import pytest
import torch

import odeflow
import odeflow.torchdiffeq as dropin

STARTS = ["random", "zero weights", "zero state", "equal", "symmetric"]
TIGHT = {"rtol": 1e-12, "atol": 1e-18, "max_steps": 10**6, "controller": odeflow.Controller(max_step=0.01)}


def field(t, y, inner, outer, season, spring, heater, frequency):
    """Two oscillators joined by a spring, with a network, a season, and a heater that goes off."""
    x, v = y.chunk(2, -1)
    force = -x - 0.1 * v - spring * (x - x.flip(-1)) + torch.where(t < heater[0], heater[1], heater[2])
    return torch.cat([v, force], -1) + (y @ inner).tanh() @ outer + season * (frequency * t).cos() * y


def draw(seed, start):
    """y0 and the field's learned tensors; its frequency; and the output times."""
    chance = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    shapes = {"y0": (2, 4), "inner": (4, 3), "outer": (3, 4), "season": (4,), "heater": (3,)}
    x = {
        name: torch.randn(shape, generator=generator, dtype=torch.float64) / 2
        for name, shape in shapes.items()
    }
    end = chance.uniform(1, 6)
    x["heater"][0] = chance.uniform(0.1, 0.9) * end
    if start in ("zero weights", "equal"):
        x["outer"].zero_(), x["season"].zero_()
    if start == "zero state":
        x["y0"].zero_(), x["heater"][1:].zero_()
    if start == "equal":
        x["y0"].fill_(0.7), x["heater"][1:].fill_(0.3)
    if start == "symmetric":  # Nothing tells the two oscillators apart.
        for tensor in (x["y0"], x["outer"], x["season"]):
            tensor[..., 1::2] = tensor[..., ::2]
    spring, frequency = (torch.tensor(10 ** chance.uniform(-0.5, 1.5), dtype=torch.float64) for _ in range(2))
    t = [0, *sorted(chance.uniform(0, end) for _ in range(chance.choice([0, 1, 5]))), end]
    return [x["y0"], x["inner"], x["outer"], x["season"], spring, x["heater"]], frequency, t


def loss(ys):
    return (ys[1:] * torch.arange(ys[1:].numel()).cos().view(ys[1:].shape).to(ys)).sum()


@torch.no_grad()
def differences(tensors, frequency, t):
    def value(flat):
        y0, *args = (part.view(x.shape) for part, x in zip(flat.split(sizes), tensors, strict=True))
        return loss(odeflow.solve(field, y0, t, args=(*args, frequency), **TIGHT).ys)

    sizes = [x.numel() for x in tensors]
    flat = torch.cat([x.flatten() for x in tensors])
    return torch.stack(
        [(value(flat + step) - value(flat - step)) / 2e-8 for step in 1e-8 * torch.eye(len(flat)).double()]
    )


def gradient(solve, tensors, frequency, t, dtype):
    y0, *args = tensors = [x.to(dtype).clone().requires_grad_() for x in tensors]
    frequency = frequency.to(dtype)
    ys = solve(lambda t, y: field(t, y, *args, frequency), y0, torch.tensor(t, dtype=dtype))
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss(ys), tensors)]).double()


SOLVES = {
    "auto": (lambda *given: odeflow.solve(*given).ys, torch.float64, 12),
    "float32": (lambda *given: odeflow.solve(*given).ys, torch.float32, 6),
    "per sample": (lambda *given: odeflow.solve(*given, per_sample=True).ys, torch.float64, 6),
    "drop-in": (dropin.odeint, torch.float32, 6),
    "eager": (lambda *given: odeflow.solve(*given, backend="eager").ys, torch.float64, 1),
}
"""Each with its type, and how many of the seeds it takes."""


@pytest.mark.parametrize("start", STARTS)
def test_the_default_gradient_is_within_a_hundredth(start):
    for count in range(12):
        problem = draw(100 * STARTS.index(start) + count, start)
        right = differences(*problem)
        for name, (solve, dtype, seeds) in SOLVES.items():
            if count < seeds:
                assert (gradient(solve, *problem, dtype) - right).norm() < 0.01 * right.norm(), (name, count)
