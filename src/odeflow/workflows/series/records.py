"""A table's observations, doses, inputs and covariates, sorted into one form whatever the table's layout."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from odeflow.problem.errors import OdeflowWarning
from odeflow.workflows.tables.names import some


@dataclass(frozen=True, eq=False)
class Records:
    """Sorted records in the table's own units. `subject` indexes `ids`, and `variable` the variables.

    Attributes:
        ids: Each subject's id, as it was spelled.
        observations: The columns subject, time, variable and value; censored, which is −1 if the value is an
            upper limit and 1 if it is a lower one; and before, if it precedes a dose at the same time.
        doses: The columns subject, time, kind and amount; duration, which is 0 unless it is an infusion;
            interval, which is 0 unless it ends an endless series; reset, if that series replaces the earlier
            doses; and the row that orders it among the samples of its time.
        inputs: The columns subject, input, time and value.
        covariates: A row for each subject.
        first: The time of each subject's first row.
        origins: Each subject's time 0, if the user stated it.
    """

    ids: list[str]
    observations: pd.DataFrame
    doses: pd.DataFrame
    inputs: pd.DataFrame
    covariates: pd.DataFrame
    first: np.ndarray
    origins: np.ndarray | None = None

    def named(self, subjects: Iterable[int]) -> str:
        """The ids of the first few of these subjects, for a message."""
        return some([self.ids[k] for k in subjects])


def warn(message: str) -> None:
    warnings.warn(message, OdeflowWarning, stacklevel=3)
