"""The adjoint's backward sweep: a solve from knot to knot, and the changes at each knot."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.eager import integrate, packed_cotangents
from odeflow.control.controller import Controller
from odeflow.control.norm import ErrorNorm
from odeflow.field.binding import Binding
from odeflow.field.partials import Partials
from odeflow.field.system import System
from odeflow.gradients.knots import Knots, Leg
from odeflow.integrate.dense import DensePath
from odeflow.integrate.stepper import Stepper
from odeflow.integrate.timeline import Timeline
from odeflow.methods.base import Method
from odeflow.problem.checks import tightest
from odeflow.problem.problem import Outcome, Problem, Run

FIXED_STEP_DRIFT = 0.01


class Settings(NamedTuple):
    """How to solve backward."""

    method: Method
    rtol: float | Sequence[Tensor]
    atol: float | Sequence[Tensor]
    step_size: float | None
    seminorm: bool
    interpolated: bool = False


class Drift(Exception):
    """The backward solve cannot be trusted. The message continues "The adjoint ..."."""


class Irreversible(Exception):
    """The field's value depends on its earlier calls, so a backward solve would meet another field."""


class DriftGuard:
    """Compares rebuilt states with stored ones.

    Each direction has a global error of many tolerances, the more so over many steps, so that much is
    allowed. Drift grows exponentially, and soon passes any such bound.
    """

    def __init__(self, system: System, settings: Settings, stored: Tensor, steps: int) -> None:
        problem, peak = system.problem, stored.abs().amax(0)
        # An entry that is small both for its row and for its column is so by chance, not by its units.
        self._peak = peak.maximum(0.3 * peak.amax(1, keepdim=True).minimum(peak.amax(0, keepdim=True)))
        self._peak = self._peak + 1e-3 * peak.amax(1, keepdim=True)
        self._norm = ErrorNorm(system.layout, problem.rtol, problem.atol, system.binding.autocast)
        self._atol, rtol = problem.atol, max(self._norm.tightest_rtol, self._norm.eps)
        looser = max(1.0, tightest(settings.rtol) / rtol)
        self._limit = max(min(max((rtol * looser) ** -0.5, 10), 300), 3 * steps) * looser
        if problem.step_size or settings.step_size:
            self.allow(FIXED_STEP_DRIFT)

    def allow(self, share: float) -> None:
        """Sets the limit to a share of each entry's size, for steps that have no tolerance."""
        self._norm, self._limit = ErrorNorm(self._norm.layout, share, self._atol), 1.0

    def check(self, rebuilt: Tensor, stored: Tensor, rows: Tensor) -> None:
        """Raises `Drift` if they differ on the rows marked in the column `rows`."""
        if not self._norm((rebuilt - stored).where(rows, 0), self._peak, self._peak).max() <= self._limit:
            raise Drift("rebuilt a path that drifted from the forward one")


class Sweep:
    """One backward pass of the adjoint. The adjoint is kept divided by the size of the loss's gradient."""

    def __init__(
        self, run: Run, binding: Binding, outcome: Outcome, knots: Knots, settings: Settings
    ) -> None:
        self.check_unchanged = run.check_unchanged
        self.reached, self.outcome, self.knots, self.settings = run.reached, outcome, knots, settings
        self.partials = Partials(run.problem, run.reached)
        self.system = system = System(self.partials.problem, binding)
        self.timeline, self.count = Timeline(system), len(run.problem.times)
        self.stored = system.layout.pack(outcome.ys, (self.count,))
        self.guard = DriftGuard(system, settings, self.stored, int(outcome.stats.accepted.max()))
        self.path = outcome.path if isinstance(outcome.path, DensePath) else None
        problem = system.problem
        self.is_timed = any(
            t is not None and t.requires_grad for t in (problem.t, problem.stops, problem.jump_times)
        )
        self.steps = torch.zeros(2, 1, dtype=torch.int64)
        self.size: float | None = None

    def gradients(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """As `Run.reverse` gives them."""
        self.check_unchanged()
        system, stats = self.system, self.outcome.stats
        packed = packed_cotangents(system, cotangents)
        scale = self.scale = float(packed.abs().max()) or 1.0
        if not math.isfinite(scale):
            return [
                None if x is None else torch.full_like(x, torch.nan)
                for x in [*system.problem.inputs(), *self.reached]
            ]
        with system.arithmetic(), system.binding.replaying(self.reached, self.partials.stand_ins):
            if system.binding.remembers:
                raise Irreversible
            if self.settings.interpolated and self.path is None:
                self.path = self._dense_path()
            integrals = self._sweep(packed / scale)
        stats.backward_nfe = system.nfe
        stats.backward_accepted, stats.backward_rejected = self.steps.expand(2, len(stats.accepted))
        totals = self.partials.totals()[: len(system.problem.inputs())]
        totals += [
            total.reshape(tensor.shape).to(tensor)
            for total, tensor in zip(integrals, self.reached, strict=True)
        ]
        return [None if total is None else total * scale for total in totals]

    def _dense_path(self) -> DensePath:
        """A compiled backend keeps no dense output, so the forward solve is repeated for it."""
        system = System(replace(self.system.problem, dense=True), self.system.binding)
        path = integrate(Stepper(system, 0, False))[0].path
        assert isinstance(path, DensePath)
        return path

    def _sweep(self, cotangents: Tensor) -> list[Tensor]:
        z, layout = self.stored[-1], self.system.layout
        a, self._of_times = torch.zeros_like(z), z.new_zeros(self.count, self.system.clocks)
        dtypes = [torch.promote_types(tensor.dtype, layout.dtype) for tensor in self.reached]
        g = [
            z.new_zeros(1, tensor.numel(), dtype=dtype)
            for tensor, dtype in zip(self.reached, dtypes, strict=True)
        ]
        for knot in reversed(range(len(self.knots.position))):
            z, a = self._at_output(knot, self._at_stop(knot, z, a), a, cotangents)
            if leg := self.knots.leg(knot):
                z, a, *g = self._solve(leg, [z, a, *g])
        if self.is_timed:
            self._of_times[0] += self._of_start(a, z)
        with torch.enable_grad():
            first = Stepper(self.system, 0, False).begin().carry.point.y
            self.partials.pull([(first, a), (self.timeline.output_shifts, self._of_times)], [])
        return g

    def _of_start(self, a: Tensor, z: Tensor) -> Tensor:
        """The gradient of the time of y0, with the output times held still."""
        return -self._power(a, z, self.timeline.start, self.timeline.last * 0)

    def _power(self, a: Tensor, z: Tensor, position: np.ndarray, segment: np.ndarray) -> Tensor:
        """aᵀf per clock: the loss's rate of change as the state moves on."""
        (t,) = self.timeline.field_times(position[None], segment)
        return (a * self.system(t, z)).reshape(self.system.clocks, -1).sum(1)

    def _pick(self, outputs: Tensor, index: np.ndarray) -> Tensor:
        """The packed state made of each clock's row of `outputs[index[clock]]`."""
        system = self.system
        slots = system.tensor(index * system.clocks + self.timeline.clocks)
        return outputs.reshape(self.count * system.clocks, -1)[slots].reshape(self.stored.shape[1:])

    def _at_output(self, knot: int, z: Tensor, a: Tensor, cotangents: Tensor) -> tuple[Tensor, Tensor]:
        """The adjoint jumps by the loss's gradient, and the state is checked and set right."""
        knots, system, output = self.knots, self.system, self.knots.output[knot]
        if (output < 0).all():
            return z, a
        index, here = knots.rank[np.maximum(output, 0), self.timeline.clocks], system.column(output >= 0)
        stored, cotangent = self._pick(self.stored, index), self._pick(cotangents, index).where(here, 0)
        if self.path is None:
            self.guard.check(z, stored, here & system.column(output < len(knots.timeline.outputs) - 1))
        z = stored.where(here, z)
        if self.is_timed:
            power = self._power(cotangent, z, knots.position[knot], knots.segment[knot])
            self._of_times[system.tensor(index), system.tensor(self.timeline.clocks)] += power
        return z, a + cotangent

    def _at_stop(self, knot: int, z: Tensor, a: Tensor) -> Tensor:
        """Undoes a jump. The gradient of a stop's time is the difference of aᵀf across it."""
        timeline, here = self.timeline, self.knots.stop[knot] >= 0
        if not here.any():
            return z
        stop, position = np.maximum(self.knots.stop[knot], 0), self.knots.position[knot]
        with torch.enable_grad():
            jump = np.where(here, timeline.jump[stop, timeline.clocks], -1)
            delta = timeline.jump_deltas(jump) if self.system.problem.jump_deltas else torch.zeros_like(z)
            shift = timeline.stop_shifts(stop)
        before, power = z - delta, None
        if self.is_timed:
            power = self._power(a, before, position, stop) - self._power(a, z, position, stop + here)
            power = power.where(self.system.tensor(here), 0)
        self.partials.pull([(delta, a), (shift, power)], [])
        return before

    def _solve(self, leg: Leg, state: list[Tensor]) -> list[Tensor]:
        """The state `[z, a, *g]` at the leg's other end."""
        z, held = state[0], state[self.path is not None :]
        problem = self._problem(leg, held)
        outcome, end = integrate(Stepper(System(problem, Binding((), z.device, inspect=False)), 0, False))
        if outcome.status.any():
            raise Drift("could not solve the state backward in time")
        self.size = float(end.clocks.size[0]) if self.settings.step_size is None else None
        self.steps += torch.stack([outcome.stats.accepted, outcome.stats.rejected])
        for row, (check, _) in enumerate(leg.checks, 1):
            index = self.knots.rank[len(self.knots.timeline.outputs) + check]
            self.guard.check(
                outcome.ys[0][row], self._pick(self.stored, index), self.system.column(leg.speed > 0)
            )
        if self.path is not None:
            z = self._read(leg, leg.length).where(self.system.column(leg.speed > 0), z)
            return [z, *(leaf[-1] for leaf in outcome.ys)]
        return [leaf[-1] for leaf in outcome.ys]

    def _read(self, leg: Leg, tau: float) -> Tensor:
        assert self.path is not None
        times = self.timeline.inside((leg.start - tau * leg.speed)[None], leg.segment)
        return self.path.packed(torch.from_numpy(times))[0]

    def _rates(self, t: Tensor, state: Sequence[Tensor], pace: Tensor | float) -> list[Tensor]:
        """How `[z, a, *g]` changes as time falls at the rate `pace`. One more member would sum aᵀ ∂f/∂t."""
        z, a, *g = state
        with torch.enable_grad():
            slope = self.system(t, z := z.detach().requires_grad_())
        (of_z, of_t), shared = self.partials.vjp([(slope, a * pace)], [z, t])
        rates = zip([of_z, *shared[len(shared) - len(self.reached) :], of_t], [a, *g], strict=False)
        changes = [torch.zeros_like(x) if rate is None else rate.reshape(x.shape).to(x) for rate, x in rates]
        return [-pace * slope, *changes]

    def _problem(self, leg: Leg, state: list[Tensor]) -> Problem:
        system, settings, forward = self.system, self.settings, self.system.problem
        pace = system.column(leg.speed * self.timeline.direction)

        def field(tau: Tensor, state: list[Tensor]) -> list[Tensor]:
            z, a, *g = state if self.path is None else [self._read(leg, float(tau)), *state]
            (t,) = self.timeline.field_times((leg.start - float(tau) * leg.speed)[None], leg.segment)
            return self._rates(t, [z, a, *g], pace)[self.path is not None :]

        times = np.array([0, *(tau for _, tau in leg.checks), leg.length]).clip(0, leg.length)
        rtol, atol = self._tolerances(len(self.reached))
        controller = forward.controller if type(forward.controller) is Controller else Controller()
        controller = replace(controller, first_step=self.size)
        return Problem(
            field, (), state, torch.from_numpy(times), times[:, None], torch.float64, settings.method,
            controller, rtol, atol, settings.step_size, forward.max_steps, False,
        )  # fmt: skip

    def _tolerances(self, parameters: int) -> tuple[list[Tensor], list[Tensor]]:
        """Per member of `[z, a, *g]`. The user's atol is in the state's units, so it only guides a's."""
        settings, system = self.settings, self.system
        norm = ErrorNorm(system.layout, settings.rtol, settings.atol, system.binding.autocast)
        rtol, atol = float(norm.rtol.min()), float(norm.atol.min())
        rtol = rtol or min(max(atol / (float(self.stored.abs().max()) or 1), norm.eps), 1e-3)
        relative, absolute = self.stored.new_tensor([rtol, min(max(atol, 1e-3 * rtol), rtol)])
        of_g = torch.full_like(absolute, torch.inf) if settings.seminorm else absolute
        skip = self.path is not None
        return [norm.rtol, *[relative] * (1 + parameters)][skip:], [
            norm.atol,
            absolute,
            *[of_g] * parameters,
        ][skip:]
