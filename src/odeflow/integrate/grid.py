"""Steps of one clock from point to point of a grid that is known ahead."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.integrate.options import Options
from odeflow.integrate.outputs import LocalInterpolation, Saved, interpolate
from odeflow.integrate.state import Carry, Move, Record, State
from odeflow.integrate.stepper import Stepper
from odeflow.integrate.timeline import Interval, Timeline
from odeflow.methods.base import Point, Step, Trial
from odeflow.problem.devices import in_float64
from odeflow.torch_private.transforms import is_transformed, to_host

_START = np.zeros(1)
_YES = np.ones(1, bool)
_NO = np.zeros(1, bool)


def inner_points(grid: Tensor) -> Tensor | None:
    """`[K, 1]`: the grid's distinct points strictly between the ends."""
    if len(grid) == 2:
        return None
    points = to_host(grid)
    is_strict = (points[1:] > points[:-1]).all() or (points[1:] < points[:-1]).all()
    if is_strict and grid.is_cpu and not (grid.requires_grad or is_transformed()):
        return torch.from_numpy(points[1:-1, None].astype(np.float64))
    inside = (points - points[-1]) * np.sign(points[-1] - points[0]) < 0
    (index,) = np.nonzero(inside[1:] & (points[1:] != points[:-1]))
    return in_float64(grid[torch.from_numpy(index + 1), None])


def _entries(table: Tensor) -> Sequence[Tensor] | Tensor:
    """Something to index by step. Taking a table apart at once is faster, but each entry costs memory."""
    return table.unbind() if len(table) <= 4096 else table


class GridStepper(Stepper):
    """The grid's points are its timeline's stops. Plain steps come from tables, with little bookkeeping."""

    def __init__(self, system: System, options: Options, derivatives: int, sensitive: bool) -> None:
        assert options.grid is not None
        with torch.enable_grad():
            timeline = Timeline(system, inner_points(options.grid(system.problem)), options.perturb)
        super().__init__(timeline, options, derivatives, sensitive)
        self._is_plain = not (self.events or timeline.schedule.dense)
        self._points = np.concatenate([timeline.start[None], timeline.stops])
        self._lengths = np.diff(self._points, axis=0)
        self._counts = np.arange(len(self._points))[:, None]
        self._sizes = _entries(system.tensor((self._lengths * timeline.direction)[..., None]))
        self._tables: dict[bytes, Sequence[Tensor] | Tensor] = {}
        # As in any step, an output on a stop belongs to the step after it; going backward, before it.
        side: Literal["left", "right"] = "left" if timeline.direction[0] > 0 else "right"
        self._written = timeline.outputs[:, 0].searchsorted(timeline.stops, side)
        self._written[-1] = len(timeline.outputs)

    def advance(self, state: State) -> Move:
        clocks, carry, *_ = state
        binding = self.system.binding
        index = clocks.segment.item()
        interval = Interval(clocks.position, self._points[index + 1], _YES, clocks.segment)
        attempt = self.announce(interval, carry.point.y)
        is_plain = self._is_plain and carry.variation is None
        at_start = binding.snapshot() if self.sensitive else None
        if is_plain and index and carry.point.slope is None:
            start = carry.point._replace(slope=self.system(self._times(index, _START)[0], carry.point.y))
        else:
            start = self.start(clocks, carry)
        record = Record(state, interval, _YES, (at_start, binding.snapshot() if self.sensitive else None))
        if is_plain:
            times = partial(self._times, index)
            step = Step(self.system, self.norm, self._sizes[index], times, self.derivatives, None)
            trial = self.options.method.attempt(step, start)
        else:
            trial, path = self.attempt(interval, start, carry.variation)
        if attempt and self.options.observer:
            self.options.observer.after(attempt, start, trial.end, _YES)
        if is_plain:
            return self._tabulated(record, start, trial)
        return self.commit(self.with_events(record, path, _NO), start, trial, path)

    def _times(self, index: int, nodes: np.ndarray) -> Sequence[Tensor]:
        """The field's `t` at fractions of a step, from a table of them for all steps."""
        key = nodes.tobytes()
        if key not in self._tables:
            times = self.timeline.inside(self._points[:-1] + self._lengths * nodes, self._counts[:-1])
            self._tables[key] = _entries(self.system.time_tensor(times.ravel()))
        return tuple(self._tables[key][index * len(nodes) : (index + 1) * len(nodes)])

    def _tabulated(self, record: Record, start: Point, trial: Trial) -> Move:
        """What `commit` would give."""
        clocks = record.state.clocks
        count = clocks.segment.item() + 1
        is_last = count == len(self._lengths)
        after = clocks._replace(
            position=record.interval.end,
            segment=self._counts[count - is_last],
            saved=self._written[count - 1],
            fresh=_NO,
            running=_NO if is_last else _YES,
            accepted=self._counts[count],
        )
        saved = self._outputs(record.interval, start, trial, clocks.saved, after.saved)
        return Move(State(after, Carry(trial.end, None)), saved, record)

    def _outputs(
        self, interval: Interval, start: Point, trial: Trial, first: np.ndarray, last: np.ndarray
    ) -> list[Saved]:
        count = last.item() - first.item()
        if not count:
            return []
        position = self.timeline.outputs.item(first.item())
        if count == 1 and position in (interval.start.item(), interval.end.item()):
            y = start.y if position == interval.start.item() else trial.end.y
            return [Saved(first, y.reshape(1, -1))]
        t0, h = np.stack([interval.start, interval.end - interval.start]) * self.timeline.direction
        path = LocalInterpolation(self.system, start.y, trial.interpolant, t0, h)
        return [interpolate(self.timeline, path, trial.end.y, first, last)]
