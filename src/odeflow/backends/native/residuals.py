"""The native backend's ways back: the steps' reverse (reverse.h), and the backward solve (adjoint.h)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.compiled import compiled_refusal
from odeflow.backends.drift import DriftGuard, check_solved
from odeflow.backends.eager.residuals import Replayable
from odeflow.backends.native.compiler.invariants import Prepared
from odeflow.backends.native.compiler.lower import Lowered
from odeflow.backends.native.compiler.source import Passes
from odeflow.backends.native.runtime.job import Job, dense, packed
from odeflow.backends.native.runtime.kernel import Kernel, kernel_for
from odeflow.backends.protocol import BackwardSolve, Cotangents
from odeflow.field.binding import changed_in_place
from odeflow.field.pure import PureField
from odeflow.field.system import System
from odeflow.problem.errors import BackendError
from odeflow.problem.problem import Inputs
from odeflow.problem.schedule import Stops, time_gradient
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import checksum


@dataclass(eq=False)
class KernelResiduals(Replayable):
    """The job that holds the tape. Its tensors are copies, so later changes to the `inputs` do no harm."""

    pure: PureField
    inputs: Sequence[Any]
    field: Lowered
    prepared: Prepared
    kernel: Kernel
    job: Job

    def as_solved(self) -> System:
        inputs = list(self.inputs)
        for place, copy in self.prepared.inputs.items():
            if not copy.requires_grad:
                inputs[place] = copy
            elif checksum(copy) != checksum(inputs[place]):  # Higher derivatives need the original.
                raise changed_in_place(copy)
        return System(self.pure.posed(self.problem, inputs))

    def reverse(self, cotangents: Cotangents) -> Inputs:
        schedule = self.problem.schedule
        like = self.outcome.ys[0]
        stops = self.job.stops
        arrays = self._pullback(cotangents.ys)
        if schedule.needs_gradient:
            arrays["times"] = like.new_zeros((len(schedule.times), self.field.rows), dtype=torch.float64)
            arrays["stops"] = arrays["times"].new_zeros((len(stops.source) if stops else 1, self.field.rows))
        self.note_work(self._launch(self.kernel, self.job, arrays))
        gradients = self._gradients(arrays)
        if not schedule.needs_gradient:
            return gradients
        of_stops, of_jump_times, of_end = stops.by_group(arrays["stops"]) if stops else [arrays["stops"]] * 3
        arrays["times"][-1:] += of_end
        return gradients._replace(
            t=time_gradient(schedule.t, arrays["times"]),
            stops=time_gradient(schedule.stops, of_stops),
            jump_times=time_gradient(schedule.jump_times, of_jump_times),
        )

    def solve_backward(self, cotangents: Sequence[Tensor], backward: BackwardSolve) -> Inputs:
        """Each row on its own clock. Python does what the kernel lacks, such as the gradient of times."""
        kernel = self._adjoint_kernel(backward)
        if kernel is None:
            return super().solve_backward(cotangents, backward)
        times = self.problem.schedule.times
        guard = DriftGuard(self, backward, None)
        job = self._backward_job(backward, *guard.adjoint_tolerances())
        arrays = self._pullback(cotangents)
        arrays["rebuilt"] = [torch.zeros_like(leaf) for leaf in self.outcome.ys]
        nfe = self._launch(kernel, job, arrays)
        status, *steps = job.report[:3].cpu()
        check_solved(status.numpy())
        # Nothing has been rebuilt yet at the last time.
        moved = torch.from_numpy(times != times[-1]).to(guard.stored.device)
        guard.check(guard.norm.layout.pack(arrays["rebuilt"], (len(times),)), guard.stored, moved[..., None])
        self.note_work(nfe, steps)
        return self._gradients(arrays)

    def _adjoint_kernel(self, backward: BackwardSolve) -> Kernel | None:
        like = self.outcome.ys[0]
        is_plain = not (self.problem.schedule.needs_gradient or backward.interpolated)
        if not is_plain or compiled_refusal(self.problem, backward.options, like):
            return None
        try:
            return kernel_for(self.field, backward.options.method, Passes.ADJOINT, like)
        except BackendError:
            return None

    def _backward_job(self, backward: BackwardSolve, rtol: float, atol: float) -> Job:
        schedule = self.problem.schedule
        stops = Stops.backward(schedule, schedule.times)
        options = backward.options._replace(max_steps=backward.options.max_steps + len(stops.source))
        arrays = {name: self.job.arrays[name] for name in ("ys", "deltas", "tensors")}
        arrays["y0"] = [leaf[-1] for leaf in self.outcome.ys]
        numbers = {"adjoint_rtol": rtol, "adjoint_atol": atol, "time_rounding": 2 * np.finfo(float).eps}
        numbers["sketch_atol"] = math.inf if backward.seminorm else atol
        return Job(self.field, options, schedule.times[[-1, 0]], stops, arrays, numbers)

    def _pullback(self, cotangents: Sequence[Tensor | None]) -> dict[str, Any]:
        """The arrays of a `Pullback`, with zeros for each gradient that is needed."""
        like = self.outcome.ys[0]
        tensors = enumerate(self.job.arrays["tensors"])

        def zeros(leaves: Sequence[Tensor]) -> list[Tensor | None]:
            return [like.new_zeros(leaf.shape) if leaf.requires_grad else None for leaf in leaves]

        return {
            "evaluations": like.new_empty(self.field.rows, dtype=torch.int64),
            "cotangents": [None if x is None else dense(x, like) for x in cotangents],
            "y0": zeros(leaves_of(self.problem.y0)),
            "deltas": zeros(self.problem.schedule.jump_deltas),
            "tensors": [torch.zeros_like(x) if place in self.field.active else None for place, x in tensors],
        }

    def _launch(self, kernel: Kernel, job: Job, arrays: dict[str, Any]) -> int:
        pullback = packed("Pullback", self.field, arrays, {"outputs": len(self.problem.schedule.times)})
        return kernel.reverse(job.packed, pullback, arrays["evaluations"])

    def _gradients(self, arrays: dict[str, Any]) -> Inputs:
        hoisted = self.field.hoisted
        parameters = hoisted.pull_back(self.prepared, arrays["tensors"][: hoisted.size], self.outcome)
        return Inputs(arrays["y0"], arrays["deltas"], parameters=parameters)
