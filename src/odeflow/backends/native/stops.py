"""The stops of a solve in the order in which each clock meets them, as stepping/timeline.py has them."""

import numpy as np
import torch
from torch import Tensor

from odeflow.core.problem import Problem


class Stops:
    """Segment k ends at stop k. Arrays have a column per clock, or one for all.

    Attributes:
        positions: `[K, columns]`, times multiplied by the clock's direction.
        source: Each stop's row in the user's stops, jump times and end, laid end to end.
        jumps: Each stop's index among the jumps, or -1.
        last: `[columns]`, the stop that is the clock's end.
    """

    def __init__(self, problem: Problem) -> None:
        self._given = [problem.stops, problem.jump_times]
        times, given = problem.times, [x.numpy(force=True) for x in self._given if x is not None]
        self.columns = max(x.shape[1] for x in (times, *given))
        direction = np.broadcast_to(np.where(times[-1] < times[0], -1.0, 1.0), self.columns)
        start, end = times[0] * direction, times[-1] * direction
        stops = np.concatenate([x * direction for x in (*given, times[-1:])])
        inside = (stops >= start) & (stops <= end)
        self.source = np.ascontiguousarray(np.argsort(np.where(inside, stops, np.inf), 0, kind="stable"))
        self.positions = np.ascontiguousarray(np.take_along_axis(stops, self.source, 0))
        self.last = inside.sum(0) - 1
        first_jump = 0 if problem.stops is None else len(problem.stops)
        self.jumps = np.where(
            (self.source >= first_jump) & (self.source < len(stops) - 1), self.source - first_jump, -1
        )

    def gradients(self, by_segment: Tensor) -> list[Tensor]:
        """From `[K, rows]` in the clocks' order, those of the user's stops, the jump times and the end."""
        source = torch.from_numpy(self.source).to(by_segment.device).expand_as(by_segment)
        sizes = [0 if times is None else len(times) for times in self._given]
        return list(torch.zeros_like(by_segment).scatter_(0, source, by_segment).split([*sizes, 1]))
