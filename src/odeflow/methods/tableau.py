"""Butcher tableaus of explicit Runge-Kutta methods."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from odeflow.methods.order import natural_interpolant, order_of
from odeflow.problem.errors import InputError


class Tableau:
    """An explicit Runge-Kutta method, to pass as `method`. Its nodes and orders follow from its weights.

    Stage i is kᵢ = f(t + cᵢh, y + h Σⱼ aᵢⱼkⱼ), with cᵢ = Σⱼ aᵢⱼ, and the step ends at y + h Σᵢ bᵢkᵢ.

    Args:
        a: The rows of the stage matrix: a square matrix, or only its entries below the diagonal, with or
            without the empty first row.
        b: The weights of the solution.
        embedded: The weights of a second solution, whose distance from the first estimates the error.
            Without them the method needs a `step_size`.
        interpolant: Per stage, the coefficients of θ, θ², ... in its continuous weight bᵢ(θ). By default,
            those of the highest order that the stages allow.
        name: What messages call the method.
    """

    def __init__(
        self,
        a: Sequence[Sequence[float]],
        b: Sequence[float],
        embedded: Sequence[float] | None = None,
        interpolant: Sequence[Sequence[float]] | None = None,
        name: str = "custom",
    ) -> None:
        self.name = name
        self.b = np.array([float(weight) for weight in b])
        self.stages = len(self.b)
        self.a = _stage_matrix(a, self.stages)
        self.c = self.a.sum(1).round(15)
        self.error = None if embedded is None else self.b - self._weights(embedded, "embedded")
        self._weights(b, "b")
        # First same as last: the final stage is the derivative at the step's end, so the next step reuses it.
        self.fsal = self.stages > 1 and bool(np.array_equal(self.a[-1], self.b))
        if interpolant is not None:
            self.interpolant = np.array(interpolant, dtype=float)
            if len(interpolant) != self.stages or not np.allclose(self.interpolant.sum(1), self.b):
                raise InputError(
                    "A tableau's interpolant must end at b. Give a row per stage that sums to bᵢ."
                )

    def _weights(self, weights: Sequence[float], what: str) -> np.ndarray:
        values = np.array([float(weight) for weight in weights])
        if len(values) != self.stages or not abs(values.sum() - 1) < 1e-9:
            raise InputError(
                f"A tableau's {what} has {len(values)} weights that sum to {values.sum():.12g}. "
                f"Give {self.stages}, one per stage, that sum to 1, in full precision."
            )
        return values

    @cached_property
    def order(self) -> int:
        """The order of the solution."""
        return order_of(self.a, self.b)

    @cached_property
    def error_order(self) -> int | None:
        """The lower order of the embedded pair: the error estimate shrinks as h to this power plus one."""
        return None if self.error is None else min(self.order, order_of(self.a, self.b - self.error))

    @cached_property
    def interpolant(self) -> np.ndarray:
        """`[stages, degree]`: y(t + θh) = y + h Σᵢ kᵢ Σₚ interpolant[i, p] θ^(p + 1)."""
        return natural_interpolant(self.a, self.b)

    @cached_property
    def stability_limit(self) -> float:
        """The largest h·|λ| at which steps on y′ = λy, with λ real and negative, do not grow."""
        z = -np.linspace(0.01, 30, 3000)
        terms = [self.b @ np.linalg.matrix_power(self.a, power).sum(1) for power in range(self.stages)]
        growth = np.polynomial.polynomial.polyval(z, [1, *terms])
        return float(-z[np.argmax(np.abs(growth) > 1)])

    def __repr__(self) -> str:
        return f"Tableau({self.name!r}, {self.stages} stages)"


def _stage_matrix(rows: Sequence[Sequence[float]], stages: int) -> np.ndarray:
    padded = [*[[]] * (len(rows) == stages - 1), *rows]
    if len(padded) != stages or any(len(row) > stages for row in padded):
        raise InputError(f"A tableau with {stages} weights needs {stages} rows in a. Give a row per stage.")
    a = np.array([[*map(float, row), *[0.0] * (stages - len(row))] for row in padded])
    if np.triu(a).any():
        raise InputError("A Tableau is explicit: a must be zero on and above its diagonal. Check its rows.")
    return a
