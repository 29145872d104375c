"""Checks that a forecast's times are ones that the model knows, and that its clocks start rightly."""

import numpy as np

from odeflow.problem.errors import InputError, TableError
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.prediction import Predictor
from odeflow.workflows.series.records import Records, warn
from odeflow.workflows.series.stages import better_shifts, stage_times
from odeflow.workflows.series.timing import show_time

MAX_SPANS = 100
_NEAR = 0.25  # of the training records' length


def check_doses(predictor: Predictor) -> None:
    """A model that is a latent ODE alone has no steady state."""
    doses = predictor.data.records.doses
    if predictor.pool.experience is None and doses.interval.any():
        steady = predictor.data.records.named(doses.subject[doses.interval > 0].unique())
        raise TableError(
            f"{steady} has a dose at steady state, which this model's format does not have. "
            "Fit it again, or write the earlier doses with ADDL and II."
        )


def _is_windowed(predictor: Predictor) -> bool:
    return predictor.pool.experience is not None and not predictor.pool.experience.bounded


def check_reach(predictor: Predictor, subject: np.ndarray, time: np.ndarray) -> None:
    """Warns of times well outside what training covered, and refuses absurd ones."""
    data = predictor.data
    subject = np.append(subject, data.records.observations.subject)
    time = np.append(time, data.records.observations.time)
    share = (time - data.origins[subject]) / (data.scaling.horizon * data.scaling.span)
    beyond = np.abs(share - 0.5) - 0.5
    worst = int(beyond.argmax())
    if beyond[worst] <= MAX_SPANS and _is_windowed(predictor):
        # Such a series is meant to go on, so only the way ahead of its history counts, unless inputs lead it.
        latest = np.ones(len(data))
        np.maximum.at(latest, data.subject, data.time / data.scaling.horizon)
        beyond = np.maximum(share - latest[subject], -share) * (not data.columns.inputs)
        worst = int(beyond.argmax())
    if beyond[worst] <= _NEAR:
        return
    message = (
        f"the time {show_time(time[worst], data.columns)} of {data.records.ids[subject[worst]]!r} lies "
        f"outside the training records, which {_covered(data, subject[worst])}"
    )
    if beyond[worst] > MAX_SPANS:
        raise InputError(f"{message}. Check their units and starting point.")
    warn(f"{message}. Neither the forecast nor its band has been checked there.")


def _covered(data: Dataset, subject: int) -> str:
    start = data.origins[subject]
    end = start + data.scaling.horizon * data.scaling.span
    own = data.scaling.origin is None or data.records.origins is not None
    verb = "on this subject's clock run" if own else "run"
    return f"{verb} from {show_time(start, data.columns)} to {show_time(end, data.columns)}"


def check_origins(predictor: Predictor, trained_on: int) -> None:
    """Stops at a history that plainly does not start where its clock does, unless the user said where."""
    data = predictor.data
    if data.records.origins is not None or trained_on < 2 or _is_windowed(predictor):
        return
    if data.scaling.origin is None:
        _check_own_origins(predictor, trained_on)
        return
    first = data.clock(np.arange(len(data)), data.records.first)  # each subject's first row, in model units
    _check_overlap(data, first)
    if data.columns.dates:
        _check_common_date(predictor, first, trained_on)


def _check_overlap(data: Dataset, first: np.ndarray) -> None:
    """A history from another year, or counted from another zero, shares no time with the training records."""
    horizon = data.scaling.horizon
    last = first.copy()
    np.maximum.at(last, data.records.observations.subject.to_numpy(), data.time)
    apart = np.flatnonzero((first > (1 + _NEAR) * horizon) | (last < -_NEAR * horizon))
    if len(apart):
        start = show_time(data.records.first[apart[0]], data.columns)
        raise TableError(
            f"the history of {data.records.named(apart)} starts at {start}, and shares no time with the "
            f"training records, which {_covered(data, apart[0])}. Give the time or column that matches their "
            "origin with --origin, or pass --origin first to start each subject at its first row."
        )


def _check_own_origins(predictor: Predictor, trained_on: int) -> None:
    """Each clock starts at the subject's first row. Would a later start explain its values far better?"""
    data = predictor.data
    shifts = np.tile(stage_times(data)[1:], (len(data), 1))
    late = better_shifts(predictor, _starting_with_a_value(data.records), shifts, trained_on)
    if late:
        length = next(iter(late.values())) * data.scaling.span
        delay = f"{length:.4g} {data.columns.conventions.time_unit or ''}".strip()
        raise TableError(
            f"the history of {data.records.named(late)} seems to start at a later stage "
            f"than the training records did: its values are like theirs about {delay} after their first row. "
            "Give it a row with an empty value at its true start, or name that start with --origin. If its "
            "first row is the start, pass --origin first."
        )


def _check_common_date(predictor: Predictor, first: np.ndarray, trained_on: int) -> None:
    """All clocks start on one date. Would a start at the first row explain a subject's values far better?"""
    apart = np.flatnonzero(np.abs(first) > 0.1 * predictor.data.scaling.horizon)
    fresh = better_shifts(predictor, apart, -first[:, None], trained_on)
    if fresh:
        warn(
            f"the values of {predictor.data.records.named(fresh)} are like those at the start of the "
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
