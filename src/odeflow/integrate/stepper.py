"""What a step does once it is decided: start, attempt, save and move on. All of it is differentiable."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from odeflow.field.binding import INSPECTED_CALLS
from odeflow.field.diffusion import with_diffusion_joined
from odeflow.field.survey import Source
from odeflow.field.system import System
from odeflow.integrate import outputs
from odeflow.integrate.events.conditions import Conditions
from odeflow.integrate.events.locator import EventLocator, Hits
from odeflow.integrate.options import Attempt, Options
from odeflow.integrate.outputs import LocalInterpolation, Variation
from odeflow.integrate.state import Carry, Clocks, Move, Record, State
from odeflow.integrate.switches.approach import after_step
from odeflow.integrate.switches.saltation import Saltations
from odeflow.integrate.timeline import Interval, Timeline
from odeflow.integrate.triage import quarantine_failed
from odeflow.methods.base import Point, Step, Trial
from odeflow.methods.wiener.brownian import Brownian, Increment
from odeflow.problem.errors import Status
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import is_transformed


class Stepper(ABC):
    """Moves a problem on by steps, each of which at least one clock accepts. Subclasses decide their sizes.

    Args:
        derivatives: How many orders of derivative may be taken through the steps; 0 for none.
        sensitive: Whether these steps will be differentiated, now or in a later pass.
    """

    def __init__(self, timeline: Timeline, options: Options, derivatives: int, sensitive: bool) -> None:
        self.timeline = timeline
        self.options = options
        self.derivatives = derivatives
        self.sensitive = sensitive
        self.system: System = timeline.system
        self.problem = self.system.problem
        self.norm = options.norm(self.system.layout, options.rtol, options.atol, self.system.binding.autocast)
        self.events = EventLocator(timeline, options, derivatives) if timeline.schedule.events else None
        has_noise = self.problem.terms.noise is not None
        self.brownian = Brownian(self.system, options.step_size) if has_noise and options.step_size else None

    def begin(self) -> State:
        """The state before the first step."""
        y = self.system.layout.pack(leaves_of(self.problem.y0))
        is_timed = self.derivatives and (self.events or is_transformed() or self.timeline.needs_gradient)
        if self.brownian:
            self._show_both_terms(y)
            is_timed = False
        clocks = Clocks.at(self.timeline.start, self.options.controller.first_step or np.nan)
        return State(clocks, Carry(Point(y), self.timeline.output_variations[0] if is_timed else None))

    def _show_both_terms(self, y: Tensor) -> None:
        """A binding learns a field's habits from its first calls, which must have the diffusion's too."""
        field = with_diffusion_joined(self.problem).terms.field
        (t,) = self.timeline.field_times(self.timeline.start[None], np.zeros(self.system.clocks, int))
        for _ in range(INSPECTED_CALLS):
            self.system.binding.call_field(field, t, lambda: (self.system.layout.tree(y.clone()), ()))

    @abstractmethod
    def advance(self, state: State) -> Move:
        """Tries steps until a clock accepts one, or none is left running."""

    def repeat(self, record: Record, carry: Carry) -> Move:
        """The recorded step again, from a copy of its carry."""
        at_start, at_attempt = record.field_states
        self.system.binding.state.restore(at_start)
        start = self.start(record.state.clocks, carry)
        self.system.binding.state.restore(at_attempt)
        trial, path = self.attempt(record.interval.only(record.accepted), start, carry.variation)
        return self.commit(record, start, trial, path)

    def announce(self, interval: Interval, y: Tensor) -> Attempt | None:
        """Shows the observer, if there is one, the attempt that comes next."""
        if self.options.observer is None:
            return None
        direction = self.timeline.direction
        # The norm's layout tells the members apart, also where the system steps them as one row.
        attempt = Attempt(interval.start * direction, interval.end * direction, y, self.norm.layout)
        self.options.observer.before(attempt)
        return attempt

    def start(self, clocks: Clocks, carry: Carry) -> Point:
        """The point to step from, with its slope, and with the method started anew on fresh clocks."""
        point = carry.point
        any_fresh = np.count_nonzero(clocks.fresh)
        if self.system.binding.quarantine:
            self.system.binding.quarantine.failed = clocks.status > 0
        if not any_fresh and point.slope is not None:
            return point
        y = self._without_failed(clocks, point.y) if any_fresh and clocks.status.any() else point.y
        (t,) = self.timeline.field_times(clocks.position[None], clocks.segment, carry.variation)
        if not any_fresh:
            return point._replace(slope=self.system(t, y))
        restarted = self.options.method.start(self.system, t, y, self.options.is_adaptive)
        if point.slope is None:
            point = point._replace(slope=restarted.slope, memory=point.memory or restarted.memory)
        return self._choose(clocks.fresh, restarted, point)

    def _without_failed(self, clocks: Clocks, y: Tensor) -> Tensor:
        """The state with a running clock's in the rows that have failed, on which the field is finite."""
        donor = int(clocks.running.argmax())
        failed = clocks.status > 0
        y = torch.where(self.system.column(failed), y[donor].detach(), y)
        if self.sensitive and (failed & clocks.fresh).any():
            quarantine_failed(self.timeline, clocks, y, donor)
        return y

    def _choose(self, mask: np.ndarray, chosen: Point, other: Point) -> Point:
        if mask.all():
            return chosen
        column = self.system.column(mask)
        slope = None
        if chosen.slope is not None and other.slope is not None:
            slope = chosen.slope.where(column, other.slope)
        memory = tuple(new.where(column, old) for new, old in zip(chosen.memory, other.memory, strict=True))
        return Point(chosen.y.where(column, other.y), slope, memory)

    def attempt(
        self, interval: Interval, start: Point, of_t: Tensor | None
    ) -> tuple[Trial, LocalInterpolation]:
        """The method's trial of the interval, and the path along it. `of_t` is the variation of its start."""
        system = self.system
        size = interval.end - interval.start
        t0 = interval.start * self.timeline.direction
        h = size * self.timeline.direction
        variation = None
        if of_t is not None:  # A landing step absorbs it.
            of_stop = self.timeline.stop_variations(interval.segment)
            variation = Variation(of_t, (of_stop - of_t) * system.tensor(interval.lands))

        def times(nodes: np.ndarray) -> Sequence[Tensor]:
            moved = variation and variation.t + system.column(nodes) * variation.h
            return self.timeline.field_times(interval.start + nodes[:, None] * size, interval.segment, moved)

        of_time = system.column(h) + variation.h[:, None] if variation else system.column(h)
        of_noise = Increment(self.brownian, interval.start, interval.end) if self.brownian else None
        controller = self.options.controller if self.options.is_adaptive else None
        step = Step(system, self.norm, of_time, times, self.derivatives, controller, of_noise)
        trial = self.options.method.attempt(step, start)
        return trial, LocalInterpolation(system, start.y, trial.interpolant, t0, h, variation, trial.bridge)

    def with_events(self, record: Record, path: LocalInterpolation, may_shorten: np.ndarray) -> Record:
        """The record with its step's events; or rejected after all, where they call for a shorter one."""
        if self.events is None or not record.accepted.any():
            return record
        clocks, _, sides, _ = record.state
        _ = path.polynomial  # Built here, with its graph, before the search turns autograd off.
        conditions = Conditions(self.timeline, record.interval.only(record.accepted), path)
        sides = self.events.restart(sides, clocks.fresh, conditions)
        sides, hits, shorter = self.events.locate(sides, conditions, record.accepted, may_shorten)
        state = record.state._replace(clocks=clocks.retry(shorter), sides=sides)
        return record._replace(state=state, accepted=record.accepted & (shorter == 0), hits=hits)

    def commit(self, record: Record, start: Point, trial: Trial, path: LocalInterpolation) -> Move:
        """Moves the clocks that accepted to the step's end, or to their event, and writes their outputs."""
        timeline = self.timeline
        clocks = record.state.clocks
        interval, carry = self._end(record, start, trial, path)
        finished = interval.lands & (interval.segment == timeline.last)
        stopped = interval.lands & ~finished
        crossed = self._crossed(record)
        if self.derivatives and self.system.binding.reads_switches and self.options.is_adaptive:
            before = Carry(start, path.variation and path.variation.t)
            carry = self._with_saltations(record, before, carry, crossed, stopped)
        # An output on a stop includes the jump: going forward, it is left to the next step.
        is_closed = finished | (timeline.direction < 0)
        covered = np.where(is_closed, np.nextafter(interval.end, np.inf), interval.end)
        covered = np.where(record.accepted, covered, -np.inf)
        written = np.maximum(timeline.sorted_outputs.count_below(covered), clocks.saved)
        saved = []
        if (written > clocks.saved).any():
            saved.append(outputs.interpolate(timeline, path, trial.end.y, clocks.saved, written))
        if stopped.any() and timeline.schedule.jump_deltas:
            jump = np.where(stopped, timeline.jump[interval.segment, timeline.clocks], -1)
            carry = carry._replace(point=carry.point._replace(y=carry.point.y + timeline.jump_deltas(jump)))
        counts = record.accepted & ((interval.end > interval.start) | ~interval.lands)
        clocks = clocks._replace(
            position=interval.end,
            segment=interval.segment + stopped,
            saved=written,
            fresh=(stopped & (not timeline.is_smooth)) | (crossed & ~finished),
            running=clocks.running & ~finished,
            accepted=clocks.accepted + counts,
        )
        if record.hits:
            clocks = self._after_events(clocks, record.hits, carry.point, saved)
        watch = record.state.watch and after_step(record.state.watch, interval, crossed)
        state = State(clocks, carry, record.state.sides, watch)
        return Move(state, saved, record, path, covered, trial.deviation)

    def _crossed(self, record: Record) -> np.ndarray:
        """The clocks that have stepped across a switch. An event stops a clock short of one."""
        crossed = record.accepted & (False if record.crosses is None else record.crosses)
        return crossed & ~record.hits.fired if record.hits else crossed

    def _with_saltations(
        self, record: Record, start: Carry, end: Carry, crossed: np.ndarray, stopped: np.ndarray
    ) -> Carry:
        """With the gradient's jump at the switches inside the step, and at those on its stop."""
        first, last, _, segment = record.interval
        jumps = Saltations(self.timeline, record.state.watch, self.derivatives, last, end.point.y)
        y = end.point.y
        if crossed.any():
            (t,) = self.timeline.field_times(first[None], segment, start.variation)
            y = y + jumps.term(t, start.point.y, segment, crossed, Source.TIME)
        # A stop stands for the switches that depend on nothing but t.
        if stopped.any() and self.system.binding.switches.has_learned_time:
            (t,) = self.timeline.field_times(last[None], segment, end.variation)
            y = y + jumps.term(t, end.point.y, segment + stopped, stopped, Source.LEARNED_TIME)
        return end._replace(point=end.point._replace(y=y))

    def _end(
        self, record: Record, start: Point, trial: Trial, path: LocalInterpolation
    ) -> tuple[Interval, Carry]:
        """How far each clock gets, and with what."""
        hits = record.hits
        interval = record.interval if record.accepted.all() else record.interval.only(record.accepted)
        point = self._choose(record.accepted, trial.end, start)
        of_t = path.variation and path.variation.t + path.variation.h * self.system.tensor(record.accepted)
        if hits and self.events:
            end = np.where(hits.fired, hits.position, interval.end)
            interval = interval._replace(end=end, lands=interval.lands & ~hits.fired)
            point, of_t = self.events.apply(hits, Conditions(self.timeline, interval, path), point, of_t)
        return interval, Carry(point, of_t)

    def _after_events(self, clocks: Clocks, hits: Hits, point: Point, saved: list[outputs.Saved]) -> Clocks:
        written = np.where(hits.terminal, len(self.timeline.outputs), clocks.saved)
        if (written > clocks.saved).any():
            saved.append(outputs.hold(self.system, point.y, clocks.saved, written))
        clocks = clocks._replace(
            saved=written,
            fresh=clocks.fresh | (hits.fired & ~hits.terminal),
            running=clocks.running & ~hits.terminal,
            halted=clocks.halted | hits.terminal,
        )
        return clocks.fail(hits.piled_up, Status.EVENT_PILEUP)
