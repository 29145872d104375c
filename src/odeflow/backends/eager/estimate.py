"""The second cotangent of a reverse pass in Python, which estimates the error of the first.

gradients/refinement.py has the mathematics, and kernels/reverse.h does the same.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.protocol import Cotangents
from odeflow.control import sampling
from odeflow.field.partials import summed
from odeflow.field.system import System
from odeflow.integrate.options import Options
from odeflow.integrate.outputs import picked
from odeflow.integrate.state import Move, Record
from odeflow.problem.solution import Outcome


def by_slot(system: System, cotangents: Cotangents, ys: Sequence[Tensor]) -> Tensor:
    """The cotangents of the outputs, with a row for each slot of `Saved`."""
    of_ys = cotangents.filled(ys)
    return system.layout.pack(of_ys, (len(of_ys[0]),)).reshape(len(of_ys[0]) * system.clocks, -1)


def seed(
    system: System,
    move: Move,
    of_start: Tensor | None,
    of_end: Tensor | None,
    of_slots: Tensor,
    weight: float,
) -> Tensor:
    """The cotangent of a step's deviation: how much the loss depends on the states that the step makes."""
    assert move.record is not None
    shape = system.layout.rows, system.layout.width
    of_outputs = (_per_clock(system, part.slots, of_slots).reshape(shape) for part in move.saved)
    total = reduce(summed, of_outputs, of_end)
    if total is None:
        total = of_slots.new_zeros(shape)
    if move.record.hits and of_start is not None:  # The loss may depend on the event's time alone.
        total = of_start.where(system.column(move.record.hits.fired), total)
    if system.clocks > 1:
        total = total.where(system.column(move.record.accepted), 0)
    return total if weight == 1 else weight * total


def _per_clock(system: System, slots: np.ndarray, of_slots: Tensor) -> Tensor:
    """The sum of the cotangents of each clock's outputs among `slots`."""
    rows = picked(system, of_slots, slots)
    if system.clocks == 1:
        return rows.sum(0)
    total = of_slots.new_zeros(system.clocks, of_slots.shape[1])
    return total.index_add_(0, system.tensor(slots % system.clocks), rows)


class Sample(NamedTuple):
    """The steps that are checked for all: those at evenly spaced positions, and those beside a stop.

    No error is carried through the others. Each error of λ is taken to keep its share of λ instead.
    """

    origin: float
    spacing: float
    last_segment: int
    power: float

    @classmethod
    def of(cls, system: System, options: Options, outcome: Outcome, last: int) -> "Sample | None":
        """None where every step is to be checked."""
        is_small = system.layout.rows * system.layout.width <= sampling.FEW_ENTRIES
        if is_small or system.clocks > 1 or options.method.tableau is None or system.binding.remembers:
            return None
        first = system.problem.schedule.times.item(0)
        travel = outcome.reached_t.item(0) - first
        points = max(int(outcome.stats.accepted[0]) // sampling.STRIDE, 1)
        power = sampling.power(system.binding.survey.has_kinks)
        return cls(first * math.copysign(1, travel), abs(travel) / points, last, power) if travel else None

    def weight(self, record: Record) -> float:
        """For how many steps this one stands."""
        start, end, lands, segment = (part.item() for part in record.interval)
        low, high = (math.floor((x - self.origin) / self.spacing + sampling.PHASE) for x in (start, end))
        if high > low:
            return min(max(self.spacing / (end - start), 1), sampling.STRIDE) ** self.power
        return float(
            (lands and segment < self.last_segment) or (segment and record.state.clocks.fresh.item())
        )


def share_of(error: Tensor | None, cotangent: Tensor | None) -> Tensor | None:
    """The error, in units of the cotangent's norm."""
    if error is None or cotangent is None:
        return None
    size = torch.linalg.vector_norm(cotangent)
    return (error / size).where(size > 0, 0)


def at_size_of(share: Tensor | None, cotangent: Tensor | None) -> Tensor | None:
    """The inverse of `share_of`."""
    return None if share is None or cotangent is None else share * torch.linalg.vector_norm(cotangent)
