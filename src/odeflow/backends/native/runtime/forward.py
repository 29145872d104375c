"""One problem on a compiled kernel. A warm call runs little Python but this, so it is kept short."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.compiler.integers import inexact
from odeflow.backends.native.compiler.source import Passes
from odeflow.backends.native.runtime.job import EPSILON, Arrays, Job, copied, dense, pullback
from odeflow.backends.native.runtime.kernel import kernel_for
from odeflow.backends.native.stops import Stops, on_host
from odeflow.backends.native.trace import trace
from odeflow.control.controller import Controller
from odeflow.field.binding import changed_in_place
from odeflow.problem.errors import BackendError
from odeflow.problem.problem import EVERY_STATE, Outcome, Problem
from odeflow.problem.solution import Stats
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import checksum

_USUAL_BUDGET = 64
_TAPE_BYTES = 1 << 30
"""A larger budget than usual reserves at most this much."""


def _refusal(problem: Problem, leaves: Sequence[Tensor], asked: bool) -> str | None:
    """Why the problem cannot run on a kernel, whatever its field."""
    dtype, is_cpu = leaves[0].dtype, leaves[0].is_cpu
    if getattr(problem.method, "tableau", None) is None:
        return f"the method {problem.method.name!r} is not an explicit Runge-Kutta method"
    if problem.events or problem.dense or problem.mass is not None:
        return "it has no " + (
            "events" if problem.events else "dense output" if problem.dense else "mass matrix"
        )
    if dtype not in EPSILON or any(leaf.dtype != dtype or not leaf.numel() for leaf in leaves):
        return "the state must be all float32 or all float64, with no empty member"
    if not is_cpu and not (leaves[0].is_cuda and torch.version.cuda):
        return f"the state is on {leaves[0].device}"
    if not is_cpu and not asked:
        return 'its CUDA kernels have never run on a GPU, so only backend="native" tries them'
    if torch.is_autocast_enabled("cpu" if is_cpu else "cuda"):
        return "autocast is on"
    if type(problem.controller) is not Controller:
        return "the step-size controller is not odeflow's own"
    if not isinstance(problem.rtol, float) or not isinstance(problem.atol, float):
        return "the tolerances differ between entries. Give one rtol and one atol"
    return None


class NativeRun:
    """A `Run` on a compiled kernel.

    Args:
        differentiable: Whether a gradient may be asked for.
        asked: Whether the user named this backend. Only then does it take a state on CUDA.

    Raises:
        BackendError: With the reason, if the problem cannot be compiled.
    """

    def __init__(self, problem: Problem, differentiable: bool, asked: bool = False) -> None:
        self.problem = problem
        self._leaves = leaves = leaves_of(problem.y0)
        if reason := _refusal(problem, leaves, asked):
            raise BackendError(reason)
        self.field, self._inputs = trace(problem, leaves)
        self.reached: Sequence[Tensor] = self.field.prelude.reached(self._inputs) if differentiable else ()
        self._reversible = differentiable and (
            bool(self.reached) or any(x is not None and x.requires_grad for x in problem.inputs())
        )
        passes = Passes.REVERSIBLE if self._reversible else Passes.FORWARD
        self._kernel = kernel_for(self.field, problem.method.tableau, passes, leaves[0])  # type: ignore[attr-defined]

    def forward(self, states: int | None) -> Outcome:
        """See `Run`."""
        problem, field, like = self.problem, self.field, self._leaves[0]
        budget = self._budget(states) if self._reversible and states else 0
        self._prepared = field.prelude.run(self._inputs, budget > 0)
        tensors, tape, stops = [dense(tensor, like) for tensor in self._prepared.tensors], None, None
        if budget:
            tape = like.new_empty(self._kernel.tape_bytes(field.rows, budget), dtype=torch.uint8)
        if field.has_integers:
            tensors.append(like.new_zeros(()))
        if problem.stops is not None or problem.jump_times is not None:
            stops = Stops(problem.times, [on_host(problem.stops), on_host(problem.jump_times)], 1)
        y0 = [dense(leaf, like) for leaf in self._leaves]
        ys = [like.new_empty((len(problem.times), *leaf.shape)) for leaf in y0]
        deltas = [copied(leaf, like) for leaf in problem.jump_deltas]
        report = like.new_empty((5, field.rows), dtype=torch.int64)
        self.job = Job(problem, field, stops, Arrays(report, tape, y0, ys, deltas, tensors), budget)
        nfe = self._kernel.forward(self.job.packed, report)
        if field.has_integers and tensors[-1]:
            raise inexact(like.dtype)
        host = (report if report.is_cpu else report.cpu()).numpy()
        self._stats = Stats(nfe, torch.from_numpy(host[1]), torch.from_numpy(host[2]))
        self._report = host
        return Outcome(ys, host[0], host[4].view(np.float64), self._stats)

    def _budget(self, states: int) -> int:
        """How many states to make room for. The tape is allocated before the number of steps is known."""
        problem, attempts = self.problem, self.problem.max_steps
        if problem.step_size is not None:
            span = float(np.abs(problem.times[-1] - problem.times[0]).max())
            stops = sum(len(times) for times in (problem.stops, problem.jump_times) if times is not None)
            attempts = int(min(attempts, span / problem.step_size + stops + 1))
        elif states == EVERY_STATE:
            states = _USUAL_BUDGET
        budget = min(states, attempts + 2)
        if budget <= _USUAL_BUDGET:
            return budget
        return min(budget, max(_TAPE_BYTES // self._kernel.tape_bytes(self.field.rows, 1), _USUAL_BUDGET))

    def check_unchanged(self) -> None:
        """See `Run`. The kernel's own reverse pass needs no check, since it reads copies."""
        for place, copy in self._prepared.inputs.items():
            if copy.requires_grad and checksum(copy) != checksum(self._inputs[place]):
                raise changed_in_place(copy)

    def reverse(self, cotangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """See `Run`."""
        problem, stats, like, stops = self.problem, self._stats, self._leaves[0], self.job.stops
        cotangents = [None if x is None else dense(x, like) for x in cotangents]
        y0, deltas = (
            [like.new_zeros(leaf.shape) if leaf.requires_grad else None for leaf in leaves]
            for leaves in (self._leaves, problem.jump_deltas)
        )
        times: list[Tensor | None] = [None, None]
        if any(x is not None and x.requires_grad for x in (problem.t, problem.stops, problem.jump_times)):
            counts = len(problem.times), len(stops.source) if stops else 1
            times = [like.new_zeros((count, self.field.rows), dtype=torch.float64) for count in counts]
        evaluations, tensors = like.new_empty(self.field.rows, dtype=torch.int64), self.zero_gradients()
        members = [evaluations, *times, *cotangents, *y0, *(deltas or [None] * len(y0))]
        stats.backward_nfe = self._kernel.reverse(self.job.packed, pullback(members, tensors), evaluations)
        stats.backward_accepted, stats.backward_rejected = stats.accepted, torch.zeros_like(stats.rejected)
        return [*y0, *self._time_gradients(*times), None, *deltas, *self.pull_back(tensors)]

    def zero_gradients(self) -> list[Tensor | None]:
        """Zeros for each of the kernel's tensors that needs a gradient."""
        active, tensors = self.field.active, self.job.arrays.tensors
        return [torch.zeros_like(tensor) if place in active else None for place, tensor in enumerate(tensors)]

    def pull_back(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """From the gradients of the kernel's tensors, those of `reached`."""
        status, accepted = self._report[:2]
        prelude = self.field.prelude
        return prelude.pull_back(self._prepared, gradients[: prelude.size], (status > 0) & (accepted == 0))

    def _time_gradients(
        self, of_outputs: Tensor | None, by_segment: Tensor | None
    ) -> Sequence[Tensor | None]:
        """Those of t, the stops and the jump times, from the kernel's, which have a column per row."""
        if of_outputs is None or by_segment is None:
            return None, None, None
        *of_stops, of_end = self.job.stops.gradients(by_segment) if self.job.stops else [by_segment] * 3
        of_outputs[-1:] += of_end
        given = self.problem.t, self.problem.stops, self.problem.jump_times
        return [
            gradient.sum_to_size(len(times), times[0].numel()).view(times.shape).to(times)
            if times is not None and times.requires_grad
            else None
            for times, gradient in zip(given, [of_outputs, *of_stops], strict=True)
        ]
