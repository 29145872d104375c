"""What a method is given, and what it gives back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from odeflow.field.system import System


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


class Norm(Protocol):
    """`control.norm.ErrorNorm`, as methods use it."""

    def scale(self, y0: Tensor, y1: Tensor) -> Tensor: ...
    def size(self, scaled: Tensor) -> Tensor: ...
    def __call__(self, error: Tensor, y0: Tensor, y1: Tensor) -> Tensor: ...


class Step(NamedTuple):
    """One attempt.

    Attributes:
        h: The signed size `[clocks, 1]`. It is zero for clocks that stand still, and between stops that
            coincide; a method must stay finite there.
        times: Gives the field's `t` at each of the fractions `nodes` of the step.
        derivatives: How many orders of derivative may be taken through the step. An iteration that has
            converged without autograd needs that many differentiable corrections.
    """

    system: System
    norm: Norm
    h: Tensor
    times: Callable[[np.ndarray], Sequence[Tensor]]
    derivatives: int


class Interpolant(NamedTuple):
    """The path inside a step: y(t + s) = y + s Σⱼ slopes[j] Σₚ weights[j, p] (s/h)^p."""

    slopes: Sequence[Tensor]
    weights: np.ndarray


class Verdict(NamedTuple):
    """A step's ratio of error to tolerance, per row.

    A method of variable order adds the ratio and the error order by which to size the next step.
    """

    ratio: Tensor
    next_ratio: Tensor | None = None
    next_order: Tensor | None = None


class Trial(NamedTuple):
    """The result of an attempt. The verdict and the interpolant are computed only if they are asked for."""

    end: Point
    verdict: Callable[[], Verdict]
    interpolant: Callable[[], Interpolant]


class Method(ABC):
    """A rule for one step. It keeps no state, and never writes into a tensor that it did not make."""

    name: str
    is_implicit = False
    """Whether it solves linear systems, and so can take stiff problems and a singular mass matrix."""

    @property
    @abstractmethod
    def order(self) -> int:
        """The order of the solution."""

    @property
    @abstractmethod
    def error_order(self) -> int | None:
        """The order of the error estimate (at the start, if it varies); None if there is none."""

    @property
    def stability_limit(self) -> float:
        """The largest stable h·|λ| on y′ = λy with λ < 0."""
        return np.inf

    def start(self, system: System, t: Tensor, y: Tensor) -> Point:
        """The first point, at the start and after each stop, jump or event."""
        return Point(y, system(t, y))

    @abstractmethod
    def attempt(self, step: Step, start: Point) -> Trial:
        """Tries one step."""
