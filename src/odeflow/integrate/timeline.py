"""The times that are known before a solve: where to land, and where to save."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.problem.devices import moved
from odeflow.torch_private.transforms import to_host


class SortedColumns:
    """Binary search in every column of a matrix at once."""

    def __init__(self, values: np.ndarray) -> None:
        self._length, columns = values.shape
        self._is_shared = columns == 1
        self._keys = values[:, 0] if self._is_shared else _keys(np.arange(columns), values).T.ravel()

    def count_below(self, limits: np.ndarray) -> np.ndarray:
        """For limits `[..., columns]`, how many entries of each column are smaller."""
        if self._is_shared:
            return self._keys.searchsorted(limits)
        columns = np.arange(limits.shape[-1])
        return self._keys.searchsorted(_keys(columns, limits)) - columns * self._length


def _keys(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """NumPy orders complex numbers by real part first, which sorts by column and then by value."""
    keys = np.empty(values.shape, complex)
    keys.real, keys.imag = columns, values
    return keys


class Timeline:
    """Output times and stops, per clock, as *positions*: times multiplied by the clock's direction.

    Stops are the user's stops, the jump times and the end, in the order in which they are met. Segment k
    ends at stop k. Stops that coincide bound a segment of no length, so each keeps its own gradient.

    Attributes:
        outputs: `[T, clocks]`.
        stops: `[K, clocks]`.
        last: Per clock, the index of the stop that is its end.
        source: `[K, clocks]`, each stop's row in the user's stops, jump times and end laid end to end.
        jump: `[K, clocks]`, each stop's index among the jumps, or -1.
    """

    def __init__(self, system: System, stops: Tensor | None = None) -> None:
        """`stops`, if given, stand in for the problem's."""
        self.system, problem = system, system.problem
        self.clocks = np.arange(system.clocks)
        self.direction = np.where(problem.times[-1] < problem.times[0], -1.0, np.ones(system.clocks))
        self.outputs = problem.times * self.direction
        self.start, self.end = self.outputs[0], self.outputs[-1]
        self.span = self.end - self.start
        self.sorted_outputs = SortedColumns(self.outputs)
        stops = problem.stops if stops is None else stops
        self._given = [times for times in (stops, problem.jump_times) if times is not None]
        self._sort_stops()
        self._low, self._high = self._windows()

    def _sort_stops(self) -> None:
        stops = np.concatenate([*(to_host(times) * self.direction for times in self._given), self.end[None]])
        inside = (stops >= self.start) & (stops <= self.end)
        self.source = np.argsort(np.where(inside, stops, np.inf), 0, kind="stable")
        self.stops = np.where(inside, stops, self.end)[self.source, self.clocks]
        self.last = inside.sum(0) - 1
        jump_times = self.system.problem.jump_times
        first_jump = len(stops) - 1 - (0 if jump_times is None else len(jump_times))
        self.jump = np.where(
            (self.source >= first_jump) & (self.source < len(stops) - 1), self.source - first_jump, -1
        )

    def _windows(self) -> tuple[np.ndarray, np.ndarray]:
        """Per segment, the positions between which the field is called.

        They lie one unit in the last place inside the stops, where the field may be discontinuous.
        """
        if not self._given:
            return self.start[None], self.stops
        kind = np.float32 if self.system.problem.time_dtype == torch.float32 else np.float64
        rounded = self.stops.astype(kind)
        low = np.concatenate([self.start[None], np.nextafter(rounded[:-1], kind(np.inf))])
        is_end = np.arange(len(rounded))[:, None] >= self.last
        high = np.where(is_end, self.stops, np.nextafter(rounded, kind(-np.inf)))
        return np.where(low > high, self.stops, low), np.where(low > high, self.stops, high)

    def inside(self, positions: np.ndarray, segment: np.ndarray) -> np.ndarray:
        """The times for positions `[..., clocks]`, kept inside each clock's segment."""
        low, high = self._low[segment, self.clocks], self._high[segment, self.clocks]
        return np.minimum(np.maximum(positions, low), high) * self.direction

    def field_times(
        self, positions: np.ndarray, segment: np.ndarray, shift: Tensor | None = None
    ) -> Sequence[Tensor]:
        """The field's `t` for each row of positions `[n, clocks]`, carrying the gradient of `shift`."""
        return self.system.times(self.inside(positions, segment), shift)

    @cached_property
    def output_shifts(self) -> Tensor:
        """`[T, clocks]` zeros that carry the gradient of the output times."""
        return self._shifts(self.system.problem.t.reshape(len(self.outputs), -1))

    def stop_shifts(self, segment: np.ndarray) -> Tensor:
        """`[clocks]` zeros that carry the gradient of the stop that ends each clock's segment."""
        return self._stop_shifts[
            self.system.tensor(self.source[segment, self.clocks]), self.system.tensor(self.clocks)
        ]

    @cached_property
    def _stop_shifts(self) -> Tensor:
        return torch.cat([*map(self._shifts, self._given), self.output_shifts[-1:]])

    def _shifts(self, times: Tensor) -> Tensor:
        times = moved(times, self.system.layout.device, self.system.layout.dtype)
        return torch.where(times.isfinite(), times - times.detach(), 0).expand(-1, len(self.clocks))

    def jump_deltas(self, jump: np.ndarray) -> Tensor:
        """The packed change of state when each clock meets its jump `jump[clock]`, or none at -1."""
        system, index = self.system, np.maximum(jump, 0)
        rows = (int(index[0]),) if system.clocks == 1 else (system.tensor(index), system.tensor(self.clocks))
        deltas = system.layout.pack([leaf[rows] for leaf in system.problem.jump_deltas])
        return torch.where(system.column(jump >= 0), deltas * system.column(self.direction), 0)
