"""The reference backend: any field, in ordinary PyTorch operations."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from odeflow.field.binding import changed_in_place, field_changed
from odeflow.field.partials import Partials
from odeflow.field.quarantine import check_unspoiled
from odeflow.field.system import System
from odeflow.integrate.dense import DensePath
from odeflow.integrate.outputs import assemble
from odeflow.integrate.state import Carry
from odeflow.integrate.stepper import Stepper
from odeflow.integrate.tape import Tape
from odeflow.integrate.transition import Record, State
from odeflow.problem.devices import moved
from odeflow.problem.problem import Outcome, Problem
from odeflow.problem.solution import Stats
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import checksum

HIGHER_DERIVATIVES = 3
"""How many orders of derivative plain autograd gets exactly through event times and implicit stages."""


def integrate(stepper: Stepper, keep: Callable[[Record], None] | None = None) -> tuple[Outcome, State]:
    """Runs a solve to its end, and hands each transition's record to `keep`."""
    system, saved = stepper.system, []
    path = DensePath(stepper.timeline) if system.problem.dense else None
    with system.arithmetic():
        state = stepper.begin()
        while True:
            move = stepper.advance(state)
            state = move.state
            saved += move.saved
            if keep and move.record:
                keep(move.record)
            if path:
                path.add(move)
            del move  # Its stages would otherwise live through the next step.
            if not state.clocks.running.any():
                break
    if path:
        path.close()
    clocks, ys = state.clocks, system.layout.unpack(assemble(system, saved))
    stats = Stats(
        system.nfe, torch.from_numpy(clocks.accepted.copy()), torch.from_numpy(clocks.rejected.copy())
    )
    reached_t = clocks.position * stepper.timeline.direction
    culprit = clocks.culprit if system.layout.rows > 1 else None
    return Outcome(ys, clocks.status, reached_t, stats, culprit, _event_times(stepper, state), path), state


def _event_times(stepper: Stepper, state: State) -> Tensor | None:
    if not stepper.events:
        return None
    system, clocks, timeline = stepper.system, state.clocks, stepper.timeline
    (times,) = system.times((clocks.position * timeline.direction)[None], state.carry.shift)
    return times.reshape(-1).where(torch.from_numpy(clocks.halted).to(times.device), torch.nan)


class EagerRun:
    """A `Run` in Python. Its reverse pass repeats one step at a time under autograd."""

    def __init__(self, problem: Problem, stepper: Callable[[System, int, bool], Stepper] = Stepper) -> None:
        self.problem, self._stepper = problem, stepper
        self.system = System(problem)
        self.reached: Sequence[Tensor] = ()

    def on(self, problem: Problem) -> "EagerRun":
        """A run of the same problem on other inputs, which knows what this one has learned of the field."""
        run = EagerRun(problem, self._stepper)
        run.system = System(problem, self.system.binding)
        return run

    def backprop(self) -> Outcome:
        """Solves under plain autograd, which keeps every step."""
        return integrate(self._stepper(self.system, HIGHER_DERIVATIVES, True))[0]

    def forward(self, states: int | None) -> Outcome:
        """See `Run`."""
        binding = self.system.binding
        self._tape: Tape[Record] = Tape(states or 0)
        with torch.no_grad(), binding.watching(self.problem.y0) if states else nullcontext():
            outcome, end = integrate(
                self._stepper(self.system, 0, bool(states)), self._tape.append if states else None
            )
        self._stats, self._end, self._halted = outcome.stats, end.carry.point.y, end.clocks.halted
        self.reached = binding.reached()
        read = [tensor for tensor in [*self.problem.inputs(), *self.reached] if tensor is not None]
        can_be_reversed = states and any(tensor.requires_grad for tensor in read)
        self._checksums = {tensor: checksum(tensor) for tensor in read} if can_be_reversed else {}
        return outcome

    def check_unchanged(self) -> None:
        """See `Run`."""
        for tensor, then in self._checksums.items():
            if checksum(tensor) != then:
                raise changed_in_place(tensor)

    def reverse(self, cotangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """See `Run`."""
        self.check_unchanged()
        partials = Partials(self.problem, self.reached)
        system = System(partials.problem, self.system.binding)
        of_time = cotangents[-1] if self.problem.events else None
        if of_time is not None:
            of_time = moved(of_time, system.layout.device, system.layout.dtype)
            of_time = of_time.where(system.tensor(self._halted), 0)
        with system.arithmetic(), system.binding.replaying(self.reached, partials.stand_ins):
            _Reversal(self._stepper(system, 1, False), self._stepper(system, 0, True), partials).run(
                self._tape, self._end, packed_cotangents(system, cotangents), of_time
            )
        self._stats.backward_nfe = system.nfe
        self._stats.backward_accepted = self._stats.accepted
        self._stats.backward_rejected = torch.zeros_like(self._stats.rejected)
        if system.binding.quarantine and system.binding.quarantine.incurable:
            check_unspoiled(partials.totals())
        return partials.totals()


def packed_cotangents(system: System, cotangents: Sequence[Tensor | None]) -> Tensor:
    """The cotangents of `ys` by slot: `[T·clocks, -1]`."""
    count = len(system.problem.times)
    leaves = [
        leaf.new_zeros(()).expand(count, *leaf.shape) if cotangent is None else cotangent
        for leaf, cotangent in zip(leaves_of(system.problem.y0), cotangents, strict=False)
    ]
    return system.layout.pack(leaves, (count,)).reshape(count * system.clocks, -1)


class _Reversal:
    """One sweep over a tape, last transition to first."""

    def __init__(self, differentiable: Stepper, plain: Stepper, partials: Partials) -> None:
        self.differentiable, self.plain, self.partials = differentiable, plain, partials
        self.system = plain.system
        self._latest: tuple[Record | None, State | None] = None, None

    def run(self, tape: Tape[Record], end: Tensor, of_outputs: Tensor, of_time: Tensor | None) -> None:
        """Adds the gradients to `partials`, from the cotangents of the outputs and of the event times."""
        with torch.enable_grad():
            first = self.differentiable.begin().carry
        of_carry: Sequence[Tensor | None] = [None, None, of_time]
        for record in tape.backward(self._successor):
            self._latest = None, None
            with torch.enable_grad():
                before = _leaves(record.state.carry, first.shift)
                move = self.differentiable.repeat(record, Carry.of(before))
            self._check(move.state.carry.point.y, record, end)
            end = record.state.carry.point.y
            outputs = [(part.values, of_outputs[self.system.tensor(part.slots)]) for part in move.saved]
            of_carry = self.partials.pull(
                [*zip(move.state.carry.tensors(), of_carry, strict=False), *outputs], before
            )
            del move, outputs
        self.partials.pull(list(zip(first.tensors(), of_carry, strict=False)), [])

    def _successor(self, record: Record) -> Record:
        # Finding a transition's record takes the step, so a run of successors need not repeat it.
        known, state = self._latest
        if record is not known or state is None:
            state = self.plain.repeat(record, record.state.carry).state
        move = self.plain.advance(state)
        if move.record is None:
            raise field_changed()
        self._latest = move.record, move.state
        return move.record

    def _check(self, y: Tensor, record: Record, stored: Tensor) -> None:
        """A repeated step must end where the next one began, up to rounding."""
        y, eps = y.detach(), self.plain.norm.eps
        slack = eps**0.5 * (stored - record.state.carry.point.y).abs().amax(1) + 16 * eps * stored.abs().amax(
            1
        )
        if np.any(((y - stored).abs().amax(1) > slack).numpy(force=True) & (record.state.clocks.status == 0)):
            raise field_changed()


def _leaves(carry: Carry, shift: Tensor | None) -> list[Tensor | None]:
    """The carry's tensors as the leaves of a new graph, with a shift if times need gradients."""
    tensors = carry._replace(shift=None if shift is None else torch.zeros_like(shift)).tensors()
    return [
        None if tensor is None else tensor.detach().requires_grad_(tensor.is_floating_point())
        for tensor in tensors
    ]
