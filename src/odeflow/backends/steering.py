"""Step-size control on the device, so that it never waits for the host between two steps.

The device judges each attempt and starts the next by itself. The host follows one attempt behind: it saves
outputs and checkpoints, and learns when the solve is done. It also checks each of the device's plans against
its own, and takes over where a guard has shortened a step, so the steps are always the eager backend's.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.control.controller import SMALLEST_RATIO
from odeflow.field.system import System
from odeflow.integrate.state import Clocks, Plan
from odeflow.integrate.stepper import Stepper
from odeflow.integrate.transition import State
from odeflow.methods.base import Point, Step, Trial

_ROUNDING = 16 * np.finfo(np.float64).eps


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host can run ahead of the device. If not, steering saves nothing."""
    return device.type == "cuda"


def steer(
    course: Tensor, ratio: Tensor, start: Point, end: Point, stop: Tensor, gains: Tensor
) -> list[Tensor]:
    """`AdaptivePace` on the device: the next attempt's course, state and slope.

    Args:
        course: `[4, clocks]` in float64: the attempt's first and last position, the error ratio of the last
            accepted step, and 1 if the attempt follows a rejection.
        ratio: Its own error ratio, per row.
    """
    assert start.slope is not None and end.slope is not None
    first, last, previous, retrying = course
    safety, of_ratio, of_previous, least, most, shortest, longest = gains
    ratio = ratio.double().reshape(len(first), -1).amax(1)
    accepted = ratio <= 1
    history = previous.clamp_min(1e-4).where(accepted, 1)
    factor = safety * ratio.clamp_min(SMALLEST_RATIO) ** of_ratio * history**of_previous
    ceiling = most.where(retrying == 0, 1).where(accepted, 0.95)
    size = ((last - first) * factor.nan_to_num(0).clamp(least, ceiling)).clamp(shortest, longest)
    position = last.where(accepted, first)
    remaining = stop - position
    target = stop.where(size * (1 + 1e-6) >= remaining, position + size.minimum(remaining / 2))
    course = torch.stack([position, target, ratio.where(accepted, previous), (~accepted).double()])
    return [course, end.y.where(accepted[:, None], start.y), end.slope.where(accepted[:, None], start.slope)]


class _Launch(NamedTuple):
    """An attempt in the device's queue. `read` waits for just its error ratios and the next course."""

    trial: Trial
    course: Tensor
    point: Point
    read: Callable[[], np.ndarray]


def _download(values: Tensor) -> Callable[[], np.ndarray]:
    if not values.is_cuda:
        return values.numpy
    copy, done = values.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(values.device))

    def read() -> np.ndarray:
        done.synchronize()
        return copy.numpy()

    return read


class SteeredStepper(Stepper):
    """Steers the forward pass of an adaptive solve that has no stops or events, by a first-same-as-last pair.

    Args:
        compiled_steer: `steer`, compiled.
    """

    def __init__(
        self, compiled_steer: Callable[..., list[Tensor]], system: System, derivatives: int, sensitive: bool
    ) -> None:
        super().__init__(system, derivatives, sensitive)
        self._steer = compiled_steer
        self._clocks: Clocks | None = None  # As last judged; None unless the solve is steered.
        self._current: _Launch | None = None
        self._next: _Launch | None = None
        self._foreseen: np.ndarray | None = None

    def begin(self) -> State:
        state, problem, control = super().begin(), self.problem, self.problem.controller
        tableau, is_plain = problem.method.tableau, len(self.timeline.stops) == 1 and not self.events  # type: ignore[attr-defined]
        if self.is_adaptive and is_plain and tableau.fsal and not self.derivatives:
            k, timeline, self._clocks = tableau.error_order + 1, self.timeline, state.clocks
            gains = [control.safety, -(control.integral + control.proportional) / k, control.proportional / k]
            gains += [control.min_factor, control.max_factor, control.min_step, control.max_step]
            self._gains, self._nodes, self._span = (
                self.system.tensor(np.array(values), torch.float64)
                for values in (gains, tableau.c[1:, None], [timeline.start, timeline.end, timeline.direction])
            )
        return state

    def _attempt(self, plan: Plan, start: Point, shift: Tensor | None) -> tuple[Trial, Tensor | None]:
        clocks, planned = self._clocks, np.stack([plan.start, plan.end])
        if clocks is None or clocks.status.any():
            self._current = None
            return super()._attempt(plan, start, shift)
        slack = _ROUNDING * np.abs(planned).max(0)
        agrees = self._foreseen is None or bool((np.abs(self._foreseen - planned) <= slack).all())
        if self._next is None or not agrees:
            course = np.stack([*planned, clocks.ratio, clocks.retrying])
            self._next = self._launch(self.system.tensor(course, torch.float64), start)
        self._current, self._next = self._next, None
        # While a guard overrules the device, or at the end, an attempt ahead would be wasted.
        if agrees and (plan.end < self.timeline.end).any():
            self._next = self._launch(self._current.course, self._current.point)
        return self._current.trial, None

    def _launch(self, course: Tensor, start: Point) -> _Launch:
        system, (low, high, direction), size = self.system, self._span, course[1] - course[0]
        times = ((course[0] + self._nodes * size).clamp(low, high) * direction).to(self.problem.time_dtype)
        h, times = (size * direction).to(start.y.dtype)[:, None], times.reshape(-1, *system.time_shape)
        trial = self.problem.method.attempt(Step(system, self.norm, h, lambda _: times.unbind(), 0), start)
        ratio = trial.verdict().ratio
        course, y, slope = self._steer(course, ratio, start, trial.end, high, self._gains)
        return _Launch(trial, course, Point(y, slope), _download(torch.cat([ratio, course[:2].flatten()])))

    def _read_verdict(self, trial: Trial) -> np.ndarray:
        if self._current is None:
            return super()._read_verdict(trial)
        ratio, course = np.split(self._current.read(), [self.system.layout.rows])
        self._foreseen = course.reshape(2, -1)
        return ratio[None]

    def _judge(self, clocks: Clocks, plan: Plan, start: Point, trial: Trial) -> tuple[Clocks, np.ndarray]:
        clocks, accepted = super()._judge(clocks, plan, start, trial)
        if self._clocks is not None:
            self._clocks = clocks
        return clocks, accepted
