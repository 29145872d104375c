"""A few evaluations on a grid, as between two observations of an ODE-RNN, under plain autograd.

Tracing a field costs about as much as four calls of it, and the stepping loop's bookkeeping costs more.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.compiled import compiled_refusal, kernel_refusal
from odeflow.backends.log import log_choice
from odeflow.backends.protocol import Backend, Keep, Residuals
from odeflow.integrate.options import Options
from odeflow.methods.tableau import Tableau
from odeflow.problem.layout import Layout
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome, Stats
from odeflow.torch_private.transforms import to_host

MOST_EVALUATIONS = 4


@dataclass
class ShortFirst(Backend):
    """Takes such a solve itself, and hands every other one to `rest`."""

    rest: Backend

    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        points = _short_grid(problem, options, keep) if options.grid else None
        if points is not None:
            with suppress(_Raised):
                outcome = _solve(problem, options, points)
                log_choice(problem, "eager", "it has too few evaluations to gain from a kernel")
                return outcome, None
        return self.rest.forward(problem, options, keep)


class _Raised(Exception):
    """The field may count on autograd being on, which the other backends see to."""


def _short_grid(problem: Problem, options: Options, keep: Keep) -> np.ndarray | None:
    """The grid's points, if the solve is a short one."""
    y0 = problem.y0
    schedule = problem.schedule
    tableau = options.method.tableau
    if not (options.grid and tableau and isinstance(y0, Tensor)) or keep.states or options.perturb:
        return None
    is_short = (len(schedule.times) - 1) * tableau.stages <= MOST_EVALUATIONS
    if not is_short or not y0.is_cpu or y0.dtype != schedule.time_dtype or schedule.needs_gradient:
        return None
    if schedule.events or compiled_refusal(problem, options, y0) or kernel_refusal(options):
        return None
    grid = options.grid(problem)
    points = to_host(grid).astype(np.float64)
    is_short = (len(points) - 1) * tableau.stages <= MOST_EVALUATIONS and not grid.requires_grad
    has_outputs = len(schedule.times) == 2 or points.tolist() == schedule.times[:, 0].tolist()
    return points if is_short and has_outputs and len(set(points.tolist())) == len(points) else None


def _solve(problem: Problem, options: Options, points: np.ndarray) -> Outcome:
    tableau = options.method.tableau
    assert tableau is not None
    sizes = points[1:] - points[:-1]
    stage_times = points[:-1, None] + sizes[:, None] * tableau.c
    times = iter(torch.from_numpy(stage_times.ravel()).to(problem.schedule.time_dtype).unbind())
    ys = [problem.y0]
    for h in sizes.tolist():
        slopes: list[Tensor] = []
        for row in tableau.a.tolist():
            y = _advanced(ys[-1], h, row, slopes)
            slopes.append(_slope(problem, next(times), y.clone() if y is ys[-1] else y, tableau))
        ys.append(_advanced(ys[-1], h, tableau.b.tolist(), slopes))
    check = options.observer and options.observer.duties.check_last_step  # type: ignore[attr-defined]
    if check and tableau.stages > 1:
        check(ys[-2], h * slopes[0].detach(), ys[-1])
    outputs = torch.stack(ys if len(problem.schedule.times) > 2 else [ys[0], ys[-1]])
    accepted, rejected = torch.from_numpy(np.array([[len(sizes)], [0]])).unbind()
    return Outcome([outputs], np.zeros(1, np.int64), points[-1:], Stats(stage_times.size, accepted, rejected))


def _advanced(y: Tensor, h: float, weights: list[float], slopes: list[Tensor]) -> Tensor:
    for weight, slope in zip(weights, slopes, strict=False):
        y = y.add(slope, alpha=h * weight) if weight else y
    return y


def _slope(problem: Problem, t: Tensor, y: Tensor, tableau: Tableau) -> Tensor:
    """A copy, if the field may be called again and reuse its output."""
    try:
        slope = problem.terms.field(t, y, *problem.terms.args)
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
        raise _Raised from None
    if not isinstance(slope, Tensor) or (slope.shape, slope.dtype) != (y.shape, y.dtype):
        layout = Layout(y)
        return layout.tree(layout.flat(slope, "The field's output"))
    return slope.clone() if tableau.stages > 1 else slope
