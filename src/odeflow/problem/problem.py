"""What is to be solved: terms, an initial state and a schedule. How is a matter of `Options`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.noise import NoiseTerm
from odeflow.problem.schedule import Schedule
from odeflow.problem.tree import Tree, leaves_of, rebuild


class Terms(NamedTuple):
    """The equation M dy = field(t, y, *args) dt, plus any `noise`.

    Attributes:
        mass: M, if it is singular. A regular one is part of the field.
        has_cost: Whether the state is `(y, c)`, where c integrates a running cost.
    """

    field: Callable[..., Tree]
    args: Sequence[Any] = ()
    noise: NoiseTerm | None = None
    mass: Tensor | None = None
    has_cost: bool = False


class Inputs(NamedTuple):
    """The tensors that a solve depends on, or their gradients, among which None is zero or not needed.

    Attributes:
        parameters: What the user's functions read and requires a gradient, each tensor once.
    """

    y0: Sequence[Any]
    jump_deltas: Sequence[Any]
    t: Any = None
    stops: Any = None
    jump_times: Any = None
    mass: Any = None
    parameters: Sequence[Any] = ()

    def flat(self) -> list[Any]:
        """Every entry, as autograd takes them."""
        return [*self.y0, *self.jump_deltas, self.t, self.stops, self.jump_times, self.mass, *self.parameters]

    def map(self, function: Callable[[Tensor], Any]) -> "Inputs":
        """With `function` applied to each tensor."""
        return rebuild(self, [None if tensor is None else function(tensor) for tensor in self.flat()])

    def need_gradients(self) -> bool:
        """Whether any tensor requires one."""
        return any(tensor is not None and tensor.requires_grad for tensor in self.flat())


class Problem(NamedTuple):
    """A checked initial value problem. `y0` is a tree of floating or complex tensors."""

    terms: Terms
    y0: Tree
    schedule: Schedule

    def with_terms(self, **changes: Any) -> "Problem":
        return Problem(self.terms._replace(**changes), self.y0, self.schedule)

    def with_schedule(self, **changes: Any) -> "Problem":
        return Problem(self.terms, self.y0, self.schedule._replace(**changes))

    def with_more_stops(self, times: np.ndarray | Tensor) -> "Problem":
        """With the stops `[K, 1 or clocks]` ahead of its own."""
        if not len(times):
            return self
        stops = times if isinstance(times, Tensor) else torch.from_numpy(times)
        if self.schedule.stops is not None:
            parts = stops.to(self.schedule.stops.device), self.schedule.stops
            with torch.enable_grad():
                stops = torch.cat([part.expand(-1, max(x.shape[1] for x in parts)) for part in parts])
        return self.with_schedule(stops=stops)

    def inputs(self, parameters: Sequence[Any]) -> Inputs:
        """Its own tensors, beside the parameters that a backend has found."""
        schedule = self.schedule
        times = schedule.t, schedule.stops, schedule.jump_times
        return Inputs(leaves_of(self.y0), schedule.jump_deltas, *times, self.terms.mass, parameters)

    def with_inputs(self, inputs: Inputs) -> "Problem":
        """The same problem on other tensors of the same values."""
        problem = self._replace(y0=rebuild(self.y0, inputs.y0)).with_terms(mass=inputs.mass)
        return problem.with_schedule(
            t=inputs.t, stops=inputs.stops, jump_times=inputs.jump_times, jump_deltas=inputs.jump_deltas
        )
