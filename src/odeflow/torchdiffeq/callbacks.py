"""What torchdiffeq does around each attempt, as an observer: callbacks, `max_num_steps` and a check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.integrate.options import Attempt, Duties
from odeflow.methods.base import Point
from odeflow.problem.devices import moved, widest_float
from odeflow.problem.errors import Status, warn
from odeflow.problem.tree import Tree
from odeflow.torch_private.transforms import to_host
from odeflow.torchdiffeq.errors import solve_assertion
from odeflow.torchdiffeq.states import contiguous

UNLIMITED = 2**31 - 1


class Callbacks(NamedTuple):
    """Each is called as `callback(t0, y0, dt)`, with `dt` positive."""

    step: Callable[..., Any] | None = None
    accept_step: Callable[..., Any] | None = None
    reject_step: Callable[..., Any] | None = None


@dataclass
class Reporter:
    """The `Observer` of one pass, on one clock.

    Attributes:
        outputs: The caller's times, from each of which `max_num_steps` counts anew.
        shown: Gives a state the form that callbacks expect.
        checks_grid: Whether to warn of output times that are too far apart to serve as the grid.
    """

    callbacks: Callbacks
    dtype: torch.dtype | None
    max_num_steps: int
    outputs: np.ndarray
    checks_grid: bool
    shown: Callable[[Tree], Tree] = contiguous
    _passed = -1
    _attempts = 0

    def if_needed(self) -> "Reporter | None":
        return self if any(self.callbacks) or self.max_num_steps < UNLIMITED or self.checks_grid else None

    @property
    def duties(self) -> Duties | None:
        checked = _check_resolved if self.checks_grid else None
        return None if any(self.callbacks) else Duties(self.max_num_steps, self.outputs, checked)

    def before(self, attempt: Attempt) -> None:
        self._call(self.callbacks.step, attempt)
        if self.max_num_steps < UNLIMITED:
            passed = np.count_nonzero((attempt.t0 - self.outputs) * (attempt.t1 - attempt.t0) >= 0)
            self._attempts = self._attempts + 1 if passed == self._passed else 1
            self._passed = int(passed)
            if self._attempts > self.max_num_steps:
                raise solve_assertion(Status.MAX_STEPS, float(attempt.t0[0]))

    def after(self, attempt: Attempt, start: Point, end: Point, outcome: np.ndarray) -> None:
        if outcome[0]:
            self._call(self.callbacks.accept_step if outcome[0] > 0 else self.callbacks.reject_step, attempt)
        if self.checks_grid and attempt.t1[0] == self.outputs[-1]:
            assert start.slope is not None
            with torch.no_grad():
                _check_resolved(start.y, start.slope * float(attempt.t1[0] - attempt.t0[0]), end.y)

    def _call(self, callback: Callable[..., Any] | None, attempt: Attempt) -> None:
        if callback:
            y = attempt.y
            times = torch.from_numpy(np.concatenate([attempt.t0, np.abs(attempt.t1 - attempt.t0)]))
            t0, dt = moved(times, y.device, self.dtype or widest_float(y.device))
            callback(t0, self.shown(attempt.layout.tree(y.clone())), dt)


def _check_resolved(start: Any, euler: Any, end: Any) -> None:
    """Warns of a step whose higher terms swamp the first two. It takes tensors or arrays."""
    with np.errstate(all="ignore"):
        peaks = [abs(term).max() for term in (start, euler, end - start - euler)]
    *leading, rest = to_host(torch.stack(peaks)) if isinstance(start, Tensor) else peaks
    if 0 < 2 * max(leading) < rest:
        warn(
            "This method takes one step from each output time to the next, and those steps are too long "
            'for this field. Pass options={"step_size": ...}, or use an adaptive method such as "dopri5".'
        )
