"""Finds histories whose values belong to another stage than their clocks say.

Each is compared with the model's forecast for a subject of whom nothing is known but the covariates.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from odeflow.workflows.series.bands import NORMAL_WIDTH
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.ensemble import Ensemble
from odeflow.workflows.series.prediction import predict_bands

_STAGES = 41
_SURPRISE = 6.0  # nats a visit, as of a value 3.5 standard deviations out


@dataclass(frozen=True, eq=False)
class Stages:
    """Histories and the model that judges them. All times are in model units.

    Attributes:
        trained_on: The number of training subjects.
    """

    ensemble: Ensemble
    widths: np.ndarray
    data: Dataset
    columns: Columns
    trained_on: int

    @property
    def times(self) -> np.ndarray:
        return np.linspace(0, self.data.scaling.horizon, _STAGES)

    def better_shifts(self, subjects: np.ndarray, shifts: np.ndarray) -> dict[int, float]:
        """For each subject whose values are extraordinary, the shift in time that makes them ordinary.

        Args:
            subjects: Those to check.
            shifts: The candidates, a row for each subject of the data.
        """
        histories = self._comparable_values(subjects).groupby("subject")
        checked = np.array(list(histories.groups), int)
        if not len(checked):
            return {}
        found = {
            int(subject): self._better_shift(values, centre, deviation, shifts[subject])
            for subject, (_, values), centre, deviation in zip(
                checked, histories, *self._expected(checked), strict=True
            )
        }
        return {subject: shift for subject, shift in found.items() if shift}

    def _comparable_values(self, subjects: np.ndarray) -> pd.DataFrame:
        """A shift would move the doses too, so only the values before them count."""
        data = self.data
        values = data.records.observations.assign(time=data.time, value=data.value)
        first_dose = pd.Series(data.dose_time).groupby(data.records.doses.subject.to_numpy()).min()
        dosed = values.time >= values.subject.map(first_dose)
        return values[values.subject.isin(subjects) & (values.censored == 0) & ~dosed]

    def _expected(self, subjects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation at each stage, `(subjects, stages, V)`."""
        records = self.data.records
        data = self.data.part(self.columns, observations=records.observations[:0], doses=records.doses[:0])
        queries = np.repeat(subjects, _STAGES), np.tile(self.times, len(subjects))
        centre, width = predict_bands(self.ensemble.members, self.widths, data, *queries)
        shape = (len(subjects), _STAGES, -1)
        return centre.reshape(shape), width.reshape(shape) / NORMAL_WIDTH

    def _better_shift(
        self, values: pd.DataFrame, centre: np.ndarray, deviation: np.ndarray, shifts: np.ndarray
    ) -> float:
        shifts = np.append(0, shifts)
        times = values.time.to_numpy() + shifts[:, None]
        variable = values.variable.to_numpy()
        errors = values.value.to_numpy() - self._interpolated(centre, times, variable)
        spread = self._interpolated(deviation, times, variable)
        squares = (errors / spread) ** 2
        surprise = squares / 2 + np.log(spread)
        best = surprise.sum(1).argmin()
        # Curves often differ most at the start, so the evidence is that of the most telling first few visits.
        gains = pd.Series(surprise[0] - surprise[best]).groupby(times[0]).sum().expanding().mean()
        # Few training subjects understate how much subjects differ.
        plain = gains.max() > _SURPRISE * (1 + 10 / self.trained_on)
        early = times[0] <= gains.idxmax()
        # The shift must bring the curve nearer, and not just find a wider band.
        closer = np.linalg.norm(errors[best, early]) < np.linalg.norm(errors[0, early]) / 2
        ordinary = squares[best].mean() < 4
        return float(shifts[best]) if plain and closer and ordinary else 0.0

    def _interpolated(self, curves: np.ndarray, times: np.ndarray, variable: np.ndarray) -> np.ndarray:
        place = np.interp(times, self.times, np.arange(_STAGES))
        left = np.minimum(place.astype(int), _STAGES - 2)
        return (left + 1 - place) * curves[left, variable] + (place - left) * curves[left + 1, variable]
