"""Calibrates 90% bands on held-out errors, and states forecasts in the table's own units."""

import numpy as np
import pandas as pd

from odeflow.workflows.series.scaling import Transform

COVERAGE = 0.9
NORMAL_WIDTH = 1.645  # the half-width of a normal's 90% band, in standard deviations
_PRIOR_ERRORS = 60  # a variable's own width counts for half once it has this many errors
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(15)


def calibrate(errors: np.ndarray, variable: np.ndarray, variables: int) -> np.ndarray:
    """Returns each variable's half-width, from errors in predicted standard deviations.

    It is the split-conformal quantile of the variable's own errors, drawn toward that of all errors.
    """
    if not len(errors):
        return np.full(variables, NORMAL_WIDTH)
    common = _quantile(errors)
    widths = np.full(variables, common)
    for k in np.unique(variable):
        own = errors[variable == k]
        widths[k] += (_quantile(own) - common) * len(own) / (len(own) + _PRIOR_ERRORS)
    return widths


def _quantile(errors: np.ndarray) -> float:
    return float(np.quantile(np.abs(errors), min(COVERAGE * (1 + 1 / len(errors)), 1)))


def floors(least: np.ndarray) -> np.ndarray:
    """A variable that has never been negative stays so; `least` is its smallest value seen."""
    return np.where(least >= 0, least / 100, -np.inf)


def in_own_units(
    transforms: list[Transform],
    variable: np.ndarray,
    centre: np.ndarray,
    width: np.ndarray,
    floor: np.ndarray,
) -> pd.DataFrame:
    """Maps bands `centre ± width` back through their transforms, to the columns mean, lower and upper.

    The mean is that of the whole distribution, by quadrature: the centre would map to the median.
    """
    result = np.empty((len(centre), 3))
    for k, transform in enumerate(transforms):
        rows = np.flatnonzero(variable == k)
        offsets = np.append(_NODES / NORMAL_WIDTH, [-1, 1])[:, None] * width[rows]
        *nodes, lower, upper = np.maximum(transform.inverse(centre[rows] + offsets), floor[rows])
        result[rows] = np.stack([np.clip(_WEIGHTS @ nodes / _WEIGHTS.sum(), lower, upper), lower, upper], 1)
    return pd.DataFrame(result, columns=["mean", "lower", "upper"])
