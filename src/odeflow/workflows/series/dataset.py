"""Records in model units, stored without padding. Only a minibatch is ever padded."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.problem.errors import OdeflowWarning, TableError
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.records import Records, warn
from odeflow.workflows.series.scaling import Scaling
from odeflow.workflows.series.timing import show_time
from odeflow.workflows.tables.names import some

_CHUNK_CELLS = 250_000
_PIECES = 4  # of an infusion, for the latent ODE
_LARGEST = 1e6  # a value in model units, well within float32
_MOMENT = 1e-6  # how long before a dose its trough is, in model units


def moment(clock: np.ndarray) -> np.ndarray:
    """A time too short to matter, which float32 can still tell apart at `clock`."""
    return _MOMENT * np.maximum(np.abs(clock), 1)


def like_sized(sizes: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Splits items into batches that hold about `most` when padded to their largest. Yields positions."""
    order = np.argsort(-sizes, kind="stable")
    start = 0
    while start < len(order):
        stop = start + max(most // sizes[order[start]], 1)
        yield order[start:stop]
        start = stop


class Ragged:
    """Finds each subject's entries in arrays that are sorted by subject."""

    def __init__(self, subject: np.ndarray, subjects: int):
        self.counts = np.bincount(subject, minlength=subjects)
        self.starts = np.cumsum(self.counts) - self.counts

    def of(self, subject: int) -> np.ndarray:
        """The indices of one subject's entries."""
        return self.starts[subject] + np.arange(self.counts[subject])

    def take(self, subjects: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns these subjects' entries: their indices, ranks within the subject, and batch columns."""
        counts = self.counts[subjects]
        column = np.repeat(np.arange(len(subjects)), counts)
        rank = np.arange(len(column)) - (np.cumsum(counts) - counts)[column]
        return self.starts[subjects][column] + rank, rank, column


class Dataset:
    """Scaled records.

    Attributes:
        time: Each observation's time; `subject`, `variable`, `value` and `censored` likewise.
        first_dose: The time from which each subject has been dosed; infinite if it never is.
        row: Each observation's row in its series. A time takes several rows if a variable repeats at it.
        visit: Which of its subject's distinct times each observation is at.
        rows: How many rows each subject has; `visits` likewise.
    """

    def __init__(self, records: Records, columns: Columns, scaling: Scaling, history: bool = False):
        self.records = records
        self.columns = columns
        self.scaling = scaling
        self.origins = scaling.origins(records)
        size = len(records.ids)
        frame = records.observations
        subject = frame.subject.to_numpy()
        self.subject = subject
        self.variable = frame.variable.to_numpy()
        self.observations = Ragged(subject, size)
        self.doses = Ragged(records.doses.subject.to_numpy(), size)
        self.time = self.clock(subject, frame.time.to_numpy(), frame.before.to_numpy())
        self.censored = frame.censored.to_numpy()
        self._any_censored = bool(self.censored.any())
        self.value = self._scaled_values(history)
        self.row, self.visit = _rows_and_visits(frame, self.observations)
        self.rows = np.zeros(size, np.int32)
        self.visits = np.zeros(size, np.int32)
        np.maximum.at(self.rows, subject, self.row + 1)
        np.maximum.at(self.visits, subject, self.visit + 1)
        self.dose_time = self.clock(records.doses.subject.to_numpy(), records.doses.time.to_numpy())
        self.dose = records.doses.amount.to_numpy() / scaling.dose
        self.first_dose = np.full(size, np.inf)
        steady = records.doses.interval.to_numpy() > 0
        np.minimum.at(
            self.first_dose, records.doses.subject, self.dose_time - 2 * steady * moment(self.dose_time)
        )
        self.covariates = scaling.covariates(records)
        if (self.dose_time < 0).any():
            early = records.doses.subject.iloc[int(self.dose_time.argmin())]
            start = show_time(self.origins[early], columns)
            raise TableError(
                f"{records.ids[early]!r} has a dose before {start}, where the training records began. "
                "Measure its times from the same starting point, or give its own with --origin."
            )

    def __len__(self) -> int:
        return len(self.rows)

    def in_own_units(self, variable: int, index: np.ndarray) -> np.ndarray:
        """These observations of one variable as the table has them, but with outliers drawn in."""
        given = self.records.observations.value.to_numpy()[index]
        transform = self.scaling.variables[variable]
        is_kept = np.abs(transform.forward(given) - self.value[index]) <= 1e-5 * (
            1 + np.abs(self.value[index])
        )
        return np.where(is_kept, given, transform.inverse(self.value[index].astype(float)))

    def of_variable(self, variable: int) -> np.ndarray:
        """The indices of its observations."""
        return np.flatnonzero(self.variable == variable)

    @cached_property
    def floors(self) -> np.ndarray:
        """`(subjects, V)`: a variable that was never negative, in training or in a history, stays so."""
        least = np.tile(self.scaling.least, (len(self), 1))
        np.minimum.at(least, (self.subject, self.variable), self.records.observations.value.to_numpy())
        return np.where(least >= 0, least / 100, -np.inf)

    @cached_property
    def _inputs(self) -> tuple[Ragged, np.ndarray, np.ndarray]:
        subject, k, time, value = (column.to_numpy() for _, column in self.records.inputs.items())
        centre, scale = np.array(self.scaling.inputs)[k].T
        ragged = Ragged(subject * len(self.scaling.inputs) + k, len(self) * len(self.scaling.inputs))
        return ragged, self.clock(subject, time).astype(float), (value - centre) / scale

    def steps(self, subject: int, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The times and scaled values of a subject's input `k`. If it has none, it is average."""
        ragged, clock, value = self._inputs
        index = ragged.of(subject * len(self.scaling.inputs) + k)
        return (clock[index], value[index]) if len(index) else (np.zeros(1), np.zeros(1))

    def part(self, **kept: pd.DataFrame) -> "Dataset":
        """The same subjects with only some `observations` or `doses`. It repeats none of the warnings."""
        with warnings.catch_warnings(action="ignore", category=OdeflowWarning):
            return Dataset(replace(self.records, **kept), self.columns, self.scaling)  # type: ignore[arg-type]

    def clock(self, subject: np.ndarray, time: np.ndarray, before: np.ndarray | None = None) -> np.ndarray:
        """Converts times to model units. They are rounded only after a large offset has been taken off.

        Those marked `before` move a moment back, since a solve's output at a dose's time includes the dose.
        """
        clock = ((time - self.origins[subject]) / self.scaling.span).astype(np.float32)
        if before is not None:
            clock[before] -= moment(clock[before])
        return clock

    def batch(self, subjects: np.ndarray, device: torch.device) -> tuple[SeriesBatch, Tensor]:
        """Returns these subjects' series, and the visit of each row, `(T, B)`."""
        index, _, column = self.observations.take(subjects)
        row = self.row[index]
        shape = (max(self.rows[subjects].max(), 1), len(subjects))
        times = np.full(shape, -np.inf, np.float32)
        visit = np.zeros(shape, np.int32)
        values = np.full((*shape, len(self.scaling.variables)), np.nan, np.float32)
        times[0] = 0
        times[row, column] = self.time[index]
        visit[row, column] = self.visit[index]
        values[row, column, self.variable[index]] = self.value[index]
        times = np.maximum.accumulate(times)
        arrays = {"times": times, "values": values, "covariates": self.covariates[subjects]}
        if self._any_censored:
            arrays["censored"] = np.zeros_like(values)
            arrays["censored"][row, column, self.variable[index]] = self.censored[index]
        index, rank, column = self.doses.take(subjects)
        if len(index):
            arrays |= self._boluses(index, (rank, column), len(subjects))
        series = SeriesBatch(**{name: torch.from_numpy(array).to(device) for name, array in arrays.items()})
        return series, torch.from_numpy(visit).to(device)

    def _boluses(
        self, index: np.ndarray, cells: tuple[np.ndarray, np.ndarray], size: int
    ) -> dict[str, np.ndarray]:
        """The `dose_times` and `doses` of a batch."""
        duration = self.records.doses.duration.to_numpy()[index, None] / self.scaling.span
        pieces = np.where(duration > 0, _PIECES, 1)
        piece = np.arange(pieces.max())
        times = np.full((cells[0].max() + 1, len(piece), size), np.nan, np.float32)
        amounts = np.zeros_like(times)
        middles = self.dose_time[index, None] + duration * (piece + 0.5) / _PIECES
        times[cells[0], :, cells[1]] = np.where(piece < pieces, middles, np.nan)
        amounts[cells[0], :, cells[1]] = self.dose[index, None] * (piece < pieces) / pieces
        return {"dose_times": times.reshape(-1, size), "doses": amounts.reshape(-1, size)}

    def chunks(self, subjects: np.ndarray, extra_rows: np.ndarray | int = 0) -> Iterator[np.ndarray]:
        """Splits `subjects` into batches of like length and bounded size. Yields positions in `subjects`."""
        rows = self.rows[subjects] + self.doses.counts[subjects] + extra_rows + 1
        return like_sized(rows * max(len(self.scaling.variables), 16), _CHUNK_CELLS)

    def _scaled_values(self, history: bool) -> np.ndarray:
        """Outliers are drawn in to their transform's fences. In a history, two in a row are believed."""
        frame = self.records.observations
        scaled = np.empty(len(frame), np.float32)
        far = np.zeros(len(frame), bool)
        for variable, index in frame.groupby("variable").indices.items():
            transform = self.scaling.variables[variable]  # type: ignore[call-overload]
            x = transform.forward(frame.value.to_numpy()[index])
            fenced = np.clip(x, transform.low, transform.high)
            side = np.sign(x - fenced)
            believed = history and _in_runs(frame.subject.to_numpy()[index], side)
            scaled[index] = np.where(believed, np.clip(x, -_LARGEST, _LARGEST), fenced)
            far[index] = side != 0
        outliers = frame[far & (frame.censored == 0)]
        if len(outliers):
            names = some([self.columns.variables[k] for k in outliers.variable.unique()])
            example = f"{outliers.value.iloc[0]:g} for {self.records.ids[outliers.subject.iloc[0]]!r}"
            warn(
                f"{len(outliers)} values of {names} lie far outside the usual range, such as {example}. "
                "Check for typos and units."
            )
        return scaled


def _in_runs(subject: np.ndarray, side: np.ndarray) -> np.ndarray:
    """Marks the values whose neighbour in the same series is on the same side of the fences."""
    pairs = (np.diff(subject) == 0) & (np.diff(side) == 0)
    return np.append(pairs, False) | np.append(False, pairs)


def _rows_and_visits(observations: pd.DataFrame, ragged: Ragged) -> tuple[np.ndarray, np.ndarray]:
    if observations.empty:
        return np.zeros(0, np.int32), np.zeros(0, np.int32)
    subject = observations.subject.to_numpy()
    moved = (np.diff(subject) != 0) | (np.diff(observations.time) != 0) | np.diff(observations.before)
    new_visit = np.append(True, moved)
    new_cell = new_visit | np.append(True, np.diff(observations.variable) != 0)
    position = np.arange(len(subject), dtype=np.int32)
    repeat = position - np.maximum.accumulate(position * new_cell)
    heights = np.maximum.reduceat(repeat, np.flatnonzero(new_visit)) + 1
    visit = np.cumsum(new_visit, dtype=np.int32) - 1
    top = (np.cumsum(heights, dtype=np.int32) - heights)[visit]
    first = ragged.starts.astype(np.int32)[subject]
    return top - top[first] + repeat, visit - visit[first]
