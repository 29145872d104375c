"""Bounded pieces of records, so that the cost of a mixed model does not grow with their length."""

from dataclasses import dataclass

import numpy as np

from odeflow.workflows.series.dataset import Dataset, Ragged


@dataclass(frozen=True, eq=False)
class Windows:
    """`B` pieces of one variable's records, padded to `(B, n)`.

    Attributes:
        subject: `(B,)`.
        value: In own units.
        side: −1 or 1 for a censored value.
        real: False in the padding.
    """

    subject: np.ndarray
    clock: np.ndarray
    value: np.ndarray
    side: np.ndarray
    real: np.ndarray


class Track:
    """Some of one variable's observations, given by their rising `index`."""

    def __init__(self, data: Dataset, variable: int, index: np.ndarray):
        self.subject = data.subject[index]
        self.clock = data.time[index].astype(float)
        self.value = data.in_own_units(variable, index)
        self.side = data.censored[index]
        self.ragged = Ragged(self.subject, len(data))

    def anchors(self, subject: np.ndarray, clock: np.ndarray, size: int) -> np.ndarray:
        """A rank near each time. Times share one where they can, so that few windows serve them all."""
        counts = self.ragged.counts[subject]
        stride = size // 4
        later = (counts - self._rank(subject, clock) + stride // 2) // stride
        return np.maximum(counts - stride * later, 0) * (counts > size)

    def _rank(self, subject: np.ndarray, clock: np.ndarray) -> np.ndarray:
        """How many of each subject's values are at or before `clock`."""
        asked = np.append(np.zeros(len(self.subject), bool), np.ones(len(subject), bool))
        order = np.lexsort((asked, np.append(self.clock, clock), np.append(self.subject, subject)))
        before = np.empty(len(order), int)
        before[order] = np.cumsum(~asked[order])
        return before[asked] - self.ragged.starts[subject]

    def windows(self, subject: np.ndarray, anchor: np.ndarray, size: int) -> Windows:
        """Up to `size` values of each subject: all near the rank `anchor`, and ever fewer away from it."""
        counts = self.ragged.counts[subject, None]
        width = int(np.clip(counts.max(), 1, size))
        rank = np.tile(np.arange(width), (len(subject), 1))
        for row in np.flatnonzero(counts > size):
            rank[row] = _thinned(int(counts[row, 0]), int(anchor[row]), size)
        real = rank < counts
        index = np.where(real, self.ragged.starts[subject, None] + rank, len(self.clock))
        clock, value, side = (np.append(array, 0)[index] for array in (self.clock, self.value, self.side))
        return Windows(subject, clock, value, side, real)


def _thinned(count: int, anchor: int, size: int) -> np.ndarray:
    """The gaps grow steadily, and so fall on every phase of a cycle."""
    near = size // 2
    far = np.arange(1, size - near + 1)
    skipped = np.rint(np.geomspace(near, near + count - size, len(far) + 1)[1:] - near).astype(int)
    distance = np.append(np.arange(near), near - 1 + far + skipped)
    both = min(anchor, count - anchor)  # values on the shorter side
    alternating = anchor + np.where(distance % 2, distance // 2, -1 - distance // 2)
    one_sided = count - 1 - distance if anchor > both else distance
    return np.sort(np.where(distance < 2 * both, alternating, one_sided))
