"""The exact reverse of the steps taken: each is repeated under autograd, from the last to the first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.eager.estimate import by_slot, estimates, seed
from odeflow.backends.eager.residuals import EagerResiduals
from odeflow.backends.protocol import Cotangents, Reversal
from odeflow.field.binding import field_changed
from odeflow.field.partials import Partials
from odeflow.field.quarantine import check_unspoiled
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
            taped = self.taped if finer is None else solved_again(system, finer, self.taped.tape.budget)
            return reverse_tape(system, partials, taped, cotangents)


def solve_taped(system: System, options: Options, budget: int) -> Taped:
    """Solves without autograd, and keeps the records of at most so many steps."""
    tape: Tape[Record | None] = Tape(budget)
    outcome, end = integrate(stepper_for(system, options, 0, True), lambda move: tape.append(move.record))
    return Taped(options._replace(observer=None), outcome, tape, end)


def solved_again(system: System, options: Options, budget: int) -> Taped:
    """The same for a system that is being replayed."""
    system.binding.state.restore(system.binding.state.initial)
    return solve_taped(system, options, budget)


def reverse_tape(system: System, partials: Partials, taped: Taped, cotangents: Cotangents) -> Reversal:
    """The gradients, and under error control the estimates of their errors."""
    stepper = stepper_for(system, taped.options, 1)
    of_slots = by_slot(system, cotangents, taped.outcome.ys)
    of_carry: Sequence[Tensor | None] = [None, None, _of_event_t(system, taped.end, cotangents.event_t)]
    errors = partials.twin()
    errors_of_carry: Sequence[Tensor | None] = []
    with torch.enable_grad():
        first = stepper.begin().carry
    for carry, move in _repeated(stepper, taped, first.variation):
        ends = move.state.carry.tensors()
        outputs = [(part.values, of_slots[system.tensor(part.slots)]) for part in move.saved]
        of_end = of_carry[0]
        of_carry = partials.pull([*outputs, *zip(ends, of_carry, strict=False)], carry.tensors())
        if taped.options.checks_gradient and move.deviation:
            with torch.enable_grad():
                source = move.deviation(), seed(system, move, of_carry[0], of_end, of_slots)
            errors_of_carry = errors.pull(
                [source, *zip(ends, errors_of_carry, strict=False)], carry.tensors()
            )
            del source
        del move, ends, outputs
    partials.pull(zip(first.tensors(), of_carry, strict=False))
    errors.pull(zip(first.tensors(), errors_of_carry, strict=False))
    if system.binding.quarantine and system.binding.quarantine.incurable:
        check_unspoiled(partials.totals.flat())
    found = estimates(partials.stand_ins, partials.totals, errors.totals)
    return Reversal(partials.totals, found, taped.outcome, system.nfe)


def _repeated(stepper: Stepper, taped: Taped, variation: Tensor | None) -> Iterator[tuple[Carry, Move]]:
    """Each step under autograd, last to first, with the leaves that it starts from."""
    end = taped.end.carry.point.y
    successor = _Successor(stepper_for(stepper.system, taped.options, 0, True))
    for record in taped.tape.backward(successor):
        successor.latest = None
        carry = _as_leaves(record.state.carry, variation)
        with torch.enable_grad():
            move = stepper.repeat(record, carry)
        _check_same(move.state.carry.point.y.detach(), end, record, stepper.norm.eps)
        end = record.state.carry.point.y
        yield carry, move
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
