"""Latent ODEs trained side by side, each without one fold of the subjects. Forecasts average them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from odeflow.nn.latent.model import LatentODE
from odeflow.workflows.series.dataset import Dataset, Ragged
from odeflow.workflows.series.holdout import Split
from odeflow.workflows.series.members import NORMAL_WIDTH, Cells, Run
from odeflow.workflows.series.scaling import Transform
from odeflow.workflows.training.loop import Minibatch, Plan

_COVARIATE_PRECISION = 15.0
_BATCH_CELLS = 4_000_000
_MOST_VISITS = 500  # of one subject in training
_TIMES_AT_ONCE = 2000  # for one subject
_COVARIANCE_CELLS = 2_000_000


class LatentODEs(nn.Module):
    """
    Attributes:
        settings: The arguments of each `LatentODE`.
    """

    kind = "latent"

    def __init__(self, count: int, settings: dict[str, Any]):
        super().__init__()
        self.settings = settings
        self.members = [LatentODE(**settings) for _ in range(count)]
        self.networks = nn.ModuleList(self.members)  # the name under which their weights are stored

    @classmethod
    def suiting(cls, data: Dataset, split: Split, **options: Any) -> "LatentODEs":
        """Few distinct sizes are used, so that compiled kernels are reused."""
        features = len(data.scaling.variables)
        latent, hidden = (8, 32) if features <= 8 else (16, 64)
        settings = {
            "features": features,
            "latent": latent,
            "hidden": hidden,
            "encoder_hidden": hidden,
            "covariates": len(data.scaling.sources),
            "correlated": True,
            "tails": 8.0,
            "fastest": data.scaling.fastest,
        }
        return cls(split.folds, settings | options)

    def training_run(self, data: Dataset, split: Split, steps: int | None) -> Run:
        folds = np.full(len(data), -1)
        folds[data.subject] = split.fold
        if data.visits.max() > _MOST_VISITS:
            stride = -(-data.visits // _MOST_VISITS)
            data = data.part(observations=data.records.observations[data.visit % stride[data.subject] == 0])
        subjects = np.flatnonzero((data.visits > 0) & ((folds < 0) | (len(self.members) > 1)))
        widest = int(data.rows.max()) * max(len(data.scaling.variables), 32)
        plan = Plan(
            steps=steps or int(np.clip(len(subjects) // 10, 200, 600)),
            batch_size=int(np.clip(_BATCH_CELLS // widest, 2, 32 if len(data) < 100 else 64)),
            schedule=lambda step: min((step + 1) / 10, 1, (300 / (step + 1)) ** 0.5),
            clip=1.0,
            average=20,
        )
        return Run(partial(training_loss, self, data, folds, subjects), len(subjects), plan)

    def member(self, fold: int | None, links: list[Transform]) -> "LatentMember":
        return LatentMember(self.members if fold is None else [self.members[fold]], links)

    def kept(self) -> "LatentODEs":
        """Those that forecast."""
        return self


def draw_context(visit: Tensor, visits: Tensor, uniform: Tensor) -> Tensor:
    """Chooses the rows that the model may read, `(T, B)`, from three uniform numbers for each series.

    Mostly it hides the end of a series, as a forecast does. Otherwise it hides the start or a stretch of
    the middle, which teaches extrapolation backward and interpolation.
    """
    kind, a, b = uniform.T
    first = torch.where(kind < 0.9, (a * visits).floor(), 0)
    length = torch.where(kind < 0.75, visits, 1 + (b * visits / 2).floor())
    return (visit < first) | (visit >= first + length)


def training_loss(
    ensemble: LatentODEs, data: Dataset, folds: np.ndarray, subjects: np.ndarray, batch: Minibatch
) -> Tensor:
    """The members' summed loss on a minibatch of `subjects`, per observation of an average subject."""
    chosen = subjects[batch.rows.numpy()]
    device = next(ensemble.parameters()).device
    total = torch.zeros((), device=device)
    for fold, member in enumerate(ensemble.members):
        uniform = batch.rand(3).to(device)
        noise = batch.randn(member.latent).to(device)
        keep = np.flatnonzero(folds[chosen] != fold)
        if len(keep):
            series, visit = data.batch(chosen[keep], device)
            visits = torch.from_numpy(data.visits[chosen[keep]]).to(device)
            total = total + member(series, draw_context(visit, visits, uniform[keep]), noise[keep]).sum()
    # A normal prior: without it, a few covariates are enough to memorise the subjects of a small table.
    prior = sum(member.dynamics.effects.square().sum() for member in ensemble.members)
    penalty = _COVARIATE_PRECISION * prior * len(chosen) / len(data)
    return (total * len(data) / len(data.value) + penalty) / len(ensemble.members)


@dataclass(frozen=True, eq=False)
class LatentMember:
    networks: Sequence[LatentODE]
    links: list[Transform]

    def normals(self, history: Dataset, cells: Cells) -> np.ndarray:
        order = np.lexsort((cells.clock, cells.subject))
        subject, clock, variable = cells.take(order)
        fresh = np.append(True, (np.diff(subject) != 0) | (np.diff(clock) != 0))
        times = Ragged(subject[fresh], len(history))
        row = np.cumsum(fresh) - 1 - times.starts[subject]
        own = Ragged(subject, len(history))
        moments = np.empty((2, len(self.networks), len(order)), np.float32)
        asked = np.flatnonzero(times.counts)
        for chunk in history.chunks(asked, times.counts[asked]):
            index, _, column = own.take(asked[chunk])
            for page in range(row[index].max() // _TIMES_AT_ONCE + 1):
                on = row[index] // _TIMES_AT_ONCE == page
                places = row[index[on]] % _TIMES_AT_ONCE, column[on], variable[index[on]]
                moments[:, :, order[index[on]]] = self._moments(
                    history, asked[chunk], clock[index[on]], places
                )
        means, deviations = moments.astype(float)
        # Calibration measured single networks, so their usual disagreement is in the width already. It is the
        # limit only where they part ways, as they do far from the training data.
        return np.stack([means.mean(0), np.sqrt((deviations**2).mean(0)), 2 * NORMAL_WIDTH * means.std(0)])

    @torch.no_grad()
    def _moments(
        self, history: Dataset, subjects: np.ndarray, clock: np.ndarray, places: tuple[np.ndarray, ...]
    ) -> np.ndarray:
        """The mean and the standard deviation `(2, networks, N)`, at a row, a subject and a variable each."""
        device = next(self.networks[0].parameters()).device
        times = np.zeros((places[0].max() + 1, len(subjects)), np.float32)
        times[places[:2]] = clock
        series, rows = history.batch(subjects, device)[0].with_rows_at(torch.from_numpy(times).to(device))
        cell = np.ravel_multi_index((rows.cpu().numpy()[places[:2]], *places[1:]), series.values.shape)
        wanted = np.bincount(cell, minlength=series.values.numel()) > 0
        mask = torch.from_numpy(wanted).view(series.values.shape).to(device)
        moments = [
            torch.stack(net.predict_cells(series, None, mask, 2 * net.latent)) for net in self.networks
        ]
        return torch.stack(moments, 1).cpu().numpy()[:, :, np.cumsum(wanted)[cell] - 1]

    @torch.no_grad()
    def draw(self, like: Dataset, subject: np.ndarray, clock: np.ndarray, seed: int) -> np.ndarray:
        """New series `(B, T, V)` in own units, from each network in turn."""
        generator = torch.Generator().manual_seed(seed)
        device = next(self.networks[0].parameters()).device
        drawn = np.empty((len(subject), len(clock), len(self.links)))
        chunks = max(len(self.networks), len(subject) * len(clock) ** 2 // _COVARIANCE_CELLS)
        for k, rows in enumerate(np.array_split(np.arange(len(subject)), min(chunks, len(subject)))):
            times = torch.tensor(clock, dtype=torch.float32, device=device)[:, None].expand(-1, len(rows))
            values = times.new_full((*times.shape, len(self.links)), torch.nan)
            series = replace(like.batch(subject[rows], device)[0], times=times, values=values, censored=None)
            drawn[rows] = (
                self.networks[k % len(self.networks)].sample(series, generator).transpose(0, 1).cpu().numpy()
            )
        return np.stack([link.inverse(drawn[..., k]) for k, link in enumerate(self.links)], -1)
