"""`method="scipy_solver"`: a solve whose only transition is a call of SciPy's `solve_ivp`."""

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.integrate.outputs import Saved
from odeflow.integrate.state import Carry
from odeflow.integrate.transition import Move, State
from odeflow.methods.base import Point
from odeflow.problem.errors import GradientError
from odeflow.problem.status import Status
from odeflow.torch_private.transforms import to_host
from odeflow.torchdiffeq.base import RecipeStepper
from odeflow.torchdiffeq.errors import SolveAssertion
from odeflow.torchdiffeq.recipe import Recipe


class ScipyStepper(RecipeStepper):
    """Its steps cannot be reversed, so only the adjoint gives it a gradient."""

    def __init__(self, recipe: Recipe, system: System, derivatives: int, sensitive: bool) -> None:
        if derivatives:
            raise GradientError(
                'The gradient of "scipy_solver" comes from the adjoint, which cannot give this one: the path '
                'drifted backward, or the derivative is not a plain first one. Use a method such as "dopri5".'
            )
        super().__init__(recipe, system, derivatives, sensitive)

    def advance(self, state: State) -> Move:
        clocks, y0 = state.clocks, state.carry.point.y
        if not clocks.running[0]:
            return Move(state, [])
        positions, repeats = np.unique(self.timeline.outputs[:, 0], return_inverse=True)
        values = self.system.tensor(self._solve(y0, positions)[repeats])
        clocks = clocks._replace(position=self.timeline.end, running=~clocks.running)
        end = State(clocks, Carry(Point(values[-1].view_as(y0)), None))
        return Move(end, [Saved(np.arange(len(values)), values)])

    def _solve(self, y0: Tensor, positions: np.ndarray) -> np.ndarray:
        from scipy.integrate import solve_ivp  # Only this method needs SciPy.

        system, direction = self.system, self.timeline.direction[0]

        def field(position: float, y: np.ndarray) -> np.ndarray:
            (t,) = self.timeline.field_times(np.full((1, 1), position), self.timeline.last)
            return direction * to_host(system(t, system.tensor(y.copy()).view_as(y0))).ravel()

        def flat(tensor: Tensor) -> np.ndarray:
            return to_host(tensor.expand_as(y0)).astype(float).ravel()

        # Some of SciPy's solvers take only one number for rtol.
        options = {
            "rtol": float(self.norm.rtol.min()),
            "atol": flat(self.norm.atol),
            **(self.recipe.scipy or {}),
        }
        with torch.no_grad():
            result = solve_ivp(field, positions[[0, -1]], flat(y0), t_eval=positions, **options)
        if not result.success:
            raise SolveAssertion(
                f"underflow in dt, or another failure of SciPy's solver: {result.message} "
                "Check the field, or choose another solver.",
                Status.STEP_UNDERFLOW,
            )
        return np.ascontiguousarray(result.y.T)
