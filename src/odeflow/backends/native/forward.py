"""The native backend: what it accepts, and its forward pass."""

from dataclasses import dataclass

import numpy as np
import torch

from odeflow.backends.compiled import compiled_refusal, kernel_refusal, with_grid_as_stops
from odeflow.backends.native.compiler.program import MAX_CELLS, MAX_SYSTEM_CELLS
from odeflow.backends.native.compiler.rewrites import simplifier
from odeflow.backends.native.gpu import cuda_refusal
from odeflow.backends.native.joining import joined, traced_with_events
from odeflow.backends.native.residuals import KernelResiduals
from odeflow.backends.native.run import Run
from odeflow.backends.native.runtime.build import missing_compiler
from odeflow.backends.protocol import Backend, Keep, Residuals
from odeflow.control.norm import ErrorNorm
from odeflow.field.tracing.calls import Point
from odeflow.field.tracing.outline import RefusedFields
from odeflow.field.tracing.refusal import Refusal
from odeflow.field.tracing.trace import Trace
from odeflow.integrate.options import Options
from odeflow.problem.checks import tightest
from odeflow.problem.errors import BackendError
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome
from odeflow.problem.tree import leaves_of

_REFUSED = RefusedFields()


@dataclass
class NativeBackend(Backend):
    """Compiled kernels. If it `is_optional`, it takes only what it should solve faster than eager does."""

    is_optional: bool
    name = "native"

    def refusal(self, problem: Problem, options: Options) -> str | None:
        leaves = leaves_of(problem.y0)
        first = leaves[0]
        schedule = problem.schedule
        is_foreign = schedule.time_scale or options.grid or options.norm is not ErrorNorm
        if is_foreign and (schedule.events or schedule.dense):
            return "torchdiffeq's events and dense output need the eager backend"
        is_uniform = all(leaf.dtype == first.dtype and leaf.numel() for leaf in leaves)
        if first.dtype not in (torch.float32, torch.float64) or not is_uniform:
            return "the state must be all float32 or all float64, with no empty member"
        if not first.is_cpu and not (first.is_cuda and torch.version.cuda):
            return f"the state is on {first.device}"
        refusal = compiled_refusal(problem, options, first) or (
            missing_compiler() if first.is_cpu else cuda_refusal(problem, options, self.is_optional)
        )
        return (
            refusal
            or kernel_refusal(options)
            or (_REFUSED.reason(joined(problem)) if self.is_optional else None)
        )

    def compiled(self, problem: Problem, options: Options) -> Outcome | None:
        refusal = self.refusal(problem, options)
        if refusal:
            raise BackendError(refusal)
        return self.forward(problem, options, Keep())[0]

    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        if problem.schedule.dense and any(keep):
            raise BackendError("this gradient of a dense output needs the eager backend")
        tolerance = tightest(options.rtol) if options.is_adaptive else 0.0
        posed, plain = with_grid_as_stops(problem, options)
        trace = Trace(
            joined(posed),
            simplifier,
            tolerance,
            self.is_optional,
            _most_entries(problem),
            options.method.is_stiff,
        )
        try:
            with traced_with_events(trace) if problem.schedule.events else trace:
                run = Run(trace, posed, plain, keep, self.is_optional)
                if options.grid and run.outcome.status.any():
                    raise BackendError("the solve meets NaN or infinity, which only eager passes on")
                _catch_up(trace, run, keep)
        except Refusal as refusal:
            if refusal.lasts and self.is_optional:
                _REFUSED.add(joined(problem), str(refusal))
            raise
        # A gradient on eager costs about twice as much again.
        trace.family.note_solve(run.outcome.stats.nfe * (3 if run.is_reversible else 1))
        run.warn()
        return run.outcome, KernelResiduals.of(run, trace, keep) if run.is_reversible else None


def _most_entries(problem: Problem) -> int:
    """Recording keeps all that a field computes. Views and copies take no cells, hence the margin."""
    shape = leaves_of(problem.y0)[0].shape
    rows = shape[:1].numel() if len(shape) != 3 else shape[:2].numel()
    return 4 * max(rows * MAX_CELLS, MAX_SYSTEM_CELLS)


def _catch_up(trace: Trace, run: Run, keep: Keep) -> None:
    """Leaves the field as the solve's own calls would have."""
    if trace.counters.needs_a_call:
        lacks_a_graph = run.is_reversible and trace.first.keeps_a_graph and not run.ends_on_a_call
        if keep.everything and lacks_a_graph:
            line = trace.first.changes[0].line
            cause = "keeps a function of y, whose gradient needs this method's last stage"
            raise Refusal(cause, 'Keep it detached, or use "dopri5" or "tsit5"', line, lasts=False)
        has_failed = np.count_nonzero(run.outcome.status)
        point = (
            Point(run.problem.schedule.times.item(0), trace.caller.leaves) if has_failed else run.last_call()
        )
        marks = [*run.leaves, *run.parameters] if lacks_a_graph else []
        with torch.set_grad_enabled(any(keep)):
            trace.counters.learn(lambda: trace.caller.call(point, marks))
    trace.counters.add(run.outcome.stats.nfe)
