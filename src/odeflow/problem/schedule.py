"""When things happen in a solve, and the one order in which every backend and every pass meets them.

A *position* is a time multiplied by its clock's direction, so that positions always rise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.devices import moved
from odeflow.problem.errors import InputError
from odeflow.problem.knots import Signals
from odeflow.problem.tree import Tree
from odeflow.torch_private.transforms import to_host


@dataclass(frozen=True, eq=False)
class Jumps:
    """Adds `deltas[k]` to the state at `times[k]`. An output at that time includes the jump.

    Going backward in time, a jump is taken off again on the way past it, so that the two directions
    trace the same path. Jumps outside the span of `t`, or at a NaN time, are ignored.

    Attributes:
        times: `(K,)`, or `(K, B)` for a schedule per sample; in any order, repeats allowed.
        deltas: Shaped like `y0` with a leading `K`; each `deltas[k]` may broadcast against `y0`.
    """

    times: Tensor | Sequence[float]
    deltas: Tree


@dataclass(frozen=True, eq=False)
class Event:
    """Something that happens when `condition(t, y, *args)` crosses zero.

    Attributes:
        condition: Gives one value per clock. Starting at zero is no crossing.
        action: `action(t, y, *args)` gives the new state. Without one the clock stops, and later outputs
            hold the state at the event.
        direction: 1 fires only on rising through zero as the solve goes on, -1 only on falling, 0 on both.
    """

    condition: Callable[..., Tensor]
    action: Callable[..., Tree] | None = None
    direction: int = 0

    def __post_init__(self) -> None:
        if self.direction not in (-1, 0, 1):
            raise InputError(
                f"An event's direction is {self.direction!r}. Use 1 (rising), -1 (falling) or 0."
            )


def wrapped(event: Event, condition: Callable[..., Any], action: Callable[..., Any]) -> Event:
    """The same event, with each of its functions passed through a wrapper."""
    return Event(condition(event.condition), event.action and action(event.action), event.direction)


class Schedule(NamedTuple):
    """The times of a problem.

    Attributes:
        t: The output times as a tensor, `(T,)` or `(T, B)`; it may require a gradient.
        times: The same on the host, in float64, `[T, 1 or B]`. Each column is monotone.
        time_dtype: The type of the `t` that the field sees.
        per_sample: Whether each row has its own clock.
        stops: `[K, 1 or B]` float64, in any order; those outside a clock's span, or NaN, are ignored.
        jump_times: Likewise.
        jump_deltas: Per leaf of `y0`, a tensor `[K, *leaf.shape]`.
        time_scale: For a solve whose end is out of reach, the least length that stands in for its span.
        stops_are_grid: Whether they are only the points of a grid, on which the field may be called.
        may_part: Whether one clock was not asked for, so that a backend may give independent rows their own.
        signals: Those whose knots are among the stops.
    """

    t: Tensor
    times: np.ndarray
    time_dtype: torch.dtype
    per_sample: bool = False
    stops: Tensor | None = None
    jump_times: Tensor | None = None
    jump_deltas: Sequence[Tensor] = ()
    events: Sequence[Event] = ()
    dense: bool = False
    time_scale: float | None = None
    stops_are_grid: bool = False
    may_part: bool = False
    signals: Signals | None = None

    @property
    def has_stops(self) -> bool:
        return self.stops is not None or self.jump_times is not None

    @property
    def rounding(self) -> float:
        """The share by which a time that the user has given may be off."""
        eps = torch.finfo(self.t.dtype).eps
        return 2 * (max(eps, self.signals.eps) if self.signals else eps)

    @property
    def needs_gradient(self) -> bool:
        """Whether any of its times does."""
        if self.stops is None and self.jump_times is None:
            return self.t.requires_grad
        return any(t is not None and t.requires_grad for t in (self.t, self.stops, self.jump_times))


def directions(times: np.ndarray) -> np.ndarray:
    """Per column of output times, 1 or -1."""
    return np.where(times[-1] < times[0], -1.0, 1.0)


def strictly_within(stops: Tensor | None, times: np.ndarray) -> Tensor | None:
    """`[K, 1]`: those of one clock's stops that lie between its ends, if any do."""
    inside = None if stops is None else stops[(stops > times.min()) & (stops < times.max())]
    return None if inside is None or not len(inside) else inside[:, None]


class Stops:
    """The times to land on, as each clock meets them. Segment k ends at stop k, and the last at the end.

    Stops that coincide bound a segment of no length, so each keeps its own gradient.

    Args:
        ends: Times, of which the first and last bound each clock.
        groups: Times `[K, 1 or clocks]`. At those of all groups but the first, the state changes.
        ties: `[stops, clocks]`, which orders the stops of one time; where it is equal, they are met as given.

    Attributes:
        positions: `[stops, 1 or clocks]`.
        source: Each stop's row in the groups and the end, laid end to end.
        changes: Each stop's index among those that change the state, or -1.
        last: Per column, the stop that is the end.
    """

    def __init__(self, ends: np.ndarray, direction: np.ndarray, groups: list[np.ndarray], ties: Any) -> None:
        self._sizes = [*map(len, groups), 1]
        direction = direction * np.ones(max(group.shape[1] for group in groups))
        stops = np.concatenate([group * direction for group in (*groups, ends[-1:])])
        inside = (stops >= ends[0] * direction) & (stops <= stops[-1])
        keys = np.where(inside, stops, np.inf)
        self.source = np.lexsort(np.broadcast_arrays(ties, keys), 0)
        self.positions = np.minimum(keys, stops[-1])[self.source, np.arange(len(direction))]
        self.last = inside.sum(0) - 1
        is_change = (self.source >= len(groups[0])) & (self.source < len(stops) - 1)
        self.changes = np.where(is_change, self.source - len(groups[0]), -1)

    @classmethod
    def forward(cls, times: np.ndarray, stops: Tensor | None, jump_times: Tensor | None) -> "Stops":
        """At one time, plain stops come before jumps."""
        return cls(times, directions(times), [_on_host(stops), _on_host(jump_times)], 0)

    @classmethod
    def of_grid(cls, times: np.ndarray, points: Tensor) -> "Stops":
        """The same for points `[K, 1]` that are in order, and strictly between the ends. It sorts nothing."""
        stops = cls.__new__(cls)
        count = len(points)
        stops._sizes = [count, 0, 1]
        stops.positions = np.concatenate([to_host(points), times[-1:]])
        stops.positions *= -1 if times.item(-1) < times.item(0) else 1
        stops.source = np.arange(count + 1)[:, None]
        stops.changes = np.full((count + 1, 1), -1)
        stops.last = np.array([count])
        return stops

    @classmethod
    def backward(cls, schedule: Schedule, outputs: np.ndarray) -> "Stops":
        """The same in reverse, for the adjoint. Its changes are the `outputs`, and then the jumps."""
        groups = [_on_host(schedule.stops), outputs, _on_host(schedule.jump_times)]
        count = sum(map(len, groups))
        ties = -np.arange(count + 1)[:, None] * np.ones(outputs.shape[1])
        # An output includes the jumps of its time, so it lies on their later side.
        ties[len(groups[0]) :][: len(outputs)] -= count * directions(schedule.times)
        ties[-1] = np.inf
        return cls(schedule.times[[-1, 0]], -directions(schedule.times), groups, ties)

    def by_group(self, by_stop: Tensor) -> tuple[Tensor, ...]:
        """From values `[stops, rows]` in the clocks' order, those of each group, and of the end."""
        source = torch.from_numpy(self.source).to(by_stop.device).expand_as(by_stop)
        return torch.zeros_like(by_stop).scatter_(0, source, by_stop).split(self._sizes)


def _on_host(times: Tensor | None) -> np.ndarray:
    return np.empty((0, 1)) if times is None else to_host(times)


def time_gradient(times: Tensor | None, by_clock: Tensor) -> Tensor | None:
    """The gradient of a schedule's `times`, from one that has a column per clock."""
    if times is None or not times.requires_grad:
        return None
    total = by_clock.sum_to_size(len(times), times[0].numel())
    return moved(total.view(times.shape), times.device, times.dtype)
