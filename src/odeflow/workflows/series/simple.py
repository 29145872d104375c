"""The baselines as members of the pool, so that a forecast starts from what they know.

They give a point and no deviation, and only for times after a history.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from odeflow.workflows.series import baselines
from odeflow.workflows.series.baselines import Population
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.members import Cells
from odeflow.workflows.series.mixed.links import MixedLink

FOR_SUBJECTS = ("shifted_curve", "scaled_curve", "mixed_model")
FOR_ONE_SERIES = ("last_value", "seasonal_mean", "autoregression")


def values_of(data: Dataset, variable: int, index: np.ndarray) -> pd.DataFrame:
    """These observations as the baselines take them, with typos drawn in."""
    return pd.DataFrame(
        {
            "subject": data.subject[index],
            "time": data.time[index].astype(float),
            "value": data.in_own_units(variable, index),
        }
    )


@dataclass(frozen=True, eq=False)
class SimpleMember:
    """
    Attributes:
        name: The baseline's.
        populations: For each variable, what other subjects showed; `None` for a single series.
        counts: For each variable, the number of its training values.
    """

    name: str
    populations: list[Population | None]
    counts: list[int]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SimpleMember":
        populations = [entry and Population(**entry) for entry in config["populations"]]
        return cls(config["name"], populations, config["counts"])

    @property
    def links(self) -> list[MixedLink]:
        return [MixedLink()] * len(self.counts)

    def knows(self, variable: int) -> bool:
        return self.counts[variable] > 0

    def normals(self, history: Dataset, cells: Cells) -> np.ndarray:
        normals = np.zeros((3, len(cells.clock)))
        normals[0] = np.nan
        for variable in filter(self.knows, np.unique(cells.variable)):
            known = values_of(history, variable, history.of_variable(variable))
            index = np.flatnonzero(cells.variable == variable)
            index = index[_follows(history, known, cells.take(index))]
            targets = pd.DataFrame(
                {"subject": cells.subject[index], "time": cells.clock[index].astype(float)}
            )
            if len(index):
                normals[0, index] = self._forecast(variable, known, targets, history.covariates)
        return normals

    def _forecast(
        self, variable: int, known: pd.DataFrame, targets: pd.DataFrame, covariates: np.ndarray
    ) -> np.ndarray:
        population = self.populations[variable]
        if population:
            return population.forecast(known, targets, covariates)[self.name]
        forecast = np.full(len(targets), np.nan)
        for subject, own in targets.groupby("subject"):
            past = known[known.subject == subject]
            # These are fitted to the history, so it must be about as long as the one they were tried on.
            if 2 * len(past) >= self.counts[variable]:
                forecast[own.index] = baselines.alone(past, own)[self.name]
        return forecast


def _follows(history: Dataset, known: pd.DataFrame, cells: Cells) -> np.ndarray:
    """Marks the cells after their subject's last value, with no dose in between."""
    last = known.groupby("subject").time.max().reindex(range(len(history))).to_numpy()
    subject = history.records.doses.subject.to_numpy()
    ends = history.dose_time + history.records.doses.duration.to_numpy() / history.scaling.span
    later = ends > last[subject]
    next_dose = np.full(len(history), np.inf)
    np.minimum.at(next_dose, subject[later], history.dose_time[later])
    return (cells.clock > last[cells.subject]) & (cells.clock < next_dose[cells.subject])


def simple_members(data: Dataset, trains: np.ndarray, in_time: bool) -> dict[str, SimpleMember]:
    """They know nothing of inputs, so a driven system has none."""
    if data.columns.inputs:
        return {}
    indices = [index[trains[index]] for index in map(data.of_variable, range(len(data.columns.variables)))]
    populations = [
        Population.fit(values_of(data, k, index), data.covariates) if len(index) and not in_time else None
        for k, index in enumerate(indices)
    ]
    counts = [len(index) for index in indices]
    return {
        name: SimpleMember(name, populations, counts)
        for name in (FOR_ONE_SERIES if in_time else FOR_SUBJECTS)
    }
