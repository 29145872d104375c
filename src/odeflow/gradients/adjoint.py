"""The continuous adjoint of Chen et al. 2018, guarded against drift."""

from dataclasses import dataclass, replace

from odeflow.backends.protocol import Backend, BackwardSolve, Keep
from odeflow.gradients.base import Gradient
from odeflow.gradients.checkpoint import check_budget
from odeflow.gradients.guarded import solve_guarded
from odeflow.integrate.options import Options
from odeflow.methods.base import Method
from odeflow.methods.registry import resolve_method
from odeflow.methods.tableau import Tableau
from odeflow.problem.errors import InputError
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome

FIXED_STEP_DRIFT = 0.01
"""The share of its size by which the state may drift where the steps have no tolerance."""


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
        backward = BackwardSolve(
            options=own, seminorm=self.seminorm, interpolated=self.interpolated, drift=drift
        )
        keep = Keep(self.states, path=self.interpolated)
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
        return replace(
            forward,
            method=method,
            rtol=forward.rtol if self.rtol is None else float(self.rtol),
            atol=forward.atol if self.atol is None else float(self.atol),
            step_size=step_size,
            controller=replace(forward.controller, first_step=None),
        )
