"""Whole models, each written for torchdiffeq's interface. `library` is the module that provides it."""

from collections.abc import Callable
from typing import Any

import torch
import torchcde
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.idioms import Controlled, Counted, Flow, Plain, mlp, spline, times


class LatentODE(nn.Module):
    """An ODE-RNN encodes the series, by short solves between observations. An ODE decodes three samples."""

    def __init__(self) -> None:
        super().__init__()
        self.between = Plain(mlp(20, 50, 20))
        self.cell = nn.GRUCell(2, 20)
        self.posterior = nn.Linear(20, 12)
        self.field = Plain(mlp(6, 50, 6))
        self.decoder = nn.Linear(6, 2)
        self.register_buffer("t", torch.rand(30).add(0.2).cumsum(0) / 4)
        self.register_buffer("series", torch.randn(30, 50, 2))

    def forward(self, library: Any) -> Tensor:
        h = self.series.new_zeros(50, 20)
        for i in reversed(range(len(self.t))):
            h = self.cell(self.series[i], h)
            if i:
                h = library.odeint(self.between, h, self.t[[i, i - 1]], rtol=1e-3, atol=1e-4)[-1]
        mean, log_scale = self.posterior(h).chunk(2, 1)
        z0 = mean + log_scale.exp() * torch.randn(3, 50, 6).to(mean)
        path = library.odeint(self.field, z0, self.t, rtol=1e-3, atol=1e-4)
        divergence = (mean.square() + (2 * log_scale).exp()).mean() / 2 - log_scale.mean()
        return (self.decoder(path) - self.series[:, None]).square().mean() + divergence


class ContinuousFlow(nn.Module):
    """Maximum likelihood by the adjoint, with a tolerance for each member of the state."""

    def __init__(self) -> None:
        super().__init__()
        self.field = Flow(2, 64)
        self.register_buffer("x", torch.randn(100, 2) * 2)

    def forward(self, library: Any) -> Tensor:
        self.field.noise = None
        state = self.x, self.x.new_zeros(100, 1)
        tolerances = {"rtol": 1e-5, "atol": 1e-5}
        z, change = library.odeint_adjoint(self.field, state, times(1, 2).to(self.x), **tolerances)
        return (z[-1].square().sum(1, keepdim=True) / 2 + change[-1]).mean()


class AugmentedODE(nn.Module):
    """It tells a disc from the ring around it."""

    def __init__(self) -> None:
        super().__init__()
        self.field = Counted(5, 32)
        self.readout = nn.Linear(5, 1)
        self.register_buffer("x", torch.randn(64, 2))

    def forward(self, library: Any) -> Tensor:
        self.field.nfe = 0
        start = torch.cat([self.x, self.x.new_zeros(64, 3)], 1)
        options = {"max_num_steps": 1000}
        path = library.odeint(self.field, start, times(1, 2).to(start), rtol=1e-3, atol=1e-3, options=options)
        return functional.smooth_l1_loss(self.readout(path[1])[:, 0], (self.x.norm(dim=1) - 1).sign())


class NeuralCDE(nn.Module):
    """torchcde's own `cdeint`, with its defaults: the adjoint, and its tolerances."""

    def __init__(self) -> None:
        super().__init__()
        self.path = spline(32, 20, 3)
        self.initial = nn.Linear(3, 8)
        self.field = Controlled(8, 3)
        self.readout = nn.Linear(8, 1)

    def forward(self, library: Any) -> Tensor:
        torchcde.solver.torchdiffeq = library  # As `install()` does, but for one call.
        z0 = self.initial(self.path.evaluate(self.path.interval[0]))
        z = torchcde.cdeint(self.path, self.field, z0, self.path.interval)
        labels = (self.path.evaluate(self.path.interval[1])[:, 0] > 0).to(z)
        return functional.binary_cross_entropy_with_logits(self.readout(z[:, 1])[:, 0], labels)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "latent ODE with an ODE-RNN": LatentODE,
    "CNF, by the adjoint": ContinuousFlow,
    "augmented ODE": AugmentedODE,
    "torchcde, by the adjoint": NeuralCDE,
}
