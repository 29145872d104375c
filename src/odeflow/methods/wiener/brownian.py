"""Wiener processes as a function of the seed, the row and the time, as in the kernels' brownian.h.

At the fraction θ of a cell of length H, a process has moved by √H (θ ξ₀ + bridge(θ)). The bridge is Lévy's
construction: level l halves the cell l times, and adds a tent of normal height on the part that holds θ. The
last level has an arch in place of its tent, which makes up the variance of all finer ones.

Each normal number belongs to a *node*: 0 for ξ₀, 2ˡ + k for part k of level l, and those from `AREAS` on for
the areas of steps. The generator's key is the seed and the row. Its counter is the cell, the node, the group
of four processes, and the grid's label.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.methods.wiener.cells import Cells
from odeflow.methods.wiener.threefry import WORDS, normals, signs, threefry

LEVELS = 16
AREAS = 2 ** (LEVELS + 1)

_AHEAD = 2**15
_MOST_CELLS_AHEAD = 64
"""The generator takes 400 operations however few its counters are, so it runs on about so many at once."""

_MOST_COUNTERS = 2**20

_Kind = Callable[[Sequence[Tensor], torch.dtype], Tensor]


class Brownian:
    """Those of one solve. Results are `[..., rows, processes]`, and arguments `[..., clocks]`."""

    def __init__(self, system: System, step_size: float) -> None:
        noise = system.problem.terms.noise
        assert noise is not None
        self.system = system
        self.form = noise.form
        self.cells = Cells.of(system.problem.schedule, step_size)
        self._groups = self._words(np.arange(-(-self.form.processes // WORDS)))
        self._seed = [self._words(np.array([half])) for half in (noise.seed % 2**32, noise.seed >> 32)]
        self._rows = np.arange(self.form.rows)
        counters = len(self._groups) * self.form.rows
        self._ahead = max(min(_AHEAD // counters, _MOST_CELLS_AHEAD), 1)
        self._blocks: dict[int, tuple[int, Tensor]] = {}

    def _words(self, values: np.ndarray) -> Tensor:
        return self.system.tensor(values.astype(np.int64).astype(np.int32))

    def _generated(self, cell: np.ndarray, node: np.ndarray, row: np.ndarray, *kinds: _Kind) -> Tensor:
        """`[kinds, ..., processes]`."""
        label = self.cells.label if len(self.cells.label) == 1 else self.cells.label[row]
        of_cell, of_node, of_label, of_row = (self._words(x[..., None]) for x in (cell, node, label, row))
        key = [*self._seed, of_row, torch.zeros_like(self._seed[0])]
        words = threefry([of_cell, of_node, self._groups, of_label], key)
        numbers = torch.stack([kind(words, self.system.layout.dtype) for kind in kinds])
        return numbers.flatten(-2)[..., : self.form.processes]

    def draws(self, passed: np.ndarray, node: np.ndarray) -> Tensor:
        """The normal numbers and the signs of every row, at that node of the cells after so many."""
        is_alike = len(passed) == 1 or not (np.ptp(passed) or np.ptp(node))
        if not (is_alike and node.item(0) in (0, AREAS)):
            return self._generated(self.cells.number(passed), node, self._rows, normals, signs)
        block, place = divmod(int(passed.item(0)), self._ahead)
        known = self._blocks.get(node.item(0))
        if known is None or known[0] != block:
            cells = self.cells.number(block * self._ahead + np.arange(self._ahead)[:, None])
            known = block, self._generated(cells, node, self._rows, normals, signs)
            self._blocks[node.item(0)] = known
        return known[1][:, place]

    def bridge(self, passed: np.ndarray, fractions: np.ndarray) -> Tensor:
        """At fractions `[n, clocks]` of the cells after so many, which count as one unit long."""
        layout = self.system.layout
        shape = (len(fractions), self.form.rows)
        total = torch.zeros((*shape, self.form.processes), dtype=layout.dtype, device=layout.device)
        fractions = np.broadcast_to(fractions, shape)
        cells = np.broadcast_to(self.cells.number(passed), self.form.rows)
        inside = np.flatnonzero((fractions > 0) & (fractions < 1))
        most = max(_MOST_COUNTERS // ((LEVELS + 1) * len(self._groups)), 1)
        for first in range(0, len(inside), most):
            places = inside[first : first + most]
            index, row = np.divmod(places, self.form.rows)
            nodes, heights = _tents(fractions[index, row])
            (numbers,) = self._generated(cells[row], nodes, row, normals)
            terms = numbers * self.system.tensor(heights[..., None])
            total.flatten(0, 1)[self.system.tensor(places)] = terms.sum(0)
        return total


def _tents(fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[levels, n]`: the nodes over those fractions, and their standard deviations there."""
    parts = 2.0 ** np.arange(LEVELS + 1)[:, None]
    part, within = np.divmod(fractions * parts, 1)
    heights = np.minimum(within, 1 - within)
    heights[-1] = np.sqrt(within[-1] * (1 - within[-1]))
    return parts + part, heights / np.sqrt(parts)


class Increment:
    """What the processes do in one step, between two positions in the same cell."""

    def __init__(self, brownian: Brownian, start: np.ndarray, end: np.ndarray) -> None:
        self._brownian = brownian
        self._cells = brownian.cells
        counts = self._cells.before(np.array([start, end]))
        self._passed = np.floor(counts[0])
        self._ends = self._cells.fraction(counts, self._passed)
        self._share = self._ends[1] - self._ends[0]

    def _scaled(self, values: Tensor, factor: np.ndarray | float) -> Tensor:
        return values * self._brownian.system.column(factor * np.sqrt(self._cells.size))

    @cached_property
    def _of_cell(self) -> Tensor:
        return self._brownian.draws(self._passed, np.zeros(1, int))

    @cached_property
    def _bridges(self) -> Tensor | None:
        """At its two ends, unless those are the cell's."""
        is_cut = ((self._ends > 0) & (self._ends < 1) & (self._share != 0)).any()
        return self._brownian.bridge(self._passed, self._ends) if is_cut else None

    @cached_property
    def change(self) -> Tensor:
        """ΔW."""
        straight = self._scaled(self._of_cell[0], self._share)
        if self._bridges is None:
            return straight
        return straight + self._scaled(self._bridges[1] - self._bridges[0], 1.0)

    @cached_property
    def area(self) -> Tensor:
        """The mean by which W lies above its chord: the space-time Lévy area, of variance |h| / 12."""
        node = AREAS + np.floor(self._ends.min(0) * 2**LEVELS)
        return self._scaled(self._brownian.draws(self._passed, node)[0], np.sqrt(np.abs(self._share) / 12))

    @cached_property
    def sign(self) -> Tensor:
        """±√|h|, independent of the others."""
        return self._scaled(self._of_cell[1], np.sqrt(np.abs(self._share)))

    def off_chord(self, positions: np.ndarray) -> Tensor | None:
        """By how much W lies above its chord at positions `[n, clocks]`. None if all are at its ends."""
        fractions = self._cells.fraction(self._cells.before(positions), self._passed)
        is_inside = (fractions != self._ends[0]) & (fractions != self._ends[1])
        if not is_inside.any():
            return None
        system = self._brownian.system
        gap = self._brownian.bridge(self._passed, fractions * is_inside)
        if self._bridges is not None:
            along = (fractions - self._ends[0]) / np.where(is_inside, self._share, 1)
            gap = gap - self._bridges[0].lerp(self._bridges[1], system.tensor(along[..., None]))
        return gap * system.tensor((is_inside * np.sqrt(self._cells.size))[..., None])
