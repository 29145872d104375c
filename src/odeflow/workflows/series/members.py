"""What every model in a forecaster's pool can do."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.training.loop import Loss, Plan

NORMAL_WIDTH = 1.645  # the half-width of a normal's 90% band, in standard deviations


class Cells(NamedTuple):
    """What is asked for: a subject, a time in model units and a variable, `(N,)` each."""

    subject: np.ndarray
    clock: np.ndarray
    variable: np.ndarray

    def take(self, index: np.ndarray) -> "Cells":
        return Cells(*(array[index] for array in self))


class Run(NamedTuple):
    """How to train some networks: their loss, the number of rows that it draws from, and the usual plan."""

    loss: Loss
    rows: int
    plan: Plan
    optimizer: torch.optim.Optimizer | None = None


class Link(Protocol):
    """Between a variable's own units and a scale on which a member's errors are normal."""

    def forward(self, y: np.ndarray) -> np.ndarray: ...

    def around(self, centre: np.ndarray, deviation: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The values, in own units, at `offsets` from the centres of forecasts."""


class Member(Protocol):
    @property
    def links(self) -> Sequence[Link]:
        """One for each variable."""

    def normals(self, history: Dataset, cells: Cells) -> np.ndarray:
        """Returns `(3, N)`, on the links' scales and NaN where it has no forecast.

        These are the centre, the standard deviation of a new measurement, and the least half-width of a band.
        """
