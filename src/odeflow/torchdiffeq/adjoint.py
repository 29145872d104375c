"""odeflow's adjoint as `odeint_adjoint` shows it: on a `Recipe`, with torchdiffeq's augmented state."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.protocol import Backend, BackwardSolve, Keep, Residuals
from odeflow.gradients.adjoint import FIXED_STEP_DRIFT, Adjoint, solve_guarded
from odeflow.gradients.base import Gradient
from odeflow.integrate.options import Options
from odeflow.problem.layout import Layout, working_dtype
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome
from odeflow.problem.tree import Tree, leaves_of, rebuild
from odeflow.torchdiffeq.callbacks import Reporter
from odeflow.torchdiffeq.norms import ROW_ALLOWANCE, Norm, NormMaker, rms
from odeflow.torchdiffeq.solvers import Recipe
from odeflow.torchdiffeq.states import flatten, unflatten


def adjoint_norm(chosen: Norm | str | None, state_norm: Norm, y0: Tree) -> Norm:
    """The norm of `(of t, y, adjoint of y, *of parameters)`, where a tuple state is flat."""
    like = rebuild(y0, [None] * len(leaves_of(y0)))
    shapes = [leaf.shape for leaf in leaves_of(y0)]

    def members(y: Tensor) -> list[Tensor]:
        return [y] if like is None else unflatten(y, shapes)

    def norm(state: tuple[Tensor, ...]) -> Any:
        of_t, y, of_y, *of_parameters = state
        if callable(chosen):
            return chosen((of_t, *members(y), *members(of_y), *of_parameters))
        sizes = [torch.as_tensor(state_norm(rebuild(like, members(x)))).to(of_t) for x in (y, of_y)]
        return torch.stack([of_t.abs(), *sizes, *map(rms, [] if chosen else of_parameters)]).amax()

    return norm


@dataclass(frozen=True, eq=False)
class RecipeAdjoint(Gradient):
    """The adjoint of `odeint_adjoint`.

    Attributes:
        recipe: That of the backward solves. Its norm is the one that `options` holds when they run.
        is_fixed: Whether either direction has no error control.
        outputs: The caller's own times.
        inherits_atol: Whether the backward solve takes the atol that the forward one came to.
        parameters: What the norm and the callbacks expect to see the gradients of, in order.
        controls_all: Whether the norm can take the gradients of other tensors that the field reads, too.
        default_norm: The norm that `options` starts with, unless the caller has given one of their own.
        seminorm: Whether that leaves the parameters out.
    """

    recipe: Recipe
    tolerances: Sequence[Any]
    is_fixed: bool
    outputs: np.ndarray
    options: dict[str, Any]
    inherits_atol: bool = True
    parameters: Sequence[Tensor] = ()
    controls_all: bool = False
    default_norm: Norm | None = None
    seminorm: bool = False

    @property
    def can_compile(self) -> bool:
        """Whether the backward solve can run in a kernel."""
        recipe = self.recipe
        return bool(
            self.default_norm and recipe.method.tableau and not (any(recipe.callbacks) or recipe.min_step)
        )

    def solve(self, problem: Problem, options: Options, backend: Backend) -> Outcome:
        # A check is one more output time, and those can be the grid.
        checks = 0 if self.is_fixed else Adjoint.states // 2
        keep = Keep(Adjoint.states, backward=self.recipe.method)
        return solve_guarded(problem, options, backend, keep, checks, self._backward_solve)

    def _backward_solve(self, residuals: Residuals, scale: float) -> BackwardSolve:
        recipe = self.recipe
        places = {tensor: place for place, tensor in enumerate(residuals.parameters)}
        shown = partial(self._shown, Layout(residuals.problem.y0), places)
        listed = set(self.parameters)
        unlisted = [place for tensor, place in places.items() if self.controls_all and tensor not in listed]

        def norm(state: list[Tensor]) -> Any:
            return self.options["norm"]((*shown(state), *(state[2 + place] for place in unlisted)))

        def scaled(state: list[Tensor]) -> Tree:
            return shown([state[0], *(member * scale for member in state[1:])])

        reporter = Reporter(recipe.callbacks, recipe.dtype, recipe.max_num_steps, self.outputs, False, scaled)
        is_default = self.default_norm is not None and self.options["norm"] is self.default_norm
        maker = NormMaker(norm, ROW_ALLOWANCE if is_default else None)
        rtol, atol = self.tolerances
        atol = residuals.options.atol if self.inherits_atol else atol
        return BackwardSolve(
            options=recipe.options((rtol, atol), reporter.if_needed())._replace(norm=maker),
            seminorm=self.seminorm and is_default,
            drift=_own_error(residuals, recipe.method.order) if self.is_fixed else None,
            # The default tolerances are at the limit of float32.
            rounding=3 * torch.finfo(working_dtype(residuals.outcome.ys)).eps ** 0.5,
            stops=recipe.stops,
            sums_time=recipe.is_fixed,
        )

    def _shown(self, layout: Layout, places: dict[Tensor, int], state: list[Tensor]) -> tuple[Tensor, ...]:
        """`[z, a, *g]` as torchdiffeq's `(of t, y, adjoint of y, *of parameters)`."""
        z, a, *g = state
        zero = z.new_zeros(())
        y, of_y = (layout.tree(x) if layout.like is None else flatten(layout.unpack(x)) for x in (z, a))
        of_listed = [g[places[x]].view_as(x) if x in places else zero.expand_as(x) for x in self.parameters]
        return zero, y, of_y, *of_listed


def _own_error(residuals: Residuals, backward_order: int) -> float:
    """About how far the two directions differ on fixed steps without any growth, as a share of the state.

    The gradient of those steps is no better than that. Outputs between steps are of second order at most.
    """
    steps = max(int(residuals.outcome.stats.accepted.max()), 1)
    order = min(residuals.options.method.order, backward_order, 2)
    return min(max((2 / steps) ** order, FIXED_STEP_DRIFT), 0.25)


def declared(adjoint: RecipeAdjoint, y0: Tree, ys: Sequence[Tensor]) -> Tree:
    """The outputs of an adjoint. Each of its parameters gets a gradient, zero if the field never read it."""
    if isinstance(y0, Tensor):
        return _Declare.apply(ys[0], adjoint.options, *adjoint.parameters)
    flat = _Declare.apply(flatten(ys, (len(ys[0]),)), adjoint.options, *adjoint.parameters)
    return rebuild(y0, unflatten(flat, [leaf.shape for leaf in leaves_of(y0)]))


class _Declare(torch.autograd.Function):
    """The identity. As in torchdiffeq, its node shows `adjoint_options`, whose norm may still be replaced."""

    @staticmethod
    def forward(ctx: Any, ys: Tensor, adjoint_options: dict[str, Any], *parameters: Tensor) -> Tensor:
        ctx.adjoint_options = adjoint_options
        ctx.parameters = parameters
        return ys.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return cotangent, None, *map(torch.zeros_like, ctx.parameters)
