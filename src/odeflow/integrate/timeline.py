"""The times that are known before a solve: where to land, and where to save."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.problem.columns import SortedColumns
from odeflow.problem.devices import moved
from odeflow.problem.schedule import Stops, directions


class Interval(NamedTuple):
    """One attempt, per clock: from the position `start` to `end`, which is the next stop if it `lands`."""

    start: np.ndarray
    end: np.ndarray
    lands: np.ndarray
    segment: np.ndarray

    def only(self, moving: np.ndarray) -> "Interval":
        """The same, with all other clocks standing still."""
        return Interval(self.start, np.where(moving, self.end, self.start), self.lands & moving, self.segment)


class Timeline:
    """A schedule's positions, with a column for every clock, and the variations of its times.

    Args:
        grid: `[K, 1]`, points that take the place of the stops, but at which the field is smooth.
        perturb: As in `Options`.

    Attributes:
        outputs: `[T, clocks]`.
        stops: `[K, clocks]`, where each segment ends, and `starts` where it begins.
        last: Per clock, the segment that ends its solve.
        jump: `[K, clocks]`, each stop's index among the jumps, or -1.
    """

    def __init__(self, system: System, grid: Tensor | None = None, perturb: bool = False) -> None:
        self.system = system
        self.schedule = schedule = system.problem.schedule
        self.clocks = np.arange(system.clocks)
        times = schedule.times * np.ones(system.clocks)
        self.direction = directions(times)
        self.outputs = times * self.direction
        self.sorted_outputs = SortedColumns(self.outputs)
        self.start = self.outputs[0]
        self.end = self.outputs[-1]
        self.is_smooth = grid is not None
        self._groups = schedule.stops if grid is None else grid, schedule.jump_times
        order = Stops.forward(times, *self._groups)
        self.stops = order.positions
        self.starts = np.concatenate([self.start[None], self.stops[:-1]])
        self.last = order.last
        self.jump = order.changes
        self._source = order.source
        self._low, self._high = self._windows(perturb)

    def span(self, position: np.ndarray) -> np.ndarray:
        """The length of each clock's solve. One without an end is as long as it has run by `position`."""
        scale = self.schedule.time_scale
        return self.end - self.start if scale is None else np.maximum(position - self.start, scale)

    def _windows(self, perturb: bool) -> tuple[np.ndarray, np.ndarray]:
        """Per segment, the positions between which the field is called.

        They lie one unit in the last place inside the stops, where the field may be discontinuous.
        """
        if not perturb and (self.schedule.stops_are_grid or not self.schedule.has_stops):
            return self.starts, self.stops
        kind = np.float32 if self.schedule.time_dtype == torch.float32 else np.float64
        segment = np.arange(len(self.starts))[:, None]
        after_starts = np.nextafter(self.starts.astype(kind), kind(np.inf))
        before_stops = np.nextafter(self.stops.astype(kind), kind(-np.inf))
        low = np.where((segment > 0) | perturb, after_starts, self.starts)
        high = np.where((segment < self.last) | perturb, before_stops, self.stops)
        return np.where(low > high, self.stops, low), np.where(low > high, self.stops, high)

    def inside(self, positions: np.ndarray, segment: np.ndarray) -> np.ndarray:
        """The times for positions `[..., clocks]`, kept inside each clock's segment."""
        index = segment.item() if segment.size == len(self.clocks) == 1 else (segment, self.clocks)
        return np.minimum(np.maximum(positions, self._low[index]), self._high[index]) * self.direction

    def field_times(
        self, positions: np.ndarray, segment: np.ndarray, variation: Tensor | None = None
    ) -> Sequence[Tensor]:
        """The field's `t` for each row of positions `[n, clocks]`, carrying the gradient of `variation`."""
        exact = self._exact(positions, segment) if self.schedule.signals else None
        return self.system.times(self.inside(positions, segment), variation, exact)

    def _exact(self, positions: np.ndarray, segment: np.ndarray) -> np.ndarray:
        """The times at which signals are read. They keep off both ends of a segment, but only in float64."""
        low = np.nextafter(self.starts[segment, self.clocks], np.inf)
        high = np.nextafter(self.stops[segment, self.clocks], -np.inf)
        return np.minimum(np.maximum(positions, low), high) * self.direction

    @property
    def needs_gradient(self) -> bool:
        """Whether any of its times does."""
        return any(t is not None and t.requires_grad for t in (self.schedule.t, *self._groups))

    @cached_property
    def output_variations(self) -> Tensor:
        """`[T, clocks]` zeros that carry the gradient of the output times."""
        return self._variations(self.schedule.t.reshape(len(self.outputs), -1))

    def stop_variations(self, segment: np.ndarray) -> Tensor:
        """`[clocks]` zeros that carry the gradient of the stop that ends each clock's segment."""
        source = self.system.tensor(self._source[segment, self.clocks])
        return self._given_variations[source, self.system.tensor(self.clocks)]

    @cached_property
    def _given_variations(self) -> Tensor:
        given = [self._variations(times) for times in self._groups if times is not None]
        return torch.cat([*given, self.output_variations[-1:]])

    def _variations(self, times: Tensor) -> Tensor:
        times = moved(times, self.system.layout.device, self.system.layout.dtype)
        return torch.where(times.isfinite(), times - times.detach(), 0).expand(-1, len(self.clocks))

    def jump_deltas(self, jump: np.ndarray) -> Tensor:
        """The packed change of state when each clock meets its jump `jump[clock]`, or none at -1."""
        system = self.system
        index = np.maximum(jump, 0)
        rows = (int(index[0]),) if system.clocks == 1 else (system.tensor(index), system.tensor(self.clocks))
        deltas = system.layout.pack([leaf[rows] for leaf in self.schedule.jump_deltas])
        return torch.where(system.column(jump >= 0), deltas * system.column(self.direction), 0)
