"""How far a forecast lies from all that training showed: in time, in its value, and in the doses before it."""

from dataclasses import dataclass

import numpy as np

from odeflow.workflows.series.dataset import Dataset, Ragged, like_sized
from odeflow.workflows.series.exposure import Doses, remaining
from odeflow.workflows.series.members import Cells

_RATES = np.array([0.3, 3.0, 20.0])  # per length of the training records
_GRID = 128
_LEAST_EXPOSURE = 0.1  # in usual doses; below it, differences count as absolute
_CELLS = 300_000
_TRUSTED = 0.1  # the distance at which the pool has mostly gone over to its mixed models
_MOST_WIDENING = 3.0


@dataclass(frozen=True, eq=False)
class Experience:
    """What training showed.

    Attributes:
        horizon: The latest time.
        values: Each variable's least and greatest value, `(V, 2)`.
        exposures: The least and the greatest exposure within each of `_GRID` stretches of time, `(2, G, E)`.
            An exposure is what is left of one kind of dose at one of `_RATES`.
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
        extremes = (
            data.records.observations[["variable", "value"]][trains]
            .groupby("variable")
            .value.agg(["min", "max"])
        )
        values = extremes.reindex(range(len(data.columns.variables)), fill_value=0).to_numpy()
        kind = data.records.doses.kind.to_numpy()
        doses = np.array(
            [np.median(data.dose[kind == k]) if k in kind else 1.0 for k in range(data.columns.kinds)]
        )
        subjects = np.unique(data.subject[trains])[:: len(data) // 2000 + 1]
        edges = np.tile(np.linspace(0, horizon, _GRID + 1), len(subjects))
        left = _exposures(data, subjects.repeat(_GRID + 1), edges, doses, horizon)
        left = left.reshape(len(subjects), _GRID + 1, left.shape[-1])
        # Within a stretch, no less is left than decay makes of its start, and no more than could decay to its end.
        decay = np.tile(np.exp(-_RATES / _GRID), len(doses))
        return cls(
            horizon,
            values,
            np.stack([left[:, :-1].min(0) * decay, left[:, 1:].max(0) / decay]),
            doses,
            bounded,
        )

    def judge(
        self, history: Dataset, cells: Cells, lower: np.ndarray, upper: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns how familiar a value between `lower` and `upper` is, from 0 to 1, and a factor on its band's width."""
        regimen = self._regimen(history, cells)
        time = self.bounded * np.maximum(np.abs(cells.clock / self.horizon - 0.5) - 0.5, 0)
        low, high = self.values[cells.variable].T
        excess = np.maximum(lower - high, low - upper)
        size = self.bounded * np.clip(excess / np.maximum(high - low, 1e-30), 0, 9)
        familiar = np.exp(-(regimen**2 + time**2 + size**2) / _TRUSTED**2)
        return familiar, np.minimum(1 + regimen / 2 + time, _MOST_WIDENING)

    def _regimen(self, history: Dataset, cells: Cells) -> np.ndarray:
        """About the logarithm of the factor by which an exposure lies outside those of training at that time."""
        left = _exposures(history, cells.subject, cells.clock.astype(float), self.doses, self.horizon)
        low, high = self.exposures[:, np.clip(cells.clock / self.horizon * _GRID, 0, _GRID - 1).astype(int)]
        beyond = np.maximum(cells.clock / self.horizon - 1, 0)[:, None]
        nearest = np.clip(
            left, low * np.exp(-beyond * np.tile(_RATES, len(self.doses))) * (cells.clock > 0)[:, None], high
        )
        return np.abs(np.arcsinh(left / _LEAST_EXPOSURE) - np.arcsinh(nearest / _LEAST_EXPOSURE)).max(
            1, initial=0
        )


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
