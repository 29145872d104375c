"""The continuous adjoint of Chen et al. 2018, guarded against drift."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from odeflow.backends.eager import EagerRun
from odeflow.backends.native import NativeRun
from odeflow.field.binding import Binding
from odeflow.field.system import System
from odeflow.gradients.base import Gradient, Start, attach
from odeflow.gradients.checkpoint import Checkpoint, check_budget
from odeflow.gradients.compiled import NativeSweep
from odeflow.gradients.knots import Knots
from odeflow.gradients.sweep import Drift, Irreversible, Settings, Sweep
from odeflow.integrate.timeline import Timeline
from odeflow.methods.base import Method
from odeflow.methods.registry import resolve_method
from odeflow.methods.tableau import Tableau
from odeflow.problem.errors import DriftWarning, GradientError, InputError
from odeflow.problem.problem import Outcome, Problem, Run
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import is_transformed


@dataclass(frozen=True)
class Adjoint(Gradient):
    """`gradient="adjoint"`, with options: Algorithm 1 of the paper.

    It solves for the state z, the adjoint a = ∂L/∂z and the parameters' gradient g, backward in time:

        z′ = f,    a′ = -aᵀ ∂f/∂z,    g′ = -aᵀ ∂f/∂θ.

    The rebuilt z is compared with the outputs and with a few more stored states. If it has drifted, the
    gradient comes from checkpoints instead, with a `DriftWarning`.

    Attributes:
        method: That of the backward solve. It, `rtol`, `atol` and `step_size` default to the forward solve's.
        atol: For a and g it is relative to the largest ∂L/∂ys, so the gradient is linear in the loss.
        seminorm: Leave g out of the error control (Kidger, Chen and Lyons 2021), which saves steps.
        interpolated: Read z from the forward solve's dense output. It cannot drift, but memory then grows
            with the number of steps.
        states: How many checkpoints to hold for the recovery. Half as many states serve as checks.
    """

    method: str | Tableau | Method | None = None
    rtol: float | None = None
    atol: float | None = None
    step_size: float | None = None
    seminorm: bool = False
    interpolated: bool = False
    states: int = 8

    def __post_init__(self) -> None:
        check_budget(self.states)
        if self.method is not None:
            resolve_method(self.method)
        if (
            not all(value is None or value >= 0 for value in (self.rtol, self.atol))
            or not (self.step_size or 1) > 0
        ):
            raise InputError(f"{self} has a negative tolerance or step size. Give positive ones.")

    def solve(self, problem: Problem, start: Start) -> Outcome:
        if is_transformed():
            raise GradientError(
                "The adjoint cannot run under torch.func or forward mode. "
                'Use gradient="checkpoint" or "backprop".'
            )
        # Events and stiff problems cannot be run backward, and a dense solution has no list of outputs.
        if not torch.is_grad_enabled() or problem.events or problem.dense or problem.method.is_implicit:
            return Checkpoint().solve(problem, start)
        settings = self._settings(problem)
        knots = Knots(Timeline(System(problem)), self._checks(problem))
        run = start(knots.with_checks(problem))
        if self.interpolated and isinstance(run, EagerRun):
            run = run.on(replace(run.problem, dense=True))
        outcome = run.forward(self.states)
        attached = attach(run, outcome, _Guarded(run, outcome, knots, settings, self._sweep))
        return replace(attached, ys=[knots.without_checks(leaf) for leaf in attached.ys], path=None)

    def _checks(self, problem: Problem) -> int:
        return 0 if self.interpolated else self.states // 2

    def _sweep(self, run: Run, binding: Binding, outcome: Outcome, knots: Knots, settings: Settings) -> Sweep:
        if isinstance(run, NativeRun):
            return NativeSweep(run, binding, outcome, knots, settings)
        return Sweep(run, binding, outcome, knots, settings)

    def _settings(self, problem: Problem) -> Settings:
        method = problem.method if self.method is None else resolve_method(self.method)
        inherits = self.method is None or method.error_order is None
        step_size = self.step_size or (problem.step_size if inherits else None)
        if step_size is None and method.error_order is None:
            raise InputError(
                f"The adjoint's method {method.name!r} takes fixed steps. Give Adjoint a step_size."
            )
        rtol = problem.rtol if self.rtol is None else float(self.rtol)
        atol = problem.atol if self.atol is None else float(self.atol)
        return Settings(method, rtol, atol, step_size, self.seminorm, self.interpolated)


class _Guarded:
    """The adjoint's reverse pass, with the run's own in reserve."""

    def __init__(
        self, run: Run, outcome: Outcome, knots: Knots, settings: Settings, sweep: Callable[..., Sweep]
    ) -> None:
        self.run, self.outcome, self.knots, self.settings, self.sweep = run, outcome, knots, settings, sweep
        self.binding = (
            run.system.binding if isinstance(run, EagerRun) else _observe(run.problem, knots.timeline)
        )
        self.has_drifted = False

    def __call__(self, cotangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        # A backward solve would draw other random numbers, and has no end to start from after a failure.
        if self.binding.draws or self.outcome.status.any() or self.has_drifted:
            return self.run.reverse(cotangents)
        try:
            return self.sweep(self.run, self.binding, self.outcome, self.knots, self.settings).gradients(
                cotangents
            )
        except Irreversible:
            pass
        except Drift as drift:
            self.has_drifted = True
            # The text is the same at every step of a training loop, so Python shows it once.
            warnings.warn(
                f"The adjoint {drift}, so the gradient was computed from checkpoints instead. It is right, "
                'but cost two backward passes. Use gradient="checkpoint" or Adjoint(interpolated=True).',
                DriftWarning,
                stacklevel=1,
            )
        return self.run.reverse(cotangents)


def _observe(problem: Problem, timeline: Timeline) -> Binding:
    """Shows a binding the field as it is now, which a compiled forward pass does not do."""
    system = System(problem)
    (t,) = timeline.field_times(timeline.start[None], timeline.last * 0)
    with torch.no_grad(), system.arithmetic(), system.binding.watching(problem.y0):
        system(t, system.layout.pack(leaves_of(problem.y0)))
    return system.binding
