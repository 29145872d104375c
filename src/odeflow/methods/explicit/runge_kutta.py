"""The step of an explicit Runge-Kutta method."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from odeflow.methods.base import ErrorEstimate, Interpolant, Method, Point, Step, Trial
from odeflow.methods.tableau import Tableau

Weights: TypeAlias = Sequence[tuple[int, float]]
"""Each with the index of its slope."""


def nonzero(weights: np.ndarray) -> Weights:
    """The nonzero weights, with their positions."""
    return [(index, weight) for index, weight in enumerate(weights.tolist()) if weight]


def centred(weights: np.ndarray) -> Weights:
    """The weights of the same sum over the first slope, and each later one less the first.

    Rounded weights no longer add up to their node, which biases every step alike. In this form the large
    ones multiply only differences.
    """
    return nonzero(np.concatenate([weights.sum(keepdims=True), weights[1:]]))


def weighted_sum(weights: Weights, slopes: Sequence[Tensor]) -> Tensor:
    """Σ weight · slopes[index]. Autograd saves nothing for it."""
    (index, weight), *rest = weights or [(0, 0.0)]
    total = slopes[index] * weight
    for index, weight in rest:
        total.add_(slopes[index], alpha=weight)
    return total


def _advanced(y: Tensor, h: Tensor, weights: Weights, slopes: Sequence[Tensor]) -> Tensor:
    """y + h Σ weight · slopes[index], in one operation per term: the first weight is factored out."""
    (first, factor), *rest = weights or [(0, 0.0)]
    total = slopes[first]
    for count, (index, weight) in enumerate(rest):
        total = (total.add_ if count else total.add)(slopes[index], alpha=weight / factor)
    return torch.addcmul(y, h, total, value=factor)


class ExplicitRungeKutta(Method):
    """Steps by a `Tableau` (Hairer, Nørsett and Wanner, Solving ODEs I, sections II.1 and II.4):

    kᵢ = f(t + cᵢh, y + h Σⱼ aᵢⱼkⱼ),    y₁ = y + h Σᵢ bᵢkᵢ,    error = h Σᵢ (bᵢ - b̂ᵢ) kᵢ.
    """

    tableau: Tableau

    def __init__(self, tableau: Tableau) -> None:
        self.tableau = tableau
        self.name = tableau.name
        self.order = tableau.order
        self.error_order = tableau.error_order
        self.stability_limit = tableau.stability_limit
        self.rows = [nonzero(row) for row in tableau.a[1:]]
        self.centred_rows = [centred(row) for row in tableau.a[1:]]
        self.solution = nonzero(tableau.b)
        self.error = [] if tableau.error is None else nonzero(tableau.error)

    def stages(self, step: Step, start: Point) -> tuple[list[Tensor], Point]:
        """The slopes of all stages, and the step's end."""
        assert start.slope is not None
        # Actions can add a bias up, as a ball's bounces do, so with events centring repays its cost.
        is_centred = bool(step.system.problem.schedule.events)
        slopes = [start.slope]
        summands = [start.slope]
        y = start.y
        for t, row in zip(
            step.times(self.tableau.c[1:]), self.centred_rows if is_centred else self.rows, strict=True
        ):
            y = _advanced(start.y, step.h, row, summands)
            slopes.append(step.system(t, y))
            summands.append(slopes[-1] - start.slope if is_centred else slopes[-1])
        if self.tableau.fsal:
            return slopes, Point(y, slopes[-1])
        return slopes, Point(_advanced(start.y, step.h, self.solution, slopes))

    def trial(self, step: Step, start: Point, slopes: Sequence[Tensor], end: Point) -> Trial:
        """The step that has those stages."""

        def deviation() -> Tensor:
            return step.h * weighted_sum(self.error, slopes)

        return Trial(
            end,
            lambda: Interpolant(slopes, self.tableau.interpolant),
            lambda: ErrorEstimate(step.norm(deviation(), start.y, end.y)),
            deviation,
        )

    def attempt(self, step: Step, start: Point) -> Trial:
        return self.trial(step, start, *self.stages(step, start))
