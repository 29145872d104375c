"""The eager backend's forward pass."""

import torch

from odeflow.backends.eager.reverse import TapedResiduals
from odeflow.backends.protocol import Backend, Keep, Residuals
from odeflow.field.system import System
from odeflow.integrate.loop import integrate, stepper_for
from odeflow.integrate.options import Options
from odeflow.integrate.state import Record
from odeflow.integrate.tape import Tape
from odeflow.linalg.newton import EXACT_ORDERS
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome


class EagerBackend(Backend):
    """It takes everything, and finds the parameters by watching each call of the field."""

    name = "eager"

    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        system = System(problem.with_schedule(dense=True) if keep.path else problem)
        if keep.everything:
            return integrate(stepper_for(system, options, EXACT_ORDERS, True))[0], None
        with torch.no_grad():
            if not keep.states:
                return integrate(stepper_for(system, options))[0], None
            tape: Tape[Record] = Tape(keep.states)
            with system.binding.watching(problem.y0):
                outcome, end = integrate(stepper_for(system, options, 0, True), tape.append)
        parameters = system.binding.parameters()
        options = options._replace(observer=None)
        return outcome, TapedResiduals(problem, options, outcome, parameters, system, tape, end)


EAGER = EagerBackend()
