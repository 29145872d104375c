"""The native backend's ways back: the steps' reverse, and the backward solve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from odeflow.backends.eager.residuals import Replayable
from odeflow.backends.native import adjoint
from odeflow.backends.native.joining import separated
from odeflow.backends.native.knots import from_rows
from odeflow.backends.native.mass import mass_gradient
from odeflow.backends.native.notes import with_gradients
from odeflow.backends.native.run import Run
from odeflow.backends.native.runtime.job import dense, packed
from odeflow.backends.protocol import BackwardSolve, Cotangents, Irreversible, Keep, Reversal, estimates
from odeflow.control import sampling
from odeflow.field.recognition import changed_in_place
from odeflow.field.system import System
from odeflow.field.tracing.calls import Point
from odeflow.field.tracing.pure import PureField, unknown_branch
from odeflow.field.tracing.trace import Trace
from odeflow.integrate.options import Options
from odeflow.problem.errors import SLIDING, GradientError
from odeflow.problem.problem import Inputs
from odeflow.problem.schedule import time_gradient
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import checksum


@dataclass(eq=False)
class KernelResiduals(Replayable):
    """The run that holds the tape. Its tensors are copies, so later changes to its inputs do no harm.

    Attributes:
        count: Adds evaluations to the field's own counters.
        call_again: Calls the field on the last outputs, so that what it keeps of them has their gradient.
    """

    run: Run
    pure: PureField
    count: Callable[[int], None] | None
    call_again: Callable[[Sequence[Tensor]], None] | None

    @classmethod
    def of(cls, run: Run, trace: Trace, keep: Keep) -> "KernelResiduals":
        caller = trace.caller
        counters = trace.counters

        def call_again(ys: Sequence[Tensor]) -> None:
            point = Point(run.problem.schedule.times[-1, 0].item(), [leaf[-1] for leaf in ys])
            counters.uncounted(lambda: caller.call(point))

        # Plain autograd would call the field no more.
        count = None if keep.everything else counters.add
        again = call_again if trace.first.keeps_a_graph and run.ends_on_a_call else None
        options = run.options._replace(observer=None)
        residuals = cls(run.problem, options, run.outcome, run.parameters, run, trace.pure, count, again)
        residuals.strategy = "backprop" if keep.everything else "checkpoint"
        return residuals

    def attached(self, outcome_ys: Sequence[Tensor]) -> None:
        call_again = self.call_again
        self.call_again = None
        if call_again:
            call_again(outcome_ys)

    @property
    def has_kinks(self) -> bool:
        return self.pure.has_kinks

    def count_calls(self, nfe: int) -> None:
        if self.count:
            self.count(nfe)

    def as_solved(self) -> System:
        inputs = list(self.run.inputs)
        for place, copy in self.run.prepared.inputs.items():
            if not copy.requires_grad:
                inputs[place] = copy
            elif checksum(copy) != checksum(inputs[place]):  # Higher derivatives need the original.
                raise changed_in_place(copy)
        system = System(separated(self.pure, self.problem, inputs))
        with torch.no_grad():
            system(*system.initial())  # Its first call shows a system the field's switches and roots.
        return system

    def reverse(self, cotangents: Cotangents, finer: Options | None = None) -> Reversal:
        run = self.run.again(finer) if finer else self.run
        if run is None:
            raise unknown_branch()
        arrays = self._pullback(cotangents.ys) | self._notes(run)
        if cotangents.event_t is not None:
            arrays["event_times"] = cotangents.event_t.double().contiguous()
        errors = self._pullback((), is_error=True) if run.options.checks_gradient else {}
        power = {"power": sampling.power(self.has_kinks)}
        pullbacks = packed("Pullback", run.field, arrays, {}) + packed("Pullback", run.field, errors, power)
        nfe = run.kernel.reverse(run.job.packed, pullbacks, arrays["evaluations"])
        if arrays.get("slides"):
            raise GradientError(SLIDING)
        tensors = run.job.arrays["tensors"]
        gradients = self._with_times(self._gradients(arrays, tensors), arrays)
        values = self.problem.inputs(self.parameters)
        found = estimates(values, gradients, self._gradients(errors, tensors)) if errors else []
        return Reversal(gradients, found, run.outcome, nfe + (run.outcome.stats.nfe if finer else 0))

    def _notes(self, run: Run) -> dict[str, Tensor]:
        """The members of a `Pullback` that only the reverse of the steps fills in."""
        like = run.leaves[0]
        schedule = self.problem.schedule
        notes = {"slides": like.new_zeros((), dtype=torch.int64)} if run.field.switches else {}
        if schedule.needs_gradient:
            stops = len(run.job.stops.source) if run.job.stops else 1
            notes["times"] = like.new_zeros((len(schedule.times), run.field.rows), dtype=torch.float64)
            notes["stops"] = notes["times"].new_zeros((stops, run.field.rows))
        return notes

    def _with_times(self, gradients: Inputs, arrays: dict[str, Any]) -> Inputs:
        schedule = self.problem.schedule
        stops = self.run.job.stops
        if not schedule.needs_gradient:
            return gradients
        of_stops, of_jump_times, of_end = stops.by_group(arrays["stops"]) if stops else [arrays["stops"]] * 3
        arrays["times"][-1:] += of_end
        of_stops = from_rows(of_stops, schedule, self.run.field)
        return gradients._replace(
            t=time_gradient(schedule.t, arrays["times"]),
            stops=time_gradient(schedule.stops, of_stops),
            jump_times=time_gradient(schedule.jump_times, of_jump_times),
        )

    def solve_backward(self, cotangents: Sequence[Tensor], backward: BackwardSolve) -> Inputs:
        """Python does what the kernel lacks."""
        if self.run.field.switches and self.options.is_adaptive:  # It lacks the gradient's jump there.
            raise Irreversible
        if self.problem.schedule.signals and self.problem.schedule.needs_gradient:
            raise Irreversible  # Only Python's backward solve differentiates stops, and it is slow on knots.
        if self.problem.schedule.stops_are_grid:  # The backward solve has a grid of its own.
            problem = self.problem.with_schedule(stops=None, stops_are_grid=False)
            return replace(self, problem=problem).solve_backward(cotangents, backward)
        kernel = adjoint.adjoint_kernel(self.run, self.problem, backward)
        if kernel is None:
            return super().solve_backward(cotangents, backward)
        arrays = self._pullback(cotangents)
        job = adjoint.solve_backward(self, self.run, kernel, arrays, backward)
        gradients = self._gradients(arrays, job.arrays["tensors"])
        if not self.problem.schedule.needs_gradient:
            return gradients
        of_times = adjoint.of_times(self.as_solved(), self.outcome.ys, cotangents, arrays["y0"])
        return gradients._replace(t=time_gradient(self.problem.schedule.t, of_times))

    def _pullback(self, cotangents: Sequence[Tensor | None], is_error: bool = False) -> dict[str, Any]:
        """The arrays of a `Pullback`, with zeros for each gradient that is needed."""
        like = self.outcome.ys[0]
        field = self.run.field
        schedule = self.problem.schedule
        tensors = enumerate(self.run.job.arrays["tensors"])

        def zeros(leaves: Sequence[Tensor], always: bool) -> list[Tensor | None]:
            return [like.new_zeros(leaf.shape) if leaf.requires_grad or always else None for leaf in leaves]

        mass = self.problem.terms.mass
        of_mass = {"mass": self.run.job.arrays["mass"] * 0} if mass is not None and mass.requires_grad else {}
        return of_mass | {
            "evaluations": like.new_empty(field.rows, dtype=torch.int64),
            "cotangents": [None if x is None else dense(x, like) for x in cotangents],
            "y0": zeros(leaves_of(self.problem.y0), schedule.needs_gradient and not is_error),
            "deltas": zeros(schedule.jump_deltas, False),
            "tensors": [torch.zeros_like(x) if place in field.active else None for place, x in tensors],
        }

    def _gradients(self, arrays: dict[str, Any], tensors: list[Tensor]) -> Inputs:
        field = self.run.field
        wanted = with_gradients(field, tensors)
        of_tensors = [x if place in wanted else None for place, x in enumerate(arrays["tensors"])]
        pulled = field.hoisted.pull_back(self.run.prepared, of_tensors[: field.hoisted.size], self.outcome)
        if self.parameters is not self.run.parameters:  # Some have been left out since.
            found = dict(zip(self.run.parameters, pulled, strict=True))
            pulled = [found.get(parameter) for parameter in self.parameters]
        mass = self.problem.terms.mass
        of_mass = (
            mass_gradient(mass, field, arrays["mass"]) if mass is not None and "mass" in arrays else None
        )
        return Inputs(arrays["y0"], arrays["deltas"], mass=of_mass, parameters=pulled)
