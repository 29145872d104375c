"""Finds the first crossing of zero inside a step, from samples of the conditions. All on the host.

Arrays of values are `[..., events, clocks]`, and `theta` is a fraction of the step, per clock.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from odeflow.problem.errors import warn

Sampler: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""From fractions `[n, clocks]` to values `[n, events, clocks]`."""

_DEGREE = 8
NODES = (1 - np.cos(np.linspace(0, np.pi, _DEGREE + 1))) / 2
TO_CHEBYSHEV = np.linalg.inv(chebvander(2 * NODES - 1, _DEGREE))
TO_FINE_GRID = chebvander(np.linspace(-1, 1, 65), _DEGREE)
MOST_WINDOWS = 400

RESOLVED = 1e-3
ROUNDINGS = 16
"""A series is resolved if its tail is within that share of its largest term, and so many roundings."""

TAIL_REACH = 20
"""One that is not may be off by so many times its tail."""


class Bracket(NamedTuple):
    """Per clock, fractions `low < high` with the values at both and the side of zero at `low`.

    `peak` is the farthest from zero that each condition has been since it last fired.
    """

    low: np.ndarray
    high: np.ndarray
    before: np.ndarray
    after: np.ndarray
    side: np.ndarray
    peak: np.ndarray

    def fires(self, values: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Which conditions have crossed, in their direction, between `low` and where they are `values`."""
        crossed = (values * self.side < 0) | ((values == 0) & (self.before != 0))
        return crossed & (self.side * directions <= 0)

    def move(self, theta: np.ndarray, values: np.ndarray, low: np.ndarray, high: np.ndarray) -> "Bracket":
        """With the lower end moved to `theta` on the clocks `low`, and the upper end on the clocks `high`."""
        return Bracket(
            np.where(low, theta, self.low),
            np.where(high, theta, self.high),
            np.where(low, values, self.before),
            np.where(high, values, self.after),
            np.where(low & (values != 0), np.sign(values), self.side),
            np.where(low, np.fmax(self.peak, np.abs(values)), self.peak),
        )


def scan(
    sample: Sampler,
    bracket: Bracket,
    active: np.ndarray,
    directions: np.ndarray,
    narrowest: np.ndarray,
    eps: float,
) -> tuple[Bracket, np.ndarray]:
    """Walks from `bracket.low` to the first crossing, or to the step's end, and says which it found.

    A step suits the state, not the conditions, so it may hold many roots. The walk goes in windows, halved
    until a polynomial through the samples shows that no root can hide between them.
    """
    found = active & False
    width = np.ones(len(active))
    for windows in itertools.count(1):
        walking = active & ~found & (bracket.low < 1)
        if not walking.any():
            break
        width = np.minimum(width, 1 - bracket.low)
        thetas = np.where(width < 1 - bracket.low, bracket.low + width * NODES[1:, None], _rest(bracket.low))
        values = sample(thetas)
        rough = _may_hide_a_root(np.concatenate([bracket.before[None], values]), eps).any(0)
        split = walking & rough & (width > narrowest)
        if windows > MOST_WINDOWS and split.any():
            split = split & False
            warn(
                "An event's condition varies too fast within a step, so a crossing may be missed. "
                "Pass controller=Controller(max_step=...)."
            )
        for theta, value in zip(thetas, values, strict=True):
            looking = walking & ~split & ~found
            fired = looking & bracket.fires(value, directions).any(0)
            bracket = bracket.move(theta, value, looking & ~fired, fired)
            found = found | fired
        width = np.where(split, width / 2, width * 2)
    return bracket, found


def _rest(low: np.ndarray) -> np.ndarray:
    """The nodes of the window from `low` to exactly 1."""
    return 1 - (1 - low) * (1 - NODES[1:, None])


def _may_hide_a_root(values: np.ndarray, eps: float) -> np.ndarray:
    values = np.nan_to_num(values, posinf=0, neginf=0)
    coefficients = np.tensordot(TO_CHEBYSHEV, values, 1)
    fine = np.tensordot(TO_FINE_GRID, coefficients, 1)
    sizes = np.abs(coefficients)
    tail = sizes[-2:].sum(0)
    unresolved = tail > RESOLVED * sizes[1:].max(0) + ROUNDINGS * eps * sizes[0]
    unresolved &= TAIL_REACH * tail > np.abs(fine).min(0)
    rises = np.diff(fine, axis=0)
    grazes = (rises[1:] * rises[:-1] < 0) & (np.abs(fine[1:-1]) < np.abs(np.diff(rises, axis=0)))
    return unresolved | grazes.any(0) | (_sign_changes(fine[1:-1]) > _sign_changes(values))


def _sign_changes(values: np.ndarray) -> np.ndarray:
    return (np.sign(values[1:]) * np.sign(values[:-1]) < 0).sum(0)


def bisect(
    sample: Sampler, bracket: Bracket, found: np.ndarray, directions: np.ndarray, eps: float
) -> Bracket:
    """Closes each bracket that was found to the precision `eps`."""
    while True:
        wide = found & (bracket.high - bracket.low > eps)
        if not wide.any():
            return bracket
        theta = (bracket.low + bracket.high) / 2
        (values,) = sample(theta[None])
        fired = bracket.fires(values, directions).any(0)
        bracket = bracket.move(theta, values, wide & ~fired, wide & fired)
