"""A few fixed steps of a small state, as between two observations of an ODE-RNN, under plain autograd.

Tracing a field costs about as much as four calls of it, and the stepping loop's bookkeeping costs more.
So few activations are no burden either, which is why checkpoints can be left out.
"""

import math
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.compiled import compiled_refusal, kernel_refusal
from odeflow.backends.log import log_choice
from odeflow.backends.protocol import Backend, Keep, Residuals
from odeflow.control.steps import fixed_end
from odeflow.field.roots import GuardedRoots
from odeflow.field.signals.log import SignalLog
from odeflow.integrate.options import Options
from odeflow.methods.tableau import Tableau
from odeflow.problem.layout import Layout
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import Schedule
from odeflow.problem.solution import Outcome, Stats
from odeflow.torch_private.transforms import to_host

MOST_EVALUATIONS = 4
MOST_ENTRIES = 8192
_REASON = "it has too few evaluations to gain from a kernel"


@dataclass
class ShortFirst(Backend):
    """Takes such a solve itself, and hands every other one to `rest`."""

    rest: Backend
    name = "auto"

    def compiled(self, problem: Problem, options: Options) -> Outcome | None:
        return self.rest.compiled(problem, options)

    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        points = None if options.is_adaptive else _short_steps(problem, options, keep)
        if points:
            # Only an entry that starts at zero can stay there.
            may_meet_zero = any(keep) and not problem.y0.all()
            with suppress(_NotPlain), GuardedRoots() if may_meet_zero else nullcontext():
                outcome = _solve(problem, options, points)
                if keep.states and outcome.ys[0].requires_grad:
                    outcome.ys[0].register_hook(partial(_note_reversal, outcome.stats))
                log_choice(problem, "eager", _REASON)
                return outcome, None
        return self.rest.forward(problem, options, keep)


class _NotPlain(Exception):
    """The solve fails, or the field reads a signal or counts on autograd. The other backends see to that."""


def _short_steps(problem: Problem, options: Options, keep: Keep) -> list[float] | None:
    """The times from step to step, if the solve is a short one and every output is among them."""
    schedule = problem.schedule
    tableau = options.method.tableau
    if tableau is None or keep.backward or keep.path:
        return None
    most = min(MOST_EVALUATIONS // tableau.stages, options.max_steps)
    if len(schedule.times) - 1 > most or not _is_plain(problem, options):
        return None
    rounding = schedule.rounding
    if options.grid:
        grid = options.grid(problem)
        points = [] if grid.requires_grad or len(grid) - 1 > most else grid.tolist()
    else:
        points = _even_steps(schedule, options.step_size or math.inf, rounding, most)
    is_strict = len(set(points)) == len(points) > 1
    return points if is_strict and _has_outputs(points, schedule, rounding) else None


def _is_plain(problem: Problem, options: Options) -> bool:
    y0 = problem.y0
    schedule = problem.schedule
    if not (isinstance(y0, Tensor) and (y0.is_cpu or y0.is_cuda) and y0.numel() <= MOST_ENTRIES):
        return False
    if schedule.per_sample or schedule.has_stops or schedule.events or schedule.needs_gradient:
        return False
    if y0.dtype != schedule.time_dtype or options.perturb or schedule.dense:
        return False
    return not (compiled_refusal(problem, options, y0) or kernel_refusal(options))


def _even_steps(schedule: Schedule, size: float, rounding: float, most: int) -> list[float]:
    """As the stepping loop takes them; none if they are more than `most`."""
    first = schedule.times.item(0)
    last = schedule.times.item(-1)
    if abs(last - first) <= size:
        return [first, last]
    direction = math.copysign(1, last - first)
    stop = np.asarray(last * direction)
    positions = [np.asarray(first * direction)]
    while positions[-1] < stop:
        if len(positions) > most:
            return []
        positions.append(fixed_end(positions[-1], stop, size, rounding))
    return [direction * position.item() for position in positions]


def _has_outputs(points: list[float], schedule: Schedule, rounding: float) -> bool:
    if len(schedule.times) == 2:
        return True
    outputs = schedule.times[:, 0].tolist()
    is_close = partial(math.isclose, rel_tol=rounding)
    return len(outputs) == len(points) and all(map(is_close, outputs, points))


def _solve(problem: Problem, options: Options, points: list[float]) -> Outcome:
    tableau = options.method.tableau
    assert tableau is not None
    ys = [problem.y0]
    for t, end in pairwise(points):
        first_slope, y = _step(problem, tableau, ys[-1], t, end - t)
        ys.append(y)
    check = options.observer and options.observer.duties.check_last_step  # type: ignore[attr-defined]
    if check and tableau.stages > 1:
        check(to_host(ys[-2]), to_host(first_slope) * (end - t), to_host(y))
    if options.grid is None and not math.isfinite(y.sum().item()):
        raise _NotPlain
    outputs = torch.stack(ys if len(problem.schedule.times) > 2 else [ys[0], y])
    steps = len(points) - 1
    stats = Stats(
        steps * tableau.stages, torch.from_numpy(np.array([steps])), torch.from_numpy(np.array([0]))
    )
    return Outcome([outputs], np.zeros(1, np.int64), np.array(points[-1:]), stats, reason=_REASON)


def _step(problem: Problem, tableau: Tableau, y: Tensor, t: float, h: float) -> tuple[Tensor, Tensor]:
    """Its first slope, and its end. The field may write into its input, and reuse its output."""
    slopes: list[Tensor] = []
    for node, row in zip(tableau.c.tolist(), tableau.a.tolist(), strict=True):
        stage = _advanced(y, h, row, slopes)
        time = torch.scalar_tensor(t + node * h, dtype=y.dtype, device=y.device)
        slope = _slope(problem, time, y.clone() if stage is y else stage)
        slopes.append(slope.clone() if len(slopes) + 1 < tableau.stages else slope)
    return slopes[0], _advanced(y, h, tableau.b.tolist(), slopes)


def _advanced(y: Tensor, h: float, weights: list[float], slopes: list[Tensor]) -> Tensor:
    for weight, slope in zip(weights, slopes, strict=False):
        y = y.add(slope, alpha=h * weight) if weight else y
    return y


def _slope(problem: Problem, t: Tensor, y: Tensor) -> Tensor:
    signals = SignalLog(is_looking=True)
    try:
        slope = signals.call(problem.terms.field, t, y, problem.terms.args)
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
        raise _NotPlain from None
    if signals.unknown or signals.is_shifted:
        raise _NotPlain
    if isinstance(slope, Tensor) and (slope.shape, slope.dtype) == (y.shape, y.dtype):
        return slope
    layout = Layout(y)
    return layout.tree(layout.flat(slope, "The field's output"))


def _note_reversal(stats: Stats, _: Tensor) -> None:
    stats.note_reversal("backprop", 0, stats.accepted)
