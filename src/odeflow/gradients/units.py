"""Solves with the default atol in the state's own units, which the solve itself may have to show."""

from collections.abc import Callable

import numpy as np

from odeflow.control.units import fitted_atol, known_sizes, peak
from odeflow.integrate.options import Options
from odeflow.problem.checks import tightest
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome
from odeflow.problem.tree import leaves_of

_RESOLVED = 1e4
"""A path that is so many times its atol has been resolved."""

_ROUNDS = 3
_MOST_STEPS = 100_000


def solve_in_units(solve: Callable[[Options], Outcome], problem: Problem, options: Options) -> Outcome:
    """`options.atol` is the usual one."""
    assert isinstance(options.atol, float)
    sizes = known_sizes(problem)
    atol = fitted_atol(options.atol, sizes, leaves_of(problem.y0)[0])
    if isinstance(atol, float) and atol == options.atol:
        outcome = solve(options)
        return outcome if any(map(np.count_nonzero, sizes)) else _from_zero(solve, outcome, options)
    most = _MOST_STEPS if options.patience else options.max_steps  # The drop-in has no limit of its own.
    outcome = solve(options._replace(atol=atol, max_steps=most))
    if not outcome.status.any():
        return outcome
    # What is small at the start may be mere rounding, to whose precision no step can follow the field.
    usual = solve(options)
    is_better = np.count_nonzero(usual.status) < np.count_nonzero(outcome.status)
    return usual if is_better and _largest(usual) >= _RESOLVED * options.atol else outcome


def _from_zero(solve: Callable[[Options], Outcome], outcome: Outcome, options: Options) -> Outcome:
    """Only its path shows how large a state is that starts at zero."""
    usual = atol = tightest(options.atol)
    for _ in range(_ROUNDS):
        largest = _largest(outcome)
        if outcome.status.any() or not 0 < largest < _RESOLVED * atol:
            break
        atol = usual * largest
        # If the path is nothing but rounding, no number of steps resolves it.
        most = min(options.max_steps, 100 * int(outcome.stats.accepted.max()) + 1000)
        finer = solve(options._replace(atol=atol, max_steps=most))
        if finer.status.any():
            break
        outcome = finer
    return outcome


def _largest(outcome: Outcome) -> float:
    return max(float(peak(leaf).max(initial=0)) for leaf in outcome.ys)
