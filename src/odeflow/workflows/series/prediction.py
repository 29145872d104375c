"""Forecasts for any subjects at any times, in batches of bounded size."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.nn.latent.model import LatentODE
from odeflow.workflows.series import bands
from odeflow.workflows.series.dataset import Dataset, Ragged

_QUERIES_AT_ONCE = 2000  # for one subject
_COVARIANCE_CELLS = 2_000_000


def predict(
    members: Sequence[LatentODE],
    widths: np.ndarray,
    data: Dataset,
    subject: np.ndarray,
    time: np.ndarray,
    before: np.ndarray | None = None,
) -> pd.DataFrame:
    """Returns subject, time, variable, mean, lower and upper: every variable at each (subject, time).

    `before` marks the times that precede a dose at the same time.
    """
    centre, width = predict_bands(members, widths, data, subject, data.clock(subject, time, before))
    features = widths.shape[1]
    variable = np.tile(np.arange(features), len(subject))
    floor = bands.floors(_least(data))[subject].ravel()
    result = bands.in_own_units(data.scaling.variables, variable, centre.ravel(), width.ravel(), floor)
    keys = {"subject": np.repeat(subject, features), "time": np.repeat(time, features), "variable": variable}
    return pd.DataFrame(keys).join(result)


def predict_bands(
    members: Sequence[LatentODE], widths: np.ndarray, data: Dataset, subject: np.ndarray, clock: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the centre and the half-width of each band, `(N, V)`. All is in model units."""
    features = widths.shape[1]
    order = np.argsort(subject, kind="stable")
    clock = clock[order]
    queries = Ragged(subject[order], len(data))
    moments = np.empty((2, len(members), len(subject), features), np.float32)
    asked = np.flatnonzero(queries.counts)
    for chunk in data.chunks(asked, queries.counts[asked]):
        index, rank, column = queries.take(asked[chunk])
        for page in range(rank.max() // _QUERIES_AT_ONCE + 1):
            on = rank // _QUERIES_AT_ONCE == page
            cells = rank[on] % _QUERIES_AT_ONCE, column[on]
            times = np.zeros((cells[0].max() + 1, len(chunk)), np.float32)
            times[cells] = clock[index[on]]
            moments[:, :, order[index[on]]] = _moments(members, data, asked[chunk], times)[:, :, *cells]
    means, deviations = moments.astype(float)
    scale = np.where(data.visits[subject, None] > 0, *widths)
    # Calibration measured single members, so their usual disagreement is in the width already. It is the
    # limit only where they part ways, as they do far from the training data.
    width = np.maximum(scale * np.sqrt((deviations**2).mean(0)), 2 * bands.NORMAL_WIDTH * means.std(0))
    return means.mean(0), width


@torch.no_grad()
def _moments(
    members: Sequence[LatentODE], data: Dataset, subjects: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Returns `(2, members, Q, B, V)`: the mean and the standard deviation."""
    device = next(members[0].parameters()).device
    series, _ = data.batch(subjects, device)
    normals = [m.predict(series, torch.from_numpy(times).to(device), draws=2 * m.latent) for m in members]
    return torch.stack([torch.stack([n.loc, n.scale]) for n in normals], 1).cpu().numpy()


def _least(data: Dataset) -> np.ndarray:
    """The smallest value of each variable, in training or in each subject's history: `(subjects, V)`."""
    least = np.tile([transform.least for transform in data.scaling.variables], (len(data), 1))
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
            series = replace(
                like.batch(rows % len(like), device)[0], times=times, values=values, censored=None
            )
        drawn[rows] = members[k % len(members)].sample(series, generator).transpose(0, 1).cpu().numpy()
    return drawn
