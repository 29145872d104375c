"""One transition of an eager solve: attempt, judge, locate events, save, and move on."""

import numpy as np
import torch
from torch import Tensor

from odeflow.control.norm import ErrorNorm
from odeflow.field.system import System
from odeflow.integrate import outputs
from odeflow.integrate.events.locator import Events, Hits
from odeflow.integrate.events.sides import Sides
from odeflow.integrate.guards import Guards
from odeflow.integrate.interpolation import Piece
from odeflow.integrate.state import Carry, Clocks, Plan
from odeflow.integrate.step_control import AdaptivePace, FixedPace
from odeflow.integrate.timeline import Timeline
from odeflow.integrate.transition import Move, Record, State
from odeflow.integrate.triage import quarantine_failed
from odeflow.methods.base import Point, Step, Trial
from odeflow.problem.errors import InputError
from odeflow.problem.status import Status
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import is_transformed, to_host


class Stepper:
    """Moves a problem on by transitions, in each of which at least one clock accepts a step.

    Args:
        derivatives: How many orders of derivative may be taken through the transitions; 0 for none.
        sensitive: Whether these steps will be differentiated, now or in a later pass.
        timeline: Replaces the problem's own, as `norm` does its norm.
    """

    def __init__(
        self,
        system: System,
        derivatives: int,
        sensitive: bool,
        timeline: Timeline | None = None,
        norm: ErrorNorm | None = None,
    ) -> None:
        self.system, self.derivatives, self.sensitive = system, derivatives, sensitive
        self.problem = problem = system.problem
        self.timeline = timeline or Timeline(system)
        self.norm = norm or ErrorNorm(system.layout, problem.rtol, problem.atol, system.binding.autocast)
        self.is_adaptive = problem.step_size is None
        self.pace = AdaptivePace(self.timeline) if self.is_adaptive else FixedPace(self.timeline)
        self.guards = Guards(self.timeline, self.norm)
        self.events = Events(self.timeline, derivatives) if problem.events else None

    def begin(self) -> State:
        """The state before the first step."""
        problem, system = self.problem, self.system
        y = system.layout.pack(leaves_of(problem.y0))
        clocks = Clocks.at(self.timeline.start, problem.step_size or problem.controller.first_step or np.nan)
        if (broken := to_host(~y.isfinite().all(1))).any():
            clocks = clocks.fail(system.per_clock(broken), Status.BAD_START)._replace(
                culprit=int(broken.argmax())
            )
        times = (problem.t, problem.stops, problem.jump_times)
        timed = self.events or is_transformed() or any(t is not None and t.requires_grad for t in times)
        return State(
            clocks, Carry(Point(y), self.timeline.output_shifts[0] if timed and self.derivatives else None)
        )

    def advance(self, state: State) -> Move:
        """Tries steps until a clock accepts one, or none is left running."""
        clocks, carry, dormant, sides = state
        while clocks.running.any():
            binding, failures = self.system.binding, clocks.status
            at_start = binding.snapshot()
            start = self._start(clocks, carry)
            clocks, dormant, longest = self._look_ahead(clocks, start, dormant)
            while clocks.status is failures:
                plan, at_attempt = self.pace.plan(clocks, longest), binding.snapshot()
                trial, stretch = self._attempt(plan, start, carry.shift)
                is_retry = clocks.retrying
                clocks, accepted = self._judge(clocks, plan, start, trial)
                if clocks.status is not failures or not accepted.any():
                    continue
                piece, hits = self._piece(plan, start, trial, carry.shift, stretch), None
                if self.events:
                    clocks, accepted, sides, hits = self._locate(
                        clocks, plan, piece, accepted, is_retry, sides
                    )
                if accepted.any():
                    record = Record(
                        State(clocks, carry, dormant, sides), plan, accepted, hits, (at_start, at_attempt)
                    )
                    return self._commit(record, start, trial, piece)
            # A clock failed. Start over without its state, so that no NaN of its enters the graph.
        return Move(State(clocks, carry), [])

    def repeat(self, record: Record, carry: Carry) -> Move:
        """The recorded transition again, from a copy of its carry."""
        plan, (at_start, at_attempt) = record.plan.only(record.accepted), record.field_states
        self.system.binding.state.restore(at_start)
        start = self._start(record.state.clocks, carry)
        self.system.binding.state.restore(at_attempt)
        trial, stretch = self._attempt(plan, start, carry.shift)
        return self._commit(record, start, trial, self._piece(plan, start, trial, carry.shift, stretch))

    def _locate(
        self,
        clocks: Clocks,
        plan: Plan,
        piece: Piece,
        accepted: np.ndarray,
        is_retry: np.ndarray,
        sides: Sides | None,
    ) -> tuple[Clocks, np.ndarray, Sides, Hits | None]:
        """Finds the step's events, and rejects it after all where they call for a shorter one."""
        assert self.events is not None
        _ = piece.polynomial  # Built here, with its graph, before the search turns autograd off.
        plan = plan.only(accepted)
        sides = self.events.restart(sides, clocks.fresh, plan, piece)
        sides, hits, shorter = self.events.locate(sides, plan, piece, accepted, ~is_retry)
        return clocks.retry(shorter), accepted & (shorter == 0), sides, hits

    def _look_ahead(
        self, clocks: Clocks, start: Point, dormant: Tensor | None
    ) -> tuple[Clocks, Tensor | None, np.ndarray | None]:
        """The clocks with a step size, the entries still dormant, and the longest step that those allow."""
        if not self.is_adaptive:
            return clocks, None, None
        if not clocks.attempts and self.problem.controller.first_step is None:
            clocks = self.guards.with_first_step(clocks, start)
        if (dormant is not None or clocks.fresh.any()) and self._needs_gradient(start):
            return clocks, *self.guards.watch_dormant(clocks, start, dormant)
        return clocks, None, None

    def _needs_gradient(self, start: Point) -> bool:
        if not self.sensitive:
            return False
        tensors = [start.slope, *self.problem.inputs(), *self.system.binding.reached()]
        return is_transformed() or any(tensor is not None and tensor.requires_grad for tensor in tensors)

    def _start(self, clocks: Clocks, carry: Carry) -> Point:
        """The point to step from, with its slope, and with the method started anew on fresh clocks."""
        point, system, any_fresh = carry.point, self.system, clocks.fresh.any()
        if system.binding.quarantine:
            system.binding.quarantine.failed = clocks.status > 0
        if not any_fresh and point.slope is not None:
            return point
        y = self._without_failed(clocks, point.y) if any_fresh and clocks.status.any() else point.y
        (t,) = self.timeline.field_times(clocks.position[None], clocks.segment, carry.shift)
        if not any_fresh:
            return point._replace(slope=system(t, y))
        restarted = self.problem.method.start(system, t, y)
        if point.slope is None:
            point = point._replace(slope=restarted.slope, memory=point.memory or restarted.memory)
        return self._choose(clocks.fresh, restarted, point)

    def _without_failed(self, clocks: Clocks, y: Tensor) -> Tensor:
        """The state with a running clock's in the rows that have failed, on which the field is finite."""
        donor, failed = int(clocks.running.argmax()), clocks.status > 0
        y = torch.where(self.system.column(failed), y[donor].detach(), y)
        if self.sensitive and (failed & clocks.fresh).any():
            quarantine_failed(self.timeline, clocks, y, donor)
        return y

    def _choose(self, mask: np.ndarray, chosen: Point, other: Point) -> Point:
        if mask.all():
            return chosen
        column = self.system.column(mask)
        slope = (
            None if chosen.slope is None or other.slope is None else chosen.slope.where(column, other.slope)
        )
        memory = tuple(new.where(column, old) for new, old in zip(chosen.memory, other.memory, strict=True))
        return Point(chosen.y.where(column, other.y), slope, memory)

    def _attempt(self, plan: Plan, start: Point, shift: Tensor | None) -> tuple[Trial, Tensor | None]:
        """The trial, and zeros that carry the gradient of its size: a landing step absorbs the shift."""
        system, timeline, size = self.system, self.timeline, plan.end - plan.start
        h, stretch = system.column(size * timeline.direction), None
        if shift is not None:
            stretch = (timeline.stop_shifts(plan.segment) - shift) * system.tensor(plan.lands)
            h = h + stretch[:, None]

        def times(nodes: np.ndarray) -> list[Tensor]:
            moved = None if shift is None or stretch is None else shift + system.column(nodes) * stretch
            return list(timeline.field_times(plan.start + nodes[:, None] * size, plan.segment, moved))

        step = Step(system, self.norm, h, times, self.derivatives)
        return self.problem.method.attempt(step, start), stretch

    def _judge(self, clocks: Clocks, plan: Plan, start: Point, trial: Trial) -> tuple[Clocks, np.ndarray]:
        rows = self._read_verdict(trial)
        verdict, judged, before = self.system.per_clock(rows), clocks.running, clocks.status
        if (broken := judged & ~np.isfinite(verdict[0])).any():
            # Gradients and events read all rows, and a mask would not stop NaN, so no clock keeps this trial.
            judged = broken if self.derivatives or self.events else judged
            assert start.slope is not None
            if (lost := broken & self.system.per_clock(to_host(~start.slope.isfinite().all(1)))).any():
                cause = Status.NOT_FINITE if self.problem.mass is None else Status.INCONSISTENT
                clocks, judged = clocks.fail(lost, cause), lost & ~lost
        if (spent := judged & (clocks.accepted + clocks.rejected >= self.problem.max_steps)).any():
            clocks, judged = clocks.fail(spent, Status.MAX_STEPS), spent & ~spent
        clocks, accepted = self.pace.judge(
            clocks._replace(attempts=clocks.attempts + 1), plan, verdict, judged
        )
        if clocks.status is not before:
            return clocks._replace(culprit=int(rows[0].argmax())), accepted
        return self.guards.stop_if_stalled(clocks, start) if self.is_adaptive else clocks, accepted

    def _read_verdict(self, trial: Trial) -> np.ndarray:
        """The verdict on the host, `[1 or 3, rows]`: the one read that a step costs."""
        if not self.is_adaptive:
            return to_host((trial.end.y.detach() * 0).sum(1))[None]
        if self.system.binding.draws:
            self._on_random_field(
                "The field draws new random numbers at every call, as dropout does, and error control cannot "
                "follow that. Give a step_size, or draw the numbers once, before the solve."
            )
        with torch.no_grad():
            parts = [part for part in trial.verdict() if part is not None]
            verdict = parts[0][None] if len(parts) == 1 else torch.stack(torch.broadcast_tensors(*parts))
        return to_host(verdict).astype(float)

    def _on_random_field(self, message: str) -> None:
        raise InputError(message)

    def _piece(
        self, plan: Plan, start: Point, trial: Trial, shift: Tensor | None, stretch: Tensor | None
    ) -> Piece:
        direction = self.timeline.direction
        h = (plan.end - plan.start) * direction
        return Piece(self.system, start.y, trial.interpolant, plan.start * direction, h, shift, stretch)

    def _commit(self, record: Record, start: Point, trial: Trial, piece: Piece) -> Move:
        """Moves the clocks that accepted to the step's end, or to their event, and writes their outputs."""
        clocks, timeline, hits = record.state.clocks, self.timeline, record.hits
        plan = record.plan.only(record.accepted) if not record.accepted.all() else record.plan
        point, shift = self._choose(record.accepted, trial.end, start), piece.shift
        if shift is not None and piece.stretch is not None:
            shift = shift + piece.stretch * self.system.tensor(record.accepted)
        if hits and self.events:
            plan = plan._replace(
                end=np.where(hits.fired, hits.position, plan.end), lands=plan.lands & ~hits.fired
            )
            point, shift = self.events.apply(hits, plan, piece, point, shift)
        finished = plan.lands & (plan.segment == timeline.last)
        # An output on a stop includes the jump: going forward, it is left to the next step.
        closed = np.where(finished | (timeline.direction < 0), np.nextafter(plan.end, np.inf), plan.end)
        covered = np.where(record.accepted, closed, -np.inf)
        written = np.maximum(timeline.sorted_outputs.count_below(covered), clocks.saved)
        saved = []
        if (written > clocks.saved).any():
            saved.append(outputs.interpolate(timeline, piece, trial.end.y, clocks.saved, written))
        stopped = plan.lands & ~finished
        if stopped.any() and self.problem.jump_deltas:
            jump = np.where(stopped, timeline.jump[plan.segment, timeline.clocks], -1)
            point = point._replace(y=point.y + timeline.jump_deltas(jump))
        clocks = clocks._replace(
            position=plan.end,
            segment=plan.segment + stopped,
            saved=written,
            fresh=stopped,
            running=clocks.running & ~finished,
            accepted=clocks.accepted + (record.accepted & ((plan.end > plan.start) | ~plan.lands)),
        )
        if hits:
            clocks = self._after_events(clocks, hits, point, saved)
        return Move(
            record.state._replace(clocks=clocks, carry=Carry(point, shift)), saved, piece, record, covered
        )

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
        return clocks.fail(hits.piled_up, Status.EVENT_PILEUP) if hits.piled_up.any() else clocks
