"""A method's name and its `options`, read into what the engine needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.control.controller import Controller
from odeflow.integrate.stepper import Stepper
from odeflow.methods.base import Method
from odeflow.problem.problem import Problem
from odeflow.torchdiffeq.norms import Norm, state_norm

UNLIMITED = 2**31 - 1


class Callbacks(NamedTuple):
    """Each is called as `callback(t0, y0, dt)`, with `dt` positive."""

    step: Callable[..., Any] | None = None
    accept_step: Callable[..., Any] | None = None
    reject_step: Callable[..., Any] | None = None


@dataclass(slots=True)
class Recipe:
    """How to solve. Treat it as immutable, and vary it with `dataclasses.replace`.

    Attributes:
        stepper: Called with the recipe, then with the arguments of a `Stepper`.
        t_dtype: The type of the caller's times, in which a grid is laid out.
        dtype: That of the times which an adaptive method's callbacks get. The solver's own are on the host.
        is_fixed: Whether there is no error control.
        outputs: The times from each of which `max_num_steps` counts anew. The adjoint's checks are not.
        stops: `[K]` float64, the times of `step_t` and `jump_t`.
        perturb: Whether the field is called just inside the stops or the grid's points, never on them.
        time_scale: For a solve that runs until an event, the length that stands in for its span.
        checks_grid: Whether to warn of output times that are too far apart to serve as the grid.
        scipy: The options of `solve_ivp`.
    """

    stepper: Callable[..., Stepper]
    method: Method
    t_dtype: torch.dtype
    dtype: torch.dtype | None = None
    is_fixed: bool = False
    controller: Controller = field(default_factory=Controller)
    norm: Norm = state_norm
    min_step: float = 0.0
    max_num_steps: int = UNLIMITED
    outputs: np.ndarray = field(default_factory=lambda: np.zeros(0))
    stops: Tensor | None = None
    step_size: float | None = None
    grid_constructor: Callable[..., Tensor] | None = None
    perturb: bool = False
    callbacks: Callbacks = field(default_factory=Callbacks)
    time_scale: float | None = None
    checks_grid: bool = True
    scipy: Mapping[str, Any] | None = None

    @property
    def is_on_outputs(self) -> bool:
        """Whether a fixed-step method's grid is the output times."""
        return self.step_size is None and self.grid_constructor is None

    def applied(self, problem: Problem) -> Problem:
        """The problem, to be solved this way. A fixed step is as long as the grid lets it be."""
        stops = self.stops
        if stops is not None:
            stops = stops[(stops > problem.times.min()) & (stops < problem.times.max())]
            stops = stops[:, None] if len(stops) else None
        step_size = math.inf if self.is_fixed else None
        return replace(
            problem, method=self.method, controller=self.controller, step_size=step_size, stops=stops
        )

    def steppers(self) -> Callable[..., Stepper]:
        """A factory for `EagerRun`. Only its first stepper calls back: the others repeat those steps."""
        unused = [self]
        return lambda *arguments: self.stepper(
            unused.pop() if unused else replace(self, callbacks=Callbacks()), *arguments
        )
