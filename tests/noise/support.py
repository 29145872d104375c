"""What the tests of noise share."""

import torch
from torch import nn

import odeflow

STRATONOVICH = ["heun", "milstein", "midpoint", "euler_heun", "reversible_heun"]
METHODS = [("euler", "ito"), ("milstein", "ito"), *((name, "stratonovich") for name in STRATONOVICH)]
"""Those for noise that depends on y."""

_KINDS = ["general", "diagonal", "diagonal", "scalar", "general", "scalar", "diagonal"]
CASES = [*((*pair, kind) for pair, kind in zip(METHODS, _KINDS, strict=True)), ("sra1", "ito", "additive")]
"""Every method, each with one kind of noise."""


def still(t, y, *args):
    return torch.zeros_like(y)


def wiener(shape, t, step_size, seed=0, dtype=torch.float64, **options):
    """W(t) - W(t[0]) of the processes that drive diagonal noise of that shape."""
    noise = odeflow.Noise(lambda t, y: 1.0, seed=seed)
    y0 = torch.zeros(shape, dtype=dtype)
    return odeflow.solve(still, y0, t, noise=noise, step_size=step_size, method="euler", **options).ys


class Equation(nn.Module):
    """A drift and a diffusion of each kind for three entries, which read t and mix the entries."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.drift = nn.Sequential(nn.Linear(3, 20), nn.Tanh(), nn.Linear(20, 3))
        self.spread = nn.Sequential(nn.Linear(3, 20), nn.Tanh(), nn.Linear(20, 3))
        self.matrix = nn.Parameter(torch.randn(3, 6) / 3)
        self.double()

    def forward(self, t, y):
        return self.drift(y) * t.cos()

    def diffusion(self, t, y):
        scale = (1 + t).reshape(-1, 1)
        if self.kind == "additive":
            return (scale[..., None] * self.matrix).expand(len(y), 3, 6)
        each = self.spread(y) * scale
        return each[..., None] * self.matrix if self.kind == "general" else each

    def noise(self, calculus="ito"):
        return odeflow.Noise(self.diffusion, self.kind, calculus, seed=3)


def with_gradients(outputs, tensors):
    """The outputs, and the gradients of a loss that tells their entries apart."""
    loss = sum((x * torch.linspace(1, 2, x.numel()).view_as(x).to(x)).sin().sum() for x in outputs)
    gradients = torch.autograd.grad(loss, list(tensors), allow_unused=True, materialize_grads=True)
    return [*outputs, *gradients]
