"""The step of an explicit Runge-Kutta method."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from odeflow.methods.base import Interpolant, Method, Point, Step, Trial, Verdict
from odeflow.methods.tableau import Tableau

Terms: TypeAlias = Sequence[tuple[int, float]]


def terms_of(weights: np.ndarray) -> Terms:
    """The nonzero weights, with their positions."""
    return [(index, weight) for index, weight in enumerate(weights.tolist()) if weight]


def centred_terms(weights: np.ndarray) -> Terms:
    """The terms of the same sum over the first slope, and each later one less the first.

    Rounded weights no longer add up to their node, which biases every step alike. In this form the large
    ones multiply only differences.
    """
    return terms_of(np.concatenate([weights.sum(keepdims=True), weights[1:]]))


def weighted_sum(terms: Terms, slopes: Sequence[Tensor]) -> Tensor:
    """Σ weight · slopes[index]. Autograd saves nothing for it."""
    (index, weight), *rest = terms or [(0, 0.0)]
    total = slopes[index] * weight
    for index, weight in rest:
        total.add_(slopes[index], alpha=weight)
    return total


def _advanced(y: Tensor, h: Tensor, terms: Terms, slopes: Sequence[Tensor]) -> Tensor:
    """y + h Σ weight · slopes[index], in one operation per term: the first weight is factored out."""
    (first, factor), *rest = terms or [(0, 0.0)]
    total = slopes[first]
    for count, (index, weight) in enumerate(rest):
        total = (total.add_ if count else total.add)(slopes[index], alpha=weight / factor)
    return torch.addcmul(y, h, total, value=factor)


class ExplicitRungeKutta(Method):
    """Steps by a `Tableau`."""

    def __init__(self, tableau: Tableau) -> None:
        self.tableau, self.name = tableau, tableau.name
        self.rows = [terms_of(row) for row in tableau.a[1:]]
        self.centred_rows = [centred_terms(row) for row in tableau.a[1:]]
        self.solution = terms_of(tableau.b)
        self.error = [] if tableau.error is None else terms_of(tableau.error)

    @property
    def order(self) -> int:
        return self.tableau.order

    @property
    def error_order(self) -> int | None:
        return self.tableau.error_order

    @property
    def stability_limit(self) -> float:
        return self.tableau.stability_limit

    def stages(self, step: Step, start: Point) -> tuple[list[Tensor], Point]:
        """The slopes of all stages, and the step's end."""
        assert start.slope is not None
        # Actions can add a bias up, as a ball's bounces do, so with events centring repays its cost.
        centred = bool(step.system.problem.events)
        slopes, summands, y = [start.slope], [start.slope], start.y
        rows = self.centred_rows if centred else self.rows
        for t, row in zip(step.times(self.tableau.c[1:]), rows, strict=True):
            y = _advanced(start.y, step.h, row, summands)
            slopes.append(step.system(t, y))
            summands.append(slopes[-1] - start.slope if centred else slopes[-1])
        if self.tableau.fsal:
            return slopes, Point(y, slopes[-1])
        return slopes, Point(_advanced(start.y, step.h, self.solution, slopes))

    def attempt(self, step: Step, start: Point) -> Trial:
        slopes, end = self.stages(step, start)
        return Trial(
            end,
            lambda: Verdict(step.norm(step.h * weighted_sum(self.error, slopes), start.y, end.y)),
            lambda: Interpolant(slopes, self.tableau.interpolant),
        )
