"""How a problem is to be solved."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from odeflow.control import stiffness
from odeflow.control.controller import Controller
from odeflow.control.norm import ErrorNorm
from odeflow.field.ambient import solver_arithmetic
from odeflow.methods.base import Method, Point
from odeflow.problem.layout import Layout
from odeflow.problem.problem import Problem

_LENIENT_STEPS = 10_000
"""A solve with `patience` warns of stiffness if it would take more steps than this."""


class Attempt(NamedTuple):
    """A step that is tried, as an observer sees it: from each clock's time `t0` to its `t1`."""

    t0: np.ndarray
    t1: np.ndarray
    y: Tensor
    layout: Layout


class Duties(NamedTuple):
    """All that an observer does, if a kernel can do it in its place.

    Attributes:
        most_steps: The most attempts from one of the times `outputs` to the next.
        check_last_step: Is given that step's start, the change by an Euler step, and its end.
    """

    most_steps: int
    outputs: np.ndarray
    check_last_step: Callable[[np.ndarray, np.ndarray, np.ndarray], None] | None


class Observer(Protocol):
    """Sees each attempt of a solve once, and not when a reverse pass repeats it. It may raise to end it.

    It keeps a solve on the eager backend, unless it has `Duties` as its attribute `duties`.
    """

    def before(self, attempt: Attempt) -> None: ...

    def after(self, attempt: Attempt, start: Point, end: Point, outcome: np.ndarray) -> None:
        """`outcome` is 1 for each clock that accepted, -1 for each that rejected, and otherwise 0."""


class Options(NamedTuple):
    """The method and the control of its steps.

    Attributes:
        rtol: A float, or per leaf of `y0` a tensor that broadcasts against it. `atol` likewise.
        step_size: A positive fixed step. With neither this nor a grid, the controller chooses.
        grid: Gives the times of all steps of one clock, ends included. None is judged, so NaN passes through.
        norm: Makes the measure of errors, from the arguments of `ErrorNorm`. For a kernel to take its
            place, it must have the `row_allowance` and `entry_allowance` of that class.
        forced_step: No attempt is shorter, and one of this size is accepted whatever its error.
        perturb: Whether to call the field just inside the ends and the grid's points, as it is at stops.
        patience: If given, stiffness and a random field only cause a warning, and chatter ends a solve only
            if it would take more steps than this.
        may_stall: Whether nothing but `max_steps` ends a slow solve.
    """

    method: Method
    rtol: float | Sequence[Tensor]
    atol: float | Sequence[Tensor]
    max_steps: int
    controller: Controller
    step_size: float | None = None
    grid: Callable[[Problem], Tensor] | None = None
    norm: Callable[..., ErrorNorm] = ErrorNorm
    observer: Observer | None = None
    forced_step: float = 0.0
    perturb: bool = False
    patience: float | None = None
    may_stall: bool = False

    @property
    def is_adaptive(self) -> bool:
        return self.step_size is None and self.grid is None

    @property
    def checks_gradient(self) -> bool:
        return self.is_adaptive and self.controller.check_gradient

    @property
    def stiff_steps(self) -> float:
        """A stiff clock that would need more steps than this fails, or with `patience` warns."""
        if self.may_stall:
            return np.inf
        return _LENIENT_STEPS if self.patience else stiffness.PATIENCE * self.max_steps

    @property
    def chatter_steps(self) -> float:
        """A chattering one fails."""
        return self.patience or self.stiff_steps

    def arithmetic(self, device: torch.device) -> AbstractContextManager[None]:
        """That of every pass over a solve. Only fixed explicit steps have no tolerance."""
        return solver_arithmetic(device, self.is_adaptive or not self.method.is_explicit)
