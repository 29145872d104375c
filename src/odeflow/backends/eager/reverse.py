"""The exact reverse of the steps taken, from the last to the first: those without a graph are repeated."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.eager.estimate import Sample, at_size_of, by_slot, seed, share_of
from odeflow.backends.eager.keeping import Graph, Kept, as_leaves, evaluates_its_start, keeping_stepper
from odeflow.backends.eager.residuals import EagerResiduals
from odeflow.backends.protocol import Cotangents, Reversal, estimates
from odeflow.field.partials import Pairs, Partials, summed
from odeflow.field.quarantine import check_unspoiled
from odeflow.field.recognition import field_changed, is_same
from odeflow.field.system import System
from odeflow.integrate.loop import integrate, stepper_for
from odeflow.integrate.options import Options
from odeflow.integrate.outputs import picked
from odeflow.integrate.state import Carry, Move, Record, State
from odeflow.integrate.stepper import Stepper
from odeflow.integrate.tape import Tape
from odeflow.linalg.norms import norm
from odeflow.methods.base import Point
from odeflow.problem.devices import moved
from odeflow.problem.problem import Inputs
from odeflow.problem.solution import Outcome
from odeflow.torch_private.transforms import graph_is_retained, has_hooks


class Taped(NamedTuple):
    """A solve, with the records of some of its steps and the state after the last.

    Attributes:
        kept: Its first steps; the `tape` has the rest.
        stand_ins: What their graphs have in the place of some parameters.
    """

    options: Options
    outcome: Outcome
    kept: Sequence[Kept]
    stand_ins: Mapping[Tensor, Tensor]
    tape: Tape[Any]
    end: State


@dataclass(eq=False)
class TapedResiduals(EagerResiduals):
    taped: Taped

    def reverse(self, cotangents: Cotangents, finer: Options | None = None) -> Reversal:
        with self.replaying(given=self.taped.stand_ins) as (system, partials):
            if finer is None:
                return self._reverse_own_steps(system, partials, cotangents)
            self._check_kept(system)
            system.binding.state.restore(system.binding.state.initial)
            taped = solve_taped(system, finer, self.taped.tape.budget, 0)
            return _Pass(system, partials, taped, may_sample=False).reverse(cotangents)

    def reverse_with_graph(self, cotangents: Cotangents, finer: Options | None = None) -> Inputs:
        if self.taped.kept:
            with self.replaying() as (system, _):
                self._check_kept(system)
        return super().reverse_with_graph(cotangents, finer)

    def _reverse_own_steps(self, system: System, partials: Partials, cotangents: Cotangents) -> Reversal:
        taped = self.taped
        has_new_hooks = any(has_hooks(x) and x not in taped.stand_ins for x in self.parameters)
        if has_new_hooks or system.binding.quarantine or not system.binding.is_as_watched:
            self._drop_graphs()
        # A graph also holds the trials of the clocks that rejected its step, and those need not be finite.
        may_be_spoiled = system.clocks > 1 and any(kept.graph for kept in taped.kept)
        reversal = _Pass(system, partials, taped, may_sample=True).reverse(cotangents)
        if not may_be_spoiled or _is_finite(reversal):
            return reversal
        self._drop_graphs()
        partials.clear()
        return _Pass(system, partials, taped, may_sample=True).reverse(cotangents)

    def _drop_graphs(self) -> None:
        for kept in self.taped.kept:
            kept.graph = None

    def _check_kept(self, system: System) -> None:
        """A graph is right whatever has become of the field. A new solve needs the field to be unchanged."""
        stepper = stepper_for(system, self.taped.options, 0, True)
        for kept in self.taped.kept:
            move = stepper.repeat(kept.record, kept.record.state.carry)
            _check_same(move.state.carry.point.y, kept.end, kept.record, stepper.norm.eps)


def _is_finite(reversal: Reversal) -> bool:
    tensors = [*reversal.gradients.flat(), *(estimate.error for estimate in reversal.estimates)]
    return all(math.isfinite(norm(tensor)) for tensor in tensors if tensor is not None)


def solve_taped(system: System, options: Options, states: int, memory: int) -> Taped:
    """Solves, and keeps the graphs that fit in so many bytes, and the records of so many more steps."""
    tape: Tape[Record | None] = Tape(states)
    keeper = keeping_stepper(system, options, memory)
    kept = keeper.kept if keeper else []

    def offer(move: Move) -> None:
        if not (kept and kept[-1].record is move.record):
            tape.append(move.record)

    outcome, end = integrate(keeper or stepper_for(system, options, 0, True), offer)
    stand_ins = keeper.stand_ins if keeper else {}
    return Taped(options._replace(observer=None), outcome, kept, stand_ins, tape, end)


class _Step(NamedTuple):
    """A step under autograd, from the leaves of `carry`.

    Attributes:
        weight: For how many steps its error stands.
        slope: The graph from `carry`'s y to its slope, if the gradient is to go that way.
    """

    carry: Carry
    move: Move
    weight: float
    slope: Tensor | None = None

    def pull(self, partials: Partials, pairs: Pairs) -> list[Tensor | None]:
        """The gradients of the carry's tensors."""
        found = partials.pull(pairs, self.carry.tensors())
        if self.slope is None:
            return found
        of_y, of_slope, *rest = found
        (more,) = partials.pull([(self.slope, of_slope)], [self.carry.point.y])
        return [summed(of_y, more), None, *rest]


class _Pass:
    """One way back over a tape. Under error control, it also estimates the errors of its gradients."""

    def __init__(self, system: System, partials: Partials, taped: Taped, may_sample: bool) -> None:
        self.system = system
        self.partials = partials
        self.taped = taped
        self.stepper = stepper_for(system, taped.options, 1)
        self.errors = partials.twin()
        self.is_checked = taped.options.checks_gradient
        last = taped.end.clocks.segment.item(0)
        self.sample = (
            Sample.of(system, taped.options, taped.outcome, last) if may_sample and self.is_checked else None
        )
        self.errors_of_carry: Sequence[Tensor | None] = [None]

    def reverse(self, cotangents: Cotangents) -> Reversal:
        system = self.system
        of_slots = by_slot(system, cotangents, self.taped.outcome.ys)
        of_carry = [None, None, _of_event_t(system, self.taped.end, cotangents.event_t)]
        with torch.enable_grad():
            first = self.stepper.begin().carry
        for step in self._steps(first.variation):
            move = step.move
            pairs: list[Any] = [(part.values, picked(system, of_slots, part.slots)) for part in move.saved]
            pairs += zip(move.state.carry.tensors(), of_carry, strict=False)
            of_end = of_carry[0]
            of_carry = step.pull(self.partials, pairs)
            if step.weight:
                of_deviation = seed(system, move, of_carry[0], of_end, of_slots, step.weight)
                self._pull_error(step, of_deviation, of_carry[0])
            del step, move, pairs  # Their graph would otherwise live through the next step.
        self.partials.pull(zip(first.tensors(), of_carry, strict=False))
        if self.sample:
            self.errors_of_carry = [at_size_of(self.errors_of_carry[0], of_carry[0])]
        self.errors.pull(zip(first.tensors(), self.errors_of_carry, strict=False))
        return self._reversal()

    def _reversal(self) -> Reversal:
        gradients = self.partials.totals
        quarantine = self.system.binding.quarantine
        if quarantine and quarantine.incurable:
            check_unspoiled(gradients.flat())
        found = estimates(self.partials.stand_ins, gradients, self.errors.totals)
        return Reversal(gradients, found, self.taped.outcome, self.system.nfe, self.sample is not None)

    def _pull_error(self, step: _Step, of_deviation: Tensor, of_start: Tensor | None) -> None:
        move = step.move
        if move.deviation is None:
            return
        with torch.enable_grad():
            source = move.deviation(), of_deviation
        if self.sample:
            error = step.pull(self.errors, [source])[0]
            self.errors_of_carry = [summed(self.errors_of_carry[0], share_of(error, of_start))]
        else:
            carried = zip(move.state.carry.tensors(), self.errors_of_carry, strict=False)
            self.errors_of_carry = step.pull(self.errors, [source, *carried])

    def _steps(self, variation: Tensor | None) -> Iterator[_Step]:
        """From the last to the first."""
        end = self.taped.end.carry.point.y
        successor = _Successor(stepper_for(self.system, self.taped.options, 0, True))
        for record in self.taped.tape.backward(successor):
            successor.latest = None
            yield self._repeated(record, end, variation)
            end = record.state.carry.point.y
        for kept in reversed(self.taped.kept):
            if kept.graph is None:
                yield self._repeated(kept.record, kept.end, variation)
            else:
                yield self._as_kept(kept.record, kept.graph)
            if not graph_is_retained():
                kept.graph = None

    def _weight(self, record: Record) -> float:
        return self.is_checked * (self.sample.weight(record) if self.sample else 1.0)

    def _repeated(self, record: Record, end: Tensor, variation: Tensor | None) -> _Step:
        carry = as_leaves(record.state.carry, variation)
        weight = self._weight(record)
        if weight and self.sample:  # Its first slope is a term of the deviation, and needs a graph.
            carry = carry._replace(point=carry.point._replace(slope=None))
        with torch.enable_grad():
            move = self.stepper.repeat(record, carry)
        _check_same(move.state.carry.point.y.detach(), end, record, self.stepper.norm.eps)
        return _Step(carry, move, weight)

    def _as_kept(self, record: Record, graph: Graph) -> _Step:
        """With a call for the first slope, where a repetition would make one and the graph has none."""
        step = _Step(graph.carry, graph.move, self._weight(record))
        y, slope, _ = graph.carry.point
        clocks, carry, *_ = record.state
        is_needed = evaluates_its_start(clocks, carry) or (step.weight and self.sample)
        if graph.has_first_call or not is_needed:
            return step
        with torch.enable_grad():
            again = self.stepper.start(clocks, Carry(Point(y), None)).slope
        assert again is not None and slope is not None
        if not is_same(again, slope, self.stepper.norm.eps):
            raise field_changed()
        return step._replace(slope=again)


def _of_event_t(system: System, end: State, cotangent: Tensor | None) -> Tensor | None:
    if cotangent is None:
        return None
    cotangent = moved(cotangent, system.layout.device, system.layout.dtype)
    return cotangent.where(system.tensor(end.clocks.halted), 0)


@dataclass
class _Successor:
    """Recomputes the record of the next step. Finding it takes that step, which the next call is spared."""

    stepper: Stepper
    latest: Move | None = None

    def __call__(self, record: Record) -> Record:
        if self.latest is None or self.latest.record is not record:
            self.latest = self.stepper.repeat(record, record.state.carry)._replace(path=None, deviation=None)
        self.latest = self.stepper.advance(self.latest.state)._replace(saved=[], path=None, deviation=None)
        if self.latest.record is None:
            raise field_changed()
        return self.latest.record


def _check_same(y: Tensor, stored: Tensor, record: Record, eps: float) -> None:
    """A repeated step must end where the next one began, up to rounding."""
    travel = (stored - record.state.carry.point.y).abs().amax(1)
    # An event's state comes from the interpolant, whose large terms cancel. Its action may undo the travel.
    rounding = (1024 if record.hits else 16) * eps
    differs = (y - stored).abs().amax(1) > eps**0.5 * travel + rounding * stored.abs().amax(1)
    if np.any(differs.numpy(force=True) & (record.state.clocks.status == 0)):
        raise field_changed()
