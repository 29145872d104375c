"""The discrete parts of a problem: jumps at known times, and events at unknown ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from odeflow.problem.errors import InputError
from odeflow.problem.tree import Tree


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
