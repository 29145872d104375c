"""Finds histories whose values belong to another stage than their clocks say.

Each is compared with the model's forecast for a subject of whom nothing is known but the covariates.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.members import NORMAL_WIDTH
from odeflow.workflows.series.prediction import Predictor

_STAGES = 41
_SURPRISE = 6.0  # nats a visit, as of a value 3.5 standard deviations out


def stage_times(data: Dataset) -> np.ndarray:
    """Even times over the training range. Like all times here, they are in model units."""
    return np.linspace(0, data.scaling.horizon, _STAGES)


def better_shifts(
    predictor: Predictor, subjects: np.ndarray, shifts: np.ndarray, trained_on: int
) -> dict[int, float]:
    """For each subject whose values are extraordinary, the shift in time that makes them ordinary.

    Args:
        predictor: The histories, and the model that judges them.
        subjects: Those to check.
        shifts: The candidates, a row for each subject of the data.
        trained_on: The number of training subjects.
    """
    histories = _comparable_values(predictor.data, subjects).groupby("subject")
    checked = np.array(list(histories.groups), int)
    if not len(checked):
        return {}
    stages = stage_times(predictor.data)
    found = {
        int(k): _better_shift(values, stages, curves, shifts[k], trained_on)
        for k, (_, values), curves in zip(checked, histories, _expected(predictor, checked), strict=True)
    }
    return {subject: shift for subject, shift in found.items() if shift}


def _comparable_values(data: Dataset, subjects: np.ndarray) -> pd.DataFrame:
    """A shift would move the doses too, so only the values before them count."""
    values = data.records.observations.assign(time=data.time, value=data.value)
    first_dose = pd.Series(data.dose_time).groupby(data.records.doses.subject.to_numpy()).min()
    dosed = values.time >= values.subject.map(first_dose)
    return values[values.subject.isin(subjects) & (values.censored == 0) & ~dosed]


def _expected(predictor: Predictor, subjects: np.ndarray) -> np.ndarray:
    """The mean and the standard deviation at each stage, `(subjects, stages, V, 2)`."""
    records = predictor.data.records
    blank = predictor.data.part(observations=records.observations[:0], doses=records.doses[:0])
    queries = np.repeat(subjects, _STAGES), np.tile(stage_times(blank), len(subjects))
    bands = replace(predictor, data=blank).bands(*queries)[["median", "upper"]]
    own_units = bands.to_numpy().reshape(len(subjects), _STAGES, -1, 2)
    scaled = np.stack([t.forward(own_units[:, :, k]) for k, t in enumerate(blank.scaling.variables)], 2)
    return np.stack([scaled[..., 0], np.maximum(np.diff(scaled)[..., 0], 1e-6) / NORMAL_WIDTH], -1)


def _better_shift(
    values: pd.DataFrame, stages: np.ndarray, curves: np.ndarray, shifts: np.ndarray, trained_on: int
) -> float:
    shifts = np.append(0, shifts)
    times = values.time.to_numpy() + shifts[:, None]
    place = np.interp(times, stages, np.arange(_STAGES))
    centre, spread = (_interpolated(curves[..., k], place, values.variable.to_numpy()) for k in (0, 1))
    errors = values.value.to_numpy() - centre
    squares = (errors / spread) ** 2
    surprise = squares / 2 + np.log(spread)
    best = surprise.sum(1).argmin()
    # Curves often differ most at the start, so the evidence is that of the most telling first few visits.
    gains = pd.Series(surprise[0] - surprise[best]).groupby(times[0]).sum().expanding().mean()
    # Few training subjects understate how much subjects differ.
    plain = gains.max() > _SURPRISE * (1 + 10 / trained_on)
    early = times[0] <= gains.idxmax()
    # The shift must bring the curve nearer, and not just find a wider band.
    closer = np.linalg.norm(errors[best, early]) < np.linalg.norm(errors[0, early]) / 2
    ordinary = squares[best].mean() < 4
    return float(shifts[best]) if plain and closer and ordinary else 0.0


def _interpolated(curves: np.ndarray, place: np.ndarray, variable: np.ndarray) -> np.ndarray:
    left = np.minimum(place.astype(int), _STAGES - 2)
    return (left + 1 - place) * curves[left, variable] + (place - left) * curves[left + 1, variable]
