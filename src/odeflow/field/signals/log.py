"""The call of a field that is under way, through which a signal and a solve find each other."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from odeflow.field.signals.pieces import Spline
from odeflow.problem.knots import Signals
from odeflow.problem.tree import Tree


class SignalLog:
    """The signals of one solve, across its calls.

    Attributes:
        known: Those on which it lands.
        unknown: If it is looking for more, the others that its calls have read at their own t.
        is_shifted: Whether a call has read one at any other time.
    """

    def __init__(self) -> None:
        self.known: Signals | None = None
        self.unknown: list[Spline] | None = None
        self.is_shifted = False

    def same_time(self, copy: Tensor, t: Tensor) -> Tensor:
        """The copy of a `t`, which a signal will take for the same exact time."""
        return self.known.note_exact(copy, self.known.exact(t)) if self.known else copy

    def call(self, function: Callable[..., Any], t: Tensor, y: Tree, args: Sequence[Any]) -> Any:
        """`function(t, y, *args)`, whose signals report here."""
        outer = CALL.current
        CALL.current = t, y, self
        try:
            return function(t, y, *args)
        finally:
            CALL.current = outer


class _Call(threading.local):
    current: tuple[Tensor, Tree, SignalLog] | None = None


CALL = _Call()
