"""One forward solve in a kernel. Every warm call runs this, so it is kept short."""

from contextlib import nullcontext
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.breaks import with_breaks
from odeflow.backends.knots import with_knots
from odeflow.backends.native import knots
from odeflow.backends.native.compiler.cost import is_worth_a_kernel
from odeflow.backends.native.compiler.source import Interruption, Passes
from odeflow.backends.native.form import lowered_for
from odeflow.backends.native.gpu import check_worthwhile
from odeflow.backends.native.mass import by_row
from odeflow.backends.native.notes import blank_notes, missed_point
from odeflow.backends.native.path import KernelPath, path_arrays
from odeflow.backends.native.runtime.job import Job, Report, copied, dense
from odeflow.backends.native.runtime.kernel import building_adjoint, kernel_for
from odeflow.backends.native.storage import most_attempts, reserve
from odeflow.backends.protocol import Keep
from odeflow.field.tracing.calls import Point
from odeflow.field.tracing.refusal import Refusal
from odeflow.field.tracing.trace import Trace
from odeflow.integrate.guards import warn_of_stiffness
from odeflow.integrate.options import Options
from odeflow.methods.wiener.cells import Cells
from odeflow.problem.errors import BackendError
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import Schedule, Stops
from odeflow.problem.solution import Outcome, Stats
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import to_host

_USUAL_STEPS = 1 << 13
_USUAL_DENSE_STEPS = 1 << 8
_USUAL_STEPS_PER_KNOT = 4
"""The reverse pass on one clock needs each step's end, and a dense output its polynomial. A solve with too
little room for them runs again."""

_NEEDS_PYTHON = (
    "a consistent start takes more than plain Newton steps, or an event's condition varies too fast to follow"
)


class Run:
    """Solves as it is made. Where the field takes a branch that the kernel lacks, it solves again with it."""

    def __init__(
        self, trace: Trace, problem: Problem, options: Options, keep: Keep, is_optional: bool
    ) -> None:
        self.options = options
        self.leaves = leaves_of(problem.y0)
        self._unread = trace.caller.leaves[len(self.leaves) :]
        self._duties = getattr(options.observer, "duties", None)
        self._keep = keep
        self._reads_ends = trace.counters.needs_a_call or self._checks_last_step()
        while True:
            posed = with_breaks(problem, options, trace.pure, trace.inputs) or (problem, options)
            splines = trace.pure.splines(trace.inputs) if trace.pure.readings else []
            self.problem, self.options = with_knots(*posed, splines)
            self._prepare(trace, keep, is_optional)
            self._knots = knots.tensors(
                trace.pure, self.field, splines, self.problem.schedule, self.leaves[0]
            )
            missed = self._solve()
            if not missed:
                break
            trace.add_path(self._as_traced(missed) if missed.leaves else missed)

    def _as_traced(self, point: Point) -> Point:
        """With the leaves that only give a joined function's results their shapes."""
        return Point(point.time, [*point.leaves, *self._unread])

    def again(self, options: Options) -> "Run | None":
        """Another solve of the same tensors. None if it meets a branch that the kernel lacks."""
        run = copy(self)
        run.options = options
        run._duties = None
        return None if run._solve() else run

    def _solve(self) -> Point | None:
        """Sets the outcome; or says where the field takes a branch that the kernel lacks."""
        most_steps = _USUAL_DENSE_STEPS if self.problem.schedule.dense else _USUAL_STEPS
        signals = self.problem.schedule.signals
        most_steps += _USUAL_STEPS_PER_KNOT * signals.count if signals else 0
        while True:
            self.report = self._launch(most_steps)
            missed = missed_point(self.field, self.job.arrays["tensors"], self.leaves)
            if missed:
                return missed
            lowest = self.report.status.item(self.report.status.argmin())
            if lowest == Interruption.NEEDS_PYTHON:
                raise BackendError(_NEEDS_PYTHON)
            if lowest != Interruption.OUT_OF_ROOM:
                self.outcome = self._outcome(self.report)
                return None
            most_steps *= 16

    def _prepare(self, trace: Trace, keep: Keep, is_optional: bool) -> None:
        like = self.leaves[0]
        self.field = field = lowered_for(trace.pure, self.problem, self.options, like)
        if field.form.has_mass and field.switches:
            raise Refusal("has switches beside a singular mass", "Leave it to the eager backend")
        if is_optional and not like.is_cpu:
            check_worthwhile(trace.pure.graph, field, self.problem, self.options)
        elif is_optional and not is_worth_a_kernel(trace.pure.graph, field):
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
        for place, tensor in self._knots.items():
            arrays["tensors"][place] = tensor
        if self.field.one_clock and self._reads_ends:
            arrays["ends"] = [like.new_empty((3, *leaf.shape)) for leaf in self.leaves]
        numbers = {"time_rounding": schedule.rounding}
        numbers["nudges_stops"] = self.options.perturb or not schedule.stops_are_grid
        numbers |= self._room_for_steps(arrays, most_steps)
        if self.problem.terms.mass is not None:
            arrays["mass"] = dense(by_row(self.problem.terms.mass.detach(), self.field), like)
        if self.problem.terms.noise and self.options.step_size:
            cells = np.stack(Cells.of(schedule, self.options.step_size)[:4])
            arrays["cells"] = torch.from_numpy(cells).to(like.device)
            numbers["seed"] = self.problem.terms.noise.seed
        if self.is_reversible:
            memory, sizes = reserve(self.kernel, self.field.rows, schedule, self.options, self._keep, like)
            arrays |= memory
            numbers |= sizes
        stops = _stops(knots.by_row(schedule, self.field))
        self.job = Job(self.field, self.options, schedule.times, stops, arrays, numbers)
        self._nfe = self.kernel.forward(self.job.packed, self.job.report)
        return self.job.read_report()

    def _room_for_steps(self, arrays: dict[str, Any], most_steps: int) -> dict[str, float]:
        schedule = self.problem.schedule
        like = self.leaves[0]
        if not (self.options.is_adaptive or schedule.events):
            most_steps = max(most_steps, most_attempts(schedule, self.options))
        if schedule.dense:
            arrays |= path_arrays(self.field, self.options.method, most_steps, like)
        elif self.is_reversible and self.field.one_clock:
            arrays["steps"] = np.empty(most_steps)
        return {"most_steps": most_steps}

    def _outcome(self, report: Report) -> Outcome:
        ys = self.job.arrays["ys"]
        first = self.leaves[0]
        if len(report.status) > 1 and not self.problem.schedule.per_sample:
            report = report.as_one_clock()
            ys = _as_far_as_all(ys) if report.status[0] else ys
        stats = Stats(self._nfe, torch.from_numpy(report.accepted), torch.from_numpy(report.rejected))
        has_rows = report.status[0] and first.ndim and len(first) > 1
        culprit = int(report.culprit[0]) if has_rows and not self.field.form.events else None
        outcome = Outcome(ys, report.status, report.reached, stats, culprit)
        if self.field.form.events:
            outcome = outcome._replace(event_t=_event_times(self.problem.schedule, report))
        if self.problem.schedule.dense:
            path = KernelPath.of(self.problem.schedule, self.field, self.job.arrays, ys)
            outcome = outcome._replace(path=path)
        return outcome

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
            return self._as_traced(Point(end, [leaf[-1] for leaf in self.outcome.ys]))
        leaves = [leaf[0] for leaf in self.job.arrays["ends"]]
        return self._as_traced(Point(end - self.report.shortfall.item(), leaves))

    def warn(self) -> None:
        """Of what the eager backend and its observer would have."""
        if self.field.one_clock and self.report.is_stiff[0]:
            warn_of_stiffness()
        if self._duties and self._checks_last_step():
            pairs = zip(self.job.arrays["ends"], self.outcome.ys, strict=True)
            members = [torch.cat([ends[1:], ys[-1:]]).reshape(3, -1) for ends, ys in pairs]
            self._duties.check_last_step(*to_host(torch.cat(members, 1)))


def _event_times(schedule: Schedule, report: Report) -> Tensor:
    return torch.from_numpy(np.where(report.halted, report.reached, np.nan)).to(schedule.time_dtype)


def _stops(schedule: Schedule) -> Stops | None:
    if schedule.stops_are_grid and schedule.stops is not None:
        return Stops.of_grid(schedule.times, schedule.stops)
    return Stops.forward(schedule.times, schedule.stops, schedule.jump_times) if schedule.has_stops else None


def _as_far_as_all(ys: list[Tensor]) -> list[Tensor]:
    """With NaN in every row from where one has failed."""
    is_reached = ~ys[0].flatten(1).isnan().any(1)
    return [leaf.where(is_reached.view(-1, *[1] * (leaf.ndim - 1)), torch.nan) for leaf in ys]
