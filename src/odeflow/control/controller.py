"""The choice of the next step size from the error of the last ones."""

import math
from dataclasses import dataclass

import numpy as np

from odeflow.problem.errors import InputError

SMALLEST_RATIO = 1e-10
"""Error ratios are raised to this before powers of them are taken."""

SMALLEST_PREVIOUS = 1e-4
"""The same for that of the step before, so that one lucky step does not hold back the next."""


@dataclass(frozen=True)
class Controller:
    """Proportional-integral control of the step size (Hairer and Wanner, Solving ODEs II, section IV.2).

    With r the ratio of a step's error to the tolerance, r′ that of the accepted step before, and k the
    order of the error estimate plus one, the step is accepted if r ≤ 1, and its size is multiplied by

        safety · r^(-(integral + proportional)/k) · r′^(proportional/k).

    The default is plain integral control. `Controller(proportional=0.4, integral=0.3)` rejects fewer
    steps where stability, not accuracy, limits them.

    Attributes:
        min_factor: The most that one step may shrink by.
        max_factor: The most that it may grow by. It does not grow straight after a rejection.
        first_step: The size to try first; None estimates it from the field.
        min_step: A solve that needs shorter steps fails.
        max_step: No step is longer.
        check_gradient: Whether the reverse pass estimates its error, and takes finer steps if need be.
    """

    proportional: float = 0.0
    integral: float = 1.0
    safety: float = 0.9
    min_factor: float = 0.2
    max_factor: float = 10.0
    first_step: float | None = None
    min_step: float = 0.0
    max_step: float = math.inf
    check_gradient: bool = True

    def __post_init__(self) -> None:
        rules = {
            "integral > 0 and proportional >= 0": self.integral > 0 and self.proportional >= 0,
            "0 < safety <= 1": 0 < self.safety <= 1,
            "0 < min_factor < 1 <= max_factor": 0 < self.min_factor < 1 <= self.max_factor,
            "first_step > 0": self.first_step is None or self.first_step > 0,
            "0 <= min_step < max_step": 0 <= self.min_step < self.max_step,
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(f"{self} cannot control a step size. Choose values with {rule}.")

    def factor(self, ratio: np.ndarray, previous: np.ndarray, order: int | np.ndarray) -> np.ndarray:
        """What to multiply each clock's step size by, for an error estimate of that order."""
        exponent = 1 / (order + 1)
        ratio = np.maximum(ratio, SMALLEST_RATIO)
        factor = self.safety * ratio ** (-(self.integral + self.proportional) * exponent)
        if self.proportional:
            history = np.where(ratio > 1, 1, np.maximum(previous, SMALLEST_PREVIOUS))  # A rejection has none.
            factor = factor * history ** (self.proportional * exponent)
        return np.minimum(np.maximum(factor, self.min_factor), self.max_factor)
