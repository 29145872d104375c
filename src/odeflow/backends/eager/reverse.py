"""The exact reverse of the steps taken: each is repeated under autograd, from the last to the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.eager.residuals import EagerResiduals
from odeflow.backends.protocol import Cotangents
from odeflow.field.binding import field_changed
from odeflow.field.partials import Partials
from odeflow.field.quarantine import check_unspoiled
from odeflow.field.system import System
from odeflow.integrate.loop import stepper_for
from odeflow.integrate.state import Carry, Move, Record, State
from odeflow.integrate.stepper import Stepper
from odeflow.integrate.tape import Tape
from odeflow.methods.base import Point
from odeflow.problem.devices import moved
from odeflow.problem.problem import Inputs


@dataclass(eq=False)
class TapedResiduals(EagerResiduals):
    """The records of some steps, and the state after the last."""

    tape: Tape[Record]
    end: State

    def reverse(self, cotangents: Cotangents) -> Inputs:
        with self.replaying() as (system, partials):
            self._pull(system, partials, cotangents)
        self.note_work(system.nfe)
        if system.binding.quarantine and system.binding.quarantine.incurable:
            check_unspoiled(partials.totals.flat())
        return partials.totals

    def _pull(self, system: System, partials: Partials, cotangents: Cotangents) -> None:
        stepper = stepper_for(system, self.options, 1)
        of_ys = cotangents.filled(self.outcome.ys)
        of_slots = system.layout.pack(of_ys, (len(of_ys[0]),)).reshape(len(of_ys[0]) * system.clocks, -1)
        of_carry: Sequence[Tensor | None] = [None, None, self._of_event_t(system, cotangents.event_t)]
        with torch.enable_grad():
            first = stepper.begin().carry
        end = self.end.carry.point.y
        successor = _Successor(stepper_for(system, self.options, 0, True))
        for record in self.tape.backward(successor):
            successor.latest = None
            carry = _as_leaves(record.state.carry, first.variation)
            with torch.enable_grad():
                move = stepper.repeat(record, carry)
            _check_same(move.state.carry.point.y.detach(), end, record, stepper.norm.eps)
            end = record.state.carry.point.y
            pairs: list[Any] = [(part.values, of_slots[system.tensor(part.slots)]) for part in move.saved]
            pairs += zip(move.state.carry.tensors(), of_carry, strict=False)
            of_carry = partials.pull(pairs, carry.tensors())
            del move, pairs
        partials.pull(zip(first.tensors(), of_carry, strict=False))

    def _of_event_t(self, system: System, cotangent: Tensor | None) -> Tensor | None:
        if cotangent is None:
            return None
        cotangent = moved(cotangent, system.layout.device, system.layout.dtype)
        return cotangent.where(system.tensor(self.end.clocks.halted), 0)


@dataclass
class _Successor:
    """Recomputes the record of the next step. Finding it takes that step, which the next call is spared."""

    stepper: Stepper
    latest: Move | None = None

    def __call__(self, record: Record) -> Record:
        if self.latest is None or self.latest.record is not record:
            self.latest = self.stepper.repeat(record, record.state.carry)._replace(path=None)
        self.latest = self.stepper.advance(self.latest.state)._replace(saved=[], path=None)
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
