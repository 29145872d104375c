"""The step of a method for noise, as in the kernels' stochastic.h."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.methods.base import Interpolant, Method, Point, Step, Trial
from odeflow.methods.explicit.runge_kutta import Weights, nonzero
from odeflow.methods.scheme import Scheme
from odeflow.methods.stochastic.schemes import Recipe
from odeflow.methods.wiener.brownian import Increment
from odeflow.problem.noise import MATRIX_KINDS

_PARTS = ("change", "area", "sign")


class StochasticRungeKutta(Method):
    """With the K of schemes.py, Yᵢ = y + Σⱼ aᵢⱼKⱼ + lagᵢ·(z - y) and y₁ = y + Σᵢ bᵢKᵢ.

    A method with a lag keeps z - y in its memory, where z is the last stage's Y.
    """

    order = 1

    def __init__(self, recipe: Recipe) -> None:
        self.name = recipe.name
        self._scheme = scheme = recipe.scheme
        assert scheme.noise is not None
        self._rows = list(map(nonzero, scheme.a))
        self._solution = nonzero(scheme.b)
        self._mixes = list(map(nonzero, scheme.noise))

    @property
    def scheme(self) -> Scheme:
        return self._scheme

    @property
    def is_explicit(self) -> bool:
        return True

    def start(self, system: System, t: Tensor, y: Tensor, is_adaptive: bool) -> Point:
        return Point(y, system(t, y), () if self._scheme.lag is None else (torch.zeros_like(y),))

    def attempt(self, step: Step, start: Point) -> Trial:
        assert start.slope is not None and step.noise is not None
        system = step.system
        slope = start.slope
        terms = [slope * step.h]
        t, *later = step.times(self._scheme.c[1:])
        y = self._stage_point(1, start, terms)
        field_state = system.binding.snapshot()
        first = system.diffusion(t, y)
        terms.append(_product(system, first, _mixed(step.noise, self._mixes[1])))
        for stage, t in enumerate(later, 2):
            y = self._stage_point(stage, start, terms)
            if not self._mixes[stage]:
                slope = system(t, y)
                terms.append(slope * step.h)
                continue
            # Under dropout, the difference of two diffusions is to show only how they depend on y.
            system.binding.state.restore(field_state)
            diffusion = system.diffusion(t, y) if self._rows[stage] or self._scheme.c[stage] else first
            terms.append(_product(system, diffusion, _mixed(step.noise, self._mixes[stage])))
        change = _summed(self._solution, terms)
        end = start.y + change
        point = Point(end) if self._scheme.lag is None else Point(end, slope, (y - end,))
        return Trial(point, partial(_chord, change, step.h), bridge=partial(_bridge, step, first))

    def _stage_point(self, stage: int, start: Point, terms: Sequence[Tensor]) -> Tensor:
        y = start.y + _summed(self._rows[stage], terms) if self._rows[stage] else start.y
        return y if self._scheme.lag is None else y.add(start.memory[0], alpha=self._scheme.lag[stage])


def _summed(weights: Weights, terms: Sequence[Tensor] | dict[int, Tensor]) -> Tensor:
    """Not in place, since `vmap` may have mapped one term and not another."""
    (index, weight), *rest = weights
    total = terms[index] if weight == 1 else terms[index] * weight
    for index, weight in rest:
        total = total.add(terms[index], alpha=weight)
    return total


def _mixed(increment: Increment, weights: Weights) -> Tensor:
    return _summed(weights, {index: getattr(increment, _PARTS[index]) for index, _ in weights})


def _product(system: System, diffusion: Sequence[Tensor], w: Tensor) -> Tensor:
    """g·w as packed states `[..., rows, width]`, from w `[..., rows, processes]`."""
    assert system.problem.terms.noise is not None
    kind, rows, processes, _ = system.problem.terms.noise.form
    layout = system.layout
    lead = tuple(w.shape[:-2])
    if kind in MATRIX_KINDS:
        # Not a matrix product, which could round to TF32, and gives a row other bits in another batch.
        leaves = [(g.reshape(rows, -1, processes) * w[..., None, :]).sum(-1) for g in diffusion]
    else:
        flat = [g.reshape(rows, -1) for g in diffusion]
        factors = [w] * len(flat) if kind == "scalar" else w.split([g.shape[1] for g in flat], -1)
        leaves = list(map(torch.mul, flat, factors))
    leaves += [w.new_zeros((*lead, *shape)) for shape in layout.shapes[len(leaves) :]]
    return layout.pack(leaves, lead)


def _chord(change: Tensor, h: Tensor) -> Interpolant:
    is_long = h.abs() > torch.finfo(h.dtype).tiny
    return Interpolant([change * is_long / h.where(is_long, 1)], np.ones((1, 1)))


def _bridge(step: Step, diffusion: Sequence[Tensor], positions: np.ndarray) -> Tensor | None:
    assert step.noise is not None
    gap = step.noise.off_chord(positions)
    return None if gap is None else _product(step.system, diffusion, gap)
