"""Checks that a forecast's times are ones that the model knows, and that its clocks start rightly."""

import numpy as np

from odeflow.problem.errors import InputError, TableError
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.records import Records, warn
from odeflow.workflows.series.stages import Stages
from odeflow.workflows.series.timing import show_length, show_time
from odeflow.workflows.tables.names import some

MAX_SPANS = 100
_NEAR = 0.25  # of the training records' length


def check_reach(data: Dataset, columns: Columns, subject: np.ndarray, time: np.ndarray) -> None:
    """Warns of times well outside what training covered, and refuses absurd ones."""
    scaling = data.scaling
    observations = data.records.observations
    subject = np.append(subject, observations.subject)
    time = np.append(time, observations.time)
    share = (time - data.origins[subject]) / (scaling.horizon * scaling.span)
    beyond = np.abs(share - 0.5) - 0.5
    worst = int(beyond.argmax())
    if beyond[worst] <= _NEAR:
        return
    message = (
        f"the time {show_time(time[worst], columns)} of {data.records.ids[subject[worst]]!r} lies outside "
        f"the training records, which {_covered(data, columns, subject[worst])}"
    )
    if beyond[worst] > MAX_SPANS:
        raise InputError(f"{message}. Check their units and starting point.")
    warn(f"{message}. Neither the forecast nor its band has been checked there.")


def _covered(data: Dataset, columns: Columns, subject: int) -> str:
    start = data.origins[subject]
    end = start + data.scaling.horizon * data.scaling.span
    own = data.scaling.origin is None or data.records.origins is not None
    verb = "on this subject's clock run" if own else "run"
    return f"{verb} from {show_time(start, columns)} to {show_time(end, columns)}"


def check_origins(stages: Stages) -> None:
    """Stops at a history that plainly does not start where its clock does, unless the user said where."""
    data = stages.data
    if data.records.origins is not None or stages.trained_on < 2:
        return
    if data.scaling.origin is None:
        _check_own_origins(stages)
        return
    _check_overlap(data, stages.columns)
    if stages.columns.dates:
        _check_common_date(stages)


def _check_overlap(data: Dataset, columns: Columns) -> None:
    """A history from another year, or counted from another zero, shares no time with the training records."""
    records = data.records
    horizon = data.scaling.horizon
    first = data.clock(np.arange(len(data)), records.first)
    last = first.copy()
    np.maximum.at(last, records.observations.subject.to_numpy(), data.time)
    apart = np.flatnonzero((first > (1 + _NEAR) * horizon) | (last < -_NEAR * horizon))
    if len(apart):
        start = show_time(records.first[apart[0]], columns)
        raise TableError(
            f"the history of {some([records.ids[k] for k in apart])} starts at {start}, and shares no time "
            f"with the training records, which {_covered(data, columns, apart[0])}. Give the time or column "
            "that matches their origin with --origin, or pass --origin first to start each subject at its "
            "first row."
        )


def _check_own_origins(stages: Stages) -> None:
    """Each clock starts at the subject's first row. Would a later start explain its values far better?"""
    data = stages.data
    shifts = np.broadcast_to(stages.times[1:], (len(data), len(stages.times) - 1))
    late = stages.better_shifts(_starting_with_a_value(data.records), shifts)
    if late:
        delay = show_length(next(iter(late.values())) * data.scaling.span, stages.columns)
        raise TableError(
            f"the history of {some([data.records.ids[k] for k in late])} seems to start at a later stage "
            f"than the training records did: its values are like theirs about {delay} after their first row. "
            "Give it a row with an empty value at its true start, or name that start with --origin. If its "
            "first row is the start, pass --origin first."
        )


def _check_common_date(stages: Stages) -> None:
    """All clocks start on one date. Would a start at the first row explain a subject's values far better?"""
    data = stages.data
    first = data.clock(np.arange(len(data)), data.records.first)
    apart = np.flatnonzero(np.abs(first) > 0.1 * data.scaling.horizon)
    fresh = stages.better_shifts(apart, -first[:, None])
    if fresh:
        warn(
            f"the values of {some([data.records.ids[k] for k in fresh])} are like those at the start of the "
            "training records, and unlike theirs on the same dates. If each subject's clock starts at its "
            "first row, pass --origin first."
        )


def _starting_with_a_value(records: Records) -> np.ndarray:
    """A first row with a dose, or with no value, marks the start on purpose."""
    measured, dosed = (
        frame.subject[frame.time.to_numpy() == records.first[frame.subject]].unique()
        for frame in (records.observations, records.doses)
    )
    return np.setdiff1d(measured, dosed)
