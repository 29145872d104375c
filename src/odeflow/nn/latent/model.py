"""The latent ODE: a variational autoencoder for series observed at irregular times."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal, StudentT
from torch.nn import functional

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.nn.latent.censoring import log_cdf, stand_ins
from odeflow.nn.latent.dynamics import Intensity, LatentDynamics, RelaxingField
from odeflow.nn.latent.encoders import ODERNNEncoder, RNNEncoder
from odeflow.nn.latent.noise import ObservationNoise
from odeflow.problem.errors import InputError


class LatentODE(nn.Module):
    """The generative model of Chen et al. (2018, section 5), with each series at its own times.

        u ~ N(0, I),   z(0) = m + s ⊙ u,   dz/dt = f(z),   x(t) = decoder(z(t)) + noise.

    An encoder reads the observations last to first and gives q(u | x). Values and times should be of
    order 1. Times before 0 are reached by solving backward.

    Args:
        features: The number of variables.
        latent: The size of z.
        hidden: The width of the field's and the decoder's hidden layer.
        encoder: `"rnn"`, the paper's, or `"ode-rnn"`.
        encoder_hidden: The size of the encoder's state.
        covariates: The number of static covariates.
        poisson: Also model when each variable is observed, as a Poisson process of rate λ(z(t)).
        correlated: Let the noise be correlated in time, so that a forecast starts from where the series was
            last seen. The paper's noise is white.
        tails: Degrees of freedom of a Student t likelihood, which outliers pull less. `None` is Gaussian.
        fastest: Roughly the fastest rate of change to expect, per unit of time.
        field: Your own `field(t, z)`. Covariates then act only on z(0) and on doses.
        options: Passed to `odeflow.solve`.

    Attributes:
        backend: The backend of the latest solve, and `backend_reason` why.
    """

    def __init__(
        self,
        features: int,
        latent: int = 8,
        hidden: int = 32,
        *,
        encoder: str = "rnn",
        encoder_hidden: int = 32,
        covariates: int = 0,
        poisson: bool = False,
        correlated: bool = False,
        tails: float | None = None,
        fastest: float = 4.0,
        field: nn.Module | None = None,
        **options: Any,
    ):
        super().__init__()
        if encoder not in ("rnn", "ode-rnn"):
            raise InputError(f"There is no encoder {encoder!r}. Use 'rnn' or 'ode-rnn'.")
        options = {"backend": "auto", "rtol": 1e-3, "atol": 1e-4} | options
        self.features = features
        self.latent = latent
        self.covariates = covariates
        self.correlated = correlated
        self.tails = tails
        self.backend = self.backend_reason = ""
        self.encoder = (
            RNNEncoder(features, encoder_hidden)
            if encoder == "rnn"
            else ODERNNEncoder(features, encoder_hidden, options)
        )
        self.posterior = nn.Linear(encoder_hidden, 2 * latent)
        field = RelaxingField(latent, hidden, fastest) if field is None else field
        self.dynamics = LatentDynamics(field, latent, hidden, covariates, options)
        self.decoder = nn.Linear(latent, hidden)
        self.readout = nn.Linear(latent + hidden, 3 * features)
        self.noise = ObservationNoise(features)
        self.intensity = Intensity(latent, features) if poisson else None

    def encode(self, series: SeriesBatch, context: Tensor | None = None) -> Normal:
        """Returns q(u | x), `(B, latent)`, from the rows where `context` `(T, B)` holds; by default all."""
        given = (series.values.shape[-1], 0 if series.covariates is None else series.covariates.shape[-1])
        if given != (self.features, self.covariates):
            raise InputError(
                f"The series have {given[0]} variables and {given[1]} covariates, but this LatentODE was "
                f"built with features={self.features} and covariates={self.covariates}. Make them agree."
            )
        summary = self.encoder(series, _seen(series, context) & series.exact)
        mean, spread = self.posterior(summary).chunk(2, -1)
        return Normal(mean, torch.sigmoid(3 * spread) + 1e-4, validate_args=False)

    def decode(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the variables' expected values at z, and the two sizes of each one's correlated noise."""
        outputs = self.readout(torch.cat([z, torch.tanh(self.decoder(z))], -1))
        mean = outputs[..., : self.features]
        size = outputs[..., self.features :].unflatten(-1, (-1, 2)) - 1
        return mean, functional.softplus(size) if self.correlated else torch.zeros_like(size)

    def forward(
        self, series: SeriesBatch, context: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """Returns each series' loss, `(B,)`. With no `context` and white noise it is −ELBO:

            KL(q(u | x) ‖ N(0, I)) − E_q [ Σᵢ log p(xᵢ | z(tᵢ)) + Σᵢ log λ(z(tᵢ)) − ∫ λ(z(t)) dt ],

        the terms in λ only if `poisson`, with the integral from 0 to the series' last time. For a censored
        value, p is the probability of lying beyond its limit.

        Args:
            series: The data.
            context: `(T, B)`, the rows that the model may read. All rows are scored, so hiding the later
                ones trains it to forecast.
            noise: The standard normal draw behind u, `(B, latent)`.
        """
        q = self.encode(series, context)
        code = q.loc + q.scale * (torch.randn_like(q.loc) if noise is None else noise)
        z, cost = self._solve(code[None], series, self.intensity)
        seen = _seen(series, context)
        mean, size = self.decode(z)
        residuals = series.values.nan_to_num() - mean
        loss = ((q.loc**2 + q.scale**2 - 1) / 2 - q.scale.log()).sum(-1)
        variance = self.noise.variance(size[0])[seen]
        loss = self._add_surprise(loss, series, seen, residuals[0][seen], variance)
        hidden = series.observed & ~seen
        shift, variance = self._condition(series, residuals, size[0], seen, hidden)
        loss = self._add_surprise(loss, series, hidden, residuals[0][hidden] - shift[0], variance)
        if self.intensity is not None:
            counted = series.observed & (series.times >= 0)[..., None]
            loss = loss + cost - (self.intensity.each(z[0]).log() * counted).sum((0, 2))
        return loss

    def predict(self, series: SeriesBatch, times: Tensor, draws: int = 16) -> Normal:
        """Returns the forecast of a new observation at `times` `(Q, B)`: a normal `(Q, B, V)`.

        The times may lie before, among or after the series' own. The mean and variance are those of a
        mixture over a fixed set of `draws` codes, noise included, so the result repeats exactly.
        """
        merged, rows = series.with_rows_at(times)
        columns = torch.arange(rows.shape[1], device=rows.device)
        wanted = torch.zeros_like(merged.values, dtype=torch.bool)
        wanted[rows, columns] = True
        mean, deviation = (
            torch.zeros_like(merged.values).masked_scatter(wanted, moment)[rows, columns]
            for moment in self.predict_cells(merged, None, wanted, draws)
        )
        return Normal(mean, deviation, validate_args=False)

    def predict_cells(
        self, series: SeriesBatch, context: Tensor | None, wanted: Tensor, draws: int = 16
    ) -> tuple[Tensor, Tensor]:
        """Returns the mean and standard deviation of the cells `series.values[wanted]`, given the context."""
        q = self.encode(series, context)
        z, _ = self._solve(q.loc + q.scale * _fixed_draws(draws, self.latent).to(q.loc)[:, None], series)
        mean, size = self.decode(z)
        residuals = series.values.nan_to_num() - mean
        shift, variance = self._condition(series, residuals, size.mean(0), _seen(series, context), wanted)
        mean = mean[:, wanted] + shift
        return mean.mean(0), (variance + (mean - mean.mean(0)).square().mean(0)).sqrt()

    def path(self, series: SeriesBatch, times: Tensor) -> Tensor:
        """Returns z at `times`, `(Q, B, latent)`, from the mean of q."""
        merged, rows = series.with_rows_at(times)
        z, _ = self._solve(self.encode(series).loc[None], merged)
        return z[0].take_along_dim(rows[..., None], dim=0)

    def rate(self, series: SeriesBatch, times: Tensor) -> Tensor:
        """Returns λ along `path`, `(Q, B, V)`: observations per unit of time."""
        if self.intensity is None:
            raise InputError("This LatentODE does not model observation times. Build it with poisson=True.")
        return self.intensity.each(self.path(series, times))

    def sample(self, series: SeriesBatch, generator: torch.Generator | None = None) -> Tensor:
        """Draws new series `(T, B, V)` from the prior, at the times, covariates and doses of `series`."""
        code = torch.randn(1, series.times.shape[1], self.latent, generator=generator).to(series.values)
        mean, size = self.decode(self._solve(code, series)[0][0])
        return mean + self.noise.sample(series.times, size, generator)

    def _solve(self, code: Tensor, series: SeriesBatch, cost: nn.Module | None = None) -> tuple[Tensor, Any]:
        z, solution = self.dynamics(code, series, cost)
        self.backend = solution.backend
        self.backend_reason = solution.backend_reason
        return z, solution.cost

    def _condition(
        self, series: SeriesBatch, residuals: Tensor, size: Tensor, seen: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        informative = seen if self.correlated else torch.zeros_like(seen)
        limited = informative & ~series.exact
        if series.censored is None or not limited.any():
            return self.noise.condition(series.times, residuals, size, informative, wanted)
        with torch.no_grad():
            belief = self.noise.condition(series.times, residuals, size, informative & ~limited, limited)
            measured, noise = stand_ins(*belief, residuals[:, limited], series.censored[limited])
            offset = torch.zeros_like(residuals).masked_scatter(limited, measured - residuals[:, limited])
            doubt = torch.zeros_like(residuals[0]).masked_scatter(limited, noise)
        return self.noise.condition(series.times, residuals + offset, size, informative, wanted, doubt)

    def _add_surprise(
        self, loss: Tensor, series: SeriesBatch, cells: Tensor, residual: Tensor, variance: Tensor
    ) -> Tensor:
        """Adds −log p of the residuals of `cells` to the loss of each one's series."""
        scale = variance.sqrt()
        if self.tails is None:
            log_p = Normal(0.0, scale, validate_args=False).log_prob(residual)
        else:
            log_p = StudentT(self.tails, 0.0, scale, validate_args=False).log_prob(residual)
        if series.censored is not None:
            side = series.censored[cells]
            limited = side != 0
            log_p = log_p.masked_scatter(limited, log_cdf((-side * residual / scale)[limited], self.tails))
        return loss.index_add(0, cells.nonzero()[:, 1], -log_p)


def _seen(series: SeriesBatch, context: Tensor | None) -> Tensor:
    if context is None:
        return series.observed
    if context.shape != series.times.shape or context.dtype != torch.bool:
        raise InputError(f"context must be a boolean mask of shape {tuple(series.times.shape)}, like times.")
    return series.observed & context[..., None]


def _fixed_draws(draws: int, latent: int) -> Tensor:
    """Points with mean 0 and, from 2·latent of them on, identity covariance: exact for a linear model."""
    if draws < 2:
        return torch.zeros(1, latent)
    half = draws // 2
    angles = torch.outer(torch.arange(half) + 0.5, torch.arange(latent) % half + 0.5) * torch.pi / half
    points = 2**0.5 * angles.cos()  # columns of the DCT-IV, which are orthogonal
    return torch.cat([points, -points])
