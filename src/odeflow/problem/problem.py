"""A checked problem, and the contract between it, a backend and a gradient strategy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.hybrid import Event
from odeflow.problem.solution import Stats
from odeflow.problem.tree import Tree, leaves_of, rebuild

if TYPE_CHECKING:
    from odeflow.control.controller import Controller
    from odeflow.methods.base import Method

EVERY_STATE = 2**30
"""As a budget of stored states: as many as the solve turns out to need."""


@dataclass(slots=True, eq=False)
class Problem:
    """The arguments of `solve`, checked. Treat it as immutable, and vary it with `dataclasses.replace`.

    Attributes:
        field: `field(t, y, *args)`. A running cost is already part of it, and of `y0`.
        y0: A tree of floating or complex tensors.
        t: The output times as a tensor, `(T,)` or `(T, B)`; it may require a gradient.
        times: The same on the host, in float64, `[T, 1 or B]`. Each column is monotone.
        time_dtype: The type of the `t` that the field sees.
        rtol: A float, or per leaf of `y0` a tensor that broadcasts against it. `atol` likewise.
        step_size: A positive fixed step, or None for error control.
        per_sample: True or False, or None where the backend may choose.
        stops: `[K, 1 or B]` float64, in any order; those outside a clock's span, or NaN, are ignored.
        jump_times: Likewise.
        jump_deltas: Per leaf of `y0`, a tensor `[K, *leaf.shape]`.
    """

    field: Callable[..., Tree]
    args: tuple[Any, ...]
    y0: Tree
    t: Tensor
    times: np.ndarray
    time_dtype: torch.dtype
    method: Method
    controller: Controller
    rtol: float | Sequence[Tensor]
    atol: float | Sequence[Tensor]
    step_size: float | None
    max_steps: int
    per_sample: bool | None
    stops: Tensor | None = None
    jump_times: Tensor | None = None
    jump_deltas: Sequence[Tensor] = ()
    events: Sequence[Event] = ()
    mass: Tensor | None = None
    dense: bool = False

    def inputs(self) -> list[Tensor | None]:
        """The tensors that the problem itself holds, in the order in which their gradients are returned."""
        return [*leaves_of(self.y0), self.t, self.stops, self.jump_times, self.mass, *self.jump_deltas]

    def with_inputs(self, inputs: Sequence[Any]) -> Problem:
        """The same problem on other tensors of the same values, given in the order of `inputs()`."""
        count = len(leaves_of(self.y0))
        t, stops, jump_times, mass, *deltas = inputs[count:]
        y0 = rebuild(self.y0, inputs[:count])
        return replace(self, y0=y0, t=t, stops=stops, jump_times=jump_times, mass=mass, jump_deltas=deltas)


@dataclass(slots=True, eq=False)
class Outcome:
    """What a backend's forward pass gives.

    Attributes:
        ys: Per leaf of `y0`, `[T, *leaf.shape]`; NaN from where a clock failed.
        status: A `Status` per clock, as int64.
        reached_t: How far each clock got, as float64.
        culprit: Under one clock, the row to blame for a failure.
        event_t: `[clocks]`, where the problem has events.
        path: The dense output, if it was asked for: from times `[N, 1 or clocks]` to leaves `[N, ...]`.
    """

    ys: Sequence[Tensor]
    status: np.ndarray
    reached_t: np.ndarray
    stats: Stats
    culprit: int | None = None
    event_t: Tensor | None = None
    path: Callable[[Tensor], Sequence[Tensor]] | None = None


class Run(Protocol):
    """One problem on one backend. Building it raises `BackendError` if the backend cannot take the problem.

    Autograd records nothing here: `odeflow.gradients` ties `forward` and `reverse` into the graph.
    """

    problem: Problem

    @property
    def reached(self) -> Sequence[Tensor]:
        """After `forward`: every tensor that requires a gradient and that the user's functions read, once."""

    def forward(self, states: int | None) -> Outcome:
        """Solves. If `states` is given and a gradient is needed, keeps at most that many for `reverse`."""

    def check_unchanged(self) -> None:
        """Raises `GradientError` if a tensor of `reached` has other values than in `forward`.

        It comes before the user's field is called again. Autograd's own count of writes misses those through
        `.data`, and those of fused optimizers.
        """

    def reverse(self, cotangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """The exact reverse of the steps taken; it may be called more than once.

        Takes a cotangent for each of `ys` (then for `event_t`, if there is one), and returns the gradients
        of `problem.inputs()` followed by those of `reached`. None stands for zero, or for not needed.
        Fills in the backward part of the outcome's `stats`.
        """
