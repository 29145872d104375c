"""The latent state's start, its vector field, and the solve that carries it to each series' own times."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.problem.schedule import Jumps
from odeflow.solve import solve

# One weight carries a covariate's whole effect on doses, where dozens share its effect on the field.
_DOSE_GAIN = 5.0


class PerceptronField(nn.Module):
    """dz/dt = W₂ tanh(W₁z + b₁) + b₂."""

    def __init__(self, size: int, hidden: int):
        super().__init__()
        self.inner = nn.Linear(size, hidden)
        self.outer = nn.Linear(hidden, size)

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return self.outer(torch.tanh(self.inner(z)))


class RelaxingField(nn.Module):
    """dz/dt = a ⊙ W₂ tanh(W₁z + c) − d ⊙ 8 tanh(z/8), where c depends on the series' covariates.

    The rates a and d start spread from slow to `fastest`, so that absorption in minutes and elimination
    over days are both within reach of the first gradient steps. The decay is linear in the usual range of
    z, as superposed doses need, and bounded beyond it, so that a solve backward in time cannot overflow.
    """

    def __init__(self, latent: int, hidden: int, fastest: float):
        super().__init__()
        self.inner = nn.Linear(latent, hidden)
        self.outer = nn.Linear(hidden, latent)
        rates = torch.linspace(math.log(min(0.3, fastest)), math.log(fastest), latent)
        self.log_decay = nn.Parameter(rates)
        self.log_rate = nn.Parameter(rates.exp().add(2).log())
        with torch.no_grad():
            self.outer.weight.mul_(0.3)
            self.outer.bias.zero_()

    def forward(self, t: Tensor, z: Tensor, bias: Tensor) -> Tensor:
        drive = self.outer(torch.tanh(self.inner(z) + bias))
        return self.log_rate.exp() * drive - 8 * self.log_decay.exp() * torch.tanh(z / 8)


class Intensity(nn.Module):
    """λ(z) = softplus(Wz + b): how often each variable is observed. Called, it gives their sum."""

    def __init__(self, latent: int, features: int):
        super().__init__()
        self.linear = nn.Linear(latent, features)

    def each(self, z: Tensor) -> Tensor:
        return functional.softplus(5 * self.linear(z)) + 1e-6

    def forward(self, t: Tensor, z: Tensor, *args: Tensor) -> Tensor:
        return self.each(z).sum(-1)


class LatentDynamics(nn.Module):
    """Carries a code u, standard normal under the prior, to z(t): z(0) = m + s ⊙ u, and doses are jumps.

    Covariates shift m, bias the field and scale the doses; they start with no effect.
    """

    def __init__(self, field: nn.Module, latent: int, hidden: int, covariates: int, options: dict[str, Any]):
        super().__init__()
        self.field = field
        self.biased = isinstance(field, RelaxingField)
        self.options = options
        self.sizes = [latent, hidden, 1]
        self.start = nn.Parameter(torch.randn(latent) * 0.5)
        self.spread = nn.Parameter(torch.full((latent,), 0.5))
        self.dose = nn.Parameter(torch.full((latent,), 2.0))
        self.effects = nn.Parameter(torch.zeros(covariates, sum(self.sizes)))

    def forward(self, code: Tensor, series: SeriesBatch, cost: nn.Module | None = None) -> tuple[Tensor, Any]:
        """Takes codes `(S, B, D)`. Returns z, `(S, T, B, D)`, and the forward `Solution` of the S·B rows."""
        draws, size = code.shape[:2]
        known = code.new_zeros(size, 0) if series.covariates is None else series.covariates
        shift, bias, log_gain = (known @ self.effects).repeat(draws, 1).split(self.sizes, -1)
        z0 = self.start + shift + self.spread * code.flatten(0, 1)
        times = functional.pad(series.times.repeat(1, draws), (0, 0, 1, 0))
        jumps = None
        if series.dose_times is not None and series.doses is not None and len(series.doses):
            deltas = series.doses.repeat(1, draws)[..., None] * (_DOSE_GAIN * log_gain).exp() * self.dose
            jumps = Jumps(series.dose_times.repeat(1, draws), deltas)
        options: dict[str, Any] = self.options | {"args": (bias.contiguous(),) if self.biased else ()}
        solution = solve(self.field, z0, times.clamp(min=0), jumps=jumps, running_cost=cost, **options)
        z = solution.ys[1:]
        if (series.times[0] < 0).any():
            earlier = torch.cat([times[:1], times[1:].flip(0).clamp(max=0)])
            past = solve(self.field, z0, earlier, **options).ys[1:].flip(0)
            z = torch.where(times[1:, :, None] < 0, past, z)
        return z.unflatten(1, (draws, size)).transpose(0, 1), solution
