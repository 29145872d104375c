"""The rows that fit a density and those that validate it, dequantised."""

from typing import NamedTuple

import numpy as np

from odeflow.workflows.density.columns import shuffled_groups, split_rows
from odeflow.workflows.density.model import Density
from odeflow.workflows.density.rounding import Grid, dequantize

_HELD_OUT = 0.1
_MOST_HELD_OUT = 2000
_FOLDS = 5
_POOL_ROWS = 200_000


class Split(NamedTuple):
    """A table's complete rows, parted for training.

    Attributes:
        rows: Those to fit, as they were written, in random order.
        folds: The fold of each, for cross-validation. Copies of a row share one.
        pool: The rows several times over, each time at another place in its cell.
        held_out: The validation rows.
    """

    rows: np.ndarray
    folds: np.ndarray
    pool: np.ndarray
    held_out: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, grids: list[Grid], seed: int) -> "Split":
        rng = np.random.default_rng(seed)
        held = split_rows(values, _HELD_OUT, _MOST_HELD_OUT, rng)
        rows = rng.permutation(values[~held])
        held_out = rng.permutation(values[held])[: 2 * _MOST_HELD_OUT]
        repeats = int(np.clip(_POOL_ROWS // len(rows), 1, 16))
        pool = dequantize(np.tile(rows, (repeats, 1)), grids, rng)
        held_out = dequantize(held_out, grids, rng)
        return cls(rows, shuffled_groups(rows, rng) % _FOLDS, pool, held_out)

    @property
    def once(self) -> np.ndarray:
        """Each row to fit, dequantised once."""
        return self.pool[: len(self.rows)]

    def score(self, model: Density) -> float:
        """The negative log-likelihood of a validation row."""
        return -float(model.log_prob(self.held_out).mean())
