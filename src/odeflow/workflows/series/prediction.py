"""Forecasts for any subjects at any times, in batches of bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.nn.latent.model import LatentODE
from odeflow.workflows.series.bands import NORMAL_WIDTH, floors, in_own_units
from odeflow.workflows.series.dataset import Dataset, Ragged

_QUERIES_AT_ONCE = 2000  # for one subject
_COVARIANCE_CELLS = 2_000_000


@dataclass(frozen=True, eq=False)
class Predictor:
    """Networks, the half-widths that `evaluate` calibrated for them, and the histories to forecast from."""

    members: Sequence[LatentODE]
    widths: np.ndarray
    data: Dataset

    def at(self, subject: np.ndarray, time: np.ndarray, before: np.ndarray | None = None) -> pd.DataFrame:
        """Returns subject, time, variable, mean, lower and upper: every variable at each (subject, time).

        `before` marks the times that precede a dose at the same time.
        """
        centre, width = self.scaled_bands(subject, self.data.clock(subject, time, before))
        query, variable = np.indices(centre.shape).reshape(2, -1)
        floor = floors(_least(self.data))[subject].ravel()
        result = in_own_units(self.data.scaling.variables, variable, centre.ravel(), width.ravel(), floor)
        return result.assign(subject=subject[query], time=time[query], variable=variable)

    def scaled_bands(self, subject: np.ndarray, clock: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the centre and the half-width of each band, `(N, V)`. All is in model units."""
        order = np.argsort(subject, kind="stable")
        queries = Ragged(subject[order], len(self.data))
        moments = np.empty((2, len(self.members), len(subject), self.widths.shape[1]), np.float32)
        asked = np.flatnonzero(queries.counts)
        for chunk in self.data.chunks(asked, queries.counts[asked]):
            index, rank, column = queries.take(asked[chunk])
            for page in range(rank.max() // _QUERIES_AT_ONCE + 1):
                on = rank // _QUERIES_AT_ONCE == page
                cells = rank[on] % _QUERIES_AT_ONCE, column[on]
                times = np.zeros((cells[0].max() + 1, len(chunk)), np.float32)
                times[cells] = clock[order[index[on]]]
                moments[:, :, order[index[on]]] = self._moments(asked[chunk], times)[:, :, *cells]
        means, deviations = moments.astype(float)
        scale = np.where(self.data.visits[subject, None] > 0, *self.widths)
        # Calibration measured single members, so their usual disagreement is in the width already. It is the
        # limit only where they part ways, as they do far from the training data.
        width = np.maximum(scale * np.sqrt((deviations**2).mean(0)), 2 * NORMAL_WIDTH * means.std(0))
        return means.mean(0), width

    @torch.no_grad()
    def _moments(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns `(2, members, Q, B, V)`: the mean and the standard deviation."""
        device = next(self.members[0].parameters()).device
        series, _ = self.data.batch(subjects, device)
        clock = torch.from_numpy(times).to(device)
        normals = [member.predict(series, clock, draws=2 * member.latent) for member in self.members]
        return torch.stack([torch.stack([n.loc, n.scale]) for n in normals], 1).cpu().numpy()


def _least(data: Dataset) -> np.ndarray:
    """The smallest value of each variable, in training or in each subject's history: `(subjects, V)`."""
    least = np.tile(data.scaling.least, (len(data), 1))
    frame = data.records.observations
    np.minimum.at(least, (frame.subject.to_numpy(), data.variable), frame.value.to_numpy())
    return least


@torch.no_grad()
def draw_series(
    members: Sequence[LatentODE], like: Dataset | None, n: int, clock: np.ndarray, seed: int
) -> np.ndarray:
    """Draws `(n, T, V)` in model units, from each member in turn."""
    generator = torch.Generator().manual_seed(seed)
    first = members[0]
    device = next(first.parameters()).device
    drawn = np.empty((n, len(clock), first.features))
    chunks = max(len(members), n * len(clock) ** 2 // _COVARIANCE_CELLS)
    for k, rows in enumerate(np.array_split(np.arange(n), min(chunks, n))):
        times = torch.tensor(clock, dtype=torch.float32, device=device)[:, None].expand(-1, len(rows))
        values = times.new_full((*times.shape, first.features), torch.nan)
        if like is None:
            series = SeriesBatch(times, values, times.new_zeros(len(rows), first.covariates))
        else:
            lent, _ = like.batch(rows % len(like), device)
            series = replace(lent, times=times, values=values, censored=None)
        drawn[rows] = members[k % len(members)].sample(series, generator).transpose(0, 1).cpu().numpy()
    return drawn
