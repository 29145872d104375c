"""Latent ODEs trained side by side, each without one fold of the subjects.

Every subject of a small table thus gets an honest forecast, from the member that never saw it. One
stopping step serves all members, so it is chosen on all subjects. Forecasts average the members.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from odeflow.nn.latent.model import LatentODE
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.training.loop import Minibatch

FOLDS = 4
CUTS = (0.25, 0.5, 0.75)  # the shares of a held-out subject's visits that serve as its history
_MAX_HELD_OUT = 1000
_MAX_WATCHED = 200
_COVARIATE_PRECISION = 15.0


class Ensemble(nn.Module):
    def __init__(self, members: int, settings: dict[str, Any]):
        super().__init__()
        self.settings = settings
        self.members = [LatentODE(**settings) for _ in range(members)]
        self.networks = nn.ModuleList(self.members)  # the name under which their weights are stored

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def assign_folds(data: Dataset, seed: int) -> np.ndarray:
    """Returns the member that leaves out each subject, or −1 if none does.

    A large table has one member, since a fifth of it is enough to judge by.
    """
    judged = np.random.default_rng(seed).permutation(np.flatnonzero(data.visits > 1))
    folds = np.full(len(data), -1)
    if len(judged) >= 500 or (len(judged) >= 100 and len(data.value) >= 30_000):
        folds[judged[: min(len(judged) // 5, _MAX_HELD_OUT)]] = 0
    elif len(judged) > 1:
        folds[judged] = np.arange(len(judged)) % FOLDS
    return folds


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
    ensemble: Ensemble, data: Dataset, folds: np.ndarray, subjects: np.ndarray, batch: Minibatch
) -> Tensor:
    """The members' summed loss on a minibatch of `subjects`, per observation of an average subject."""
    chosen = subjects[batch.rows.numpy()]
    device = ensemble.device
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


def history_length(visits: np.ndarray, cut: float | np.ndarray) -> np.ndarray:
    """At least one visit, unless the cut is 0, and never all."""
    return np.clip(np.round(visits * cut), np.ceil(cut), visits - 1).astype(np.int32)


def held_out_forecasts(
    ensemble: Ensemble, data: Dataset, folds: np.ndarray, draws: int, cuts: Sequence[float] = CUTS
) -> pd.DataFrame:
    """Forecasts the rest of each held-out subject from each of `cuts`, in model units.

    Returns:
        The columns observation (its index), cut, mean and deviation.
    """
    parts: list[np.ndarray] = []
    for fold, member in enumerate(ensemble.members):
        held = np.flatnonzero(folds == fold)
        subjects = np.tile(held, len(cuts))
        shares = np.repeat(cuts, len(held))
        parts += _forecast_after(member, data, subjects, shares, draws, ensemble.device)
    forecasts = pd.DataFrame(np.concatenate(parts), columns=["observation", "cut", "mean", "deviation"])
    return forecasts.astype({"observation": int})


def _forecast_after(
    member: LatentODE, data: Dataset, subjects: np.ndarray, cuts: np.ndarray, draws: int, device: torch.device
) -> Iterator[np.ndarray]:
    for chunk in data.chunks(subjects):
        series, visit = data.batch(subjects[chunk], device)
        known = history_length(data.visits[subjects[chunk]], cuts[chunk])
        context = visit < torch.from_numpy(known).to(device)
        with torch.no_grad():
            moments = member.predict_cells(series, context, series.observed & ~context[..., None], draws)
        index, _, column = data.observations.take(subjects[chunk])
        order = np.lexsort((data.variable[index], column, data.row[index]))  # the order of the cells
        later = data.visit[index] >= known[column]
        order = order[later[order]]
        yield np.stack([index[order], cuts[chunk][column[order]], *(m.cpu().numpy() for m in moments)], 1)


def held_out_score(ensemble: Ensemble, data: Dataset, folds: np.ndarray) -> float:
    """The continuous ranked probability score of the held-out forecasts.

    Unlike the likelihood it hardly minds bands that are too narrow, which calibration puts right later.
    """
    watched = np.full_like(folds, -1)
    for fold in range(len(ensemble.members)):
        held = np.flatnonzero(folds == fold)
        watched[held[:: math.ceil(len(held) / _MAX_WATCHED)]] = fold
    forecasts = held_out_forecasts(ensemble, data, watched, draws=1)
    deviation = torch.tensor(forecasts["deviation"].to_numpy())
    z = torch.tensor(data.value[forecasts.observation] - forecasts["mean"].to_numpy()) / deviation
    side = torch.tensor(data.censored[forecasts.observation])
    # The score is the sum of an integral below the value and one above it. A limit leaves only one known.
    score = _integral_of_squared_cdf(z) * (side >= 0) + _integral_of_squared_cdf(-z) * (side <= 0)
    return (deviation * score).mean().item()


def _integral_of_squared_cdf(z: Tensor) -> Tensor:
    """∫ Φ(x)² dx from −∞ to z."""
    cdf = torch.special.ndtr(z)
    density = torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return z * cdf**2 + 2 * density * cdf - torch.special.ndtr(math.sqrt(2) * z) / math.sqrt(math.pi)
