"""Puts a call on a backend, under a gradient strategy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from odeflow.backends.choice import resolve_backend, ruled_out
from odeflow.backends.protocol import Backend, Keep, Residuals
from odeflow.gradients.checkpoint import Backprop
from odeflow.gradients.units import solve_in_units
from odeflow.integrate.options import Options
from odeflow.problem.errors import Status
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome
from odeflow.problem.tree import leaves_of
from odeflow.torchdiffeq.adjoint import RecipeAdjoint
from odeflow.torchdiffeq.callbacks import Reporter
from odeflow.torchdiffeq.errors import solve_assertion
from odeflow.torchdiffeq.solvers import Recipe
from odeflow.torchdiffeq.states import LenientField


@dataclass(frozen=True, eq=False)
class Request:
    """A posed problem, and how to solve it.

    Attributes:
        outputs: The caller's own times.
        fits_atol: Whether atol is the default, which follows the units of the state.
        listed: The `adjoint_params`, if they were given. Any other `nn.Parameter` was left out on purpose.
    """

    problem: Problem
    recipe: Recipe
    tolerances: Sequence[Any]
    backend: str
    outputs: np.ndarray
    fits_atol: bool = False
    adjoint: RecipeAdjoint | None = None
    listed: Sequence[Tensor] | None = None

    def solve(self) -> Outcome:
        """The outcome, if the solve succeeds."""
        y0 = self.problem.y0
        dtype = leaves_of(y0)[0].dtype
        lowered = dtype if self.recipe.is_fixed and dtype in (torch.float16, torch.bfloat16) else None
        problem = self.problem.with_terms(field=LenientField(self.problem.terms.field, y0, lowered))

        def run(options: Options) -> Outcome:
            options = options._replace(observer=self._reporter().if_needed())
            return (self.adjoint or Backprop()).solve(problem, options, self._backend())

        options = self.recipe.options(self.tolerances, None)
        outcome = (
            solve_in_units(run, problem, options) if self.fits_atol and options.is_adaptive else run(options)
        )
        if outcome.status[0]:
            raise solve_assertion(Status(outcome.status[0]), float(outcome.reached_t[0]), outcome.culprit)
        return outcome

    def _reporter(self) -> Reporter:
        recipe = self.recipe
        checks_grid = recipe.is_fixed and recipe.grid is not None and recipe.grid.is_on_outputs
        return Reporter(recipe.callbacks, recipe.dtype, recipe.max_num_steps, self.outputs, checks_grid)

    def _backend(self) -> Backend:
        if self.adjoint is None or self.adjoint.can_compile:
            backend = resolve_backend(self.backend)
        else:
            backend = ruled_out(
                self.backend, "the adjoint's method, norm or callbacks need the eager backend"
            )
        return backend if self.listed is None else _Listing(backend, self.listed)


@dataclass
class _Listing(Backend):
    """A backend whose gradient leaves out the `nn.Parameter`s that are not `listed`."""

    backend: Backend
    listed: Sequence[Tensor]

    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        outcome, residuals = self.backend.forward(problem, options, keep)
        if residuals:
            listed = set(self.listed)
            # As in torchdiffeq, listed parameters call for a backward solve even if the field reads none.
            read = residuals.parameters or (self.listed if outcome.backend == "eager" else [])
            residuals.parameters = [x for x in read if x in listed or not isinstance(x, nn.Parameter)]
        return outcome, residuals
