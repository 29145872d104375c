"""Steps under error control, with torchdiffeq's norm, limits and callbacks."""

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.integrate.guards import Guards
from odeflow.integrate.state import Clocks, Plan
from odeflow.integrate.step_control import AdaptivePace
from odeflow.integrate.timeline import Timeline
from odeflow.integrate.transition import Move, State
from odeflow.methods.base import Point, Trial
from odeflow.problem.devices import widest_float
from odeflow.problem.errors import warn
from odeflow.problem.status import Status
from odeflow.torchdiffeq.base import RecipeStepper
from odeflow.torchdiffeq.norms import WholeNorm
from odeflow.torchdiffeq.recipe import UNLIMITED, Recipe

_PATIENCE = 100_000
"""Stands in for `max_steps` where a problem is judged stiff, or to chatter for too long."""


class _FlooredPace(AdaptivePace):
    """Never tries less than `min_step`, and accepts a step of that size whatever its error."""

    def __init__(self, timeline: Timeline, min_step: float) -> None:
        super().__init__(timeline)
        self.min_step = min_step

    def plan(self, clocks: Clocks, longest: np.ndarray | None) -> Plan:
        stop = self.timeline.stops[clocks.segment, 0]
        end = super().plan(clocks, longest).end
        end = np.minimum(np.maximum(end, clocks.position + self.min_step), stop)
        return Plan(clocks.position, end, end == stop, clocks.segment)

    def judge(
        self, clocks: Clocks, plan: Plan, verdict: np.ndarray, judged: np.ndarray
    ) -> tuple[Clocks, np.ndarray]:
        if plan.end <= plan.start + self.min_step and np.isfinite(verdict[0]):
            verdict = np.minimum(verdict, 1)
        elif plan.end <= plan.start + self.min_step:
            return clocks.fail(judged, Status.NOT_FINITE), judged & False
        return super().judge(clocks, plan, verdict, judged)


class _PatientGuards(Guards):
    """Warns of stiffness, and goes on. Chatter ends the solve only where that would take minutes."""

    def __init__(self, timeline: Timeline, norm: WholeNorm, max_num_steps: int) -> None:
        super().__init__(timeline, norm)
        self.stiff_steps = _PATIENCE / 10
        self.chatter_steps = _PATIENCE if max_num_steps == UNLIMITED else max_num_steps

    def _stop_if_stiff(self, clocks: Clocks, point: Point, suspect: np.ndarray, size: np.ndarray) -> Clocks:
        if super()._stop_if_stiff(clocks, point, suspect, size) is not clocks:
            warn(
                "The problem is stiff, so an explicit method needs very many steps. "
                'Use odeflow.solve with method="rodas5" or "kvaerno5".'
            )
        return clocks


class AdaptiveStepper(RecipeStepper):
    """The stepper of every method that has an error estimate."""

    def __init__(self, recipe: Recipe, system: System, derivatives: int, sensitive: bool) -> None:
        self._whole_norm = WholeNorm(system, recipe.norm)
        super().__init__(recipe, system, derivatives, sensitive, norm=self._whole_norm)
        self.guards = _PatientGuards(self.timeline, self._whole_norm, recipe.max_num_steps)
        if recipe.min_step:
            self.pace = _FlooredPace(self.timeline, recipe.min_step)
        self._interval, self._attempts_before = -1, 0
        asked = recipe.dtype or widest_float(system.layout.device)
        self._reported_dtype = torch.promote_types(asked, system.layout.dtype)

    def advance(self, state: State) -> Move:
        self._rescale(state.clocks.position)
        return super().advance(state)

    def _attempt(self, plan: Plan, start: Point, shift: Tensor | None) -> tuple[Trial, Tensor | None]:
        if self.recipe.callbacks.step:
            self._report(self.recipe.callbacks.step, plan.start, plan.end, start.y, self._reported_dtype)
        return super()._attempt(plan, start, shift)

    def _judge(self, clocks: Clocks, plan: Plan, start: Point, trial: Trial) -> tuple[Clocks, np.ndarray]:
        if self.recipe.max_num_steps < UNLIMITED and self._since_output(clocks) >= self.recipe.max_num_steps:
            return clocks.fail(clocks.running, Status.MAX_STEPS), ~clocks.running
        clocks, accepted = super()._judge(clocks, plan, start, trial)
        if clocks.status[0]:
            return clocks._replace(culprit=self._whole_norm.worst_row()), accepted
        if (
            callback := self.recipe.callbacks.accept_step
            if accepted[0]
            else self.recipe.callbacks.reject_step
        ):
            self._report(callback, plan.start, plan.end, start.y, self._reported_dtype)
        return clocks, accepted

    def _since_output(self, clocks: Clocks) -> int:
        """The attempts since the last output time, which are what `max_num_steps` limits."""
        interval = int(np.count_nonzero(self.recipe.outputs * self.timeline.direction <= clocks.position))
        if interval != self._interval:
            self._interval, self._attempts_before = interval, clocks.attempts
        return clocks.attempts - self._attempts_before

    def _needs_gradient(self, start: Point) -> bool:
        # The probes of sensitivity would take a random field's noise for a huge rate.
        return not self.system.binding.draws and super()._needs_gradient(start)

    def _on_random_field(self, message: str) -> None:
        warn(message)
