"""The latent SDE: a variational autoencoder for series whose course is random, not only their errors."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional

from odeflow.field.signals.signal import Signal
from odeflow.nn.latent.batch import SeriesBatch
from odeflow.nn.latent.dynamics import PerceptronField
from odeflow.nn.latent.encoders import backward_rows, input_width
from odeflow.nn.latent.noise import GAIN
from odeflow.problem.errors import InputError
from odeflow.problem.noise import Noise
from odeflow.problem.solution import Solution
from odeflow.solve import solve

_SOON = 0.1


class PositiveField(PerceptronField):
    """A diffusion that starts near 0.7, and is never zero."""

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return functional.softplus(super().forward(t, z))


class LatentSDE(nn.Module):
    """The model of Li, Wong, Chen and Duvenaud (2020), with each series at its own times.

        prior:      dz = f(t, z) dt + g(t, z) dW,                 z(0) ~ N(m, s²),
        posterior:  dz = (f(t, z) + g(t, z) ⊙ u) dt + g(t, z) dW,  x(t) = decoder(z(t)) + noise.

    The push u is a network of z and of the observations that are still to come, which an encoder reads last
    to first. It is zero after the last, so a forecast follows the prior. The two laws of the path differ by
    KL = E ∫ ½|u|² dt. Values and times should be of order 1, and no time may be negative.

    Args:
        features: The number of variables.
        latent: The size of z.
        hidden: The width of every hidden layer.
        context: How many numbers tell u of the observations to come.
        drift: Your own `f(t, z)`, where `t` is `(rows, 1)`.
        diffusion: Your own diagonal `g(t, z)`.
        options: Passed to `odeflow.solve`. The default is Euler's method, for whose steps that KL is exact,
            with a `step_size` of 0.02.

    Attributes:
        backend: The backend of the latest solve, and `backend_reason` why.
    """

    def __init__(
        self,
        features: int,
        latent: int = 4,
        hidden: int = 32,
        *,
        context: int = 8,
        drift: Callable[[Tensor, Tensor], Tensor] | None = None,
        diffusion: Callable[[Tensor, Tensor], Tensor] | None = None,
        **options: Any,
    ):
        super().__init__()
        self.features = features
        self.options: dict[str, Any] = {"method": "euler", "step_size": 0.02} | options
        self.backend = self.backend_reason = ""
        self.drift = PerceptronField(latent, hidden) if drift is None else drift
        self.diffusion = PositiveField(latent, hidden) if diffusion is None else diffusion
        self.prior_start = nn.Parameter(torch.zeros(2, latent))
        self.decoder = nn.Linear(latent, features)
        self.log_sigma = nn.Parameter(torch.full((features,), math.log(0.3) / GAIN))
        self.encoder = nn.GRU(input_width(features), hidden)
        self.posterior_start = nn.Linear(hidden, 2 * latent)
        self.context = nn.Linear(hidden, context)
        self.push = nn.Sequential(
            nn.Linear(latent + context + 1, hidden), nn.Tanh(), nn.Linear(hidden, latent)
        )

    @property
    def sigma(self) -> Tensor:
        """The standard deviation of each variable's measurement."""
        return (GAIN * self.log_sigma).exp()

    def forward(self, series: SeriesBatch, kl_weight: float = 1.0) -> Tensor:
        """Returns each series' loss, `(B,)`, from one path of its posterior. With a weight of 1 it is −ELBO:

            kl_weight · (KL(q(z(0)) ‖ p(z(0))) + ∫ ½|u|² dt) − Σᵢ log p(xᵢ | z(tᵢ)).

        Raising the weight from 0 during training helps the model to use its latent state.
        """
        start, coming = self._encode(series, 1)
        solution = self._posterior(start.rsample(), series.times, coming)
        assert solution.cost is not None
        likelihood = Normal(self.decoder(solution.ys[1:]), self.sigma, validate_args=False)
        log_p = likelihood.log_prob(series.values.nan_to_num()).where(series.observed, 0).sum((0, 2))
        return kl_weight * (kl_divergence(start, _normal(*self.prior_start)).sum(-1) + solution.cost) - log_p

    def paths(self, series: SeriesBatch, times: Tensor, draws: int = 16, seed: int | None = None) -> Tensor:
        """Draws z from the posterior, `(draws, Q, B, latent)`, at `times` `(Q,)` or `(Q, B)` in any order."""
        merged, rows = series.with_rows_at(times)
        start, coming = self._encode(merged, draws)
        z0 = start.loc + start.scale * _standard((draws, *start.loc.shape), seed).to(start.loc)
        solution = self._posterior(z0.flatten(0, 1), merged.times.repeat(1, draws), coming, seed)
        z = solution.ys[1:].unflatten(1, (draws, -1)).transpose(0, 1)
        return z.take_along_dim(rows[None, ..., None], dim=1)

    def predict(self, series: SeriesBatch, times: Tensor, draws: int = 64) -> Normal:
        """Returns the forecast of a new observation at `times`: a normal `(Q, B, V)`.

        Its mean and variance are those of a fixed set of `paths`, noise included, so the result repeats.
        """
        means = self.decoder(self.paths(series, times, draws, seed=0))
        variance = means.var(0, correction=int(draws > 1)) + self.sigma**2
        return Normal(means.mean(0), variance.sqrt(), validate_args=False)

    def sample(self, series: SeriesBatch, generator: torch.Generator | None = None) -> Tensor:
        """Draws new series `(T, B, V)` from the prior, at the times of `series`."""
        self._check(series)
        start = _normal(*self.prior_start)
        size = series.times.shape[1]
        z0 = start.loc + start.scale * torch.randn(size, len(start.loc), generator=generator).to(start.loc)
        noise = Noise(self.diffusion, seed=int(torch.randint(2**62, (), generator=generator)))
        means = self.decoder(self._solve(self.drift, z0, series.times, noise=noise).ys[1:])
        return means + self.sigma * torch.randn(means.shape, generator=generator).to(means)

    def _check(self, series: SeriesBatch) -> None:
        if series.values.shape[-1] != self.features:
            raise InputError(
                f"The series have {series.values.shape[-1]} variables, but this LatentSDE was built with "
                f"features={self.features}. Make them agree."
            )
        if any(part is not None for part in (series.covariates, series.doses, series.censored)):
            raise InputError(
                "LatentSDE takes no covariates, doses or censored values. Use LatentODE for those."
            )
        if (series.times[0] < 0).any():
            raise InputError("A time is negative, but the paths of a LatentSDE start at 0. Shift the times.")

    def _encode(self, series: SeriesBatch, draws: int) -> tuple[Normal, Signal]:
        """q(z(0)); and for so many copies of the batch, what is still to come at each time."""
        self._check(series)
        inputs, times, lengths = backward_rows(series, series.observed)
        states = functional.pad(self.encoder(inputs)[0], (0, 0, 0, 0, 1, 0))
        first = states[lengths, torch.arange(len(lengths), device=lengths.device)]
        start = _normal(*self.posterior_start(first).chunk(2, -1))
        knots, values = _until_each(self.context(states[1:]), times, lengths)
        return start, Signal(knots.repeat(1, draws), values.repeat(1, draws, 1), kind="hold")

    def _push(self, t: Tensor, z: Tensor, coming: Signal) -> Tensor:
        told = coming(t)
        context, next_time, is_any = told[:, :-2], told[:, -2:-1], told[:, -1:]
        left = (next_time - t) * is_any
        # As for a Brownian bridge, the best push grows as the time to the next observation runs out.
        return self.push(torch.cat([z, context, left], 1)) * (is_any / (left + _SOON))

    def _posterior_drift(self, t: Tensor, z: Tensor, coming: Signal) -> Tensor:
        return self.drift(t, z) + self.diffusion(t, z) * self._push(t, z, coming)

    def _posterior_diffusion(self, t: Tensor, z: Tensor, coming: Signal) -> Tensor:
        return self.diffusion(t, z)

    def _path_kl(self, t: Tensor, z: Tensor, coming: Signal) -> Tensor:
        return self._push(t, z, coming).square().sum(1) / 2

    def _posterior(self, z0: Tensor, times: Tensor, coming: Signal, seed: int | None = None) -> Solution:
        noise = Noise(self._posterior_diffusion, seed=seed)
        terms: dict[str, Any] = {"noise": noise, "running_cost": self._path_kl, "args": (coming,)}
        return self._solve(self._posterior_drift, z0, times, **terms)

    def _solve(self, drift: Callable[..., Tensor], z0: Tensor, times: Tensor, **terms: Any) -> Solution:
        solution = solve(drift, z0, functional.pad(times, (0, 0, 1, 0)), **terms, **self.options)
        self.backend = solution.backend
        self.backend_reason = solution.backend_reason
        return solution


def _normal(mean: Tensor, log_scale: Tensor) -> Normal:
    return Normal(mean, log_scale.exp(), validate_args=False)


def _standard(shape: tuple[int, ...], seed: int | None) -> Tensor:
    return torch.randn(shape, generator=None if seed is None else torch.Generator().manual_seed(seed))


def _until_each(contexts: Tensor, times: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The knots and the values of a held signal, from rows that are lined up last first.

    Until each row's time it has that row's context, its time and a 1. After the last it has zeros.
    """
    values = torch.cat([contexts, times[..., None].to(contexts), torch.ones_like(contexts[..., :1])], -1)
    values = functional.pad(values, (0, 0, 0, 0, 1, 0))
    place = torch.arange(len(values), device=lengths.device)[:, None]
    knots = functional.pad(times, (0, 0, 0, 1)).where(place < lengths, 0)
    is_kept = functional.pad(knots[1:] < knots[:-1], (0, 0, 1, 0), value=True)
    knots, order = knots.where(is_kept, torch.nan).sort(dim=0)
    return knots, values.where(is_kept[..., None], torch.nan).take_along_dim(order[..., None], dim=0)
