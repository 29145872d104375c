"""The solver's work: along one solve, and over the course of training."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from torch import Tensor

from odeflow.backends.eager.forward import EAGER
from odeflow.backends.protocol import Backend, Keep
from odeflow.field.system import System
from odeflow.gradients.base import Gradient
from odeflow.integrate.options import Attempt, Options
from odeflow.methods.base import Point
from odeflow.problem.errors import InputError, Status
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome, Stats
from odeflow.problem.tree import Tree
from odeflow.solve import solve


class _Log(Gradient):
    """Stands in for a gradient strategy, to observe one clock's attempts as (time, size, accepted)."""

    def __init__(self, clock: int) -> None:
        self.clock = clock
        self.rows: list[tuple[float, float, bool]] = []

    def solve(self, problem: Problem, options: Options, backend: Backend) -> Outcome:
        clocks = System(problem).clocks
        if not 0 <= self.clock < clocks:
            raise InputError(
                f"sample is {self.clock}, but the solve has {clocks} clock(s), counted from 0. "
                "Pass per_sample=True to give each row its own."
            )
        return EAGER.forward(problem, options._replace(observer=self), Keep())[0]

    def before(self, attempt: Attempt) -> None:
        pass

    def after(self, attempt: Attempt, start: Point, end: Point, outcome: np.ndarray) -> None:
        size = abs(attempt.t1[self.clock] - attempt.t0[self.clock])
        if size and outcome[self.clock]:
            self.rows.append((attempt.t0[self.clock], size, outcome[self.clock] > 0))


def steps(
    field: Callable[..., Tree],
    y0: Tree,
    t: Tensor | Sequence[Any],
    *,
    sample: int = 0,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Solves on the eager backend, and draws the size of each attempted step against its starting time.

    A solve that fails is drawn as far as it came, with its status in the title.

    Args:
        field: As for `solve`, and so are `y0` and `t`.
        sample: The row whose steps to draw, if each has its own clock.
        ax: Where to draw.
        options: Passed on to `solve`.
    """
    attempts = _Log(sample)
    options.update(gradient=attempts, on_failure="status")
    solution = solve(field, y0, t, **options)
    time, size, accepted = np.reshape(attempts.rows, (-1, 3)).T
    kept = accepted > 0
    ax = ax or pyplot.gca()
    ax.plot(time[kept], size[kept], ".-", linewidth=0.8, label=f"accepted ({kept.sum()})")
    ax.plot(time[~kept], size[~kept], "x", color="C3", label=f"rejected ({(~kept).sum()})")
    ax.set(xlabel="t", ylabel="step size", yscale="log")
    status = int(solution.status[sample])
    if status:
        ax.set_title(f"failed: {Status(status).name}")
    ax.legend()
    return ax


def nfe(history: Sequence[Stats], *, ax: Axes | None = None) -> Axes:
    """Draws the evaluations of the field at each step of training, forward and backward.

    Args:
        history: The `stats` of each step's solution or layer. Append them before or after `backward()`.
        ax: Where to draw.
    """
    if not history or not all(isinstance(stats, Stats) for stats in history):
        raise InputError("nfe draws a list of stats. Append solution.stats or block.stats at each step.")
    ax = ax or pyplot.gca()
    ax.plot([stats.nfe for stats in history], label="forward")
    if any(stats.backward_nfe is not None for stats in history):
        ax.plot(np.array([stats.backward_nfe for stats in history], float), label="backward")
    ax.set(xlabel="training step", ylabel="evaluations of the field")
    ax.set_ylim(bottom=0, auto=None)
    ax.legend()
    return ax
