"""Fields as people write them: none was written with odeflow in mind, and each has an idiom of its own."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchcde
from torch import Tensor, nn
from torch.nn import functional


class Case(NamedTuple):
    """A problem. With `method`, it takes one fixed step from each time to the next."""

    field: nn.Module
    y0: Any
    t: Tensor
    method: str | None = None


def mlp(*sizes: int, activation: Callable[[], nn.Module] = nn.Tanh) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(fan_in, fan_out), activation()]
    return nn.Sequential(*layers[:-1])


class Counted(nn.Module):
    """An augmented ODE's field: it counts its calls, and takes t as one more input."""

    def __init__(self, size: int, hidden: int) -> None:
        super().__init__()
        self.net = mlp(size + 1, hidden, hidden, size, activation=lambda: nn.ReLU(inplace=True))
        self.nfe = 0

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        self.nfe += 1
        return self.net(torch.cat([torch.ones(x.shape[0], 1).to(x) * t, x], 1))


class Timed(nn.Linear):
    t = 0.0

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * torch.cos(self.t)


class Stashing(nn.Module):
    """It keeps a rate on itself, hands t to its layers as an attribute, and logs into a dict."""

    def __init__(self) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.zeros(4))
        self.net = nn.Sequential(Timed(4, 32), nn.Softplus(), Timed(32, 4))
        self.log = {"calls": 0}

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        self.k = self.raw.sigmoid()
        self.log["calls"] += 1
        self.log["t"] = t
        for layer in self.net:
            layer.t = t
        return self.net(y) - self.k * y


class Plain(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.net(y)


def normalised() -> Plain:
    net = mlp(4, 32, 32, 4)
    nn.utils.weight_norm(net[0])
    nn.utils.spectral_norm(net[2])
    return Plain(net)


class Gated(nn.Module):
    """A linear layer that is scaled and shifted by functions of its context."""

    def __init__(self, fan_in: int, fan_out: int, context: int = 1) -> None:
        super().__init__()
        self.layer = nn.Linear(fan_in, fan_out)
        self.gate = nn.Linear(context, fan_out)
        self.shift = nn.Linear(context, fan_out, bias=False)

    def forward(self, context: Tensor, x: Tensor) -> Tensor:
        return self.layer(x) * torch.sigmoid(self.gate(context)) + self.shift(context)


class Flow(nn.Module):
    """A CNF with Hutchinson's trace. Its first call in each solve draws the noise, and a buffer counts."""

    def __init__(self, size: int, hidden: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList([Gated(size, hidden), Gated(hidden, hidden), Gated(hidden, size)])
        self.register_buffer("evaluations", torch.tensor(0.0))
        self.noise: Tensor | None = None

    def forward(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        z = state[0]
        self.evaluations += 1
        if self.noise is None:
            self.noise = torch.randint(0, 2, z.shape).to(z) * 2 - 1
        with torch.set_grad_enabled(True):
            z.requires_grad_(True)
            dz = z
            for depth, layer in enumerate(self.layers):
                dz = layer(t.view(1, 1), dz)
                dz = functional.softplus(dz) if depth < 2 else dz
            pulled = torch.autograd.grad(dz, z, self.noise, create_graph=True)[0]
        return dz, -(pulled * self.noise).sum(1, keepdim=True)


class ExactFlow(nn.Module):
    """A CNF with the exact trace, by one backward pass for each feature."""

    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(3, 32, 32, 2)

    def forward(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            z = state[0].requires_grad_(True)
            dz = self.net(torch.cat([z, t.expand(len(z), 1)], 1))
            trace = 0.0
            for i in range(z.shape[1]):
                trace += torch.autograd.grad(dz[:, i].sum(), z, create_graph=True)[0][:, i]
        return dz, -trace


class Hamiltonian(Plain):
    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        with torch.enable_grad():
            y = y.requires_grad_(True)
            energy = self.net(y).sum() + y.square().sum() / 2
            dq, dp = torch.autograd.grad(energy, y, create_graph=True)[0].chunk(2, 1)
        return torch.cat([dp, -dq], 1)


class Forced(Plain):
    """It interpolates a measured input, which it looks up by time."""

    def __init__(self, rows: int) -> None:
        super().__init__(mlp(4, 32, 3))
        self.register_buffer("times", torch.rand(30).add(0.5).cumsum(0).sub(1.5) / 5)
        self.register_buffer("inputs", torch.randn(rows, 30, 1).cumsum(1) / 4)

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        i = torch.searchsorted(self.times, t).clamp(1, len(self.times) - 1)
        share = (t - self.times[i - 1]) / (self.times[i] - self.times[i - 1])
        return self.net(torch.cat([y, torch.lerp(self.inputs[:, i - 1], self.inputs[:, i], share)], 1))


class Controlled(nn.Module):
    """The field of a neural CDE."""

    def __init__(self, hidden: int, channels: int) -> None:
        super().__init__()
        self.net = mlp(hidden, 64, hidden * channels, activation=nn.ReLU)
        self.shape = hidden, channels

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.net(z).tanh().view(len(z), *self.shape)


def spline(rows: int, length: int, channels: int) -> torchcde.CubicSpline:
    series = torch.randn(rows, length, channels).cumsum(1) / length**0.5
    return torchcde.CubicSpline(torchcde.hermite_cubic_coefficients_with_backward_differences(series))


class Epidemic(nn.Module):
    """A single system, with a lockdown and a season in plain Python."""

    def __init__(self) -> None:
        super().__init__()
        self.beta = nn.Parameter(torch.tensor(2.0))
        self.gamma = nn.Parameter(torch.tensor(0.5))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        s, i, _ = y
        beta = self.beta if t < 2 else 0.6 * self.beta
        beta = beta * (1 + 0.2 * math.sin(t)) / (1 + 0.01 * float(t))
        return torch.stack([-beta * s * i, beta * s * i - self.gamma * i, self.gamma * i])


class Cloud(nn.Module):
    """Points `[clouds, points, 3]`, which move by their cloud's context."""

    def __init__(self, clouds: int) -> None:
        super().__init__()
        self.first = Gated(3, 32, 9)
        self.last = Gated(32, 3, 9)
        self.context = nn.Parameter(torch.randn(clouds, 8))

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        context = torch.cat([t.expand(len(x), 1), self.context], 1).unsqueeze(1)
        return self.last(context, torch.tanh(self.first(context, x)))


class Regularised(Plain):
    """The state's second member is a single number: the batch's kinetic energy."""

    def forward(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        velocity = self.net(state[0])
        return velocity, velocity.pow(2).mean()


class Graph(Plain):
    def __init__(self, nodes: int, features: int) -> None:
        super().__init__(mlp(features, features, features))
        links = (torch.rand(nodes, nodes) < 0.1).float() + torch.eye(nodes)
        self.register_buffer("adjacency", links / links.sum(1, keepdim=True))

    def forward(self, t: Tensor, h: Tensor) -> Tensor:
        return self.net(self.adjacency @ h) - h


class Flock(Plain):
    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.net(y) + y.mean(0) - y


class Burgers(nn.Module):
    """A 1-D PDE: fixed stencils on a periodic grid, and a learned correction."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("stencils", torch.tensor([[[-0.5, 0, 0.5]], [[1.0, -2, 1]]]))
        self.correction = nn.Sequential(
            nn.Conv1d(1, 8, 5, padding=2), nn.Tanh(), nn.Conv1d(8, 1, 5, padding=2)
        )

    def forward(self, t: Tensor, u: Tensor) -> Tensor:
        slope, curvature = functional.conv1d(functional.pad(u, (1, 1), "circular"), self.stencils).chunk(2, 1)
        return -u * slope + 0.5 * curvature + self.correction(u)


class Velocity(Plain):
    """The field of flow matching."""

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        return self.net(torch.cat([x, t.reshape(1, 1).expand(len(x), 1)], 1))


def times(end: float, count: int = 10) -> Tensor:
    return torch.linspace(0, end, count)


def _cde() -> Case:
    path = spline(32, 20, 3)
    return Case(
        torchcde.solver._VectorField(path, Controlled(8, 3), True, False), torch.randn(32, 8), path.interval
    )


def _reaction() -> Case:
    net = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 2, 3, padding=1))
    return Case(Plain(net), torch.randn(8, 2, 16, 16), times(2))


def _learned_grid() -> Case:
    field = Velocity(mlp(3, 64, 64, 2, activation=nn.SiLU))
    return Case(field, torch.randn(128, 2), (times(1, 21) ** 2).requires_grad_(), "midpoint")


CASES: dict[str, Callable[[], Case]] = {
    "counter": lambda: Case(Counted(5, 32), torch.randn(64, 5), times(2)),
    "attributes": lambda: Case(Stashing(), torch.randn(64, 4), times(5)),
    "weight and spectral norm": lambda: Case(normalised(), torch.randn(64, 4), times(5)),
    "CNF, Hutchinson": lambda: Case(Flow(4, 32), (torch.randn(128, 4), torch.zeros(128, 1)), times(2, 2)),
    "CNF, exact trace": lambda: Case(ExactFlow(), (torch.randn(128, 2), torch.zeros(128)), times(2, 2)),
    "Hamiltonian": lambda: Case(Hamiltonian(mlp(4, 32, 32, 1)), torch.randn(32, 4), times(5)),
    "lookup by time": lambda: Case(Forced(32), torch.randn(32, 3), times(4)),
    "torchcde": _cde,
    "if, float and math": lambda: Case(Epidemic(), torch.tensor([0.99, 0.01, 0]), times(10)),
    "samples of a batch": lambda: Case(Plain(mlp(6, 50, 6)), torch.randn(3, 50, 6), times(5, 30)),
    "point clouds": lambda: Case(Cloud(4), torch.randn(4, 128, 3), times(2, 2)),
    "0-d member": lambda: Case(Regularised(mlp(2, 32, 2)), (torch.randn(64, 2), torch.zeros(())), times(5)),
    "graph": lambda: Case(Graph(64, 16), torch.randn(64, 16), times(5)),
    "batch mean": lambda: Case(Flock(mlp(4, 32, 4)), torch.randn(64, 4), times(5)),
    "1-D convolution": lambda: Case(Burgers(), torch.randn(16, 1, 64) / 2, times(2)),
    "2-D convolution": _reaction,
    "learned grid": _learned_grid,
}
