"""One problem on a compiled kernel. This is all the Python that a warm call runs, so it is kept short."""

import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.build import compiler_name
from odeflow.backends.native.kernel import Kernel, cpu_kernel
from odeflow.backends.native.lower import Lowered
from odeflow.backends.native.source import kernel_source
from odeflow.backends.native.stops import Stops
from odeflow.backends.native.trace import trace
from odeflow.control.controller import Controller
from odeflow.core.errors import BackendError
from odeflow.core.problem import Outcome, Problem
from odeflow.core.solution import Stats
from odeflow.core.tree import leaves_of
from odeflow.methods.tableau import Tableau

_USUAL_BUDGET = 64
_TAPE_BYTES = 1 << 30
"""A larger budget than usual reserves at most this much. Memory is only touched as steps fill it."""

_EPSILON = {dtype: torch.finfo(dtype).eps for dtype in (torch.float32, torch.float64)}


def _refusal(problem: Problem, leaves: Sequence[Tensor]) -> str | None:
    """Why the problem cannot run on a kernel, whatever its field."""
    dtype, device = leaves[0].dtype, leaves[0].device
    if getattr(problem.method, "tableau", None) is None:
        return f"the method {problem.method.name!r} is not an explicit Runge-Kutta method"
    if problem.events or problem.dense or problem.mass is not None:
        return "it has no " + (
            "events" if problem.events else "dense output" if problem.dense else "mass matrix"
        )
    if dtype not in _EPSILON or any(leaf.dtype != dtype or not leaf.numel() for leaf in leaves):
        return "the state must be all float32 or all float64, with no empty member"
    if device.type != "cpu":
        return f"the state is on {device}"
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if type(problem.controller) is not Controller:
        return "the step-size controller is not odeflow's own"
    if not isinstance(problem.rtol, float) or not isinstance(problem.atol, float):
        return "the tolerances differ between entries. Give one rtol and one atol"
    return None


def _kernel(field: Lowered, tableau: Tableau, reversible: bool) -> Kernel:
    key = tableau, reversible, compiler_name()
    if key not in field.kernels:
        try:
            field.kernels[key] = cpu_kernel(
                kernel_source(field, tableau, reversible), field.rows == 1, key[2]
            )
        except BackendError as error:
            field.kernels[key] = str(error)
    kernel: Kernel | str = field.kernels[key]
    if isinstance(kernel, str):
        raise BackendError(kernel)
    return kernel


def _addresses(tensors: Sequence[Tensor | None], length: int = 1) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors] or [0] * length


class NativeRun:
    """A `Run` on a compiled kernel.

    Args:
        differentiable: Whether a gradient may be asked for.

    Raises:
        BackendError: With the reason, if the problem cannot be compiled.
    """

    def __init__(self, problem: Problem, differentiable: bool) -> None:
        self.problem = problem
        self._leaves = leaves = leaves_of(problem.y0)
        if reason := _refusal(problem, leaves):
            raise BackendError(reason)
        self._field, self._inputs = trace(problem, leaves)
        self.reached: Sequence[Tensor] = self._field.prelude.reached(self._inputs) if differentiable else ()
        self._reversible = differentiable and (
            bool(self.reached) or any(x is not None and x.requires_grad for x in problem.inputs())
        )
        self._kernel = _kernel(self._field, problem.method.tableau, self._reversible)  # type: ignore[attr-defined]

    def forward(self, states: int | None) -> Outcome:
        """See `Run`."""
        problem, field, rows = self.problem, self._field, self._field.rows
        keep = self._reversible and bool(states)
        self._tensors, self._stand_ins = field.prelude.run(self._inputs, keep)
        ys = [leaf.new_empty((len(problem.times), *leaf.shape)) for leaf in self._leaves]
        report = torch.empty((5, rows), dtype=torch.int64)
        self._job = self._pack_job(ys, report, max(states or 0, 2) if keep else 0)
        _, accepted, rejected, evaluations, _ = report.unbind()
        self._stats = Stats(self._kernel.forward(self._job, evaluations), accepted, rejected)
        host = report.numpy()
        return Outcome(ys, host[0], host[4].view(np.float64), self._stats)

    def _pack_job(self, ys: Sequence[Tensor], report: Tensor, budget: int) -> bytes:
        """The `Job` of state.h. What it points to stays alive, and as it is now, in `self._held`."""
        problem, field, control = self.problem, self._field, self.problem.controller
        tape = None
        if budget > _USUAL_BUDGET:
            fits = _TAPE_BYTES // self._kernel.tape_bytes(field.rows, 1)
            budget = min(budget, problem.max_steps + 2, max(fits, _USUAL_BUDGET))
        if budget:
            tape = torch.empty(self._kernel.tape_bytes(field.rows, budget), dtype=torch.uint8)
        self._stops = stops = None if problem.stops is None and problem.jump_times is None else Stops(problem)
        arrays = [problem.times.copy(), *([stops.positions, stops.jumps, stops.last] if stops else [])]
        schedule = [torch.from_numpy(array) for array in arrays]
        y0 = [_dense(leaf, field.dtype) for leaf in self._leaves]
        deltas = [
            leaf.to(field.dtype, copy=True, memory_format=torch.contiguous_format)
            for leaf in problem.jump_deltas
        ]
        tensors = [_dense(tensor, field.dtype) for tensor in self._tensors]
        if budget:
            tensors = [
                tensor.detach() for tensor in tensors
            ]  # These keep their memory if `.data` is replaced.
        self._held = schedule, y0, deltas, tensors, tape
        integers = (
            *(
                field.rows,
                *problem.times.shape,
                stops.columns if stops else 1,
                min(problem.max_steps, 2**31 - 2),
                budget,
            ),
        )
        reals = (
            *(problem.rtol, problem.atol, problem.step_size or 0, 2 * _EPSILON.get(problem.t.dtype, 0)),
            *(control.proportional, control.integral, control.safety, control.min_factor, control.max_factor),
            *(control.first_step or 0, control.min_step, control.max_step),
        )
        addresses = (
            *_addresses([*schedule, None, None, None][:4]),
            *(report.data_ptr(), report.data_ptr() + 32 * field.rows),
            *_addresses([tape, *y0, *ys]),
            *_addresses(deltas, len(ys)),
            *_addresses(tensors),
        )
        numbers = field.program.numbers or [0.0]
        return struct.pack(f"6q12d{len(addresses)}Q{len(numbers)}d", *integers, *reals, *addresses, *numbers)

    def reverse(self, cotangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """See `Run`."""
        problem, field, rows = self.problem, self._field, self._field.rows
        cotangents = [None if x is None else _dense(x, field.dtype) for x in cotangents[: len(self._leaves)]]
        y0 = [_gradient(leaf, leaf.requires_grad, field) for leaf in self._leaves]
        deltas = [_gradient(leaf, leaf.requires_grad, field) for leaf in problem.jump_deltas]
        tensors = [_gradient(x, place in field.active, field) for place, x in enumerate(self._tensors)]
        given = [problem.t, problem.stops, problem.jump_times]
        of_outputs = of_stops = None
        if any(times is not None and times.requires_grad for times in given):
            of_outputs = torch.zeros((len(problem.times), rows), dtype=torch.float64)
            of_stops = of_outputs.new_zeros((len(self._stops.source) if self._stops else 1, rows))
        evaluations = torch.empty(rows, dtype=torch.int64)
        addresses = (
            *_addresses([evaluations, of_outputs, of_stops, *cotangents, *y0]),
            *_addresses(deltas, len(y0)),
            *_addresses(tensors),
        )
        stats = self._stats
        stats.backward_nfe = self._kernel.reverse(
            self._job, struct.pack(f"{len(addresses)}Q", *addresses), evaluations
        )
        stats.backward_accepted, stats.backward_rejected = stats.accepted, torch.zeros_like(stats.rejected)
        times = (
            [None] * 3
            if of_outputs is None or of_stops is None
            else self._time_gradients(of_outputs, of_stops)
        )
        return [*y0, *times, None, *deltas, *field.prelude.pull_back(self._tensors, tensors, self._stand_ins)]

    def _time_gradients(self, of_outputs: Tensor, by_segment: Tensor) -> Sequence[Tensor | None]:
        """Those of t, the stops and the jump times, from the kernel's, which have a column per row."""
        problem = self.problem
        *of_stops, of_end = self._stops.gradients(by_segment) if self._stops else [by_segment] * 3
        of_outputs[-1:] += of_end
        return [
            gradient.sum_to_size(len(times), times[0].numel()).view(times.shape).to(times)
            if times is not None and times.requires_grad
            else None
            for times, gradient in zip(
                [problem.t, problem.stops, problem.jump_times], [of_outputs, *of_stops], strict=True
            )
        ]


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of `tensor` as a kernel reads them."""
    if tensor.dtype == dtype and tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr():
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor.detach())


def _gradient(tensor: Tensor, needed: bool, field: Lowered) -> Tensor | None:
    return torch.zeros(tensor.shape, dtype=field.dtype, device=tensor.device) if needed else None
