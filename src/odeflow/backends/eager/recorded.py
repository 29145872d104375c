"""A solve under plain autograd, whose gradient is checked before it is passed on.

The graph stays whole, so whatever the field keeps, or carries from call to call, is differentiated as ever.
But the solve reads views of its inputs, where a pass from the outputs can stop and be judged.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import compress, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeflow.backends.eager.estimate import Sample, at_size_of, by_slot, seed, share_of
from odeflow.backends.eager.residuals import EagerResiduals, paired
from odeflow.backends.protocol import Cotangents, Reversal, estimates
from odeflow.field.binding import Binding
from odeflow.field.partials import Pairs, summed, vjp
from odeflow.field.recognition import field_changed
from odeflow.field.system import System
from odeflow.field.views import Views, blocking, view_of
from odeflow.field.watch import upstream
from odeflow.integrate.loop import integrate, stepper_for
from odeflow.integrate.options import Options
from odeflow.integrate.state import Move, Record
from odeflow.linalg.newton import EXACT_ORDERS
from odeflow.problem.errors import GradientError
from odeflow.problem.problem import Inputs, Problem
from odeflow.problem.tree import rebuild
from odeflow.torch_private.switches import WITHOUT_REENTRY
from odeflow.torch_private.transforms import is_reentrant

_REENTRANT = (
    "The field has a CheckpointFunction of its own, through which the gradient's error cannot be estimated. "
    "Use torch.utils.checkpoint. Controller(check_gradient=False) gives the gradient of the steps as they "
    'are; in the drop-in, that is options={"check_gradient": False}.'
)


class _Step(NamedTuple):
    move: Move
    record: Record
    deviation: Callable[[], Tensor]

    @property
    def start(self) -> Tensor:
        return self.record.state.carry.point.y

    @property
    def end(self) -> Tensor:
        return self.move.state.carry.point.y


class Recording:
    """One solve with its graph, from which so many orders of derivative may be taken."""

    def __init__(
        self,
        problem: Problem,
        options: Options,
        derivatives: int,
        binding: Binding | None = None,
        earlier: Iterable[Tensor] = (),
    ) -> None:
        self.options = options
        self.derivatives = derivatives
        self.views = Views(earlier)
        self._own = problem.inputs(()).map(view_of)
        self.system = System(problem.with_inputs(self._own), binding)
        self._steps: list[_Step] = []
        with self.system.binding.visiting(self.views), WITHOUT_REENTRY:
            self.outcome, end = integrate(stepper_for(self.system, options, derivatives, True), self._keep)
        self._last = end.clocks.segment.item(0)
        viewed = [*self._own.flat(), *self.views.of.values()]
        self._borders = {x.grad_fn for x in viewed if x is not None and x.grad_fn}
        ends = [x for x in (*self.outcome.ys, self.outcome.event_t) if x is not None]
        nodes = list(upstream(ends, self._borders))
        self._leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        self._is_reentrant = any(map(is_reentrant, nodes))

    def _keep(self, move: Move) -> None:
        if self.options.checks_gradient and move.deviation and move.record:
            self._steps.append(_Step(move._replace(path=None), move.record, move.deviation))

    @property
    def _first_y(self) -> Tensor:
        return self._steps[0].start if self._steps else self.outcome.ys[0].detach()

    @property
    def parameters(self) -> list[Tensor]:
        return list(dict.fromkeys([*self.views.of, *self._leaves]))

    def pull(
        self, pairs: Pairs, parameters: Sequence[Tensor], local: Sequence[Any] = (), connected: bool = False
    ) -> tuple[Inputs, list[Tensor | None]]:
        """The gradients of the inputs, and those of the `local` tensors."""
        own = self._own.flat()
        # A leaf may also lie behind a view, and gets that share of its gradient later.
        with blocking(self._borders if self._leaves else ()):
            found = iter(vjp(pairs, [*own, *self.views.of.values(), *self._leaves, *local], connected))
        of_own = [next(found) for _ in own]
        totals: dict[Tensor, Tensor | None] = {}
        for tensor in (*self.views.of, *self._leaves):
            totals[tensor] = summed(totals.get(tensor), next(found))
        gradients = rebuild(self._own, of_own)._replace(parameters=[totals.get(x) for x in parameters])
        return gradients, list(found)

    def reverse(self, cotangents: Cotangents, parameters: Sequence[Tensor], may_sample: bool) -> Reversal:
        """The gradients, and the estimates of their errors."""
        if self._is_reentrant:
            raise GradientError(_REENTRANT)
        steps = self._steps
        sample = Sample.of(self.system, self.options, self.outcome, self._last) if may_sample else None
        weights = [sample.weight(step.record) if sample else 1.0 for step in steps]
        checked = [(step, weight) for step, weight in zip(steps, weights, strict=True) if weight]
        states = [self._first_y, *(y for step, _ in checked for y in (step.start, step.end))]
        gradients, found = self.pull(paired(self.outcome, cotangents), parameters, states)
        of_state = dict(zip(states, found, strict=True))
        of_slots = by_slot(self.system, cotangents, self.outcome.ys)
        sources = []
        for step, weight in checked:
            of_ends = of_state[step.start], of_state[step.end]
            cotangent = seed(self.system, step.move, *of_ends, of_slots, weight)
            with torch.enable_grad():
                sources.append((step.deviation(), cotangent))
        # An error is carried through a run of checked steps, and no further.
        begins_a_run = [now and not before for before, now in pairwise(weights)]
        gaps = [step.start for step in compress(steps[1:], begins_a_run) if step.start.grad_fn]
        errors = self._pull_errors(sources, parameters, gaps, of_state)
        values = self._own._replace(parameters=parameters)
        return Reversal(gradients, estimates(values, gradients, errors), self.outcome, 0, sample is not None)

    def _pull_errors(
        self, sources: Pairs, parameters: Sequence[Tensor], gaps: list[Tensor], of_state: dict[Tensor, Any]
    ) -> Inputs:
        with blocking(y.grad_fn for y in gaps):
            errors, at_gaps = self.pull(sources, parameters, gaps)
        shares = [share_of(error, of_state[y]) for y, error in zip(gaps, at_gaps, strict=True)]
        carried = at_size_of(reduce(summed, shares, None), of_state[self._first_y])
        of_y0 = vjp([(self._first_y, carried)], self._own.y0, False)
        pairs = zip(parameters, errors.parameters, strict=True)
        return errors._replace(
            y0=list(map(summed, errors.y0, of_y0)),
            parameters=[None if self.views.is_local(x) else error for x, error in pairs],
        )


@dataclass(eq=False)
class RecordedResiduals(EagerResiduals):
    """Those of a `Recording`. Autograd sees to the tensors that have changed since, unless `is_strict`."""

    recording: Recording
    is_strict: bool

    strategy = "backprop"

    @classmethod
    def solve(
        cls, problem: Problem, binding: Binding | None, options: Options, derivatives: int, is_strict: bool
    ) -> "RecordedResiduals":
        recording = Recording(problem, options, derivatives, binding)
        system = System(problem, recording.system.binding)
        options = options._replace(observer=None)
        return cls(problem, options, recording.outcome, recording.parameters, system, recording, is_strict)

    def __post_init__(self) -> None:
        self._checksums = {}
        if self.is_strict:
            super().__post_init__()

    def reverse(self, cotangents: Cotangents, finer: Options | None = None) -> Reversal:
        with self.options.arithmetic(self.as_solved().layout.device):
            recording = self._again(finer, self.recording.derivatives) if finer else self.recording
            reversal = recording.reverse(cotangents, self.parameters, may_sample=finer is None)
        return reversal._replace(nfe=recording.system.nfe if finer else 0)

    def reverse_with_graph(self, cotangents: Cotangents, finer: Options | None = None) -> Inputs:
        with self.options.arithmetic(self.as_solved().layout.device):
            recording = self.recording
            if finer or recording.derivatives < EXACT_ORDERS:
                recording = self._again(finer or self.options, EXACT_ORDERS)
            pairs = paired(recording.outcome, cotangents)
            return recording.pull(pairs, self.parameters, connected=torch.is_grad_enabled())[0]

    @torch.enable_grad()
    def _again(self, options: Options, derivatives: int) -> Recording:
        """Nothing has watched the field, so it is taken as it is now, and must give about the same solve."""
        binding = self.system.binding
        present = binding.state.snapshot(always=True)
        binding.state.restore(binding.state.initial)
        try:
            again = Recording(self.problem, options, derivatives, binding, self.recording.views.of)
        finally:
            binding.state.restore(present)
        if not (
            self.recording.views.of.keys() <= again.views.of.keys() and self.outcome.is_like(again.outcome)
        ):
            raise field_changed()
        return again
