"""The call of a field that is under way, through which a signal and a solve find each other."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from odeflow.field.signals.pieces import Spline
from odeflow.problem.knots import Knots, Signals
from odeflow.problem.tree import Tree
from odeflow.torch_private.transforms import next_node_number, predates, to_host, unobserved, version


class SignalLog:
    """The signals of one solve, across its calls.

    Attributes:
        known: Those on which it lands.
        unknown: If it is looking for more, the others that its calls have read at their own t.
        is_shifted: Whether a call has read one at any other time.
    """

    def __init__(self, is_looking: bool = False) -> None:
        self.known: Signals | None = None
        self.unknown: list[Spline] | None = [] if is_looking else None
        self.is_shifted = False
        self._first_node = next_node_number()

    def knots_of(self, spline: Spline) -> Knots | None:
        """None for a signal on which the solve does not land."""
        if self.unknown is None:
            return self.known.find(spline.times) if self.known else None
        # Times that the field computes are another tensor in each call, and yet the same signal's.
        is_original = spline.times.requires_grad and predates(spline.times, self._first_node)
        knots = self.known.find(spline.times, not is_original) if self.known else None
        if knots is None:
            self.unknown.append(spline)
        return knots

    def same_time(self, copy: Tensor, t: Tensor) -> Tensor:
        """The copy of a `t`, which a signal will take for the same exact time."""
        return self.known.note_exact(copy, self.known.exact(t)) if self.known else copy

    def call(self, function: Callable[..., Any], t: Tensor, y: Tree, args: Sequence[Any]) -> Any:
        """`function(t, y, *args)`, whose signals report here."""
        outer = CALL.current
        # A solve starts over at its first signal, so until then it can spare its calls the count.
        has_none = self.known is None and self.unknown is not None
        CALL.current = t, None if has_none else writes_into(t), y, self
        try:
            return function(t, y, *args)
        finally:
            CALL.current = outer


def writes_into(t: Tensor) -> int:
    """Their count, which no mode is to take for a call of the field's."""
    with unobserved():
        # An inference tensor keeps no count, so its values stand for one.
        return hash(to_host(t).tobytes()) if t.is_inference() else version(t)


class _Call(threading.local):
    """`current` is its t, the count of writes into that, its y and its log."""

    current: tuple[Tensor, int | None, Tree, SignalLog] | None = None


CALL = _Call()
