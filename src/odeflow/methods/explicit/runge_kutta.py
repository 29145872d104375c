"""The step of an explicit Runge-Kutta method."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from odeflow.linalg.stack import Stack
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


def _can_stack(step: Step) -> bool:
    """Whether the step's sums may be matrix products.

    Only under a tolerance is a product kept from rounding to TF32. A row with a clock of its own is to have
    the same bits in any batch, and events call for centred sums.
    """
    return step.controller is not None and step.system.clocks == 1 and not step.system.problem.schedule.events


def _trial(
    step: Step, start: Point, end: Point, path: Callable[[], Interpolant], deviation: Callable[[], Tensor]
) -> Trial:
    return Trial(end, path, lambda: ErrorEstimate(step.norm(deviation(), start.y, end.y)), deviation)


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
        sums = [row[:stage] for stage, row in enumerate(tableau.a) if stage]
        sums += [tableau.b, tableau.b * 0 if tableau.error is None else tableau.error]
        self._all_weights = np.concatenate(sums)[None]
        self._lengths = [len(row) for row in sums]

    def stages(self, step: Step, start: Point) -> tuple[list[Tensor], Point]:
        """The slopes of all stages, and the step's end."""
        if not _can_stack(step):
            return self._term_by_term(step, start)
        slopes, end, _ = self._stacked(step, start)
        return list(slopes.tensors().unbind()), end

    def _stacked(self, step: Step, start: Point) -> tuple[Stack, Point, Tensor]:
        """The slopes, the end, and the weights of the deviation."""
        assert start.slope is not None
        system = step.system
        weights = step.h * system.constant(self._all_weights)
        *rows, solution, error = weights.split_with_sizes(self._lengths, 1)
        times = step.times(self.tableau.c[1:])
        slopes = Stack(start.slope, self.tableau.stages)
        # Not addmm, which on some processors rounds each term to y's last place.
        for t, row in zip(times, rows[:-1] if self.tableau.fsal else rows, strict=False):
            slopes.append(system.without_copies(t, slopes.sum(row) + start.y))
        if not self.tableau.fsal:
            return slopes, Point(slopes.sum(solution) + start.y), error
        y = slopes.sum(rows[-1]) + start.y
        slope = system(times[-1], y)
        slopes.append(slope)
        return slopes, Point(y, slope), error

    def _term_by_term(self, step: Step, start: Point) -> tuple[list[Tensor], Point]:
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

        return _trial(step, start, end, lambda: Interpolant(slopes, self.tableau.interpolant), deviation)

    def attempt(self, step: Step, start: Point) -> Trial:
        if not _can_stack(step):
            return self.trial(step, start, *self._term_by_term(step, start))
        slopes, end, error = self._stacked(step, start)

        def path() -> Interpolant:
            return Interpolant(cast(Sequence[Tensor], slopes.tensors()), self.tableau.interpolant)

        return _trial(step, start, end, path, lambda: slopes.sum(error))
