"""The host's decisions: how far to try, and whether the attempt stands."""

import numpy as np
import torch

from odeflow.integrate.state import Clocks, Plan
from odeflow.integrate.timeline import Timeline
from odeflow.problem.status import Status

_EPS = np.finfo(np.float64).eps


class FixedPace:
    """Steps of one size from each stop; the last before the next stop is cut short."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.problem = timeline, timeline.system.problem
        # Times such as 0.3 in float32 are off a little. That must not cost a last, tiny step.
        self._rounding = 2 * torch.finfo(self.problem.t.dtype).eps

    def plan(self, clocks: Clocks, longest: np.ndarray | None) -> Plan:
        """The next attempt. `longest` bounds its size beyond what the controller does."""
        stop = self.timeline.stops[clocks.segment, self.timeline.clocks]
        slack = np.minimum(1e-7 * clocks.size + self._rounding * np.abs(stop), 0.01 * clocks.size)
        end = clocks.position + clocks.size
        lands = end >= stop - slack
        return Plan(clocks.position, np.where(lands, stop, end), lands, clocks.segment).only(clocks.running)

    def judge(
        self, clocks: Clocks, plan: Plan, verdict: np.ndarray, judged: np.ndarray
    ) -> tuple[Clocks, np.ndarray]:
        """The clocks after the attempt, not yet moved, and which of the `judged` accept it.

        Args:
            verdict: `[1 or 3, clocks]`, the entries of the method's `Verdict`.
        """
        accepted = judged & np.isfinite(verdict[0])
        if (failed := judged & ~accepted).any():
            clocks = clocks.fail(failed, Status.NOT_FINITE)
        return clocks, accepted


class AdaptivePace(FixedPace):
    """Steps as long as the error allows."""

    def _smallest(self, clocks: Clocks) -> np.ndarray:
        floor = np.maximum(1e-35 * self.timeline.span, self.problem.controller.min_step)
        return np.maximum(4 * _EPS * np.abs(clocks.position), floor)

    def plan(self, clocks: Clocks, longest: np.ndarray | None) -> Plan:
        stop = self.timeline.stops[clocks.segment, self.timeline.clocks]
        remaining, smallest = stop - clocks.position, self._smallest(clocks)
        size = np.minimum(clocks.size, self.problem.controller.max_step)
        size = np.maximum(size if longest is None else np.minimum(size, longest), smallest)
        lands = size * (1 + 1e-6) >= remaining  # Rounding must not split the last of equal steps.
        # Two even steps are more accurate than a long one and a sliver, and cost the same.
        end = np.where(lands, stop, clocks.position + np.minimum(size, np.maximum(remaining / 2, smallest)))
        return Plan(clocks.position, end, lands, clocks.segment).only(clocks.running)

    def judge(
        self, clocks: Clocks, plan: Plan, verdict: np.ndarray, judged: np.ndarray
    ) -> tuple[Clocks, np.ndarray]:
        ratio, used = verdict[0], plan.end - plan.start
        accepted = judged & (ratio <= 1)
        rejected = judged & ~accepted
        factor = self._factor(clocks, verdict, accepted)
        # A step that a stop cut short says little about the next, unless it calls for a shorter one.
        size = np.where(plan.lands & (factor >= 1), np.maximum(used * factor, clocks.size), used * factor)
        after = clocks._replace(
            size=np.where(judged, size, clocks.size),
            ratio=np.where(accepted, ratio, clocks.ratio),
            retrying=np.where(judged, rejected, clocks.retrying),
            rejected=clocks.rejected + rejected,
        )
        if rejected.any() and (stuck := rejected & (used <= 1.3 * self._smallest(clocks))).any():
            after = after.fail(stuck, np.where(np.isnan(ratio), Status.NOT_FINITE, Status.STEP_UNDERFLOW))
        return after, accepted

    def _factor(self, clocks: Clocks, verdict: np.ndarray, accepted: np.ndarray) -> np.ndarray:
        controller, order = self.problem.controller, self.problem.method.error_order
        assert order is not None
        if len(verdict) == 1:
            factor = controller.factor(verdict[0], clocks.ratio, order)
        else:
            factor = controller.factor(np.where(accepted, verdict[1], verdict[0]), clocks.ratio, verdict[2])
        # fmax turns the NaN from a trial that left the field's domain into the strongest cut.
        factor = np.fmax(factor, controller.min_factor)
        return np.minimum(factor, np.where(accepted, np.where(clocks.retrying, 1.0, np.inf), 0.95))
