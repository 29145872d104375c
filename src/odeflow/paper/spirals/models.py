"""The models of the spiral experiment, at the paper's sizes, and how they are trained."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.nn.latent.dynamics import PerceptronField
from odeflow.nn.latent.model import LatentODE
from odeflow.nn.latent.noise import GAIN
from odeflow.paper.spirals.data import NOISE, SCALE, WINDOW, Spirals
from odeflow.workflows.training.loop import Minibatch, Plan, cosine, train


class Field(PerceptronField):
    """The factor is about the angle through which a spiral turns in a window."""

    def forward(self, t: Tensor, z: Tensor) -> Tensor:
        return 4 * self.outer(functional.elu(self.inner(z)))


def latent_ode(features: int = 2, poisson: bool = False) -> LatentODE:
    """The noise level is given, not learned, and z(0) starts with the prior's spread."""
    model = LatentODE(features, latent=4, hidden=20, encoder_hidden=25, field=Field(4, 20), poisson=poisson)
    nn.init.constant_(model.noise.log_sigma, math.log(NOISE / SCALE) / GAIN).requires_grad_(False)
    nn.init.ones_(model.dynamics.spread)
    return model


def plan(steps: int, seed: int, label: str) -> Plan:
    """A short run needs a high rate to get anywhere, and a long one ends closer with a lower one."""
    rate = 0.03 if steps <= 1000 else 0.015
    return Plan(steps, 64, seed, learning_rate=rate, schedule=cosine(steps), clip=1.0, label=label)


def fit_paths(model: LatentODE, training: Spirals, test: Spirals, plan: Plan, device: torch.device) -> Tensor:
    """Trains the model, and returns its paths over two windows for `test`."""

    def loss(batch: Minibatch) -> Tensor:
        """The encoder reads the first window, and the ELBO scores all that was observed."""
        series = training.series(device, batch.rows)
        return model(series, series.times < 1, batch.randn(model.latent).to(device)) / len(series.times)

    train(model.to(device), loss, len(training.start), plan)
    times = torch.arange(2 * WINDOW) / WINDOW
    with torch.no_grad():
        return SCALE * model.predict(test.series(device), times.to(device), draws=8).mean.cpu()


class NextPointRNN(nn.Module):
    """The baseline: 25 recurrent units that predict the next point, with or without the time until it."""

    def __init__(self, time_gaps: bool):
        super().__init__()
        self.time_gaps = time_gaps
        self.rnn = nn.GRU(3, 25)
        self.readout = nn.Linear(25, 2)

    def forward(self, points: Tensor, gaps: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        gaps = gaps[..., None] * (WINDOW / 5 if self.time_gaps else 0)
        outputs, state = self.rnn(torch.cat([points, gaps], -1), state)
        return self.readout(outputs), state

    def fit(self, spirals: Spirals, plan: Plan, device: torch.device) -> None:
        def loss(batch: Minibatch) -> Tensor:
            series = spirals.series(device, batch.rows)
            predicted, _ = self(series.values[:-1], series.times.diff(dim=0))
            return (SCALE * (predicted - series.values[1:])).square().mean((0, 2))

        train(self.to(device), loss, len(spirals.start), replace(plan, learning_rate=0.01))

    @torch.no_grad()
    def forecast(self, series: SeriesBatch, offsets: Tensor) -> Tensor:
        """Reads one window, feeds its own predictions back, and interpolates them at `offsets`.

        It steps by the mean gap of its data. Without time gaps it knows no other step, and with them it
        follows a run of unusually short ones poorly.
        """
        gap = torch.full_like(series.times[:1], 1 / len(series.times))
        steps = ((offsets / WINDOW).to(series.times)[:, None] - series.times[-1]) / gap
        predicted, state = self(series.values, torch.cat([series.times.diff(dim=0), gap]))
        points = [series.values[-1:], predicted[-1:]]
        for _ in range(int(steps.max())):
            point, state = self(points[-1], gap, state)
            points.append(point)
        path = torch.cat(points)
        start, end = (path.take_along_dim(steps.long()[..., None] + k, dim=0) for k in (0, 1))
        return SCALE * start.lerp(end, steps.frac()[..., None]).cpu()
