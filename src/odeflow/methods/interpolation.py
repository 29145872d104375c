"""Another interpolant for a method's steps."""

import numpy as np

from odeflow.methods.base import Interpolant, Method, Point, Step, Trial
from odeflow.methods.explicit.runge_kutta import nonzero, weighted_sum

_HERMITE = np.array([[1.0, -2, 1], [0, -1, 1], [0, 3, -2]])


class Reinterpolated(Method):
    """Joins a step's ends by a line, or by Hermite's cubic through their slopes at one more evaluation."""

    def __init__(self, method: Method, is_cubic: bool) -> None:
        self.method = method
        self.is_cubic = is_cubic
        self.name = method.name
        self.order = method.order

    def attempt(self, step: Step, start: Point) -> Trial:
        trial = self.method.attempt(step, start)

        def interpolant() -> Interpolant:
            assert start.slope is not None
            slopes, weights = trial.interpolant()
            mean = weighted_sum(nonzero(weights.sum(1)), slopes)
            if not self.is_cubic:
                return Interpolant([mean], np.ones((1, 1)))
            (t,) = step.times(np.ones(1))
            return Interpolant([start.slope, step.system(t, trial.end.y), mean], _HERMITE)

        return trial._replace(interpolant=interpolant)
