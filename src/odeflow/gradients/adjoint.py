"""The continuous adjoint of Chen et al. 2018, guarded against drift."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from odeflow.backends.protocol import Backend, BackwardSolve, Cotangents, Drift, Irreversible, Keep, Residuals
from odeflow.gradients.base import Gradient, attach
from odeflow.gradients.checkpoint import Checkpoint, check_budget
from odeflow.gradients.outputs import taken, with_more_outputs
from odeflow.gradients.refinement import refined_reverse
from odeflow.integrate.options import Options
from odeflow.methods.base import Method
from odeflow.methods.registry import resolve_method
from odeflow.methods.tableau import Tableau
from odeflow.problem.errors import DriftWarning, GradientError, InputError
from odeflow.problem.problem import Inputs, Problem
from odeflow.problem.schedule import Schedule, Stops, directions
from odeflow.problem.solution import Outcome
from odeflow.torch_private.transforms import is_transformed

FIXED_STEP_DRIFT = 0.01
"""The share of its size by which the state may drift where the steps have no tolerance."""

_MOST_SIGNAL_ENTRIES = 4096
"""Each step of a backward solve carries the whole gradient of a signal, so its time grows as the square."""


@dataclass(frozen=True)
class Adjoint(Gradient):
    """`gradient="adjoint"`, with options: Algorithm 1 of Chen et al. (2018).

    It solves for the state z, the adjoint a = ∂L/∂z and the parameters' gradient g, backward in time:

        z′ = f,    a′ = -aᵀ ∂f/∂z,    g′ = -aᵀ ∂f/∂θ.

    At each output, a jumps by the loss's gradient. The rebuilt z is compared with the outputs and with a few
    more stored states. If it has drifted, the gradient comes from checkpoints instead, with a `DriftWarning`.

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
        if not all((value or 0) >= 0 for value in (self.rtol, self.atol, self.step_size)):
            raise InputError(f"{self} has a negative tolerance or step size. Give positive ones.")

    def solve(self, problem: Problem, options: Options, backend: Backend) -> Outcome:
        own = self._options(options)
        drift = None if options.is_adaptive and own.is_adaptive else FIXED_STEP_DRIFT
        backward = BackwardSolve(own, self.seminorm, self.interpolated, drift)
        keep = Keep(self.states, path=self.interpolated, backward=None if self.interpolated else own.method)
        checks = 0 if self.interpolated else self.states // 2
        return solve_guarded(problem, options, backend, keep, checks, lambda *_: backward)

    def _options(self, forward: Options) -> Options:
        method = forward.method if self.method is None else resolve_method(self.method)
        inherits = self.method is None or method.error_order is None
        step_size = self.step_size or (forward.step_size if inherits else None)
        if step_size is None and method.error_order is None:
            raise InputError(
                f"The adjoint's method {method.name!r} takes fixed steps. Give Adjoint a step_size."
            )
        return forward._replace(
            method=method,
            rtol=forward.rtol if self.rtol is None else float(self.rtol),
            atol=forward.atol if self.atol is None else float(self.atol),
            step_size=step_size,
        )


Configure = Callable[[Residuals, float], BackwardSolve]
"""From the residuals, and the size of the loss's gradient, by which the adjoint is kept divided."""


def solve_guarded(
    problem: Problem, options: Options, backend: Backend, keep: Keep, checks: int, configure: Configure
) -> Outcome:
    """Runs the problem with so many `checks` among its outputs, and attaches the backward solve."""
    if is_transformed():
        raise GradientError(
            'The adjoint cannot run under torch.func or forward mode. Use gradient="checkpoint".'
        )
    schedule = problem.schedule
    # Events, stiff problems and noise cannot be run backward, and a dense solution has no list of outputs.
    is_irreversible = schedule.events or schedule.dense or options.method.is_stiff or problem.terms.noise
    if is_irreversible or not torch.is_grad_enabled():
        return Checkpoint().solve(problem, options, backend)
    checked, places = with_more_outputs(problem, _check_times(schedule, checks))
    outcome, residuals = backend.forward(checked, options, keep)
    passed = places[len(schedule.times) :]
    if residuals and schedule.per_sample and residuals.problem.schedule.stops is not schedule.stops:
        passed = passed[:0]  # With the backend's own stops, the clocks no longer meet a check at once.
    reverse = _Reverse(residuals, configure, passed) if residuals else None
    ys = attach(outcome, residuals, reverse).ys
    return outcome._replace(ys=[taken(leaf, places[: len(schedule.times)]) for leaf in ys], path=None)


def _check_times(schedule: Schedule, count: int) -> np.ndarray:
    """Each lies as far along the same segment of the backward solve for all clocks, which meet it at once."""
    bounds = Stops.backward(schedule, schedule.times).positions * -directions(schedule.times)
    ends = np.abs(np.diff(bounds, axis=0, prepend=bounds[:1])).max(1).cumsum()
    # The golden section keeps them off the round times at which a periodic path is back where it was.
    along = np.interp((np.arange(count) + 0.618) / max(count, 1) * ends[-1], ends, np.arange(len(ends)))
    low = bounds[along.astype(int)]
    return low + (along % 1)[:, None] * (bounds[np.ceil(along).astype(int)] - low)


@dataclass
class _Reverse:
    residuals: Residuals
    configure: Configure
    checks: np.ndarray
    has_drifted: bool = False

    def __call__(self, cotangents: Cotangents) -> Inputs:
        signals = self.residuals.problem.schedule.signals
        is_long = signals is not None and signals.learned_entries > _MOST_SIGNAL_ENTRIES
        # After a failure there is no end to start from.
        if self.has_drifted or is_long or self.residuals.outcome.status.any():
            return refined_reverse(self.residuals, cotangents).gradients
        try:
            return self._solve_backward(cotangents)
        except Drift as drift:
            self.has_drifted = True
            # The text is the same at every step of a training loop, so Python shows it once.
            warnings.warn(
                f"The adjoint {drift}, so the gradient was computed from checkpoints instead. It is right, "
                'but cost two backward passes. Use gradient="checkpoint" or Adjoint(interpolated=True).',
                DriftWarning,
                stacklevel=1,
            )
        except Irreversible:
            pass
        return refined_reverse(self.residuals, cotangents).gradients

    def _solve_backward(self, cotangents: Cotangents) -> Inputs:
        residuals = self.residuals
        given = cotangents.filled(residuals.outcome.ys)
        scale = float(torch.stack([leaf.abs().max() for leaf in given if leaf.numel()]).max()) or 1.0
        if not math.isfinite(scale):
            return residuals.problem.inputs(residuals.parameters).map(lambda x: torch.full_like(x, torch.nan))
        backward = self.configure(residuals, scale)._replace(checks=self.checks)
        return residuals.solve_backward([leaf / scale for leaf in given], backward).map(lambda x: x * scale)
