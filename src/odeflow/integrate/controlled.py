"""The host's decisions for `solve`'s own steps: how far to try, and whether the attempt stands."""

import numpy as np
import torch

from odeflow.control import steps, switching
from odeflow.field.survey import Source
from odeflow.field.system import System
from odeflow.integrate.guards import Guards
from odeflow.integrate.options import Options
from odeflow.integrate.state import Clocks, Move, Record, State
from odeflow.integrate.stepper import Stepper
from odeflow.integrate.switches.approach import Approach, Verdict, Watch
from odeflow.integrate.switches.reading import Reading
from odeflow.integrate.timeline import Interval, Timeline
from odeflow.methods.base import Point, Trial
from odeflow.problem.errors import Status
from odeflow.torch_private.transforms import to_host


class ControlledStepper(Stepper):
    """Steps as long as the error allows, or of one size from each stop. A clock that meets NaN fails."""

    def __init__(self, system: System, options: Options, derivatives: int, sensitive: bool) -> None:
        super().__init__(Timeline(system, None, options.perturb), options, derivatives, sensitive)
        self.guards = Guards(self.timeline, options, self.norm)
        self.approach = Approach(self.timeline, self.norm.tightest_rtol)
        if options.is_adaptive:
            system.binding.switches.least = system.binding.switches.least or Source.TIME

    def begin(self) -> State:
        state = super().begin()
        broken = to_host(~state.carry.point.y.isfinite().all(1))
        if not broken.any():
            return state
        clocks = state.clocks.fail(self.system.per_clock(broken), Status.BAD_START)
        return state._replace(clocks=clocks._replace(culprit=int(broken.argmax())))

    def advance(self, state: State) -> Move:
        while np.count_nonzero(state.clocks.running):
            failures = state.clocks.status
            at_start = self.system.binding.snapshot()
            start = self.start(state.clocks, state.carry)
            reading = self._reading(state.clocks, start)
            if not state.clocks.attempts:
                state = state._replace(clocks=self._with_size(state.clocks, start))
            while state.clocks.status is failures:
                interval = self._interval(state.clocks)
                field_states = at_start, self.system.binding.snapshot()
                attempt = self.announce(interval, start.y)
                trial, path = self.attempt(interval, start, state.carry.variation)
                verdict = reading and self._near_switches(state, interval, reading, trial.end)
                clocks, accepted = self._decide(state.clocks, interval, start, self._read_error(trial))
                if reading and verdict:
                    watch = self._after_refusals(verdict, reading, interval, clocks.running & ~accepted)
                    state = state._replace(watch=watch)
                    clocks, accepted = _cut_short(clocks, accepted, verdict.shorter, watch)
                if attempt and self.options.observer:
                    rejected = clocks.rejected - state.clocks.rejected
                    self.options.observer.after(attempt, start, trial.end, accepted - rejected)
                record = Record(state._replace(clocks=clocks), interval, accepted, field_states)
                record = record._replace(crosses=verdict.crosses) if verdict else record
                if self.events:
                    record = self.with_events(record, path, ~state.clocks.retrying)
                if np.count_nonzero(record.accepted):
                    return self.commit(record, start, trial, path)
                del trial, path  # Their stages would otherwise live through the next attempt.
                state = record.state
            # A clock failed. Start over without its state, so that no NaN of its enters the graph.
        return Move(State(state.clocks, state.carry), [])

    def _reading(self, clocks: Clocks, start: Point) -> Reading | None:
        """The field's switches at the start of a step, if they are watched."""
        if not (self.options.is_adaptive and self.system.binding.reads_switches):
            return None
        return self.approach.reading(clocks.position, clocks.segment, start)

    def _near_switches(self, state: State, interval: Interval, start: Reading, end: Point) -> Verdict:
        least = 2 * np.maximum(self._smallest(state.clocks), self.options.forced_step)
        return self.approach.judge(state.watch, interval, start, end, least)

    def _after_refusals(
        self, verdict: Verdict, start: Reading, interval: Interval, refused: np.ndarray
    ) -> Watch:
        size = (interval.end - interval.start) * refused * (verdict.shorter == 0)
        if not size.any():
            return verdict.watch
        return self.approach.after_refusal(verdict.watch, start, size, self.norm.scale(start.y, start.y))

    def _with_size(self, clocks: Clocks, start: Point) -> Clocks:
        is_unknown = self.options.controller.first_step is None
        return (
            self.guards.with_first_step(clocks, start) if self.options.is_adaptive and is_unknown else clocks
        )

    def _smallest(self, clocks: Clocks) -> np.ndarray:
        span = self.timeline.span(clocks.position)
        return steps.smallest_size(self.options.controller, clocks.position, span)

    def _interval(self, clocks: Clocks) -> Interval:
        options = self.options
        stop = self.timeline.stops[clocks.segment, self.timeline.clocks]
        if self.brownian:
            end = self.brownian.cells.step_end(clocks.position, stop)
        elif options.step_size is not None:
            end = steps.fixed_end(clocks.position, stop, options.step_size, self.timeline.schedule.rounding)
        else:
            size = np.minimum(clocks.size, options.controller.max_step)
            least = np.maximum(self._smallest(clocks), options.forced_step)
            end = steps.adaptive_end(clocks.position, stop, size, least)
        return Interval(clocks.position, end, end == stop, clocks.segment).only(clocks.running)

    def _decide(
        self, clocks: Clocks, interval: Interval, start: Point, rows: np.ndarray
    ) -> tuple[Clocks, np.ndarray]:
        """The clocks after the attempt, not yet moved; and which accept it, as none does if one fails."""
        error = self.system.per_clock(rows)
        failures = clocks.status
        clocks, judged = self._rule_out(clocks._replace(attempts=clocks.attempts + 1), start, error[0])
        if self.options.is_adaptive:
            clocks, accepted = self._resized(clocks, interval, error, judged)
        else:
            accepted = judged & np.isfinite(error[0])
            clocks = clocks.fail(judged & ~accepted, Status.NOT_FINITE)
        if clocks.status is not failures:
            clocks = clocks._replace(culprit=self.norm.worst_row(rows[0]))
        elif self.options.is_adaptive:
            clocks = self.guards.stop_if_stalled(clocks, start)
        return clocks, accepted if clocks.status is failures else accepted & False

    def _read_error(self, trial: Trial) -> np.ndarray:
        """The `ErrorEstimate` on the host, `[1 or 3, rows]`: the one read that a step costs."""
        if not self.options.is_adaptive:
            return to_host((trial.end.y.detach() * 0).sum(1))[None]
        assert trial.error is not None
        self.guards.check_repeatable()
        with torch.no_grad():
            parts = [part for part in trial.error() if part is not None]
            error = parts[0] if len(parts) == 1 else torch.stack(torch.broadcast_tensors(*parts))
        return to_host(error).astype(float).reshape(len(parts), -1)

    def _rule_out(self, clocks: Clocks, start: Point, ratio: np.ndarray) -> tuple[Clocks, np.ndarray]:
        """Fails the clocks that no shorter step can help, and says which are to be judged on this attempt."""
        judged = clocks.running
        broken = judged & ~np.isfinite(ratio)
        if broken.any():
            assert start.slope is not None
            lost = broken & self.system.per_clock(to_host(~start.slope.isfinite().all(1)))
            if lost.any():
                cause = Status.NOT_FINITE if self.problem.terms.mass is None else Status.INCONSISTENT
                return clocks.fail(lost, cause), judged & False
            # Gradients and events read all rows, and a mask would not stop NaN, so no clock keeps this trial.
            judged = broken if self.derivatives or self.events else judged
        spent = judged & (clocks.accepted + clocks.rejected >= self.options.max_steps)
        return (clocks.fail(spent, Status.MAX_STEPS), judged & False) if spent.any() else (clocks, judged)

    def _resized(
        self, clocks: Clocks, interval: Interval, error: np.ndarray, judged: np.ndarray
    ) -> tuple[Clocks, np.ndarray]:
        used = interval.end - interval.start
        is_forced = interval.end <= interval.start + self.options.forced_step * (1 + 2 * steps.LANDING_SLACK)
        if self.options.forced_step:
            error = np.where(is_forced & np.isfinite(error[0]), np.minimum(error, 1), error)
        accepted = judged & (error[0] <= 1)
        rejected = judged & ~accepted
        size = steps.next_size(self._factor(clocks, error, accepted), used, clocks.size, interval.lands)
        after = clocks._replace(
            size=np.where(judged, size, clocks.size),
            ratio=np.where(accepted, error[0], clocks.ratio),
            retrying=np.where(judged, rejected, clocks.retrying),
            rejected=clocks.rejected + rejected,
        )
        if rejected.any():
            stuck = rejected & (is_forced | (used <= steps.STUCK * self._smallest(clocks)))
            after = after.fail(stuck, np.where(np.isnan(error[0]), Status.NOT_FINITE, Status.STEP_UNDERFLOW))
        return after, accepted

    def _factor(self, clocks: Clocks, error: np.ndarray, accepted: np.ndarray) -> np.ndarray:
        controller = self.options.controller
        if len(error) == 1:
            factor = controller.factor(error[0], clocks.ratio, self.options.method.error_order or 0)
        else:
            factor = controller.factor(np.where(accepted, error[1], error[0]), clocks.ratio, error[2])
        # fmax turns the NaN from a trial that left the field's domain into the strongest cut.
        factor = np.fmax(factor, controller.min_factor)
        largest = np.where(accepted, np.where(clocks.retrying, 1.0, np.inf), steps.AFTER_REJECTION)
        return np.minimum(factor, largest)


def _cut_short(
    clocks: Clocks, accepted: np.ndarray, shorter: np.ndarray, watch: Watch
) -> tuple[Clocks, np.ndarray]:
    """Rejects the attempts that have a `shorter` size. Their error estimates met the switch."""
    stuck = clocks.running & (watch.crossings.refused > switching.MOST_REFUSED)
    if stuck.any():
        return clocks.fail(stuck, Status.STEP_UNDERFLOW), accepted & False
    clocks = clocks.retry(shorter * accepted)
    return clocks._replace(size=np.where(shorter > 0, shorter, clocks.size)), accepted & (shorter == 0)
