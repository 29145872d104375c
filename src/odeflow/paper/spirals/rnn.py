"""The paper's baseline: a recurrent network that predicts the next point."""

import torch
from torch import Tensor, nn

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.paper.spirals.data import SCALE, WINDOW, Spirals
from odeflow.paper.spirals.training import UNITS, train_by_soap
from odeflow.workflows.training.loop import Minibatch

_RATE = 0.01
State = tuple[Tensor, Tensor]


class NextPointRNN(nn.Module):
    """It reads each point with or without the time until the next."""

    def __init__(self, time_gaps: bool):
        super().__init__()
        self.time_gaps = time_gaps
        self.rnn = nn.LSTM(3, UNITS)
        self.readout = nn.Linear(UNITS, 2)

    def forward(self, points: Tensor, gaps: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        gaps = gaps[..., None] * (WINDOW / 5 if self.time_gaps else 0)
        outputs, last = self.rnn(torch.cat([points, gaps], -1), state)
        return self.readout(outputs), last

    def fit(self, spirals: Spirals, steps: int, seed: int, label: str, device: torch.device) -> None:
        def loss(batch: Minibatch) -> Tensor:
            series = spirals.series(device, batch.rows)
            predicted, _ = self(series.values[:-1], series.times.diff(dim=0))
            return (SCALE * (predicted - series.values[1:])).square().mean((0, 2))

        train_by_soap(self.to(device), loss, len(spirals.start), steps, _RATE, seed, label)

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
