"""The outputs that a step writes, and their assembly into `ys`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.integrate.interpolation import LocalInterpolation
from odeflow.integrate.timeline import Timeline


class Saved(NamedTuple):
    """States `[n, -1]`, and for each its slot: output index · number of clocks + clock."""

    slots: np.ndarray
    values: Tensor


def _pairs(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (index, clock) with first[clock] <= index < last[clock]."""
    counts = last - first
    clock = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(clock)) + (last - counts.cumsum())[clock], clock


def interpolate(
    timeline: Timeline, path: LocalInterpolation, y_end: Tensor, first: np.ndarray, last: np.ndarray
) -> Saved:
    """Each clock's outputs from `first` up to `last`, which lie in the step that ends at `y_end`."""
    index, clock = _pairs(first, last)
    elapsed = timeline.outputs[index, clock] * timeline.direction[clock] - path.start[clock]
    slots = index * len(first) + clock
    at_end = elapsed == path.h[clock]
    if path.variation:
        variation = timeline.output_variations.reshape(-1)[timeline.system.tensor(slots)]
        values = path.at(clock, elapsed, variation)
    elif len(first) == 1 and ((elapsed == 0) | at_end).all():
        return Saved(slots, torch.cat([y_end.reshape(1, -1) if time else path.y for time in elapsed]))
    else:
        values = path.at(clock, elapsed)
    if len(first) == 1 and index[-1] == len(timeline.outputs) - 1 and at_end[-1]:
        # The last output is the step's own end, which has the same bits however it is asked for.
        values = torch.cat([values[:-1], y_end.reshape(1, -1)])
    return Saved(slots, values)


def hold(system: System, y: Tensor, first: np.ndarray, last: np.ndarray) -> Saved:
    """The same state for each clock's outputs from `first` up to `last`."""
    index, clock = _pairs(first, last)
    return Saved(index * len(first) + clock, y.reshape(len(first), -1)[system.tensor(clock)])


def assemble(system: System, saved: Sequence[Saved]) -> Tensor:
    """`[T, rows, width]`, with NaN in the slots that no clock reached."""
    layout = system.layout
    count = len(system.problem.schedule.times)
    shape = (count, layout.rows, layout.width)
    if not saved:
        return torch.full(shape, torch.nan, dtype=layout.dtype, device=layout.device)
    slots = np.concatenate([part.slots for part in saved])
    values = torch.cat([part.values for part in saved])
    if system.clocks > 1 or len(slots) < count:
        source = np.full(count * system.clocks, len(slots))
        source[slots] = np.arange(len(slots))
        values = torch.cat([values, torch.full_like(values[:1], torch.nan)])[system.tensor(source)]
    return values.reshape(shape)
