"""The continuous adjoint's backward solve in a kernel."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.compiled import compiled_refusal, kernel_refusal
from odeflow.backends.drift import DriftGuard, check_solved
from odeflow.backends.native.compiler.source import Passes
from odeflow.backends.native.knots import by_row
from odeflow.backends.native.notes import blank_notes, missed_point
from odeflow.backends.native.run import Run
from odeflow.backends.native.runtime.job import Job, packed
from odeflow.backends.native.runtime.kernel import Kernel, kernel_for
from odeflow.backends.protocol import BackwardSolve, Irreversible, Residuals
from odeflow.field.system import System
from odeflow.integrate.guards import warn_of_stiffness
from odeflow.integrate.options import Options
from odeflow.problem.errors import BackendError
from odeflow.problem.knots import STEPS_PER_KNOT
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import Stops


def adjoint_kernel(run: Run, problem: Problem, backward: BackwardSolve) -> Kernel | None:
    """None if the kernel lacks something that this solve needs."""
    schedule = problem.schedule
    like = run.leaves[0]
    times_are_plain = not (schedule.has_stops or schedule.per_sample or backward.sums_time)
    if backward.interpolated or (schedule.needs_gradient and not times_are_plain):
        return None
    if backward.options.method.tableau is None or run.field.routines:
        return None
    if compiled_refusal(problem, backward.options, like) or kernel_refusal(backward.options):
        return None
    try:
        return kernel_for(run.field, backward.options.method, Passes.ADJOINT, like)
    except BackendError:
        return None


def solve_backward(
    residuals: Residuals, run: Run, kernel: Kernel, arrays: dict[str, Any], backward: BackwardSolve
) -> Job:
    """Fills the gradients among the `arrays` of a `Pullback`. It may be `Irreversible`."""
    guard = DriftGuard(residuals, backward, None)
    job = _job(residuals, run, backward, *guard.adjoint_tolerances())
    arrays["stored"] = list(run.job.arrays["ys"])
    arrays["sizes"] = [0 if gradient is None else gradient.numel() for gradient in arrays["tensors"]]
    kernel.reverse(job.packed, packed("Pullback", run.field, arrays, {}), arrays["evaluations"])
    try:
        if missed_point(run.field, job.arrays["tensors"], run.leaves):
            raise Irreversible
    except BackendError:
        raise Irreversible from None
    report = job.read_report()
    check_solved(report.status)
    times = residuals.problem.schedule.times
    rebuilt = guard.layout.pack(job.arrays["ys"], (len(times),)).flip(0)
    # Nothing has been rebuilt yet at the last time.
    guard.check(rebuilt, guard.stored, torch.from_numpy(times != times[-1]).to(rebuilt.device)[..., None])
    report = report if residuals.problem.schedule.per_sample else report.as_one_clock()
    steps = [torch.from_numpy(report.accepted), torch.from_numpy(report.rejected)]
    nfe = int(report.evaluations.max())
    residuals.outcome.stats.note_adjoint(nfe, *steps)
    residuals.count_calls(nfe)
    if run.field.one_clock and report.is_stiff[0]:
        warn_of_stiffness()
    return job


def _job(residuals: Residuals, run: Run, backward: BackwardSolve, rtol: float, atol: float) -> Job:
    schedule = residuals.problem.schedule
    like = run.leaves[0]
    options, stops = _stops(
        residuals.problem._replace(schedule=by_row(schedule, run.field)), backward, run.field.one_clock
    )
    arrays = {name: run.job.arrays[name] for name in ("deltas", "numbers")}
    arrays["tensors"] = [*run.job.arrays["tensors"][: run.field.hoisted.size], *blank_notes(run.field, like)]
    arrays["y0"] = [leaf[-1] for leaf in run.job.arrays["ys"]]
    arrays["ys"] = [torch.zeros_like(leaf) for leaf in run.job.arrays["ys"]]
    numbers = {
        "adjoint_rtol": rtol,
        "adjoint_atol": atol,
        "gradient_atol": math.inf if backward.seminorm else atol,
        "time_rounding": 2 * np.finfo(float).eps,
        "nudges_stops": options.perturb or schedule.has_stops or not run.field.one_clock,
    }
    return Job(run.field, options, schedule.times[::-1], stops, arrays, numbers)


def _stops(problem: Problem, backward: BackwardSolve, one_clock: bool) -> tuple[Options, Stops]:
    """Those of the forward solve, its outputs, and the backward solve's own; and the options for them."""
    schedule = problem.schedule
    options = backward.options
    outputs = schedule.times.copy()
    if one_clock:  # Its checks never fall on a jump, so it can pass them between steps.
        outputs[backward.checks[:, 0]] = np.nan
    more = [] if backward.stops is None else [backward.stops.detach()]
    if options.grid:
        for times in pairwise(
            np.unique(outputs[~np.isnan(outputs)])[:: -1 if outputs[0] < outputs[-1] else 1]
        ):
            span = np.array(times)
            interval = problem.with_schedule(t=torch.from_numpy(span), times=span[:, None])
            more.append(options.grid(interval).detach()[1:-1].double())
        options = options._replace(grid=None, step_size=2 * float(np.ptp(schedule.times)))
    if more:
        given = [] if schedule.stops is None else [schedule.stops.detach()[:, 0]]
        schedule = schedule._replace(stops=torch.cat([*given, *more])[:, None])
    stops = Stops.backward(schedule, outputs)
    allowance = len(stops.source) + (STEPS_PER_KNOT * schedule.signals.count if schedule.signals else 0)
    return options._replace(max_steps=options.max_steps + allowance), stops


@torch.no_grad()
def of_times(
    system: System, ys: Sequence[Tensor], cotangents: Sequence[Tensor], of_y0: Sequence[Tensor]
) -> Tensor:
    """`[T, 1]`: an output's time moves it along the field, and the first time moves y0 against it."""
    times = system.problem.schedule.times
    states, weights = (system.layout.pack(leaves, (len(times),)).clone() for leaves in (ys, cotangents))
    weights[0] -= system.layout.pack(of_y0)
    triples = zip(system.times(times), states, weights, strict=True)
    powers = [(weight * system(t, y)).sum() if weight.any() else y.new_zeros(()) for t, y, weight in triples]
    return torch.stack(powers)[:, None]
