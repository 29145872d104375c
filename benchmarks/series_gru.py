"""The recurrent baseline for benchmarks/series.py: a GRU that is told the time gaps.

It gets all that the latent ODE gets: the same transforms, covariates (under a prior) and doses, the same
training on hidden stretches, the same ensemble of folds and early stopping, and the same calibrated bands.
"""

from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from odeflow.nn.latent.model import LatentODE
from odeflow.workflows import series


class GapGRU(nn.Module):
    """Steps through a series' rows. It predicts each from the state before it, the gap and the doses."""

    latent, backend, backend_reason = 1, "none", "no ODE"
    predict = LatentODE.predict

    def __init__(self, features, covariates, encoder_hidden, **_):
        super().__init__()
        clock = 4 + 8
        self.dynamics = nn.Module()  # where training looks for the weights that its covariate prior acts on
        self.dynamics.effects = nn.Parameter(torch.zeros(covariates, 8))
        self.rnn = nn.GRU(2 * features + clock, encoder_hidden)
        self.readout = nn.Sequential(
            nn.Linear(encoder_hidden + clock, encoder_hidden),
            nn.Tanh(),
            nn.Linear(encoder_hidden, 2 * features),
        )

    def moments(self, batch, context):
        seen = batch.observed if context is None else batch.observed & context[..., None]
        clock = torch.stack([batch.times, batch.dose_so_far()], -1)
        steps = clock.diff(dim=0, prepend=torch.zeros_like(clock[:1]))
        covariates = (5 * batch.covariates @ self.dynamics.effects).expand(len(clock), -1, -1)
        clock = torch.cat([clock, (steps * torch.tensor([10.0, 1.0])).asinh(), covariates], -1)
        states, _ = self.rnn(torch.cat([torch.where(seen, batch.values, 0).clamp(-6, 6), seen, clock], -1))
        before = functional.pad(states[:-1], (0, 0, 0, 0, 1, 0))
        mean, spread = self.readout(torch.cat([before, clock], -1)).chunk(2, -1)
        return mean, functional.softplus(spread) + 0.005

    def forward(self, batch, context, noise):
        likelihood = torch.distributions.StudentT(8.0, *self.moments(batch, context), validate_args=False)
        return -(likelihood.log_prob(batch.values.nan_to_num()) * batch.observed).sum((0, 2))

    def predict_cells(self, batch, context, wanted, draws):
        return tuple(moment[wanted] for moment in self.moments(batch, context))


def fit(table, **options):
    """`odeflow.workflows.series.fit`, with the GRU in the latent ODE's place."""
    with mock.patch("odeflow.workflows.series.ensemble.LatentODE", GapGRU):
        return series.fit(table, **options)
