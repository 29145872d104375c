"""odeflow's adjoint, with its backward solves run as `odeint` runs them: in real time, from a `Recipe`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.eager import integrate
from odeflow.control.norm import ErrorNorm
from odeflow.field.binding import Binding
from odeflow.field.system import System
from odeflow.gradients.adjoint import Adjoint
from odeflow.gradients.knots import Knots, Leg
from odeflow.gradients.sweep import FIXED_STEP_DRIFT, Drift, DriftGuard, Settings, Sweep
from odeflow.methods.explicit.runge_kutta import ExplicitRungeKutta
from odeflow.problem.layout import Layout
from odeflow.problem.problem import Outcome, Problem, Run
from odeflow.problem.status import Status
from odeflow.problem.tree import Tree, leaves_of, rebuild
from odeflow.torchdiffeq.errors import check_outcome
from odeflow.torchdiffeq.norms import Norm, rms
from odeflow.torchdiffeq.recipe import UNLIMITED, Callbacks, Recipe
from odeflow.torchdiffeq.states import flatten, unflatten


def adjoint_norm(chosen: Norm | str | None, state_norm: Norm, y0: Tree) -> Norm:
    """The norm of `(of t, y, adjoint of y, *of parameters)`, where a tuple state is flat."""
    like, shapes = rebuild(y0, [None] * len(leaves_of(y0))), [leaf.shape for leaf in leaves_of(y0)]

    def members(y: Tensor) -> list[Tensor]:
        return [y] if like is None else unflatten(y, shapes)

    def norm(state: tuple[Tensor, ...]) -> Any:
        of_t, y, of_y, *of_parameters = state
        if callable(chosen):
            return chosen((of_t, *members(y), *members(of_y), *of_parameters))
        sizes = [torch.as_tensor(state_norm(rebuild(like, members(x)))).to(of_t) for x in (y, of_y)]
        return torch.stack([of_t.abs(), *sizes, *map(rms, [] if chosen else of_parameters)]).amax()

    return norm


@dataclass(frozen=True)
class RecipeAdjoint(Adjoint):
    """The adjoint of `odeint_adjoint`.

    Attributes:
        recipe: That of the backward solves. Its norm is the one that `options` holds when they run.
        parameters: What the norm and the callbacks expect to see the gradients of, in order.
        controls_all: Whether the norm can take the gradients of other tensors that the field reads, too.
    """

    recipe: Recipe = field(kw_only=True)
    options: dict[str, Any] = field(kw_only=True)
    parameters: Sequence[Tensor] = field(kw_only=True)
    controls_all: bool = field(kw_only=True)

    def _is_fixed(self, problem: Problem) -> bool:
        return self.recipe.is_fixed or problem.step_size is not None

    def _checks(self, problem: Problem) -> int:
        # A check is one more output time, and those can be the grid.
        return 0 if self._is_fixed(problem) else super()._checks(problem)

    def _settings(self, problem: Problem) -> Settings:
        rtol = problem.rtol if self.rtol is None else self.rtol
        return Settings(
            self.recipe.method, rtol, problem.atol if self.atol is None else self.atol, None, False
        )

    def _sweep(self, run: Run, binding: Binding, outcome: Outcome, knots: Knots, settings: Settings) -> Sweep:
        return _RecipeSweep(self, run, binding, outcome, knots, settings)


class _LenientGuard(DriftGuard):
    """Lets pass what rounding explains, since the default tolerances are at the limit of float32."""

    def __init__(self, strict: DriftGuard, stored: Tensor) -> None:
        self._strict = strict
        self._floor = float(stored.abs().max()) * 3 * torch.finfo(stored.dtype).eps ** 0.5

    def check(self, rebuilt: Tensor, stored: Tensor, rows: Tensor) -> None:
        if not (rebuilt - stored).where(rows, 0).abs().max() <= self._floor:
            self._strict.check(rebuilt, stored, rows)


def _own_error(steps: int, order: int) -> float:
    """About how far the two directions differ on fixed steps without any growth, as a share of the state.

    The gradient of those steps is no better than that. Outputs between steps are of second order at most.
    """
    return min(max((2 / max(steps, 1)) ** min(order, 2), FIXED_STEP_DRIFT), 0.25)


class _LegSystem(System):
    """The adjoint's own rates need none of the care that a user's field gets."""

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        return self.problem.field(t, y)


class _RecipeSweep(Sweep):
    """Each leg's state is `[z, a, *g]` in a single row, which spares taking g apart at every evaluation."""

    size: Any

    def __init__(self, adjoint: RecipeAdjoint, run: Run, *arguments: Any) -> None:
        super().__init__(run, *arguments)
        self.adjoint, recipe = adjoint, adjoint.recipe
        if adjoint._is_fixed(run.problem):
            order = min(recipe.method.order, run.problem.method.order)
            self.guard.allow(_own_error(int(self.outcome.stats.accepted.max()), order))
        self.guard = _LenientGuard(self.guard, self.stored)
        self.recipe = replace(
            recipe,
            norm=lambda row: adjoint.options["norm"](self._shown(row, 1.0, adjoint.controls_all)),
            callbacks=Callbacks(*map(self._reporting, recipe.callbacks)),
            perturb=recipe.perturb or run.problem.stops is not None,
            checks_grid=False,
            outputs=np.zeros(0),
        )
        self._zero, self._places = self.stored.new_zeros(()), {x: i for i, x in enumerate(self.reached)}
        self._unlisted = sorted(self._places[key] for key in self._places.keys() - set(adjoint.parameters))
        # On fixed steps, the gradient of t[0] is as torchdiffeq discretises it: by a sum of aᵀ ∂f/∂t.
        self._sums_t = self.is_timed and recipe.is_fixed
        z, self._binding = self.stored[-1], Binding((), self.stored.device, inspect=False)
        self._g = [
            z.new_zeros(1, x.numel(), dtype=torch.promote_types(x.dtype, z.dtype)) for x in self.reached
        ]
        self._g += [z.new_zeros(1, 1)] * self._sums_t
        self._layout = Layout([z, z, *self._g], one_row=True)
        self._row, self._widths = self._layout.pack([z, z, *self._g]), [z.numel()] * 2
        self._widths.append(self._layout.width - 2 * z.numel())
        self._tolerance: list[Any] = [1.0, 1.0]
        if not isinstance(recipe.method, ExplicitRungeKutta) or not recipe.is_fixed:
            norm = ErrorNorm(self._layout, *self._tolerances(len(self._g)))
            self._tolerance = [[norm.rtol], [norm.atol]]

    def _shown(self, row: Tensor, scale: float, with_unlisted: bool) -> tuple[Tensor, ...]:
        """A leg's state as the norm and the callbacks take it, with a and g multiplied by `scale`."""
        layout, (z, *rest) = self.system.layout, self._layout.unpack(row)
        a, *g = rest if scale == 1 else [x * scale for x in rest]
        y, of_y = (layout.tree(x) if layout.like is None else flatten(layout.unpack(x)) for x in (z, a))
        listed = [
            g[self._places[x]].view(x.shape) if x in self._places else self._zero.expand(x.shape)
            for x in self.adjoint.parameters
        ]
        return self._zero, y, of_y, *listed, *(g[place] for place in self._unlisted if with_unlisted)

    def _reporting(self, callback: Callable[..., Any] | None) -> Callable[..., Any] | None:
        if callback is None:
            return None
        return lambda t0, row, dt: callback(t0, self._shown(row, self.scale, False), dt)

    def _sweep(self, cotangents: Tensor) -> list[Tensor]:
        super()._sweep(cotangents)
        return self._layout.unpack(self._row)[2 : 2 + len(self.reached)]

    def _of_start(self, a: Tensor, z: Tensor) -> Tensor:
        return self._row[:, -1] - self._of_times.sum(0) if self._sums_t else super()._of_start(a, z)

    def _split(self, row: Tensor) -> tuple[Tensor, Tensor]:
        z, a, _ = row.split_with_sizes(self._widths, -1)
        return z.view(self.stored.shape[1:]).to(self.stored), a.view(self.stored.shape[1:]).to(self.stored)

    def _row_rates(self, t: Tensor, row: Tensor) -> Tensor:
        t = t.detach().requires_grad_() if self._sums_t else t
        return self._layout.pack(self._rates(t, [*self._split(row), *self._g], -1.0))

    def _solve(self, leg: Leg, state: list[Tensor]) -> list[Tensor]:
        recipe, (z, a, *_) = self.recipe, state
        if self.size is not None:
            recipe = replace(recipe, controller=replace(recipe.controller, first_step=self.size))
        row = torch.cat([z.reshape(1, -1), a.reshape(1, -1), self._row[:, 2 * z.numel() :]], 1)
        system = _LegSystem(recipe.applied(self._leg_problem(leg, row)), self._binding)
        outcome, end = integrate(recipe.stepper(recipe, system, 0, False))
        if outcome.status[0] == Status.MAX_STEPS:
            check_outcome(outcome)
        if outcome.status[0]:
            raise Drift("could not solve the state backward in time")
        self.size = size if 0 < (size := float(end.clocks.size[0])) < np.inf else None
        for index, (check, _) in enumerate(leg.checks, 1):
            stored = self._pick(self.stored, self.knots.rank[len(self.knots.timeline.outputs) + check])
            self.guard.check(self._split(outcome.ys[0][index])[0], stored, self.system.column(leg.speed > 0))
        self._row = end.carry.point.y
        return list(self._split(self._row))

    def _leg_problem(self, leg: Leg, row: Tensor) -> Problem:
        knots, start, (rtol, atol) = self.knots.position[:, 0], leg.start[0], self._tolerance
        end = knots[knots.searchsorted(start) - 1]
        times = (
            np.array([start, *(max(start - tau, end) for _, tau in leg.checks), end])
            * self.timeline.direction
        )
        return Problem(
            self._row_rates, (), row, torch.from_numpy(times), times[:, None], self.system.problem.time_dtype,
            self.recipe.method, self.recipe.controller, rtol, atol, None, UNLIMITED, False,
        )  # fmt: skip
