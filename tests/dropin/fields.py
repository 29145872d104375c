"""Small problems, and their values and gradients under either library."""

import torch
from torch import nn

F64 = torch.float64
ADAPTIVE = ["dopri8", "dopri5", "bosh3", "fehlberg2", "adaptive_heun"]
FIXED = ["euler", "midpoint", "heun2", "heun3", "rk4", "explicit_adams", "implicit_adams", "fixed_adams"]


def tensor(values, grad=False):
    return torch.tensor(values, dtype=F64, requires_grad=grad)


class Driven(nn.Module):
    """A nonlinear field that depends on time, and records when it is called."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(tensor([[-0.3, 1.1], [-0.9, -0.2]]))
        self.drive = nn.Parameter(tensor(0.7))
        self.times = []

    def forward(self, t, y):
        self.times.append(t.item())
        return torch.tanh(y @ self.weight) + self.drive * torch.sin(2 * t)


class Decay(nn.Module):
    def __init__(self, rate=1.0):
        super().__init__()
        self.rate = nn.Parameter(tensor(rate))

    def forward(self, t, y):
        return -self.rate * y


def start():
    return tensor([[1.0, -0.5], [0.2, 0.8], [-0.7, 0.1]], grad=True)


def results(odeint, times, timed=True, field=None, **arguments):
    """The outputs, then a loss's gradients by y0, the parameters and, if `timed`, the times."""
    field, y0, t = field or Driven(), start(), tensor(times, grad=timed)
    ys = odeint(field, y0, t, **arguments)
    loss = (ys * torch.arange(ys.numel()).view_as(ys).cos()).sum()
    return [ys.detach(), *torch.autograd.grad(loss, [y0, *field.parameters(), *[t] * timed])]


def distance(first, second):
    return max((a - b).abs().max().item() for a, b in zip(first, second, strict=True))
