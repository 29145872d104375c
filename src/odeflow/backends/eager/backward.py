"""The continuous adjoint in Python: a solve of `[z, a, *g]` back to each output or stop in turn."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.drift import DriftGuard, check_solved
from odeflow.backends.protocol import BackwardSolve, Residuals
from odeflow.field.binding import Binding
from odeflow.field.partials import Partials
from odeflow.field.system import System
from odeflow.integrate.loop import integrate, stepper_for
from odeflow.integrate.options import Options
from odeflow.integrate.timeline import Timeline
from odeflow.problem.layout import Layout
from odeflow.problem.problem import Inputs, Problem, Terms
from odeflow.problem.schedule import Schedule, Stops, strictly_within, time_gradient


class _AugmentedSystem(System):
    """The adjoint's own rates need none of the care that a user's field gets."""

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        return self.problem.terms.field(t, y)

    without_copies = __call__


class Sweep:
    """One backward pass. `[z, a, *g]` is kept in a single row, which spares taking g apart at every call.

    Args:
        system: The forward one, on the stand-ins of `partials`. Positions and segments are its timeline's.
    """

    def __init__(
        self, residuals: Residuals, system: System, partials: Partials, backward: BackwardSolve
    ) -> None:
        self.residuals = residuals
        self.system = system
        self.partials = partials
        self.backward = backward
        self.schedule = system.problem.schedule
        self.timeline = Timeline(system)
        self.guard = DriftGuard(residuals, backward, system.binding.autocast)
        self.path = self._dense_output() if backward.interpolated else None
        self.checks = backward.checks * np.ones(system.clocks, int)
        z = self.guard.stored[-1]
        self._g = [
            z.new_zeros(1, x.numel(), dtype=torch.promote_types(x.dtype, z.dtype))
            for x in residuals.parameters
        ]
        self.sums_time = backward.sums_time and self.schedule.needs_gradient
        self._g += [z.new_zeros(1, 1)] * self.sums_time
        self.layout = Layout([z, z, *self._g], one_row=True)
        self.row = self.layout.pack([z, torch.zeros_like(z), *self._g])
        self.position = self.timeline.end
        self.segment = self.timeline.last
        self.options = self._options()
        self.steps = torch.zeros(2, 1, dtype=torch.int64, device="cpu")

    def _dense_output(self) -> Callable[[Tensor], Sequence[Tensor]]:
        """A compiled backend keeps none, so the forward solve is repeated for it."""
        path = self.residuals.outcome.path
        if path is None:
            dense = System(self.system.problem.with_schedule(dense=True), self.system.binding)
            path = integrate(stepper_for(dense, self.residuals.options))[0].path
        assert path is not None
        return path

    def _options(self) -> Options:
        options = self.backward.options
        rtol, atol = self.row.new_tensor(self.guard.adjoint_tolerances())
        of_g = torch.full_like(atol, torch.inf) if self.backward.seminorm else atol
        rtols = [self.guard.norm.rtol, *[rtol] * (1 + len(self._g))]
        norm = options.norm(self.layout, rtols, [self.guard.norm.atol, atol, *[of_g] * len(self._g)], None)
        perturb = options.perturb or (self.schedule.has_stops and not self.schedule.per_sample)
        return options._replace(norm=lambda *_: norm, perturb=perturb)

    def gradients(self, cotangents: Sequence[Tensor]) -> Inputs:
        """Goes from the last time to the first."""
        system = self.system
        count = len(self.schedule.times)
        of_outputs = system.layout.pack(cotangents, (count,))
        outputs = self.schedule.times * np.ones(system.clocks)
        outputs[self.checks, self.timeline.clocks] = np.nan  # They are passed between steps.
        stops = Stops.backward(self.schedule, outputs)
        of_times = of_outputs.new_zeros(len(stops.source), system.clocks)
        jumps = 0 if self.schedule.jump_times is None else len(self.schedule.jump_times)
        of_deltas = of_outputs.new_zeros(jumps, *of_outputs.shape[1:])
        for stop in range(stops.last.max()):
            self._solve(-stops.positions[stop])
            change = np.where(stop < stops.last, stops.changes[stop], -1)
            is_output = (change >= 0) & (change < count)
            is_stop = (stop < stops.last) & ~is_output
            if is_output.any():
                of_times[stop] += self._at_output(np.where(is_output, change, -1), of_outputs)
            if is_stop.any():
                of_times[stop] += self._at_stop(is_stop, change - count, of_deltas)
        outcome = self.residuals.outcome
        outcome.stats.note_adjoint(system.nfe, *self.steps.expand(2, len(outcome.status)))
        self.residuals.count_calls(system.nfe)
        return self._named(stops.by_group(of_times), of_deltas)

    def _named(self, of_times: Sequence[Tensor], of_deltas: Tensor) -> Inputs:
        schedule = self.schedule
        z, a, *g = self.layout.unpack(self.row)
        of_stops, of_t, of_jump_times, _ = of_times
        parameters = self.residuals.parameters
        if self.sums_time:
            of_t[0] += g.pop()[0] - of_t.sum(0)
        elif schedule.needs_gradient:  # Moving y0 in time, with the outputs held still.
            of_t[0] -= self._power(a, z)
        return Inputs(
            y0=self.system.layout.unpack(a),
            jump_deltas=self.system.layout.unpack(of_deltas) if schedule.jump_deltas else (),
            t=time_gradient(schedule.t, of_t),
            stops=time_gradient(schedule.stops, of_stops),
            jump_times=time_gradient(schedule.jump_times, of_jump_times),
            parameters=[total.reshape(x.shape).to(x) for total, x in zip(g, parameters, strict=True)],
        )

    def _split(self, row: Tensor) -> list[Tensor]:
        """z and a, packed as the forward solve's states are."""
        stored = self.guard.stored
        both = row[0, : 2 * self.layout.widths[0]].view(2, *stored.shape[1:])
        return list(both.to(stored))

    def _put(self, z: Tensor, a: Tensor) -> None:
        self.row = torch.cat([z.reshape(1, -1), a.reshape(1, -1), self.row[:, 2 * z.numel() :]], 1)

    def _slots(self, index: np.ndarray) -> Tensor:
        return self.system.tensor(index * self.system.clocks + self.timeline.clocks)

    def _pick(self, outputs: Tensor, index: np.ndarray) -> Tensor:
        """The packed state made of each clock's row of `outputs[index[clock]]`."""
        by_slot = outputs.reshape(len(outputs) * self.system.clocks, -1)
        return by_slot[self._slots(index)].reshape(outputs.shape[1:])

    def _power(self, a: Tensor, z: Tensor) -> Tensor:
        """aᵀf per clock: the loss's rate of change as the state moves on."""
        (t,) = self.timeline.field_times(self.position[None], self.segment)
        return (a * self.system(t, z)).reshape(self.system.clocks, -1).sum(1)

    def _at_output(self, index: np.ndarray, of_outputs: Tensor) -> Tensor | float:
        """a jumps by the loss's gradient, and z is checked and set right. Returns the time's gradient."""
        z, a = self._split(self.row)
        here = self.system.column(index >= 0)
        stored = self._pick(self.guard.stored, np.maximum(index, 0))
        cotangent = self._pick(of_outputs, np.maximum(index, 0)).where(here, 0)
        if self.path is None:
            self.guard.check(z, stored, here & self.system.column(self.position < self.timeline.end))
        z = stored.where(here, z)
        self._put(z, a + cotangent)
        return self._power(cotangent, z) if self.schedule.needs_gradient else 0.0

    def _at_stop(self, here: np.ndarray, jump: np.ndarray, of_deltas: Tensor) -> Tensor | float:
        """Undoes the jumps. Returns the gradient of the stop's time: the difference of aᵀf across it."""
        system = self.system
        z, a = self._split(self.row)
        before = z
        if (jump >= 0).any():
            before = z - self.timeline.jump_deltas(np.maximum(jump, -1))
            share = (a * system.column(self.timeline.direction)).where(system.column(jump >= 0), 0)
            by_slot = of_deltas.view(len(of_deltas) * system.clocks, -1)
            by_slot[self._slots(np.maximum(jump, 0))] += share.reshape(system.clocks, -1)
            self._put(before, a)
        later = self._power(a, z) if self.schedule.needs_gradient else None
        self.segment = self.segment - here
        return 0.0 if later is None else (self._power(a, before) - later).where(system.tensor(here), 0)

    def _solve(self, end: np.ndarray) -> None:
        """Takes the row back to that position, within its segment."""
        start = self.position
        self.position = end
        if (start == end).all():
            return
        lead = np.argmax(start - end)
        positions = self.timeline.outputs[self.checks[:, lead], lead]
        passed = (end[lead] < positions) & (positions < start[lead])
        positions = np.array([start[lead], *positions[passed], end[lead]])[:, None]
        problem = (
            self._per_sample(positions, start, end)
            if self.schedule.per_sample
            else self._one_clock(positions)
        )
        system = _AugmentedSystem(problem, Binding((), self.row.device, inspect=False))
        outcome, state = integrate(stepper_for(system, self.options))
        check_solved(outcome.status)
        self.row = state.carry.point.y
        self.steps += torch.stack([outcome.stats.accepted, outcome.stats.rejected])
        moved = self.system.column(start > end)
        for index, row in zip(self.checks[passed], outcome.ys[0][1:], strict=False):
            self.guard.check(self._split(row)[0], self._pick(self.guard.stored, index), moved)
        if self.path is not None:
            z, a = self._split(self.row)
            self._put(self._read(*self.timeline.field_times(end[None], self.segment)).where(moved, z), a)
        if 0 < state.clocks.size[0] < np.inf:  # The next solve goes on with this one's size of step.
            controller = replace(self.options.controller, first_step=float(state.clocks.size[0]))
            self.options = self.options._replace(controller=controller)

    def _one_clock(self, positions: np.ndarray) -> Problem:
        """The backward problem in the forward solve's own time."""
        times = positions * self.timeline.direction
        stops = strictly_within(self.backward.stops, times)
        schedule = Schedule(torch.from_numpy(times[:, 0]), times, self.schedule.time_dtype, stops=stops)
        schedule = schedule._replace(signals=self.schedule.signals)
        return Problem(Terms(lambda t, row: self._rates(t, row, 1.0)), self.row, schedule)

    def _per_sample(self, lead: np.ndarray, start: np.ndarray, end: np.ndarray) -> Problem:
        """g sums over the clocks, so they share the time τ of the `lead` positions, each at its own speed."""
        times = lead[0] - lead
        speed = (end - start) / times[-1]
        dt = self.system.column(speed * self.timeline.direction)

        def rates(tau: Tensor, row: Tensor) -> Tensor:
            (t,) = self.timeline.field_times((start + float(tau) * speed)[None], self.segment)
            return self._rates(t, row, dt)

        return Problem(Terms(rates), self.row, Schedule(torch.from_numpy(times[:, 0]), times, torch.float64))

    def _read(self, t: Tensor) -> Tensor:
        assert self.path is not None
        return self.system.layout.pack(self.path(t.detach().reshape(1, -1)), (1,))[0]

    def _rates(self, t: Tensor, row: Tensor, dt: Tensor | float) -> Tensor:
        """dt times `[f, -aᵀ ∂f/∂z, *(-aᵀ ∂f/∂θ)]`, and -aᵀ ∂f/∂t if that is summed too."""
        z, a = self._split(row)
        z = (z if self.path is None else self._read(t)).detach().requires_grad_()
        t = self.system.binding.signals.same_time(t.detach().requires_grad_(self.sums_time), t)
        with torch.enable_grad():
            slope = self.system(t, z)
        (of_z, of_t), of_parameters = self.partials.vjp([(slope, a * -dt)], [z, t])
        pairs = zip([of_z, *of_parameters, of_t], [a, *self._g], strict=False)
        rates = [torch.zeros_like(x) if rate is None else rate.to(x) for rate, x in pairs]
        return self.layout.pack([slope.detach() * (dt if self.path is None else 0), *rates])
