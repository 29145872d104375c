"""Steps that keep their autograd graphs while those fit a budget, so that they need not be repeated.

A graph only ever stands in for a repetition. Each step also has its record, and is repeated from that if its
graph is gone, or if the field is no longer as it was.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.eager.footprint import Footprints, saving_is_hooked
from odeflow.field.binding import Binding
from odeflow.field.system import System
from odeflow.field.witness import Witness
from odeflow.integrate.controlled import ControlledStepper
from odeflow.integrate.one_clock import OneClockStepper
from odeflow.integrate.options import Options
from odeflow.integrate.outputs import LocalInterpolation, Saved
from odeflow.integrate.state import Carry, Clocks, Move, Record, State
from odeflow.integrate.timeline import Interval
from odeflow.methods.base import Point, Trial
from odeflow.problem.problem import Problem

_REFUSES_RECORDING = re.compile("requires grad|saved tensor hooks")
"""What PyTorch says of a field that calls `y.numpy()`, passes `out=` or uses `torch.func.grad`."""

_RECORD_BYTES = 16384
"""About what Python holds of a step."""


class Graph(NamedTuple):
    """A step under autograd, from the leaves of `carry`. Its first slope's call may be part of it."""

    carry: Carry
    move: Move
    has_first_call: bool


@dataclass(slots=True)
class Kept:
    """A step, with the state that it ends at."""

    record: Record
    end: Tensor
    graph: Graph | None


def _may_keep(problem: Problem, options: Options) -> bool:
    """Whether a step's derivative is that of its forward pass, and only y0 and the field need one."""
    schedule = problem.schedule
    if not options.method.is_explicit or options.grid or options.observer:
        return False
    if saving_is_hooked():
        return False
    others = problem.inputs(())._replace(y0=())
    return not (schedule.events or schedule.dense or others.need_gradients())


class _Recorder:
    """Puts the parts of a step under autograd.

    Attributes:
        leaves: What the present step begins with, and `start` the point that its attempts leave from.
    """

    leaves: Carry
    start: Point

    def __init__(self, binding: Binding, witness: Witness) -> None:
        self.binding = binding
        self.witness = witness
        self.footprints = Footprints(witness.known)

    def begin(self, carry: Carry) -> None:
        self.leaves = as_leaves(carry, None)
        self.start = self.leaves.point
        self.footprints.begin()

    @contextmanager
    def recording(self) -> Iterator[None]:
        with torch.enable_grad(), self.binding.visiting(self.witness), self.footprints.counting():
            yield
        self.witness.forget()


class KeepingStepper(ControlledStepper):
    """Takes the same steps as its parent, and hands out states without a graph.

    It begins to keep once the first calls have shown the field's habits, and stops for good at the first step
    that does not fit, or for which the `Witness` cannot vouch, or once a clock has failed.

    Attributes:
        kept: The steps from the first, until it stopped.
        stand_ins: Those of the `Witness`.
    """

    def __init__(self, system: System, options: Options, memory: int) -> None:
        super().__init__(system, options, 0, True)
        self.kept: list[Kept] = []
        self.stand_ins: dict[Tensor, Tensor] = {}
        self._room = float(memory)
        self._has_stopped = False
        self._recorder: _Recorder | None = None

    def advance(self, state: State) -> Move:
        nfe = self.system.nfe
        try:
            return super().advance(state)
        except RuntimeError as error:
            if self._recorder is None or not _REFUSES_RECORDING.search(str(error)):
                raise
        self._stop()
        self.system.nfe = nfe
        return super().advance(state)

    def start(self, clocks: Clocks, carry: Carry) -> Point:
        if self._recorder and np.count_nonzero(clocks.status):
            self._stop()
        recorder = self._recorder
        if recorder is None:
            return super().start(clocks, carry)
        recorder.begin(carry)
        if not evaluates_its_start(clocks, carry):
            return carry.point
        with recorder.recording():
            recorder.start = super().start(clocks, recorder.leaves)
        recorder.footprints.settle()
        return _detached(recorder.start)

    def attempt(
        self, interval: Interval, start: Point, of_t: Tensor | None
    ) -> tuple[Trial, LocalInterpolation]:
        recorder = self._recorder or self._first_recorder(start)
        if recorder is None:
            return super().attempt(interval, start, of_t)
        recorder.footprints.retry()
        with recorder.recording():
            return super().attempt(interval, recorder.start, of_t)

    def commit(self, record: Record, start: Point, trial: Trial, path: LocalInterpolation) -> Move:
        recorder = self._recorder
        if recorder is None:
            move = super().commit(record, start, trial, path)
            if not self._has_stopped:
                self.kept.append(Kept(record, move.state.carry.point.y, None))
            return move
        with torch.enable_grad():
            move = super().commit(record, recorder.start, trial, path)
        deviation = move.deviation if self.options.checks_gradient else None
        self._keep(recorder, record, move._replace(path=None, deviation=deviation))
        state = move.state._replace(carry=Carry(_detached(move.state.carry.point), None))
        return Move(state, [Saved(part.slots, part.values.detach()) for part in move.saved], record)

    def _first_recorder(self, start: Point) -> _Recorder | None:
        binding = self.system.binding
        if self._has_stopped or not binding.is_inspected:
            return None
        witness = binding.witness()
        if witness is None:
            self._stop()
            return None
        self.stand_ins = witness.stand_ins
        self._recorder = _Recorder(binding, witness)
        self._recorder.begin(Carry(start, None))
        return self._recorder

    def _keep(self, recorder: _Recorder, record: Record, move: Move) -> None:
        size = math.inf if recorder.witness.has_met_a_stranger else self._size(recorder.footprints, move)
        if size <= self._room:
            graph = Graph(recorder.leaves, move, recorder.start is not recorder.leaves.point)
            self.kept.append(Kept(record, move.state.carry.point.y.detach(), graph))
        self._room -= size
        if size > self._room:  # The next one would not fit.
            self._stop()

    def _size(self, footprints: Footprints, move: Move) -> float:
        assert self.options.method.scheme is not None
        y, slope, memory = move.state.carry.point
        states = 2 + len(memory) + (len(self.options.method.scheme.b) if move.deviation else 0)
        outputs = sum(part.values.nbytes for part in move.saved)
        activations = footprints.total([y] if slope is None else [y, slope])
        return activations + states * y.nbytes + outputs + _RECORD_BYTES

    def _stop(self) -> None:
        self._has_stopped = True
        self._recorder = None


class _OneClockKeepingStepper(KeepingStepper, OneClockStepper):
    pass


def keeping_stepper(system: System, options: Options, memory: int) -> KeepingStepper | None:
    """None if no step of this solve can be kept."""
    if not (memory and _may_keep(system.problem, options)):
        return None
    return (_OneClockKeepingStepper if system.clocks == 1 else KeepingStepper)(system, options, memory)


def evaluates_its_start(clocks: Clocks, carry: Carry) -> bool:
    """Whether a step calls the field for its first slope, and does not take it from the step before."""
    return carry.point.slope is None or bool(np.count_nonzero(clocks.fresh))


def as_leaves(carry: Carry, variation: Tensor | None) -> Carry:
    """The carry as the leaves of a new graph, with a variation if times need gradients."""

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(tensor.is_floating_point())

    y, slope, memory = carry.point
    point = Point(leaf(y), None if slope is None else leaf(slope), tuple(map(leaf, memory)))
    return Carry(point, None if variation is None else leaf(torch.zeros_like(variation)))


def _detached(point: Point) -> Point:
    y, slope, memory = point
    return Point(y.detach(), None if slope is None else slope.detach(), tuple(x.detach() for x in memory))
