"""`method="scipy_solver"`: one call of SciPy's `solve_ivp`, as a method on the grid of the output times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.methods.base import Interpolant, Method, Point, Step, Trial
from odeflow.problem.errors import GradientError, Status
from odeflow.torch_private.transforms import to_host
from odeflow.torchdiffeq.errors import SolveAssertion, solve_assertion


@dataclass
class ScipyMethod(Method):
    """Its first step solves to the end, and the others take their states from its memory.

    Where the knots of a signal lie between the outputs, each step is a call of its own.
    """

    options: dict[str, Any]
    name = "scipy_solver"
    order = 5

    def attempt(self, step: Step, start: Point) -> Trial:
        if step.derivatives:
            raise GradientError(
                'The gradient of "scipy_solver" comes from the adjoint, which cannot give this one: the path '
                'drifted backward, or the derivative is not a plain first one. Use a method such as "dopri5".'
            )
        (ys,) = start.memory or (self._solve(step, start.y),)
        # No step reads the slope, so the first one's is passed on in place of an evaluation.
        end = Point(ys[0], start.slope, (ys[1:],))
        return Trial(end, lambda: Interpolant([(end.y - start.y) / step.h], np.ones((1, 1))))

    def _solve(self, step: Step, y0: Tensor) -> Tensor:
        system = step.system
        schedule = system.problem.schedule
        if not (schedule.signals or schedule.has_stops):
            times = list(dict.fromkeys(schedule.times[:, 0]))
            return self._call(step, y0, times, lambda time: system.times(np.full((1, 1), time)))
        h = step.h.item()
        return self._call(step, y0, [0, h], lambda time: step.times(np.array([time / h]))) if h else y0[None]

    @torch.no_grad()
    def _call(
        self, step: Step, y0: Tensor, times: list[float], t_at: Callable[[float], Sequence[Tensor]]
    ) -> Tensor:
        """The states at all of SciPy's `times` but the first."""
        from scipy.integrate import solve_ivp  # Only this method needs SciPy.

        system = step.system

        def field(time: float, y: np.ndarray) -> np.ndarray:
            (t,) = t_at(time)
            return to_host(system(t, system.tensor(y.copy()).view_as(y0))).ravel()

        y, atol = (to_host(x.expand_as(y0)).astype(float).ravel() for x in (y0, step.norm.atol))
        if not np.isfinite(y).all():
            raise solve_assertion(Status.BAD_START, times[0])
        rtol = float(step.norm.rtol.min())  # Some of SciPy's solvers take only one number.
        options = {"t_eval": times, "rtol": rtol, "atol": atol, **self.options}
        result = solve_ivp(field, (times[0], times[-1]), y, **options)
        if not result.success:
            raise SolveAssertion(
                f"underflow in dt, or another failure of SciPy's solver: {result.message} "
                "Check the field, or choose another solver.",
                Status.STEP_UNDERFLOW,
            )
        return system.tensor(np.ascontiguousarray(result.y.T[1:])).view(-1, *y0.shape)
