"""The Adams formulas for even steps (Hairer, Nørsett and Wanner, Solving ODEs I, section III.1)."""

from fractions import Fraction
from functools import cache

import numpy as np
import torch
from torch import Tensor

from odeflow.methods.base import Interpolant, Method, Point, Step, Trial
from odeflow.methods.explicit.runge_kutta import Weights, weighted_sum
from odeflow.problem.errors import warn
from odeflow.torch_private.transforms import to_host


@cache
def _weights(newest: int, count: int) -> Weights:
    """The weights that integrate over [0, 1] the polynomial through the nodes newest, newest - 1, ...."""
    nodes = range(newest, newest - count, -1)
    weights = []
    for node in nodes:
        basis = np.array([Fraction(1)])
        for other in nodes:
            if other != node:
                basis = np.convolve(basis, np.array([Fraction(-other), Fraction(1)])) / (node - other)
        weights.append(float(sum(term / (power + 1) for power, term in enumerate(basis))))
    return list(enumerate(weights))


class FixedAdams(Method):
    """y₁ = y + h Σⱼ βⱼfⱼ over all slopes so far, up to `order` - 1, which `memory` holds newest first.

    It needs one clock and even steps. `Adams` is the method for any others.

    Args:
        starter: Takes the steps until there are three slopes.
        corrections: The most rounds of the Adams-Moulton corrector; none for Adams-Bashforth alone.
    """

    def __init__(self, name: str, starter: Method, order: int, corrections: int) -> None:
        self.name = name
        self.starter = starter
        self.order = order
        self.corrections = corrections

    def attempt(self, step: Step, start: Point) -> Trial:
        assert start.slope is not None
        history = (start.slope, *start.memory)[: self.order - 1]
        if len(history) < 3:
            trial = self.starter.attempt(step, start)
            return trial._replace(end=trial.end._replace(memory=history))
        mean = weighted_sum(_weights(0, len(history)), history)
        if self.corrections:
            mean, has_converged = self._corrected(step, start.y, mean, history)
            # Without convergence the order goes down by one, which widens the region of stability.
            history = history if has_converged else history[:-1]
        end = Point(torch.addcmul(start.y, step.h, mean), None, history)
        return Trial(end, lambda: Interpolant([mean], np.ones((1, 1))))

    def _corrected(
        self, step: Step, y: Tensor, mean: Tensor, history: tuple[Tensor, ...]
    ) -> tuple[Tensor, bool]:
        (_, newest), *older = _weights(1, len(history) + 1)
        known = weighted_sum(older, (mean, *history))
        (t,) = step.times(np.ones(1))
        for _ in range(self.corrections):
            before = step.h * mean
            mean = torch.add(known, step.system(t, y + before), alpha=newest)
            with torch.no_grad():
                after = step.h * mean
                change = (after - before).abs()
                allowed = step.norm.scale(before, after)
                if to_host((change / allowed).amax()) < 1:
                    return mean, True
        rounding = 8 * torch.finfo(y.dtype).eps * (y.detach().abs() + after.abs()).amax(1, keepdim=True)
        if to_host((change > allowed + rounding).any()):
            warn(
                "The Adams corrector did not converge. Lower step_size, or raise max_iters or the tolerances."
            )
        return mean, False
