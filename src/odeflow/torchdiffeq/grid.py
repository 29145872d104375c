"""Steps from point to point of a grid: the output times, multiples of `step_size`, or the caller's own."""

import math

import numpy as np
import torch
from torch import Tensor

from odeflow.core.system import System
from odeflow.core.torch_private.transforms import to_host
from odeflow.core.tree import leaves_of, rebuild
from odeflow.methods.base import Point, Trial
from odeflow.stepping.state import Clocks, Plan
from odeflow.stepping.stepper import Move, State
from odeflow.torchdiffeq.base import RecipeStepper
from odeflow.torchdiffeq.errors import InputAssertion, warn
from odeflow.torchdiffeq.recipe import Recipe
from odeflow.torchdiffeq.states import flatten, unflatten


def _grid(recipe: Recipe, system: System) -> Tensor:
    """Its points, with the gradient that they have from `t`."""
    t, (first, last) = system.problem.t.to(recipe.t_dtype), system.problem.times[[0, -1], 0]
    if recipe.step_size is not None:
        count = math.ceil(abs(last - first) / recipe.step_size)
        multiples = torch.arange(count, dtype=t.dtype, device=t.device)
        return torch.cat([t[0] + multiples * math.copysign(recipe.step_size, last - first), t[-1:]])
    if recipe.grid_constructor is None:
        return t
    grid = _constructed(recipe, system, t)
    gaps = grid.diff() * (last - first)
    if grid.ndim != 1 or grid[0] != t[0] or grid[-1] != t[-1] or not (gaps >= 0).all():
        raise InputAssertion(
            f"grid_constructor must return 1-D times that lead from {first:g} to {last:g}. It gave {grid}. "
            "In odeint_adjoint it is also called for each interval of the backward pass."
        )
    return grid


def _constructed(recipe: Recipe, system: System, t: Tensor) -> Tensor:
    """The caller's grid. Its constructor sees a tuple state, and the field, in flat form."""
    assert recipe.grid_constructor is not None
    field, y0 = system.problem.field, system.problem.y0
    if isinstance(y0, Tensor):
        return recipe.grid_constructor(field, y0, t)

    def flat_field(t: Tensor, y: Tensor) -> Tensor:
        return flatten(leaves_of(field(t, rebuild(y0, unflatten(y, system.layout.shapes)))))

    return recipe.grid_constructor(flat_field, flatten(leaves_of(y0)), t)


def _inner_points(grid: Tensor) -> Tensor:
    """`[K, 1]`: the distinct points strictly between the ends."""
    points = to_host(grid)
    inside = (points - points[0]) * np.sign(points[-1] - points[0]) < abs(points[-1] - points[0])
    (index,) = np.nonzero(inside[1:] & (points[1:] != points[:-1]))
    return grid[torch.from_numpy(index + 1), None].double()


class GridStepper(RecipeStepper):
    """The grid's points are its timeline's stops. Nothing is judged, so NaN passes through to the outputs."""

    def __init__(self, recipe: Recipe, system: System, derivatives: int, sensitive: bool) -> None:
        with torch.enable_grad():
            stops = _inner_points(_grid(recipe, system))
        super().__init__(recipe, system, derivatives, sensitive, stops)
        self._has_timed_grid = stops.requires_grad

    def begin(self) -> State:
        state = super().begin()
        if self._has_timed_grid and self.derivatives:
            state = state._replace(carry=state.carry._replace(shift=self.timeline.output_shifts[0]))
        return state._replace(clocks=Clocks.at(self.timeline.start, math.inf))

    def advance(self, state: State) -> Move:
        clocks, recipe = state.clocks, self.recipe
        self._rescale(clocks.position)
        if recipe.callbacks.step:
            end = self.timeline.stops[clocks.segment, 0]
            self._report(recipe.callbacks.step, clocks.position, end, state.carry.point.y, recipe.t_dtype)
        # A point of the grid is no discontinuity: methods and events keep what they know.
        if clocks.attempts:
            state = state._replace(clocks=clocks._replace(fresh=clocks.halted))
        return super().advance(state)

    def _judge(self, clocks: Clocks, plan: Plan, start: Point, trial: Trial) -> tuple[Clocks, np.ndarray]:
        if plan.segment == self.timeline.last:
            self._check_resolved(float((plan.end - plan.start)[0]), start, trial.end.y)
        return clocks._replace(attempts=clocks.attempts + 1), clocks.running

    @torch.no_grad()
    def _check_resolved(self, size: float, start: Point, end: Tensor) -> None:
        """Warns if steps on the output times end in one whose higher terms swamp the first two."""
        if self.recipe.step_size or self.recipe.grid_constructor or start.slope is None:
            return
        euler = start.slope * (size * self.timeline.direction[0])
        *leading, rest = to_host(torch.stack([start.y, euler, end - start.y - euler]).abs().amax((1, 2)))
        if 0 < 2 * max(leading) < rest:
            warn(
                "This method takes one step from each output time to the next, and those steps are too long for "
                'this field. Pass options={"step_size": ...}, or use an adaptive method such as "dopri5".'
            )
