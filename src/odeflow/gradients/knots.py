"""The times at which the adjoint changes abruptly, and those at which its rebuilt path is checked."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.integrate.timeline import Timeline
from odeflow.problem.devices import in_float64
from odeflow.problem.problem import Problem


class Leg(NamedTuple):
    """The way back from one knot to the one before, for all clocks in one solve.

    Its own time τ runs from 0 to `length`, and a clock is then at the position `start - τ·speed`.

    Attributes:
        segment: Per clock, the timeline's segment in which the leg lies.
        checks: The number and the τ of each check on the way, in order.
    """

    start: np.ndarray
    speed: np.ndarray
    length: float
    segment: np.ndarray
    checks: list[tuple[int, float]]


class Knots:
    """Each clock's outputs and stops, merged in the order in which the forward solve meets them.

    Attributes:
        position: `[N, clocks]`.
        output: Each knot's index among the outputs, or -1.
        stop: Its index among the timeline's stops, or -1.
        rank: `[T + checks, clocks]`, where each output, then each check, falls among both.
    """

    def __init__(self, timeline: Timeline, checks: int) -> None:
        self.timeline, count = timeline, len(timeline.outputs)
        positions = np.concatenate([timeline.outputs, timeline.stops[:-1]])
        # At one time, an output comes after the jumps going forward, and before them going backward.
        is_output = (np.arange(len(positions)) < count)[:, None]
        order = np.lexsort((is_output * timeline.direction, positions), 0)
        self.position = np.take_along_axis(positions, order, 0)
        self.output = np.where(order < count, order, -1)
        self.stop = np.where((order >= count) & (order - count < timeline.last), order - count, -1)
        self.segment: np.ndarray = np.cumsum(self.stop >= 0, 0) - (self.stop >= 0)
        self._gaps = np.diff(self.position, axis=0)
        self._lengths = self._gaps.max(1, initial=0)
        self._place_checks(checks if self._lengths.any() else 0)

    def _place_checks(self, count: int) -> None:
        ends = np.cumsum(self._lengths)
        at = (np.arange(count) + 0.382) / max(count, 1) * self._lengths.sum()
        self._check_leg = ends.searchsorted(at)
        self._check_tau = ends[self._check_leg] - at
        back = (self._check_tau / self._lengths[self._check_leg])[:, None] * self._gaps[self._check_leg]
        self._checks = np.maximum(self.position[self._check_leg + 1] - back, self.position[self._check_leg])
        self._order = np.argsort(np.concatenate([self.timeline.outputs, self._checks]), 0, kind="stable")
        self.rank = np.argsort(self._order, 0)

    def leg(self, knot: int) -> Leg | None:
        """The leg from `knot` back to the one before, unless it has no length."""
        if not knot or not (length := self._lengths[knot - 1]):
            return None
        checks = [
            (int(check), self._check_tau[check]) for check in np.flatnonzero(self._check_leg == knot - 1)
        ]
        return Leg(
            self.position[knot], self._gaps[knot - 1] / length, length, self.segment[knot], checks[::-1]
        )

    def with_checks(self, problem: Problem) -> Problem:
        """The problem with the checks among its output times."""
        columns, checks = self.rank.shape[1], self._checks * self.timeline.direction
        t = in_float64(problem.t).reshape(len(problem.times), -1).expand(-1, columns)
        t = torch.cat([t, torch.from_numpy(checks).to(t.device)]).gather(
            0, torch.from_numpy(self._order).to(t.device)
        )
        times = np.take_along_axis(np.concatenate([self.timeline.outputs, self._checks]), self._order, 0)
        return replace(problem, t=t if problem.per_sample else t[:, 0], times=times * self.timeline.direction)

    def without_checks(self, leaf: Tensor) -> Tensor:
        """The user's outputs, of a leaf that has the checks' too."""
        rank = torch.from_numpy(self.rank[: len(self.timeline.outputs)]).to(leaf.device)
        return (
            leaf[rank[:, 0]]
            if rank.shape[1] == 1
            else leaf[rank, torch.arange(rank.shape[1], device=leaf.device)]
        )
