"""Checks that a forecast's times are ones that the model knows, and that its clocks start where they should."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from odeflow.core.errors import InputError, OdeflowWarning, TableError
from odeflow.workflows.series.bands import NORMAL_WIDTH
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.ensemble import Ensemble
from odeflow.workflows.series.prediction import predict_bands
from odeflow.workflows.series.records import warn
from odeflow.workflows.series.timing import show_length, show_time
from odeflow.workflows.tables.names import some

MAX_SPANS = 100
_NEAR = 0.25  # of the training records' length
_STAGES = 41
_SURPRISE = 6.0  # nats a visit, as of a value 3.5 standard deviations out


def check_reach(data: Dataset, columns: Columns, subject: np.ndarray, time: np.ndarray) -> None:
    """Warns of times well outside what training covered, and refuses absurd ones."""
    scaling, observations = data.scaling, data.records.observations
    subject, time = np.append(subject, observations.subject), np.append(time, observations.time)
    share = (time - data.origins[subject]) / (scaling.horizon * scaling.span)
    beyond = np.abs(share - 0.5) - 0.5
    worst = int(beyond.argmax())
    if beyond[worst] <= _NEAR:
        return
    message = (
        f"the time {show_time(time[worst], columns)} of {data.records.ids[subject[worst]]!r} lies outside the "
        f"training records, which {_covered(data, columns, subject[worst])}"
    )
    if beyond[worst] > MAX_SPANS:
        raise InputError(f"{message}. Check their units and starting point.")
    warn(f"{message}. Neither the forecast nor its band has been checked there.")


def _covered(data: Dataset, columns: Columns, subject: int) -> str:
    start = data.origins[subject]
    ends = [show_time(time, columns) for time in (start, start + data.scaling.horizon * data.scaling.span)]
    own = data.scaling.origin is None or data.records.origins is not None
    return f"{'for this subject would run' if own else 'run'} from {ends[0]} to {ends[1]}"


def check_origins(
    ensemble: Ensemble, widths: np.ndarray, data: Dataset, columns: Columns, trained_on: int
) -> None:
    """Refuses a history that plainly does not start where the model takes it to, unless the user said where."""
    if data.records.origins is not None or trained_on < 2:
        return
    if data.scaling.origin is None:
        _check_own_origins(ensemble, widths, data, columns, trained_on)
        return
    _check_overlap(data, columns)
    if columns.dates:
        _check_common_origin(ensemble, widths, data, columns, trained_on)


def _check_overlap(data: Dataset, columns: Columns) -> None:
    """A history from another year, or counted from another zero, shares no time with the training records."""
    records, horizon = data.records, data.scaling.horizon
    first = data.clock(np.arange(len(data)), records.first)
    last = first.copy()
    np.maximum.at(last, records.observations.subject.to_numpy(), data.time)
    apart = np.flatnonzero((first > (1 + _NEAR) * horizon) | (last < -_NEAR * horizon))
    if len(apart):
        raise TableError(
            f"the history of {some([records.ids[k] for k in apart])} starts at "
            f"{show_time(records.first[apart[0]], columns)}, and shares no time with the training records, which "
            f"{_covered(data, columns, apart[0])}. Give the time or column that matches their start with "
            "--origin, or pass --origin first to start each subject at its first row."
        )


def _check_own_origins(
    ensemble: Ensemble, widths: np.ndarray, data: Dataset, columns: Columns, trained_on: int
) -> None:
    """Each clock starts at the subject's first row. Would a later start explain its values far better?"""
    stages = np.linspace(0, data.scaling.horizon, _STAGES)
    late = {}
    for subject, histories in _comparisons(
        ensemble, widths, data, columns, _starting_with_a_value(data)
    ).items():
        if shift := histories.better_shift(stages[1:], trained_on):
            late[data.records.ids[subject]] = shift * data.scaling.span
    if late:
        raise TableError(
            f"the history of {some(list(late))} seems to start at a later stage than the training records did: "
            f"its values are like theirs about {show_length(next(iter(late.values())), columns)} after their "
            "first row. Give it a row with an empty value at its true start, or name that start with --origin. "
            "If its first row is the start, pass --origin first."
        )


def _check_common_origin(
    ensemble: Ensemble, widths: np.ndarray, data: Dataset, columns: Columns, trained_on: int
) -> None:
    """All clocks start on one date. Would a start at the subject's first row explain its values far better?"""
    first = data.clock(np.arange(len(data)), data.records.first)
    comparisons = _comparisons(
        ensemble, widths, data, columns, np.flatnonzero(np.abs(first) > 0.1 * data.scaling.horizon)
    )
    fresh = [k for k, history in comparisons.items() if history.better_shift(-first[[k]], trained_on)]
    if fresh:
        raise TableError(
            f"the values of {some([data.records.ids[k] for k in fresh])} are like those at the start of the training "
            f"records, and unlike theirs on the same dates. Pass --origin first if each subject's clock starts at "
            f"its first row, or --origin '{show_time(data.scaling.origin or 0, columns)}' if the date is what counts."
        )


def _starting_with_a_value(data: Dataset) -> np.ndarray:
    """A first row with a dose, or with no value, marks the start on purpose."""
    records = data.records
    measured, dosed = (
        frame.subject[frame.time.to_numpy() == records.first[frame.subject]].unique()
        for frame in (records.observations, records.doses)
    )
    return np.setdiff1d(measured, dosed)


class _Comparison:
    """One subject's values beside what the model expects, at each stage, of a subject that it knows nothing of."""

    def __init__(self, stages: np.ndarray, centre: np.ndarray, deviation: np.ndarray, values: pd.DataFrame):
        self.stages, self.centre, self.deviation = stages, centre, deviation
        self.time, self.variable, self.value = (
            values[name].to_numpy() for name in ("time", "variable", "value")
        )

    def better_shift(self, shifts: np.ndarray, trained_on: int) -> float:
        """The shift in time under which the values are ordinary, if without it they are not; else 0."""
        place = np.interp(self.time + np.append(0, shifts)[:, None], self.stages, np.arange(len(self.stages)))
        left = np.minimum(place.astype(int), len(self.stages) - 2)
        centre, deviation = (
            (left + 1 - place) * curve[left, self.variable] + (place - left) * curve[left + 1, self.variable]
            for curve in (self.centre, self.deviation)
        )
        squares = ((self.value - centre) / deviation) ** 2
        surprise = (squares / 2 + np.log(deviation)).sum(1) / len(np.unique(self.time))
        best = int(surprise.argmin())
        # Few training subjects understate how much subjects differ.
        plain = surprise[0] - surprise[best] > _SURPRISE * (1 + 10 / trained_on)
        closer = ((self.value - centre[best]) ** 2).sum() < ((self.value - centre[0]) ** 2).sum() / 4
        return float(shifts[best - 1]) if plain and closer and squares[best].mean() < 4 else 0.0


def _comparisons(
    ensemble: Ensemble, widths: np.ndarray, data: Dataset, columns: Columns, subjects: np.ndarray
) -> dict[int, _Comparison]:
    records, stages = data.records, np.linspace(0, data.scaling.horizon, _STAGES)
    values = records.observations.assign(time=data.time, value=data.value)
    # A shift would move the doses too, so only what came before them is compared.
    dosing_starts = pd.Series(data.dose_time).groupby(records.doses.subject.to_numpy()).min()
    values = values[
        values.subject.isin(subjects)
        & (values.censored == 0)
        & ~(values.time >= values.subject.map(dosing_starts))
    ]
    if values.empty:
        return {}
    with warnings.catch_warnings(action="ignore", category=OdeflowWarning):  # the history gave them already
        unknown = Dataset(
            replace(records, observations=records.observations[:0], doses=records.doses[:0]),
            columns,
            data.scaling,
        )
    subjects = values.subject.unique()
    bands = predict_bands(
        ensemble.members, widths, unknown, np.repeat(subjects, _STAGES), np.tile(stages, len(subjects))
    )
    centre, width = (moment.reshape(len(subjects), _STAGES, -1) for moment in bands)
    return {
        int(subjects[k]): _Comparison(stages, centre[k], width[k] / NORMAL_WIDTH, own)
        for k, (_, own) in enumerate(values.groupby("subject"))
    }
