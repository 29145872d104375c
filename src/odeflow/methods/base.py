"""What a method is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from odeflow.control.controller import Controller
from odeflow.control.norm import ErrorNorm
from odeflow.field.system import System
from odeflow.methods.scheme import Scheme, scheme_of
from odeflow.methods.tableau import Tableau
from odeflow.methods.wiener.brownian import Increment


class Point(NamedTuple):
    """Where a step starts or ends.

    Attributes:
        y: The packed state `[rows, width]`.
        slope: The field's value there. A step may end without it; the next one always starts with it.
        memory: Whatever else the method carries. Each tensor broadcasts against `[clocks, 1]`, so that a
            clock whose step is rejected can keep its own.
    """

    y: Tensor
    slope: Tensor | None = None
    memory: tuple[Tensor, ...] = ()


class Step(NamedTuple):
    """One attempt.

    Attributes:
        h: The signed size `[clocks, 1]`. A method must stay finite at zero, where a clock stands still.
        times: Gives the field's `t` at each of the fractions `nodes` of the step.
        derivatives: How many orders of derivative may be taken through the step. An iteration that has
            converged without autograd needs that many differentiable corrections.
        controller: None on fixed steps.
        noise: What the problem's Wiener processes do meanwhile, if it has any.
    """

    system: System
    norm: ErrorNorm
    h: Tensor
    times: Callable[[np.ndarray], Sequence[Tensor]]
    derivatives: int
    controller: Controller | None
    noise: Increment | None = None


class Interpolant(NamedTuple):
    """The path inside a step: y(t + s) = y + s Σⱼ slopes[j] Σₚ weights[j, p] (s/h)^p."""

    slopes: Sequence[Tensor]
    weights: np.ndarray


class ErrorEstimate(NamedTuple):
    """A step's ratio of error to tolerance, per row.

    A method of variable order adds the ratio and the error order by which to size the next step.
    """

    ratio: Tensor
    next_ratio: Tensor | None = None
    next_order: Tensor | None = None


class Trial(NamedTuple):
    """The result of an attempt. Its functions are called only if their values are needed.

    Attributes:
        deviation: The end less that of a less accurate method. Its derivative estimates the error of the
            step's derivative, as its value does that of the step.
        bridge: What noise adds to the interpolant at positions `[n, clocks]`: `[n, rows, width]`, or None.
    """

    end: Point
    interpolant: Callable[[], Interpolant]
    error: Callable[[], ErrorEstimate] | None = None
    deviation: Callable[[], Tensor] | None = None
    bridge: Callable[[np.ndarray], Tensor | None] | None = None


class Method(ABC):
    """A rule for one step. It never writes into a tensor that it did not make.

    A step may be rejected or repeated, so whatever passes from one to the next goes in `Point.memory`.

    Attributes:
        order: That of the solution.
        error_order: That of the error estimate (at the start, if it varies); None if there is none.
        stability_limit: The largest stable h·|λ| on y′ = λy with λ < 0.
        is_stiff: Whether it is meant for stiff problems, and takes a singular mass matrix.
        tableau: One that describes the method whole, if it is a plain explicit one.
    """

    name: str
    order: int
    error_order: int | None = None
    stability_limit = np.inf
    is_stiff = False
    tableau: Tableau | None = None

    @property
    def scheme(self) -> Scheme | None:
        """The coefficients from which a kernel is generated, if they say all that the method does."""
        return None if self.tableau is None else scheme_of(self.tableau)

    @property
    def is_explicit(self) -> bool:
        """Whether a step is a fixed sequence of calls and sums, with no equation to solve."""
        return self.tableau is not None

    def start(self, system: System, t: Tensor, y: Tensor, is_adaptive: bool) -> Point:
        """The first point, at the start and after each stop, jump or event."""
        return Point(y, system(t, y))

    @abstractmethod
    def attempt(self, step: Step, start: Point) -> Trial:
        """Tries one step."""
