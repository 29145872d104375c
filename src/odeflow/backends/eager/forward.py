"""The eager backend's forward pass."""

from functools import partial

import torch

from odeflow.backends.eager.recorded import RecordedResiduals
from odeflow.backends.eager.reverse import TapedResiduals, solve_taped
from odeflow.backends.eager.scouting import scouted
from odeflow.backends.protocol import Backend, Keep, Residuals
from odeflow.field.binding import Binding
from odeflow.field.system import System
from odeflow.integrate.loop import integrate, stepper_for
from odeflow.integrate.options import Options
from odeflow.linalg.newton import EXACT_ORDERS
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome
from odeflow.torch_private.transforms import is_transformed


class EagerBackend(Backend):
    """It takes everything, and finds the parameters by watching each call of the field."""

    name = "eager"

    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        return scouted(problem, options, partial(_solve, keep=keep))


def _solve(
    problem: Problem, options: Options, binding: Binding, keep: Keep
) -> tuple[Outcome, Residuals | None]:
    if keep.everything and options.checks_gradient and not (problem.schedule.dense or is_transformed()):
        recorded = RecordedResiduals.solve(problem, binding, options, EXACT_ORDERS, is_strict=False)
        return recorded.outcome, recorded
    system = System(problem.with_schedule(dense=True) if keep.path else problem, binding)
    if keep.everything:
        return integrate(stepper_for(system, options, EXACT_ORDERS, True))[0], None
    with torch.no_grad():
        if not keep.states:
            return integrate(stepper_for(system, options))[0], None
        with system.binding.watching(problem.y0):
            taped = solve_taped(system, options, keep.states, keep.memory)
    parameters = system.binding.parameters()
    return taped.outcome, TapedResiduals(problem, taped.options, taped.outcome, parameters, system, taped)


EAGER = EagerBackend()
