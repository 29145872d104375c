"""The second cotangent of a reverse pass in Python, which estimates the error of the first.

gradients/refinement.py has the mathematics, and kernels/reverse.h does the same.
"""

from collections.abc import Sequence

from torch import Tensor

from odeflow.backends.protocol import Cotangents, Estimate
from odeflow.field.system import System
from odeflow.integrate.state import Move
from odeflow.problem.problem import Inputs


def by_slot(system: System, cotangents: Cotangents, ys: Sequence[Tensor]) -> Tensor:
    """The cotangents of the outputs, with a row for each slot of `Saved`."""
    of_ys = cotangents.filled(ys)
    return system.layout.pack(of_ys, (len(of_ys[0]),)).reshape(len(of_ys[0]) * system.clocks, -1)


def seed(
    system: System, move: Move, of_start: Tensor | None, of_end: Tensor | None, of_slots: Tensor
) -> Tensor:
    """The cotangent of a step's deviation: how much the loss depends on the states that the step makes."""
    assert move.record is not None
    total = of_slots.new_zeros(system.clocks, of_slots.shape[1])
    for part in move.saved:
        total.index_add_(0, system.tensor(part.slots % system.clocks), of_slots[system.tensor(part.slots)])
    total = total.view(system.layout.rows, system.layout.width)
    total = total if of_end is None else total + of_end
    if move.record.hits and of_start is not None:  # The loss may depend on the event's time alone.
        total = of_start.where(system.column(move.record.hits.fired), total)
    return total.where(system.column(move.record.accepted), 0)


def estimates(values: Inputs, gradients: Inputs, errors: Inputs) -> list[Estimate]:
    """One for each input that has a gradient."""
    triples = zip(values.flat(), gradients.flat(), errors.flat(), strict=True)
    return [Estimate(*triple) for triple in triples if triple[1] is not None and triple[2] is not None]
