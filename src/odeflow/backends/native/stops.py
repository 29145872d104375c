"""The stops of a solve in the order in which each clock meets them, as stepping/timeline.py has them."""

import numpy as np
import torch
from torch import Tensor


def directions(times: np.ndarray) -> np.ndarray:
    """Per column of output times, 1 or -1."""
    return np.where(times[-1] < times[0], -1.0, 1.0)


class Stops:
    """Segment k ends at stop k. Arrays have a column per clock, or one for all.

    Args:
        times: The output times, of which the first and last bound each clock.
        given: Groups of stop times `[K, 1 or clocks]`. Those of one time are met in the order given.
        plain: How many of the groups, from the first, have no jump.
        ties: If given, it orders the stops of one time instead.

    Attributes:
        positions: `[K, columns]`, times multiplied by the clock's direction.
        source: Each stop's row in the groups and the end, laid end to end.
        jumps: Each stop's index among the jumps, or -1.
        last: `[columns]`, the stop that is the clock's end.
    """

    def __init__(
        self, times: np.ndarray, given: list[np.ndarray], plain: int, ties: np.ndarray | None = None
    ) -> None:
        self._sizes = [*map(len, given), 1]
        self.columns = max(group.shape[1] for group in (times, *given))
        direction = np.broadcast_to(directions(times), self.columns)
        stops = np.concatenate([group * direction for group in (*given, times[-1:])])
        inside = (stops >= times[0] * direction) & (stops <= times[-1] * direction)
        keys = np.where(inside, stops, np.inf)
        self.source = np.lexsort([keys] if ties is None else np.broadcast_arrays(ties, keys), 0)
        self.positions, self.last = np.take_along_axis(stops, self.source, 0), inside.sum(0) - 1
        jumps = self.source - sum(self._sizes[:plain])
        self.jumps = np.where((jumps >= 0) & (self.source < len(stops) - 1), jumps, -1)

    def gradients(self, by_segment: Tensor) -> list[Tensor]:
        """From `[K, rows]` in the clocks' order, those of each group and of the end."""
        source = torch.from_numpy(self.source).to(by_segment.device).expand_as(by_segment)
        return list(torch.zeros_like(by_segment).scatter_(0, source, by_segment).split(self._sizes))


def on_host(times: Tensor | None) -> np.ndarray:
    """A group of stops for `Stops`."""
    return np.empty((0, 1)) if times is None else times.numpy(force=True)
