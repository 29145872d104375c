"""The native backend's forward pass. A warm call runs little Python but this, so it is kept short."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.compiled import compiled_refusal
from odeflow.backends.native.compiler.frontend import lowered
from odeflow.backends.native.compiler.integers import inexact
from odeflow.backends.native.compiler.lower import Lowered
from odeflow.backends.native.compiler.source import Passes
from odeflow.backends.native.residuals import KernelResiduals
from odeflow.backends.native.runtime.job import EPSILON, Job, copied, dense
from odeflow.backends.native.runtime.kernel import Kernel, kernel_for
from odeflow.backends.protocol import Backend, Keep, Residuals
from odeflow.control import rest
from odeflow.field.trace import trace
from odeflow.integrate.options import Options
from odeflow.problem.checks import tightest
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import Schedule, Stops
from odeflow.problem.solution import Outcome, Stats
from odeflow.problem.tree import leaves_of

_USUAL_BUDGET = 64
_TAPE_BYTES = 1 << 30
"""A larger budget than usual reserves at most this much."""


@dataclass
class NativeBackend(Backend):
    """Compiled kernels. Only if it `tries_cuda` does it take a state there."""

    tries_cuda: bool
    name = "native"

    def refusal(self, problem: Problem, options: Options) -> str | None:
        leaves = leaves_of(problem.y0)
        first = leaves[0]
        if problem.schedule.events:
            return "it has no events"
        is_uniform = all(leaf.dtype == first.dtype and leaf.numel() for leaf in leaves)
        if first.dtype not in EPSILON or not is_uniform:
            return "the state must be all float32 or all float64, with no empty member"
        if not first.is_cpu and not (first.is_cuda and torch.version.cuda):
            return f"the state is on {first.device}"
        if not first.is_cpu and not self.tries_cuda:
            return 'its CUDA kernels have never run on a GPU, so only backend="native" tries them'
        if not isinstance(options.rtol, float) or not isinstance(options.atol, float):
            return "the tolerances differ between entries. Give one rtol and one atol"
        return compiled_refusal(problem, options, first)

    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        leaves = leaves_of(problem.y0)
        pure, inputs = trace(problem)
        field = lowered(pure, inputs, leaves, problem.schedule.per_sample)
        parameters = field.hoisted.parameters(inputs) if any(keep) else []
        is_reversible = bool(parameters) or (any(keep) and problem.inputs(()).need_gradients())
        passes = Passes.REVERSIBLE if is_reversible else Passes.FORWARD
        kernel = kernel_for(field, options.method, passes, leaves[0])
        prepared = field.hoisted.run(inputs, is_reversible)
        arrays = _arrays(problem.schedule, leaves, prepared.tensors)
        if field.has_integers:  # The kernel's flag for one that it cannot hold.
            arrays["tensors"].append(leaves[0].new_zeros(()))
        budget = _budget(problem.schedule, options, keep, kernel, field.rows) if is_reversible else 0
        if budget:
            arrays["tape"] = leaves[0].new_empty(kernel.tape_bytes(field.rows, budget), dtype=torch.uint8)
        job = _job(field, problem.schedule, options, arrays, budget)
        nfe = kernel.forward(job.packed, job.report)
        if field.has_integers and arrays["tensors"][-1]:
            raise inexact(field.dtype)
        report = (job.report if job.report.is_cpu else job.report.cpu()).numpy()
        stats = Stats(nfe, torch.from_numpy(report[1]), torch.from_numpy(report[2]))
        outcome = Outcome(arrays["ys"], report[0], report[4].view(np.float64), stats)
        held = pure, inputs, field, prepared, kernel, job
        return outcome, KernelResiduals(problem, options, outcome, parameters, *held) if budget else None


def _arrays(schedule: Schedule, leaves: list[Tensor], tensors: list[Tensor]) -> dict[str, Any]:
    like = leaves[0]
    return {
        "y0": [dense(leaf, like) for leaf in leaves],
        "ys": [like.new_empty((len(schedule.times), *leaf.shape)) for leaf in leaves],
        "deltas": [copied(leaf, like) for leaf in schedule.jump_deltas],
        "tensors": [dense(tensor, like) for tensor in tensors],
    }


def _job(field: Lowered, schedule: Schedule, options: Options, arrays: dict[str, Any], budget: int) -> Job:
    numbers = {"budget": budget, "time_rounding": 2 * EPSILON[schedule.t.dtype]}
    if budget:
        numbers["rest_visibility"] = rest.visibility(tightest(options.rtol))
        numbers["rest_reach"] = rest.reach(tightest(options.rtol), options.method.order)
    stops = Stops.forward(schedule.times, schedule.stops, schedule.jump_times) if schedule.has_stops else None
    return Job(field, options, schedule.times, stops, arrays, numbers)


def _budget(schedule: Schedule, options: Options, keep: Keep, kernel: Kernel, rows: int) -> int:
    """How many states to make room for. The tape is allocated before the number of steps is known."""
    attempts = options.max_steps
    if options.step_size is not None:
        span = float(np.abs(schedule.times[-1] - schedule.times[0]).max())
        stops = sum(len(times) for times in (schedule.stops, schedule.jump_times) if times is not None)
        attempts = int(min(attempts, span / options.step_size + stops + 1))
    budget = min(keep.states or (_USUAL_BUDGET if options.is_adaptive else attempts + 2), attempts + 2)
    if budget <= _USUAL_BUDGET:
        return budget
    return min(budget, max(_TAPE_BYTES // kernel.tape_bytes(rows, 1), _USUAL_BUDGET))
