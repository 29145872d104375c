"""The whole path of a solve, to evaluate at any times."""

import numpy as np
import torch
from torch import Tensor

from odeflow.field.ambient import without_autocast
from odeflow.integrate.outputs import LocalInterpolation
from odeflow.integrate.state import Move, State
from odeflow.integrate.timeline import Timeline
from odeflow.problem.columns import SortedColumns
from odeflow.problem.devices import moved
from odeflow.problem.errors import InputError
from odeflow.problem.schedule import Schedule, directions
from odeflow.torch_private.transforms import is_transformed, to_host


class DensePath:
    """Keeps every step's interpolant. At any time it gives what an output at that time would hold."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.system = timeline.system
        self._steps: list[LocalInterpolation] = []
        self._ends: list[np.ndarray] = []

    def add(self, move: Move) -> None:
        """Extends the path by one step."""
        if move.path is not None and move.covered is not None:
            _ = move.path.polynomial  # Built now, while the field is as it was.
            self._steps.append(move.path)
            self._ends.append(move.covered)

    def close(self, last: State) -> None:
        """Ends the path."""
        self._last = last
        self._sorted_ends = SortedColumns(np.maximum.accumulate([*self._ends, self.timeline.end + np.inf]))

    def __call__(self, times: Tensor) -> list[Tensor]:
        """The leaves `[N, ...]` at times `[N, 1 or clocks]`."""
        layout = self.system.layout
        positions = checked_positions(self.timeline.schedule, times, self.system.clocks)
        values = positions * self.timeline.direction
        which = self._sorted_ends.count_below(np.nextafter(positions, np.inf)).ravel()
        variations = None
        if times.requires_grad or is_transformed():
            variations = moved(times - times.detach(), layout.device, layout.dtype)
            variations = variations.expand(values.shape).reshape(-1)
        order = np.argsort(which, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(which[order])) + 1) if len(order) else []
        with without_autocast(layout.device):
            parts = [self._evaluate(which[slots[0]], slots, values.ravel(), variations) for slots in groups]
            empty = self._last.carry.point.y.reshape(self.system.clocks, -1)[:0]
            states = torch.cat([empty, *parts])[self.system.tensor(np.argsort(order))]
            return layout.unpack(states.reshape(-1, layout.rows, layout.width))

    def _evaluate(
        self, which: int, slots: np.ndarray, times: np.ndarray, variations: Tensor | None
    ) -> Tensor:
        system = self.system
        clock = slots % self.system.clocks
        if which == len(self._steps):  # Past an event that stopped the clock, or past a failure.
            y = self._last.carry.point.y.reshape(system.clocks, -1)
            return y.where(system.column(self._last.clocks.status == 0), torch.nan)[system.tensor(clock)]
        step = self._steps[which]
        variation = None if variations is None else variations[system.tensor(slots)]
        return step.at(clock, times[slots] - step.start[clock], variation)


def checked_positions(schedule: Schedule, times: Tensor, clocks: int) -> np.ndarray:
    """Those of the times, `[N, clocks]`, with any that rounding put just outside the span moved in."""
    if times.shape[1] not in (1, clocks):
        raise InputError(
            f"The times have {times.shape[1]} columns, but the solve had {clocks} clock(s). "
            "Give one column, or solve with per_sample=True."
        )
    ends = schedule.times[[0, -1]] * np.ones(clocks)
    direction = directions(ends)
    positions = to_host(times).astype(float) * direction
    inside = positions.clip(*(ends * direction))
    slack = max(torch.finfo(times.dtype).eps, torch.finfo(schedule.t.dtype).eps) * np.abs(inside)
    outside = ~(np.abs(positions - inside) <= slack)
    if outside.any():
        row, clock = np.argwhere(outside)[0]
        first, last = ends[:, clock]
        asked = positions[row, clock] * direction[clock]
        raise InputError(
            f"The time {asked:g} lies outside the solve, from {first:g} to {last:g}. Solve over it."
        )
    return inside
