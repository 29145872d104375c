"""The latent ODE of the spiral experiment, and how it is trained."""

import math

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional

from odeflow.control.controller import Controller
from odeflow.nn.latent.batch import SeriesBatch
from odeflow.nn.latent.encoders import input_width
from odeflow.nn.latent.model import LatentODE
from odeflow.nn.latent.noise import GAIN
from odeflow.paper.spirals.data import NOISE, SCALE, WINDOW, Spirals
from odeflow.paper.spirals.training import UNITS, train_by_soap
from odeflow.workflows.training.loop import Minibatch

_RATE = 0.02
_KL_WEIGHT = 0.1
_CONSISTENCY = 0.3
_SHORTEST = 0.5  # The least share of a window in an excerpt.


class Field(nn.Module):
    """That of the authors' program. The factor is about the angle that a spiral turns in a window."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 20), nn.ELU(), nn.Linear(20, 20), nn.ELU(), nn.Linear(20, 4))

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return 4 * self.net(z)


class PaperODE(LatentODE):
    """The noise level is given, not learned, and z(0) starts with the prior's spread."""

    def __init__(self, features: int = 2, poisson: bool = False) -> None:
        unchecked = Controller(check_gradient=False)
        super().__init__(
            features, 4, 20, encoder_hidden=UNITS, field=Field(), poisson=poisson, controller=unchecked
        )
        # PyTorch fuses an LSTM's steps on the CPU, and not a GRU's.
        self.encoder.add_module("rnn", nn.LSTM(input_width(features), UNITS))
        nn.init.constant_(self.noise.log_sigma, math.log(NOISE / SCALE) / GAIN)
        nn.init.ones_(self.dynamics.spread)
        for unused in (*self.noise.parameters(), self.dynamics.dose, self.dynamics.effects):
            unused.requires_grad_(False)

    def decode(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Unbounded units can follow the clockwise spiral's flight outward, which tanh flattens."""
        mean = self.readout(torch.cat([z, functional.elu(self.decoder(z))], -1))[..., : self.features]
        return mean, mean.new_zeros(*mean.shape, 2)

    def forecasting_loss(self, series: SeriesBatch, batch: Minibatch) -> Tensor:
        """−ELBO for an observed time, with a lighter KL term, plus a penalty on a state that keeps a clock.

        A window says nothing of what follows it, unless the state at its end is one from which other series
        start. So an excerpt is encoded as a series of its own, and its z(0) is pulled together with the whole
        series' z at that time: the harder, the more points there are to place it.
        """
        points, count = series.times.shape
        start, inside = _excerpts(series, batch)
        both = SeriesBatch(torch.cat([series.times, series.times - start], 1), series.values.repeat(1, 2, 1))
        q = self.encode(both, torch.cat([torch.ones_like(inside), inside], 1))
        whole = Normal(q.loc[:count], q.scale[:count], validate_args=False)
        scored, row = series.with_rows_at(start[None])
        z = self._solve((whole.loc + whole.scale * batch.randn(self.latent).to(start))[None], scored)[0][0]
        residuals = (self.decode(z)[0] - scored.values.nan_to_num()) * scored.observed * (SCALE / NOISE)
        misfit = residuals.square().sum((0, 2)) / 2
        divergence = kl_divergence(whole, Normal(0.0, 1.0, validate_args=False)).sum(-1)
        reached = (z.take_along_dim(row[..., None], dim=0)[0] - self.dynamics.start) / self.dynamics.spread
        gap = _squared_mahalanobis(reached - q.loc[count:], q.loc)
        return (misfit + _KL_WEIGHT * divergence) / points + _CONSISTENCY * points * gap

    def fit(self, spirals: Spirals, steps: int, seed: int, label: str, device: torch.device) -> None:
        def loss(batch: Minibatch) -> Tensor:
            return self.forecasting_loss(spirals.series(device, batch.rows), batch)

        train_by_soap(self.to(device), loss, len(spirals.start), steps, _RATE, seed, label)

    @torch.no_grad()
    def forecast(self, series: SeriesBatch, offsets: Tensor) -> Tensor:
        """The expected points at `offsets`, `(Q,)` grid steps from each series' start."""
        return SCALE * self.predict(series, (offsets / WINDOW).to(series.times), draws=8).mean.cpu()


def _excerpts(series: SeriesBatch, batch: Minibatch) -> tuple[Tensor, Tensor]:
    """A random stretch of each series: the grid time at which it starts, and its rows, `(T, B)`."""
    first, second = batch.rand(2).to(series.times).T
    start = (first * (1 - _SHORTEST) * WINDOW).round() / WINDOW
    length = _SHORTEST + second * (1 - _SHORTEST - start)
    since = series.times - start
    return start, (since > -0.5 / WINDOW) & (since < length)


def _squared_mahalanobis(gaps: Tensor, codes: Tensor) -> Tensor:
    """In units of the codes' own spread, so that shrinking or flattening the latent space gains nothing."""
    covariance = codes.T.cov() + 1e-4 * torch.eye(codes.shape[1], device=codes.device)
    return (gaps * torch.linalg.solve(covariance, gaps.T).T).sum(-1)
