"""The path over one step, the outputs that are read from it, and their assembly into `ys`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.integrate.timeline import Timeline
from odeflow.methods.base import Interpolant
from odeflow.problem.devices import float64_device, moved
from odeflow.problem.schedule import directions


class Variation(NamedTuple):
    """Zeros `[clocks]` that carry the gradients of a step's first time and of its size."""

    t: Tensor
    h: Tensor


@dataclass(eq=False)
class LocalInterpolation:
    """Evaluates a step's interpolant. States are `[clocks, -1]` here: one row of values per clock.

    Attributes:
        start: Each clock's time at the beginning of the step, and `h` its signed size, on the host.
        bridge: As in `Trial`.
    """

    system: System
    y0: Tensor
    interpolant: Callable[[], Interpolant]
    start: np.ndarray
    h: np.ndarray
    variation: Variation | None = None
    bridge: Callable[[np.ndarray], Tensor | None] | None = None

    @property
    def y(self) -> Tensor:
        return self.y0.reshape(self.system.clocks, -1)

    @cached_property
    def polynomial(self) -> tuple[Tensor, np.ndarray]:
        """The interpolant's slopes `[J, clocks, -1]` and weights `[J, degree]`."""
        slopes, weights = self.interpolant()
        del self.interpolant  # A dense solution must not keep the whole trial.
        stacked = slopes if isinstance(slopes, Tensor) else torch.stack(list(slopes))
        return stacked.reshape(len(slopes), self.system.clocks, -1), weights

    def at(self, clock: np.ndarray, elapsed: np.ndarray, variation: Tensor | None = None) -> Tensor:
        """The states `[n, -1]` of the clocks `[n]`, each a signed time `elapsed` after its start.

        Args:
            variation: Zeros that carry the gradient of those times themselves, not of `elapsed`.
        """
        slopes, weights = self.polynomial
        # Weights are summed in float64: the polynomial's coefficients are large and cancel.
        h = np.where(self.h == 0, 1.0, self.h)[clock]
        if variation is None and self.variation is None:
            powers = (elapsed / h)[:, None] ** np.arange(weights.shape[1])
            mix = self.system.tensor(elapsed[:, None] * (powers @ weights.T))
        else:
            mix = self._differentiable_mix(self.system.tensor(clock), elapsed, h, variation)
        if self.system.clocks == 1:
            # Not addmm, which on some processors rounds each term to y's last place, so that the path wavers.
            return self.y + mix.mm(slopes.squeeze(1))
        index = self.system.tensor(clock)
        return self.y[index] + (mix.T[..., None] * slopes[:, index]).sum(0)

    def _differentiable_mix(
        self, index: Tensor, elapsed: np.ndarray, h: np.ndarray, variation: Tensor | None
    ) -> Tensor:
        device = float64_device(self.y.device)
        since, size, weights = (torch.from_numpy(x).to(device) for x in (elapsed, h, self.polynomial[1]))
        if variation is not None:
            since = since + variation.to(device)
        if self.variation:
            since = since - self.variation.t[index].to(device)
            size = size + self.variation.h[index].to(device)
        theta = (since / size)[:, None]
        mix = weights[:, -1]
        for coefficient in weights.T.flip(0)[1:]:
            mix = mix * theta + coefficient
        return moved(since[:, None] * mix, self.y.device, self.y.dtype)


class Saved(NamedTuple):
    """States `[n, -1]`, and for each its slot: output index · number of clocks + clock."""

    slots: np.ndarray
    values: Tensor


def _pairs(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (index, clock) with first[clock] <= index < last[clock]."""
    if len(first) == 1:
        index = np.arange(first.item(), last.item())
        return index, np.zeros(len(index), int)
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
    if path.variation:
        variation = timeline.output_variations.reshape(-1)[timeline.system.tensor(slots)]
        values = path.at(clock, elapsed, variation)
    elif len(first) == 1 and {0.0, path.h.item()}.issuperset(elapsed.tolist()):
        return Saved(slots, torch.cat([y_end.reshape(1, -1) if time else path.y for time in elapsed]))
    else:
        values = path.at(clock, elapsed)
    if path.bridge:
        values = _with_bridge(values, path, index - first[clock], clock, timeline.outputs[index, clock])
    if timeline.is_smooth and index[-1] == len(timeline.outputs) - 1:
        # A grid's last output is the step's own end, which has the same bits however it is asked for.
        values = torch.cat([values[:-1], y_end.reshape(1, -1)])
    return Saved(slots, values)


def _with_bridge(
    values: Tensor, path: LocalInterpolation, turn: np.ndarray, clock: np.ndarray, positions: np.ndarray
) -> Tensor:
    """Adds the noise between the step's ends. Each clock's outputs take turns; the rest stay at the start."""
    assert path.bridge is not None
    system = path.system
    table = np.tile(path.start * directions(system.problem.schedule.times), (turn.max() + 1, 1))
    table[turn, clock] = positions
    gaps = path.bridge(table)
    if gaps is None:
        return values
    return values + gaps.reshape(table.size, -1)[system.tensor(turn * system.clocks + clock)]


def hold(system: System, y: Tensor, first: np.ndarray, last: np.ndarray) -> Saved:
    """The same state for each clock's outputs from `first` up to `last`."""
    index, clock = _pairs(first, last)
    return Saved(index * len(first) + clock, y.reshape(len(first), -1)[system.tensor(clock)])


def picked(system: System, by_slot: Tensor, slots: np.ndarray) -> Tensor:
    """The rows of `by_slot` for the slots of one `Saved`, which follow each other under one clock."""
    return by_slot[slots[0] : slots[-1] + 1] if system.clocks == 1 else by_slot[system.tensor(slots)]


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
