"""How far a forecast lies from what training showed: in time, in value, and in the doses before it."""

from dataclasses import dataclass

import numpy as np

from odeflow.workflows.series.dataset import Dataset, Ragged, like_sized
from odeflow.workflows.series.exposure import Doses, remaining
from odeflow.workflows.series.members import Cells

_RATES = np.array([0.3, 3.0, 20.0])  # per length of the training records
_GRID = 128
_LEAST_EXPOSURE = 0.1  # in usual doses; below it, differences count as absolute
_MOST_SUBJECTS = 2000
_CELLS = 300_000
_TRUSTED = 0.1  # the distance at which the pool has mostly gone over to its mixed models
_MOST_WIDENING = 3.0


@dataclass(frozen=True, eq=False)
class Experience:
    """What training showed.

    Attributes:
        horizon: The latest time.
        values: Each variable's least and greatest value, `(V, 2)`.
        exposures: `(3, G, E)`: within each of `_GRID` stretches of time the least exposure, the least
            above 0, and the greatest. An exposure is what is left of one kind of dose at one of `_RATES`.
        doses: Each kind's usual amount.
        bounded: False for long or driven series, which are meant to go on beyond their times and values.
    """

    horizon: float
    values: np.ndarray
    exposures: np.ndarray
    doses: np.ndarray
    bounded: bool

    @classmethod
    def of(cls, data: Dataset, trains: np.ndarray, bounded: bool) -> "Experience":
        horizon = max(float(data.time[trains].max()), 1e-6)
        extremes = data.records.observations.value[trains].groupby(data.variable[trains]).agg(["min", "max"])
        values = extremes.reindex(range(len(data.columns.variables)), fill_value=0).to_numpy()
        amounts = [data.dose[data.records.doses.kind == k] for k in range(data.columns.kinds)]
        doses = np.array([np.median(given) if len(given) else 1.0 for given in amounts])
        subjects = np.unique(data.subject[trains])[:: len(data) // _MOST_SUBJECTS + 1]
        return cls(horizon, values, _envelope(data, subjects, doses, horizon), doses, bounded)

    def judge(
        self, history: Dataset, cells: Cells, lower: np.ndarray, upper: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns how familiar each cell is, from 0 to 1, and a factor on its band's width.

        Its value is known to lie between `lower` and `upper`.
        """
        regimen = self._regimen(history, cells)
        time = self.bounded * np.maximum(np.abs(cells.clock / self.horizon - 0.5) - 0.5, 0)
        low, high = self.values[cells.variable].T
        excess = np.maximum(lower - high, low - upper)
        size = self.bounded * np.clip(excess / np.maximum(high - low, 1e-30), 0, 9)
        familiar = np.exp(-(regimen**2 + time**2 + size**2) / _TRUSTED**2)
        return familiar, np.minimum(1 + regimen / 2 + time, _MOST_WIDENING)

    def _regimen(self, history: Dataset, cells: Cells) -> np.ndarray:
        """About the logarithm of the factor by which an exposure lies outside training's at that time."""
        left = _exposures(history, cells.subject, cells.clock.astype(float), self.doses, self.horizon)
        share = cells.clock / self.horizon
        least, least_dosed, most = self.exposures[:, np.clip(share * _GRID, 0, _GRID - 1).astype(int)]
        low = np.where(left > 0, least_dosed, least * (share > 0)[:, None])
        low = low * np.exp(-np.maximum(share - 1, 0)[:, None] * np.tile(_RATES, len(self.doses)))
        own, nearest = np.arcsinh(np.array([left, np.clip(left, low, most)]) / _LEAST_EXPOSURE)
        return np.abs(own - nearest).max(1, initial=0)


def _envelope(data: Dataset, subjects: np.ndarray, usual: np.ndarray, horizon: float) -> np.ndarray:
    """Within a stretch, no less is left than decay makes of its start, and no more than decays to its end."""
    edges = np.tile(np.linspace(0, horizon, _GRID + 1), len(subjects))
    left = _exposures(data, subjects.repeat(_GRID + 1), edges, usual, horizon)
    left = left.reshape(len(subjects), _GRID + 1, left.shape[-1])
    decay = np.tile(np.exp(-_RATES / _GRID), len(usual))
    most = left[:, 1:].max(0) / decay
    dosed = np.where(left > 0, left, np.inf).min(0)
    least_dosed = np.minimum(np.minimum(dosed[:-1] * decay, dosed[1:]), most)
    return np.stack([left[:, :-1].min(0) * decay, least_dosed, most])


def _exposures(
    data: Dataset, subject: np.ndarray, clock: np.ndarray, usual: np.ndarray, horizon: float
) -> np.ndarray:
    """`(N, kinds × rates)`, in usual doses."""
    left = np.zeros((len(clock), len(usual), len(_RATES)))
    order = np.argsort(subject, kind="stable")
    queries = Ragged(subject[order], len(data))
    asked = np.flatnonzero(queries.counts * data.doses.counts)
    for chunk in like_sized((queries.counts + data.doses.counts)[asked], _CELLS):
        index, rank, row = queries.take(asked[chunk])
        times = np.zeros((len(chunk), rank.max() + 1))
        times[row, rank] = clock[order[index]]
        doses = Doses.of(data, asked[chunk])
        rates = np.tile(_RATES / horizon, (len(chunk), 1))
        for kind, amount in enumerate(usual):
            left[order[index], kind] = remaining(doses, doses.of_kind(kind) / amount, rates, times)[row, rank]
    return left.reshape(len(clock), len(usual) * len(_RATES))
