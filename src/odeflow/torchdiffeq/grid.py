"""Steps from point to point of a grid: the output times, multiples of `step_size`, or the caller's own."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.integrate.interpolation import Piece
from odeflow.integrate.outputs import Saved, interpolate
from odeflow.integrate.state import Carry, Clocks, Plan
from odeflow.integrate.transition import Move, Record, State
from odeflow.methods.base import Point, Step, Trial
from odeflow.methods.multistep.bashforth import Adams
from odeflow.problem.devices import in_float64
from odeflow.problem.errors import warn
from odeflow.problem.tree import leaves_of, rebuild
from odeflow.torch_private.transforms import to_host
from odeflow.torchdiffeq.base import RecipeStepper
from odeflow.torchdiffeq.errors import InputAssertion
from odeflow.torchdiffeq.recipe import Recipe
from odeflow.torchdiffeq.states import flatten, unflatten

_START, _YES, _NO = np.zeros(1), np.ones(1, bool), np.zeros(1, bool)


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


def _inner_points(recipe: Recipe, system: System) -> Tensor | None:
    """`[K, 1]`: the grid's distinct points strictly between the ends."""
    if len(system.problem.times) == 2 and recipe.is_on_outputs:
        return None
    with torch.enable_grad():
        grid = _grid(recipe, system)
        points = to_host(grid)
        inside = (points - points[-1]) * np.sign(points[-1] - points[0]) < 0
        (index,) = np.nonzero(inside[1:] & (points[1:] != points[:-1]))
        return in_float64(grid[torch.from_numpy(index + 1), None])


def _entries(table: Tensor) -> Sequence[Tensor] | Tensor:
    """Something to index by step. Taking a table apart at once is faster, but each entry costs memory."""
    return table.unbind() if len(table) <= 4096 else table


class GridStepper(RecipeStepper):
    """The grid's points are its timeline's stops. Nothing is judged, so NaN passes through to the outputs."""

    def __init__(self, recipe: Recipe, system: System, derivatives: int, sensitive: bool) -> None:
        stops = _inner_points(recipe, system)
        super().__init__(recipe, system, derivatives, sensitive, stops)
        self._has_timed_grid = stops is not None and stops.requires_grad
        timeline = self.timeline
        self._points = np.concatenate([timeline.start[None], timeline.stops])
        self._lengths, self._counts = (
            self._points[1:] - self._points[:-1],
            np.arange(len(self._points))[:, None],
        )
        self._sizes = _entries(system.tensor((self._lengths * timeline.direction)[..., None]))
        self._tables: dict[bytes, Sequence[Tensor] | Tensor] = {}
        # As in any transition, an output on a stop belongs to the step after it; going backward, before it.
        side: Literal["left", "right"] = "left" if timeline.direction[0] > 0 else "right"
        self._written = timeline.outputs[:, 0].searchsorted(timeline.stops, side)
        self._written[-1] = len(timeline.outputs)
        self._check_even()

    def _check_even(self) -> None:
        lengths, method = self._lengths, getattr(self.recipe.method, "method", self.recipe.method)
        applies = isinstance(method, Adams) and method.order > 3 and len(lengths) > 2
        if applies and self.recipe.step_size is None and lengths.max() > 1.01 * lengths.min():
            warn("The Adams formulas hold for even steps, and these are uneven. Give a step_size.")

    def begin(self) -> State:
        state = super().begin()
        if self._has_timed_grid and self.derivatives:
            state = state._replace(carry=state.carry._replace(shift=self.timeline.output_shifts[0]))
        return (
            state._replace(clocks=Clocks.at(self.timeline.start, math.inf)) if state.clocks.status else state
        )

    def advance(self, state: State) -> Move:
        clocks, recipe = state.clocks, self.recipe
        if recipe.callbacks.step:
            end = self.timeline.stops[clocks.segment, 0]
            self._report(recipe.callbacks.step, clocks.position, end, state.carry.point.y, recipe.t_dtype)
        # A point of the grid is no discontinuity: methods and events keep what they know.
        if clocks.attempts and clocks.fresh:
            state = state._replace(clocks=clocks._replace(fresh=_NO))
        if not (self.events or self.problem.dense) and state.carry.shift is None:
            return self._from_tables(state)
        self._rescale(clocks.position)
        return super().advance(state)

    def _from_tables(self, state: State) -> Move:
        """The same transition where nothing is left to decide, at a fraction of the bookkeeping."""
        (clocks, carry, *_), system = state, self.system
        index, y, binding = clocks.segment.item(), carry.point.y, system.binding
        at_start = binding.snapshot() if self.sensitive else None
        start = Point(y, system(self._times(index, _START)[0], y), carry.point.memory)
        at_attempt = binding.snapshot() if self.sensitive else None
        step = Step(system, self.norm, self._sizes[index], partial(self._times, index), self.derivatives)
        trial = self.problem.method.attempt(step, start)
        plan, count = Plan(clocks.position, self._points[index + 1], _YES, clocks.segment), index + 1
        is_last = count == len(self._lengths)
        if is_last:
            self._check_resolved(plan, start, trial)
        after = clocks._replace(
            position=plan.end, segment=self._counts[count - is_last], saved=self._written[index], fresh=_NO,
            running=_NO if is_last else _YES, accepted=self._counts[count], attempts=count,
        )  # fmt: skip
        record = None
        if self.sensitive:
            record = Record(
                State(clocks._replace(attempts=count), carry), plan, _YES, None, (at_start, at_attempt)
            )
        saved = self._outputs(plan, start, trial, clocks.saved.item(), after.saved.item())
        return Move(State(after, Carry(trial.end, None)), saved, None, record)

    def _times(self, index: int, nodes: np.ndarray) -> Sequence[Tensor]:
        """The field's `t` at fractions of a step, from a table of them for all steps."""
        if (table := self._tables.get(key := nodes.tobytes())) is None:
            times = self.timeline.inside(self._points[:-1] + self._lengths * nodes, self._counts[:-1])
            table = self._tables[key] = _entries(self.system.time_tensor(times.ravel()))
        return tuple(table[index * len(nodes) : (index + 1) * len(nodes)])

    def _outputs(self, plan: Plan, start: Point, trial: Trial, first: int, last: int) -> list[Saved]:
        if first == last:
            return []
        time = self.timeline.outputs.item(first)
        if last == first + 1 and time in (plan.start.item(), plan.end.item()):
            y = start.y if time == plan.start.item() else trial.end.y
            return [Saved(np.array([first]), y.reshape(1, -1))]
        piece = self._piece(plan, start, trial, None, None)
        return self._ending(
            [interpolate(self.timeline, piece, trial.end.y, np.array([first]), np.array([last]))], trial
        )

    def _commit(self, record: Record, start: Point, trial: Trial, piece: Piece) -> Move:
        move = super()._commit(record, start, trial, piece)
        return move if self.events else move._replace(saved=self._ending(move.saved, trial))

    def _ending(self, saved: list[Saved], trial: Trial) -> list[Saved]:
        """With the last output as the step's own end, which has the same bits however it is asked for."""
        if not saved or saved[0].slots[-1] < len(self.timeline.outputs) - 1:
            return saved
        ((slots, values),) = saved
        return [Saved(slots, torch.cat([values[:-1], trial.end.y.reshape(1, -1)]))]

    def _judge(self, clocks: Clocks, plan: Plan, start: Point, trial: Trial) -> tuple[Clocks, np.ndarray]:
        if plan.segment == self.timeline.last:
            self._check_resolved(plan, start, trial)
        return clocks._replace(attempts=clocks.attempts + 1), clocks.running

    def _check_resolved(self, plan: Plan, start: Point, trial: Trial) -> None:
        """Warns if steps on the output times end in one whose higher terms swamp the first two."""
        if not (self.recipe.is_on_outputs and self.recipe.checks_grid) or start.slope is None:
            return
        with torch.no_grad():
            euler = start.slope * ((plan.end - plan.start) * self.timeline.direction).item()
            terms = torch.stack([start.y, euler, trial.end.y - start.y - euler])
            *leading, rest = to_host(terms.abs().amax((1, 2)))
        if 0 < 2 * max(leading) < rest:
            warn(
                "This method takes one step from each output time to the next, and those steps are too long "
                'for this field. Pass options={"step_size": ...}, or use an adaptive method such as "dopri5".'
            )
