"""Puts a call on a backend, under a gradient strategy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from odeflow.backends.choice import COMPILED, resolve_backend
from odeflow.backends.eager.forward import EAGER
from odeflow.backends.protocol import Backend, Keep, Residuals
from odeflow.control.norm import ErrorNorm
from odeflow.gradients.checkpoint import Backprop, Checkpoint
from odeflow.integrate.options import Options
from odeflow.problem.errors import BackendError, InputError, Status
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome
from odeflow.problem.tree import leaves_of
from odeflow.torchdiffeq.adjoint import RecipeAdjoint
from odeflow.torchdiffeq.callbacks import UNLIMITED, Reporter
from odeflow.torchdiffeq.errors import solve_assertion
from odeflow.torchdiffeq.norms import state_norm
from odeflow.torchdiffeq.solvers import Recipe
from odeflow.torchdiffeq.states import LenientField

_COMPILED_STEPS = 100_000
"""A compiled solve that needs more, or fails otherwise, is repeated eagerly, under the drop-in's rules."""


@dataclass(frozen=True, eq=False)
class Request:
    """A posed problem, and how to solve it.

    Attributes:
        outputs: The caller's own times.
        listed: The `adjoint_params`, if they were given. Any other `nn.Parameter` was left out on purpose.
    """

    problem: Problem
    recipe: Recipe
    tolerances: Sequence[Any]
    backend: str
    outputs: np.ndarray
    adjoint: RecipeAdjoint | None = None
    listed: Sequence[Tensor] | None = None

    def solve(self) -> Outcome:
        """The outcome, if the solve succeeds."""
        return (self.backend != "eager" and self._compiled()) or self._eager()

    def _reporter(self) -> Reporter:
        recipe = self.recipe
        checks_grid = recipe.is_fixed and recipe.grid is not None and recipe.grid.is_on_outputs
        return Reporter(recipe.callbacks, recipe.dtype, recipe.max_num_steps, self.outputs, checks_grid)

    def _eager(self) -> Outcome:
        y0 = self.problem.y0
        dtype = leaves_of(y0)[0].dtype
        lowered = dtype if self.recipe.is_fixed and dtype in (torch.float16, torch.bfloat16) else None
        problem = self.problem.with_terms(field=LenientField(self.problem.terms.field, y0, lowered))
        options = self.recipe.options(self.tolerances, self._reporter().if_needed())
        outcome = (self.adjoint or Backprop()).solve(problem, options, _Listing(EAGER, self.listed))
        if outcome.status[0]:
            raise solve_assertion(Status(outcome.status[0]), float(outcome.reached_t[0]), outcome.culprit)
        return outcome

    def _compiled(self) -> Outcome | None:
        backend = _Listing(COMPILED if self.backend == "auto" else resolve_backend(self.backend), self.listed)
        problem = self.problem.with_schedule(per_sample=None)
        try:
            outcome = Checkpoint().solve(problem, self._plain_options(), backend)
        except (BackendError, InputError):  # The eager path takes outputs of more shapes.
            if self.backend != "auto":
                raise
            return None
        return None if outcome.status.any() or backend.left_some_out else outcome

    def _plain_options(self) -> Options:
        """`solve`'s own parts, but for what the caller has asked for, which a compiled backend may refuse."""
        recipe = self.recipe
        has_callbacks = any(recipe.callbacks) or (self.adjoint and any(self.adjoint.recipe.callbacks))
        has_norm = recipe.norm is not state_norm or (self.adjoint and not self.adjoint.controls_all)
        options = recipe.options(self.tolerances, self._reporter() if has_callbacks else None)
        step_size = recipe.grid.even_size(self.problem.schedule) if recipe.grid else None
        return options._replace(
            max_steps=UNLIMITED if recipe.is_fixed else min(recipe.max_num_steps, _COMPILED_STEPS),
            step_size=step_size,
            grid=None if step_size else recipe.grid,
            norm=options.norm if has_norm else ErrorNorm,
            perturb=recipe.perturb,
            patience=None,
        )


@dataclass
class _Listing(Backend):
    """A backend whose gradient leaves out the `nn.Parameter`s that are not `listed`."""

    backend: Backend
    listed: Sequence[Tensor] | None
    left_some_out: bool = False

    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        outcome, residuals = self.backend.forward(problem, options, keep)
        if residuals and self.listed is not None:
            listed = set(self.listed)
            # As in torchdiffeq, listed parameters call for a backward solve even if the field reads none.
            read = residuals.parameters or (self.listed if self.backend is EAGER else [])
            residuals.parameters = [x for x in read if x in listed or not isinstance(x, nn.Parameter)]
            self.left_some_out = len(residuals.parameters) < len(read)
        return outcome, residuals
