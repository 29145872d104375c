"""A linear Gaussian model of padded windows, whose every variance multiplies a known covariance.

    x = offset + shared · β + own · b + Σ processes + noise

β is the same for all subjects; b, the processes and the noise are each window's own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

_JITTER = 1e-6


class Block(NamedTuple):
    """Columns `(B, n, k)` whose coefficients share a variance.

    Attributes:
        usual: That variance, as long as the data say nothing.
        learned: Whether they may change it.
    """

    columns: np.ndarray
    usual: float
    learned: bool = True


def single(column: np.ndarray, usual: float, learned: bool = True) -> Block:
    return Block(column[..., None], usual, learned)


class Places(NamedTuple):
    """What the processes' covariances depend on.

    Attributes:
        warped: A clock on which the samples are about evenly spaced.
        growth: How far the mean curve has moved since time 0.
        height: The mean curve, from 0 at its least to 1 at its greatest.
        gate: 0 where there is no drug to vary, and otherwise 1.
    """

    clock: np.ndarray
    warped: np.ndarray
    growth: np.ndarray
    height: np.ndarray
    gate: np.ndarray


Processes = Callable[[Places, Places], Iterator[tuple[np.ndarray, float]]]
"""Gives each process's covariance between two sets of places that broadcast, and its usual variance."""


class Variances(NamedTuple):
    """One for each column of the shared, own and noise blocks, and one for each process."""

    shared: np.ndarray
    own: np.ndarray
    noise: np.ndarray
    processes: np.ndarray


@dataclass(frozen=True, eq=False)
class Terms:
    offset: np.ndarray
    shared_blocks: list[Block]
    own_blocks: list[Block]
    noise_blocks: list[Block]
    places: Places
    processes: Processes

    def plus(self, shared: list[Block], own: list[Block], noise: Sequence[Block] = ()) -> "Terms":
        return replace(
            self,
            shared_blocks=self.shared_blocks + shared,
            own_blocks=self.own_blocks + own,
            noise_blocks=[*self.noise_blocks, *noise],
        )

    @cached_property
    def shared(self) -> np.ndarray:
        return _joined(self.shared_blocks)

    @cached_property
    def own(self) -> np.ndarray:
        return _joined(self.own_blocks)

    @cached_property
    def noise(self) -> np.ndarray:
        """The variance that each part of the noise has at each place."""
        return _joined(self.noise_blocks) ** 2

    @cached_property
    def among(self) -> np.ndarray:
        """Each process's covariance within the windows, `(M, B, n, n)`."""
        return np.stack([covariance for covariance, _ in self._between(self)])

    def _between(self, other: "Terms") -> Iterator[tuple[np.ndarray, float]]:
        rows = Places(*(place[:, :, None] for place in self.places))
        return self.processes(rows, Places(*(place[:, None] for place in other.places)))

    @cached_property
    def blocks(self) -> list[Block]:
        """All that has a variance, in their order. A process counts as a block of one column."""
        processes = [single(variance, usual) for variance, usual in self.processes(self.places, self.places)]
        return [*self.shared_blocks, *self.own_blocks, *self.noise_blocks, *processes]

    @cached_property
    def block_of_column(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.blocks)), [block.columns.shape[-1] for block in self.blocks])

    def spread(self, variances: np.ndarray) -> Variances:
        """Gives each column its block's variance."""
        sizes = [array.shape[-1] for array in (self.shared, self.own, self.noise)]
        return Variances(*np.split(variances[self.block_of_column], np.cumsum(sizes)))

    def within(self, variances: Variances) -> np.ndarray:
        """The covariance of each window given β, `(B, n, n)`."""
        covariance = np.tensordot(variances.processes, self.among, 1) + (
            self.own * variances.own
        ) @ self.own.swapaxes(1, 2)
        diagonal(covariance)[:] += self.noise @ variances.noise + _JITTER
        return covariance

    def toward(self, other: "Terms", variances: Variances) -> np.ndarray:
        """The covariance with other measurements of the same subjects given β, `(B, n, m)`."""
        covariance = (self.own * variances.own) @ other.own.swapaxes(1, 2)
        for variance, (process, _) in zip(variances.processes, self._between(other), strict=True):
            covariance += variance * process
        return covariance

    def variance(self, variances: Variances) -> np.ndarray:
        """The diagonal of `within`."""
        processes = _joined(self.blocks[-len(variances.processes) :])
        return (
            self.own**2 @ variances.own
            + processes @ variances.processes
            + self.noise @ variances.noise
            + _JITTER
        )


def diagonal(matrices: np.ndarray) -> np.ndarray:
    """A view that can be written to."""
    return np.einsum("bii->bi", matrices)


def _joined(blocks: list[Block]) -> np.ndarray:
    return np.concatenate([block.columns for block in blocks], -1)
