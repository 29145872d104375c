"""The dense output of a kernel: the polynomial of each step, which PyTorch evaluates."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebpts1
from torch import Tensor

from odeflow.backends.native.compiler.lowered import Lowered
from odeflow.backends.protocol import PiecewisePath
from odeflow.integrate.dense import checked_positions
from odeflow.methods.base import Method
from odeflow.problem.columns import SortedColumns
from odeflow.problem.schedule import Schedule, directions


def path_arrays(field: Lowered, method: Method, steps: int, like: Tensor) -> dict[str, Any]:
    """Those of a `Job`, with room for so many steps."""
    assert method.scheme is not None
    clocks = 1 if field.one_clock else field.rows
    terms = method.scheme.interpolant.shape[1] + 1
    return {
        "steps": np.full((steps, clocks), np.inf),
        "spans": np.zeros((steps, clocks)),
        "path": like.new_empty((steps, terms, field.rows, sum(field.widths))),
    }


@dataclass(frozen=True, eq=False)
class KernelPath(PiecewisePath):
    """The arrays of positions are `[steps, clocks]`, and infinite after a clock's last step.

    Attributes:
        lengths: Those of the steps before an event cut them short, over which their polynomials run.
        terms: Per leaf `[steps, degree + 1, clocks, -1]`, as in kernels/state.h, and then y.
        last: Per leaf, what a clock holds beyond its last step: its state at an event, or NaN.
        at_nodes: Per leaf, shaped like `terms`, the states that carry the gradient.
    """

    schedule: Schedule
    direction: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    lengths: np.ndarray
    sorted_ends: SortedColumns
    counts: np.ndarray
    terms: list[Tensor]
    last: list[Tensor]
    at_nodes: list[Tensor] | None = None

    @classmethod
    def of(cls, schedule: Schedule, field: Lowered, arrays: dict[str, Any], ys: list[Tensor]) -> "KernelPath":
        counts = np.isfinite(arrays["steps"]).sum(0)
        steps = max(int(counts.max()), 1)
        ends = arrays["steps"][:steps]
        direction = directions(schedule.times) * np.ones(len(counts))
        starts = np.concatenate([schedule.times[:1] * direction, ends[:-1]])
        parts = arrays["path"][:steps].split(field.widths, -1)
        terms = [part.reshape(*part.shape[:2], len(counts), -1) for part in parts]
        last = [leaf[-1].clone() for leaf in ys]
        lengths = arrays["spans"][:steps]
        return cls(schedule, direction, starts, ends, lengths, SortedColumns(ends), counts, terms, last)

    @property
    def _fractions(self) -> np.ndarray:
        """Strictly inside a step, so that no jump at its ends comes between a node and its polynomial."""
        return (1 + chebpts1(self.terms[0].shape[1])) / 2

    def nodes(self) -> np.ndarray:
        end = self.schedule.times[-1] * self.direction
        starts, ends = (np.where(np.isfinite(self.ends), x, end)[:, None] for x in (self.starts, self.ends))
        positions = np.minimum(starts + self._fractions[:, None] * (ends - starts), ends)
        return positions.reshape(-1, len(self.counts)) * self.direction

    def differentiable(self, at_nodes: list[Tensor], last: list[Tensor]) -> "KernelPath":
        shaped = [leaf.reshape(terms.shape) for leaf, terms in zip(at_nodes, self.terms, strict=True)]
        return replace(self, at_nodes=shaped, last=last)

    def __call__(self, times: Tensor) -> list[Tensor]:
        positions = checked_positions(self.schedule, times, len(self.counts))
        clock = np.arange(len(self.counts))
        # Going forward, a time on a stop includes its jump.
        passed = np.where(self.direction > 0, np.nextafter(positions, np.inf), positions)
        step = np.minimum(self.sorted_ends.count_below(passed), np.maximum(self.counts - 1, 0))
        is_held = (positions > self.ends[step, clock]) | (self.counts == 0)
        elapsed = torch.from_numpy(np.where(is_held, 0, positions - self.starts[step, clock]))
        if times.requires_grad:
            elapsed = elapsed + (times - times.detach()).cpu() * torch.from_numpy(self.direction * ~is_held)
        index = torch.from_numpy(step), slice(None), torch.from_numpy(clock)
        weights = self._weights(elapsed, self.lengths[step, clock])
        leaves = [_mixed(weights, terms[index]) for terms in self.terms]
        if self.at_nodes and torch.is_grad_enabled():
            weights = self._node_weights(
                elapsed, np.where(is_held, 0, self.ends[step, clock] - self.starts[step, clock])
            )
            changes = [_mixed(weights, _change(nodes[index])) for nodes in self.at_nodes]
            leaves = [leaf + change for leaf, change in zip(leaves, changes, strict=True)]
        held = torch.from_numpy(is_held)[..., None]
        pairs = zip(self.last, leaves, strict=True)
        return [y.reshape(len(clock), -1).where(held, leaf).view(len(step), *y.shape) for y, leaf in pairs]

    def _weights(self, elapsed: Tensor, lengths: np.ndarray) -> Tensor:
        """Those of the terms, in the basis of kernels/stages.h."""
        theta = _fraction(elapsed, lengths)
        since = (elapsed * torch.from_numpy(self.direction))[..., None]
        higher = since * theta * _powers(2 * theta - 1, self.terms[0].shape[1] - 2)
        return torch.cat([since, higher, torch.ones_like(since)], -1)

    def _node_weights(self, elapsed: Tensor, lengths: np.ndarray) -> Tensor:
        """Lagrange's. A change of the inputs changes each step by a polynomial, which its nodes determine."""
        vandermonde = np.vander(2 * self._fractions - 1, increasing=True)
        return _powers(2 * _fraction(elapsed, lengths) - 1, len(vandermonde)) @ torch.from_numpy(
            np.linalg.inv(vandermonde)
        )


def _fraction(elapsed: Tensor, lengths: np.ndarray) -> Tensor:
    rates = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
    return (elapsed * torch.from_numpy(rates))[..., None]


def _powers(x: Tensor, count: int) -> Tensor:
    """By products, which have all their derivatives at zero too."""
    powers = [torch.ones_like(x)]
    while len(powers) < count:
        powers.append(powers[-1] * x)
    return torch.cat(powers, -1)[..., :count]


def _mixed(weights: Tensor, terms: Tensor) -> Tensor:
    """The small terms are summed first."""
    products = weights.to(terms.dtype)[..., None] * terms
    return products[..., :-1, :].sum(-2) + products[..., -1, :]


def _change(values: Tensor) -> Tensor:
    """Zeros with their gradient."""
    return (values - values.detach()).where(values.isfinite(), 0)
