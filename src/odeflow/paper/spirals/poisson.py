"""The times at which a wave is observed, as a Poisson process."""

from pathlib import Path

import torch
from torch import Tensor

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.paper.spirals import pictures
from odeflow.paper.spirals.data import NOISE, SCALE
from odeflow.paper.spirals.latent import PaperODE
from odeflow.paper.spirals.training import train_by_soap
from odeflow.workflows.atomic import write_bytes
from odeflow.workflows.training.loop import Minibatch, seeded

COUNT = 1000
_RATE = 0.025


def _wave(times: Tensor, phase: Tensor) -> tuple[Tensor, Tensor]:
    """A wave, and the rate at which it is observed: often when it is high, seldom when it is low."""
    value = torch.sin(2 * torch.pi * (times + phase))
    return value, 20 + 18 * value


def _observe_waves(phase: Tensor) -> tuple[Tensor, Tensor]:
    """Thins a steady Poisson process on [0, 1]. Returns times, padded to end at 1, and noisy values."""
    ceiling = 38
    times = torch.empty(3 * ceiling, len(phase)).exponential_(ceiling).cumsum(0)
    kept = (times < 1) & (ceiling * torch.rand_like(times) < _wave(times, phase)[1])
    times = torch.where(kept, times, 1).sort(0).values[: int(kept.sum(0).max()) + 1]
    values = _wave(times, phase)[0] + NOISE / SCALE * torch.randn_like(times)
    return times, torch.where(times < 1, values, torch.nan)[..., None]


def learn_rates(path: Path, steps: int, seed: int, device: torch.device) -> float:
    """Learns when waves are observed. Returns the RMSE of the rate on new waves, relative to its mean."""
    with seeded(seed):
        phase = torch.rand(COUNT + 100)
        model = PaperODE(1, poisson=True).to(device)
        times, values = (tensor.to(device) for tensor in _observe_waves(phase))

    def loss(batch: Minibatch) -> Tensor:
        return model(SeriesBatch(times[:, batch.rows], values[:, batch.rows])) / len(times)

    train_by_soap(model, loss, COUNT, steps, _RATE, seed, "Poisson rate")
    test = SeriesBatch(times[:, COUNT:], values[:, COUNT:])
    grid = torch.linspace(0, 1, 101)
    with torch.no_grad():
        learned = model.rate(test, grid.to(device))[..., 0].cpu()
    _, true = _wave(grid[:, None], phase[COUNT:])
    write_bytes(path, pictures.rates(test, grid, learned, true))
    return ((learned - true).square().mean().sqrt() / true.mean()).item()
