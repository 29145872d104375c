"""The eighth-order method of Dormand and Prince, as DOP853 (Hairer, Nørsett and Wanner I, section II.10)."""

from functools import cached_property

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from odeflow.methods.base import ErrorEstimate, Interpolant, Method, Point, Step, Trial
from odeflow.methods.explicit import dopri8_coefficients as coefficients
from odeflow.methods.explicit.runge_kutta import ExplicitRungeKutta, nonzero, weighted_sum
from odeflow.methods.scheme import Scheme, lower_triangle, padded
from odeflow.methods.tableau import Tableau

_COARSE_ERROR = [weight / 10 for weight in coefficients.THIRD_ORDER_ERROR]


class Dopri8(Method):
    """Twelve evaluations a step, and three more in a step whose interpolant, of order 7, is used.

    With e₅ and e₃ the distances to embedded solutions of orders 5 and 3, the error is taken as
    e₅² / √(e₅² + e₃²/100), which shrinks as h⁸. A `Tableau` can express neither that nor the late stages.
    """

    name = "dopri8"
    order = 8
    error_order = 7

    def __init__(self) -> None:
        main = Tableau(coefficients.STAGES, [*coefficients.STAGES[-1], 0])
        main.order = self.order  # It takes long to derive.
        self._main = ExplicitRungeKutta(main)
        self.stability_limit = main.stability_limit
        self._extra = [nonzero(np.array(row)) for row in coefficients.EXTRA_STAGES]
        self._extra_nodes = np.array([sum(row) for row in coefficients.EXTRA_STAGES])
        self._fifth = nonzero(np.array(coefficients.FIFTH_ORDER_ERROR))
        self._coarse = nonzero(np.array(_COARSE_ERROR))

    @cached_property
    def scheme(self) -> Scheme:
        a = lower_triangle([*coefficients.STAGES, *coefficients.EXTRA_STAGES])
        return Scheme(
            a=a,
            b=padded(coefficients.STAGES[-1], len(a)),
            c=a.sum(1).round(15),
            error=padded(coefficients.FIFTH_ORDER_ERROR, len(a)),
            interpolant=self.weights,
            error_order=self.error_order,
            stability_limit=self.stability_limit,
            fsal=True,
            late_stages=len(self._extra),
            coarse_error=padded(_COARSE_ERROR, len(a)),
        )

    @cached_property
    def weights(self) -> np.ndarray:
        """The interpolant's weights `[16, 7]`, from its nested form θ(d₀ + (1 - θ)(d₁ + θ(d₂ + ...)))."""
        first, last = np.eye(16)[[0, 12]]
        b = np.pad(self._main.tableau.b, (0, 3))
        terms = np.array([b, first - b, 2 * b - first - last, *coefficients.BEYOND_HERMITE])
        theta = Polynomial([0, 1])
        factors = [theta ** (k // 2) * (1 - theta) ** ((k + 1) // 2) for k in range(7)]
        return terms.T @ np.array([np.pad(factor.coef, (0, 6 - k)) for k, factor in enumerate(factors)])

    def attempt(self, step: Step, start: Point) -> Trial:
        slopes, end = self._main.stages(step, start)

        def deviation() -> Tensor:
            return step.h * weighted_sum(self._fifth, slopes)

        def error() -> ErrorEstimate:
            fifth = step.norm(deviation(), start.y, end.y)
            coarse = step.norm(step.h * weighted_sum(self._coarse, slopes), start.y, end.y)
            both = torch.hypot(fifth, coarse).clamp_min(torch.finfo(fifth.dtype).tiny)
            return ErrorEstimate(fifth * (fifth / both))

        return Trial(end, lambda: self._interpolant(step, start.y, slopes), error, deviation)

    def _interpolant(self, step: Step, y: Tensor, slopes: list[Tensor]) -> Interpolant:
        slopes = list(slopes)
        for t, row in zip(step.times(self._extra_nodes), self._extra, strict=True):
            slopes.append(step.system(t, torch.addcmul(y, step.h, weighted_sum(row, slopes))))
        used = np.flatnonzero(self.weights.any(1))
        return Interpolant([slopes[index] for index in used], self.weights[used])
