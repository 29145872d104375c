"""The methods without error control that odeflow has no other use for, and their interpolants."""

from fractions import Fraction
from functools import cache

import numpy as np
import torch
from torch import Tensor

from odeflow.methods.base import Interpolant, Method, Point, Step, Trial, Verdict
from odeflow.methods.explicit.runge_kutta import Terms, weighted_sum
from odeflow.problem.errors import warn
from odeflow.torch_private.transforms import to_host

END = np.ones(1)
_LINEAR = np.ones((1, 1))
_HERMITE = np.array([[1.0, -2, 1], [0, -1, 1], [0, 3, -2]])


def linear_trial(step: Step, start: Point, mean_slope: Tensor, memory: tuple[Tensor, ...] = ()) -> Trial:
    """The trial that moves along a straight line."""
    end = Point(torch.addcmul(start.y, step.h, mean_slope), None, memory)
    return Trial(end, lambda: Verdict(torch.zeros(1)), lambda: Interpolant([mean_slope], _LINEAR))


class FixedMethod(Method):
    """A method that has no error estimate."""

    def __init__(self, name: str, order: int) -> None:
        self.name, self._order = name, order

    @property
    def order(self) -> int:
        return self._order

    @property
    def error_order(self) -> None:
        return None


class Cubic(FixedMethod):
    """A method with a linear interpolant, given the cubic Hermite one at one more evaluation."""

    def __init__(self, method: Method) -> None:
        super().__init__(method.name, method.order)
        self.method = method

    def attempt(self, step: Step, start: Point) -> Trial:
        trial = self.method.attempt(step, start)

        def interpolant() -> Interpolant:
            assert start.slope is not None
            slopes, weights = trial.interpolant()
            mean = weighted_sum(list(enumerate(weights[:, 0].tolist())), slopes)
            return Interpolant([start.slope, step.system(step.times(END)[0], trial.end.y), mean], _HERMITE)

        return trial._replace(interpolant=interpolant)


@cache
def adams_terms(newest: int, count: int) -> Terms:
    """The weights that integrate over [0, 1] the polynomial through the nodes newest, newest - 1, ...."""
    nodes, weights = range(newest, newest - count, -1), []
    for node in nodes:
        basis = np.array([Fraction(1)])
        for other in nodes:
            if other != node:
                basis = np.convolve(basis, np.array([Fraction(-other), Fraction(1)])) / (node - other)
        weights.append(float(sum(term / (power + 1) for power, term in enumerate(basis))))
    return list(enumerate(weights))


class Adams(FixedMethod):
    """The Adams-Bashforth formula on all slopes so far, up to `max_order` - 1, newest first in `memory`.

    Args:
        starter: Takes the steps until there are three slopes.
        corrections: The most rounds of the Adams-Moulton corrector; none for the explicit method.
    """

    def __init__(self, name: str, starter: Method, max_order: int, corrections: int) -> None:
        super().__init__(name, max_order)
        self.starter, self.corrections = starter, corrections

    def attempt(self, step: Step, start: Point) -> Trial:
        assert start.slope is not None
        history = (start.slope, *start.memory)[: self.order - 1]
        if len(history) < 3:
            trial = self.starter.attempt(step, start)
            return trial._replace(end=trial.end._replace(memory=history))
        mean = weighted_sum(adams_terms(0, len(history)), history)
        if not self.corrections:
            return linear_trial(step, start, mean, history)
        mean, has_converged = self._corrected(step, start.y, mean, history)
        # Without convergence the order goes down by one, which widens the region of stability.
        return linear_trial(step, start, mean, history if has_converged else history[:-1])

    def _corrected(
        self, step: Step, y: Tensor, mean: Tensor, history: tuple[Tensor, ...]
    ) -> tuple[Tensor, bool]:
        (_, newest), *older = adams_terms(1, len(history) + 1)
        known, (t,) = weighted_sum(older, (mean, *history)), step.times(END)
        for _ in range(self.corrections):
            before = step.h * mean
            mean = torch.add(known, step.system(t, y + before), alpha=newest)
            with torch.no_grad():
                after = step.h * mean
                change, allowed = (after - before).abs(), step.norm.scale(before, after)
                if to_host((change / allowed).amax()) < 1:
                    return mean, True
        rounding = 8 * torch.finfo(y.dtype).eps * (y.detach().abs() + after.abs()).amax(1, keepdim=True)
        if to_host((change > allowed + rounding).any()):
            warn(
                "The Adams corrector did not converge. Lower step_size, or raise max_iters or the tolerances."
            )
        return mean, False
