"""Forecasts of every variable, for any subjects at any times."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from odeflow.workflows.series.bands import Blend
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.members import Cells
from odeflow.workflows.series.pool import Pool

_CELLS_AT_ONCE = 500_000


@dataclass(frozen=True, eq=False)
class Predictor:
    """Members, how to blend them, and the histories to forecast from."""

    pool: Pool
    blend: Blend
    data: Dataset

    def at(self, subject: np.ndarray, time: np.ndarray, before: np.ndarray | None = None) -> pd.DataFrame:
        """Returns subject, time, variable, mean, lower and upper: every variable at each (subject, time).

        `before` marks the times that precede a dose at the same time.
        """
        variables = len(self.data.columns.variables)
        result = self.bands(subject, self.data.clock(subject, time, before)).drop(columns="median")
        variable = np.tile(np.arange(variables), len(time))
        return result.assign(
            subject=subject.repeat(variables), time=time.repeat(variables), variable=variable
        )

    def bands(self, subject: np.ndarray, clock: np.ndarray) -> pd.DataFrame:
        """The same at times in model units, as `Blend.bands` gives them."""
        query, variable = np.indices((len(clock), len(self.data.columns.variables))).reshape(2, -1)
        cells = Cells(subject[query], clock[query], variable)
        order = np.argsort(cells.subject, kind="stable")
        parts = np.array_split(order, len(order) // _CELLS_AT_ONCE + 1)
        found = [
            self.blend.bands(self.pool, self.pool.forecasts(self.data, cells.take(part))) for part in parts
        ]
        return pd.concat(found).set_axis(order).sort_index()
