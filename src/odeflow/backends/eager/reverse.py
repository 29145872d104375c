"""The exact reverse of the steps taken: each is repeated under autograd, from the last to the first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.eager.estimate import Sample, at_size_of, by_slot, seed, share_of
from odeflow.backends.eager.residuals import EagerResiduals
from odeflow.backends.protocol import Cotangents, Reversal, estimates
from odeflow.field.partials import Partials, summed
from odeflow.field.quarantine import check_unspoiled
from odeflow.field.recognition import field_changed
from odeflow.field.system import System
from odeflow.integrate.loop import integrate, stepper_for
from odeflow.integrate.options import Options
from odeflow.integrate.state import Carry, Move, Record, State
from odeflow.integrate.stepper import Stepper
from odeflow.integrate.tape import Tape
from odeflow.methods.base import Point
from odeflow.problem.devices import moved
from odeflow.problem.solution import Outcome


class Taped(NamedTuple):
    """A solve, with the records of some of its steps and the state after the last."""

    options: Options
    outcome: Outcome
    tape: Tape[Any]
    end: State


@dataclass(eq=False)
class TapedResiduals(EagerResiduals):
    taped: Taped

    def reverse(self, cotangents: Cotangents, finer: Options | None = None) -> Reversal:
        with self.replaying() as (system, partials):
            taped = self.taped
            if finer:
                system.binding.state.restore(system.binding.state.initial)
                taped = solve_taped(system, finer, taped.tape.budget)
            return _Pass(system, partials, taped, may_sample=finer is None).reverse(cotangents)


def solve_taped(system: System, options: Options, budget: int) -> Taped:
    """Solves without autograd, and keeps the records of at most so many steps."""
    tape: Tape[Record | None] = Tape(budget)
    outcome, end = integrate(stepper_for(system, options, 0, True), lambda move: tape.append(move.record))
    return Taped(options._replace(observer=None), outcome, tape, end)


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
        for carry, move, weight in self._repeated(first.variation):
            pairs: list[Any] = [(part.values, of_slots[system.tensor(part.slots)]) for part in move.saved]
            pairs += zip(move.state.carry.tensors(), of_carry, strict=False)
            of_end = of_carry[0]
            of_carry = self.partials.pull(pairs, carry.tensors())
            if weight:
                self._pull_error(
                    carry, move, weight * seed(system, move, of_carry[0], of_end, of_slots), of_carry[0]
                )
            del move, pairs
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

    def _pull_error(self, carry: Carry, move: Move, of_deviation: Tensor, of_start: Tensor | None) -> None:
        if move.deviation is None:
            return
        with torch.enable_grad():
            source = move.deviation(), of_deviation
        if self.sample:
            (error,) = self.errors.pull([source], [carry.point.y])
            self.errors_of_carry = [summed(self.errors_of_carry[0], share_of(error, of_start))]
        else:
            carried = zip(move.state.carry.tensors(), self.errors_of_carry, strict=False)
            self.errors_of_carry = self.errors.pull([source, *carried], carry.tensors())

    def _repeated(self, variation: Tensor | None) -> Iterator[tuple[Carry, Move, float]]:
        """Each step under autograd, last to first, with the leaves that it starts from and its weight."""
        end = self.taped.end.carry.point.y
        successor = _Successor(stepper_for(self.system, self.taped.options, 0, True))
        for record in self.taped.tape.backward(successor):
            successor.latest = None
            carry = _as_leaves(record.state.carry, variation)
            weight = self.is_checked * (self.sample.weight(record) if self.sample else 1.0)
            if weight and self.sample:  # Its first slope is a term of the deviation, and needs a graph.
                carry = carry._replace(point=carry.point._replace(slope=None))
            with torch.enable_grad():
                move = self.stepper.repeat(record, carry)
            _check_same(move.state.carry.point.y.detach(), end, record, self.stepper.norm.eps)
            end = record.state.carry.point.y
            yield carry, move, weight
            del move  # Its graph would otherwise live through the next step.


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


def _as_leaves(carry: Carry, variation: Tensor | None) -> Carry:
    """The carry as the leaves of a new graph, with a variation if times need gradients."""

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(tensor.is_floating_point())

    y, slope, memory = carry.point
    point = Point(leaf(y), None if slope is None else leaf(slope), tuple(map(leaf, memory)))
    return Carry(point, None if variation is None else leaf(torch.zeros_like(variation)))
