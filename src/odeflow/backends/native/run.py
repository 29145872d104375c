"""One forward solve in a kernel. Every warm call runs this, so it is kept short."""

from contextlib import nullcontext
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.breaks import with_breaks
from odeflow.backends.native.compiler.cost import is_worth_a_kernel
from odeflow.backends.native.compiler.frontend import lowered
from odeflow.backends.native.compiler.source import Passes
from odeflow.backends.native.notes import blank_notes, missed_point
from odeflow.backends.native.runtime.job import EPSILON, Job, Report, copied, dense
from odeflow.backends.native.runtime.kernel import building_adjoint, kernel_for
from odeflow.backends.protocol import Keep
from odeflow.field.tracing.calls import Point
from odeflow.field.tracing.refusal import Refusal
from odeflow.field.tracing.trace import Trace
from odeflow.integrate.guards import warn_of_stiffness
from odeflow.integrate.options import Options
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import Schedule, Stops
from odeflow.problem.solution import Outcome, Stats
from odeflow.torch_private.transforms import to_host

_USUAL_BUDGET = 64
_TAPE_BYTES = 1 << 30
"""A larger budget than usual reserves at most this much."""

_USUAL_STEPS = 1 << 13
"""On one clock, the reverse pass needs each step's end. A solve with too little room for them runs again."""

_OUT_OF_ROOM = -1


class Run:
    """Solves as it is made. Where the field takes a branch that the kernel lacks, it solves again with it."""

    def __init__(
        self, trace: Trace, problem: Problem, options: Options, keep: Keep, is_optional: bool
    ) -> None:
        self.problem = problem
        self.options = options
        self.leaves = trace.caller.leaves
        self._duties = getattr(options.observer, "duties", None)
        self._keep = keep
        self._reads_ends = trace.counters.needs_a_call or self._checks_last_step()
        while True:
            if options.is_adaptive:
                self.problem = with_breaks(problem, trace.pure, trace.inputs) or problem
            self._prepare(trace, keep, is_optional)
            missed = self._solve()
            if not missed:
                break
            trace.add_path(missed)

    def again(self, options: Options) -> "Run | None":
        """Another solve of the same tensors. None if it meets a branch that the kernel lacks."""
        run = copy(self)
        run.options = options
        run._duties = None
        return None if run._solve() else run

    def _solve(self) -> Point | None:
        """Sets the outcome; or says where the field takes a branch that the kernel lacks."""
        most_steps = _USUAL_STEPS
        while True:
            self.report = self._launch(most_steps)
            missed = missed_point(self.field, self.job.arrays["tensors"], self.leaves)
            if missed:
                return missed
            if self.report.status[0] != _OUT_OF_ROOM:
                self.outcome = self._outcome(self.report)
                return None
            most_steps *= 16

    def _prepare(self, trace: Trace, keep: Keep, is_optional: bool) -> None:
        like = self.leaves[0]
        per_sample = bool(self.problem.schedule.per_sample)
        self.field = field = lowered(trace.pure, like.dtype, per_sample, like.is_cpu and not per_sample)
        if is_optional and not is_worth_a_kernel(trace.pure.graph, field):
            raise Refusal("is too large for a kernel to be faster", "Leave it to the eager backend")
        self.inputs = trace.inputs
        self.parameters = field.hoisted.parameters(self.inputs) if any(keep) else []
        self.is_reversible = bool(self.parameters) or (any(keep) and self.problem.inputs(()).need_gradients())
        passes = Passes.REVERSIBLE if self.is_reversible else Passes.FORWARD
        backward = keep.backward if self.is_reversible else None
        with building_adjoint(field, backward, like) if backward else nullcontext():
            self.kernel = kernel_for(field, self.options.method, passes, like, trace.family)
        self._numbers = field.numbers(self.inputs)
        self.prepared = field.hoisted.run(self.inputs, self.is_reversible)

    def _launch(self, most_steps: int) -> Report:
        schedule = self.problem.schedule
        like = self.leaves[0]
        arrays: dict[str, Any] = {
            "y0": [dense(leaf, like) for leaf in self.leaves],
            "ys": [like.new_empty((len(schedule.times), *leaf.shape)) for leaf in self.leaves],
            "deltas": [copied(leaf, like) for leaf in schedule.jump_deltas],
            "tensors": [*(dense(x, like) for x in self.prepared.tensors), *blank_notes(self.field, like)],
            "numbers": self._numbers,
        }
        if self.field.one_clock and self._reads_ends:
            arrays["ends"] = [like.new_empty((3, *leaf.shape)) for leaf in self.leaves]
        numbers = {"time_rounding": 2 * EPSILON[schedule.t.dtype]}
        numbers["nudges_stops"] = self.options.perturb or not schedule.stops_are_grid
        if self.is_reversible:
            numbers |= self._tape(arrays, self._keep, most_steps)
        self.job = Job(self.field, self.options, schedule.times, _stops(schedule), arrays, numbers)
        self._nfe = self.kernel.forward(self.job.packed, self.job.report)
        return self.job.read_report()

    def _tape(self, arrays: dict[str, Any], keep: Keep, most_steps: int) -> dict[str, float]:
        like = self.leaves[0]
        budget = self._budget(keep)
        arrays["tape"] = like.new_empty(self.kernel.tape_bytes(self.field.rows, budget), dtype=torch.uint8)
        if self.field.one_clock:
            most_steps = (
                most_steps if self.options.is_adaptive else max(most_steps, self._most_attempts() + 2)
            )
            arrays["steps"] = np.empty(most_steps)
        return {"budget": budget, "most_steps": most_steps}

    def _most_attempts(self) -> int:
        schedule = self.problem.schedule
        if self.options.step_size is None:
            return self.options.max_steps
        span = max(map(abs, (schedule.times[-1] - schedule.times[0]).tolist()))
        stops = sum(len(times) for times in (schedule.stops, schedule.jump_times) if times is not None)
        return int(min(self.options.max_steps, span / self.options.step_size + stops + 1))

    def _budget(self, keep: Keep) -> int:
        """How many states to make room for. The tape is allocated before the number of steps is known."""
        most = self._most_attempts() + 2
        budget = min(keep.states or (_USUAL_BUDGET if self.options.is_adaptive else most), most)
        if budget <= _USUAL_BUDGET:
            return budget
        return min(budget, max(_TAPE_BYTES // self.kernel.tape_bytes(self.field.rows, 1), _USUAL_BUDGET))

    def _outcome(self, report: Report) -> Outcome:
        ys = self.job.arrays["ys"]
        first = self.leaves[0]
        if len(report.status) > 1 and not self.problem.schedule.per_sample:
            report = report.as_one_clock()
            ys = [leaf.where(_all_reached(ys).view(-1, *[1] * (leaf.ndim - 1)), torch.nan) for leaf in ys]
        stats = Stats(self._nfe, torch.from_numpy(report.accepted), torch.from_numpy(report.rejected))
        has_rows = report.status[0] and first.ndim and len(first) > 1
        return Outcome(ys, report.status, report.reached, stats, int(report.culprit[0]) if has_rows else None)

    def _checks_last_step(self) -> bool:
        tableau = self.options.method.tableau
        return bool(self._duties and self._duties.check_last_step and tableau and tableau.stages > 1)

    @property
    def ends_on_a_call(self) -> bool:
        """Whether the field's last call is on the last output."""
        tableau = self.options.method.tableau
        return tableau is not None and tableau.fsal

    def last_call(self) -> Point:
        """Where the field was evaluated last."""
        end = self.problem.schedule.times[-1, 0].item()
        if not self.field.one_clock:
            return Point(end, [leaf[-1] for leaf in self.outcome.ys])
        return Point(end - self.report.shortfall.item(), [leaf[0] for leaf in self.job.arrays["ends"]])

    def warn(self) -> None:
        """Of what the eager backend and its observer would have."""
        if self.field.one_clock and self.report.is_stiff[0]:
            warn_of_stiffness()
        if self._duties and self._checks_last_step():
            pairs = zip(self.job.arrays["ends"], self.outcome.ys, strict=True)
            members = [torch.cat([ends[1:], ys[-1:]]).reshape(3, -1) for ends, ys in pairs]
            self._duties.check_last_step(*to_host(torch.cat(members, 1)))


def _stops(schedule: Schedule) -> Stops | None:
    if schedule.stops_are_grid and schedule.stops is not None:
        return Stops.of_grid(schedule.times, schedule.stops)
    return Stops.forward(schedule.times, schedule.stops, schedule.jump_times) if schedule.has_stops else None


def _all_reached(ys: list[Tensor]) -> Tensor:
    return ~ys[0].flatten(1).isnan().any(1)
