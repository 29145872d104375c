"""The ordinary step of a single clock under error control, decided in Python's own numbers.

NumPy takes a microsecond for each call on an array of one entry, and a step makes a hundred of them. The
rules are those of `control/`. Whatever is out of the ordinary, such as a rejection, is left to the arrays.
"""

import math

import numpy as np

from odeflow.control import steps, stiffness
from odeflow.control.controller import SMALLEST_RATIO
from odeflow.integrate import outputs
from odeflow.integrate.controlled import ControlledStepper
from odeflow.integrate.outputs import LocalInterpolation
from odeflow.integrate.state import Carry, Clocks, Move, Record, State
from odeflow.integrate.timeline import Interval
from odeflow.methods.base import Point, Trial

_YES = np.ones(1, bool)
_NO = np.zeros(1, bool)


class OneClockStepper(ControlledStepper):
    """Takes the steps of its parent."""

    def _interval(self, clocks: Clocks) -> Interval:
        if not self.options.is_adaptive or self.timeline.schedule.time_scale is not None:
            return super()._interval(clocks)
        position = clocks.position.item()
        stop = self.timeline.stops.item(clocks.segment.item())
        least = self._least(position)
        size = max(min(clocks.size.item(), self.options.controller.max_step), least)
        remaining = stop - position
        is_near = size * (1 + steps.LANDING_SLACK) >= remaining
        end = stop if is_near else position + min(size, max(remaining / 2, least))
        return Interval(clocks.position, np.array([end]), _YES if end == stop else _NO, clocks.segment)

    def _least(self, position: float) -> float:
        span = self.timeline.end.item() - self.timeline.start.item()
        smallest = max(steps.SMALLEST_OF_POSITION * abs(position), steps.SMALLEST_OF_SPAN * span)
        return max(smallest, self.options.controller.min_step, self.options.forced_step)

    def _decide(
        self, clocks: Clocks, interval: Interval, start: Point, rows: np.ndarray
    ) -> tuple[Clocks, np.ndarray]:
        ratio = float(np.maximum.reduce(rows[0]))
        if not (ratio <= 1 and len(rows) == 1 and self._is_routine(clocks)):
            return super()._decide(clocks, interval, start, rows)
        factor = self._factor_of(ratio, clocks.retrying.item())
        size = (interval.end.item() - interval.start.item()) * factor
        if factor >= 1 and interval.lands.item():
            size = max(size, clocks.size.item())
        sizes = np.array([size])
        ratios = np.array([ratio])
        return clocks._replace(size=sizes, ratio=ratios, retrying=_NO, attempts=clocks.attempts + 1), _YES

    def _is_routine(self, clocks: Clocks) -> bool:
        """Whether integral control alone has a say in this attempt."""
        options = self.options
        is_checked = not (clocks.attempts + 1) % stiffness.CHECK_EVERY
        is_spent = clocks.accepted.item() + clocks.rejected.item() >= options.max_steps
        return options.is_adaptive and not (is_checked or is_spent or options.controller.proportional)

    def _factor_of(self, ratio: float, is_retrying: bool) -> float:
        controller = self.options.controller
        exponent = 1 / ((self.options.method.error_order or 0) + 1)
        factor = controller.safety * max(ratio, SMALLEST_RATIO) ** (-controller.integral * exponent)
        return min(max(factor, controller.min_factor), 1.0 if is_retrying else controller.max_factor)

    def commit(self, record: Record, start: Point, trial: Trial, path: LocalInterpolation) -> Move:
        clocks, _, sides, watch = record.state
        interval = record.interval
        has_more_to_it = self.events or path.variation or self.system.binding.reads_switches
        if has_more_to_it or interval.lands.item():
            return super().commit(record, start, trial, path)
        is_backward = self.timeline.direction.item() < 0
        covered = np.nextafter(interval.end, math.inf) if is_backward else interval.end
        written = self.timeline.sorted_outputs.count_below(covered)
        saved = []
        if written.item() > clocks.saved.item():
            saved.append(outputs.interpolate(self.timeline, path, trial.end.y, clocks.saved, written))
        after = clocks._replace(
            position=interval.end,
            saved=written if saved else clocks.saved,
            fresh=_NO,
            accepted=clocks.accepted + 1,
        )
        state = State(after, Carry(trial.end, None), sides, watch)
        return Move(state, saved, record, path, covered, trial.deviation)
