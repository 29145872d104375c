"""Joins the members' forecasts into one mean and one 90% band, in the table's own units.

Each quantile of the pool is the weighted mean of the members' quantiles.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from odeflow.workflows.series.members import NORMAL_WIDTH, Link
from odeflow.workflows.series.pool import Forecasts, Pool

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(15)


@dataclass(frozen=True, eq=False)
class Blend:
    """What held-out forecasts chose.

    Attributes:
        weights: `(2, V, M)`: the members' weights in a familiar forecast, and in an unfamiliar one.
        widths: `(2, V)`: a band's half-width in standard deviations, with a history and without.
    """

    weights: np.ndarray
    widths: np.ndarray

    def bands(self, pool: Pool, forecasts: Forecasts) -> pd.DataFrame:
        """Returns the columns mean, lower, upper and median."""
        result = np.empty((len(forecasts.variable), 4))
        for variable, index, own in forecasts.by_variable():
            weights = shares(self.weights[:, variable], own, list(pool.members))
            width = np.maximum(
                np.where(own.informed, *self.widths[:, variable]) * own.deviation, own.least_width
            )
            # A band that heavy tails have widened would inflate the mean on a logarithmic scale. But a stored
            # model of latent ODEs alone has no other measure of its spread.
            spread = NORMAL_WIDTH * own.deviation if pool.experience else width
            result[index] = _band(own, pool.links(variable), weights, width, spread)
        return pd.DataFrame(result, columns=["mean", "lower", "upper", "median"])


def shares(weights: np.ndarray, forecasts: Forecasts, names: list[str]) -> np.ndarray:
    """The members' weights `(M, N)` in each of one variable's cells."""
    near, far = weights[..., None]
    familiar = forecasts.familiar
    if "drug" in names and far[names.index("drug")] == 1:
        familiar = familiar * (forecasts.centre[names.index("drug")] != 0)  # a network would invent some drug
    mixed = (familiar * near + (1 - familiar) * far) * forecasts.given
    for fallback in (forecasts.given, 1):
        mixed = np.where(mixed.any(0), mixed, fallback)
    return mixed / mixed.sum(0)


def means(forecasts: Forecasts, links: list[Link], width: np.ndarray) -> np.ndarray:
    """Each member's mean `(M, N)`, by quadrature: its centre would map to the median."""
    nodes = forecasts.around(links, _NODES[:, None] / NORMAL_WIDTH * width[:, None])
    return _WEIGHTS @ np.maximum(nodes, forecasts.floor) / _WEIGHTS.sum()


def _band(
    forecasts: Forecasts, links: list[Link], weights: np.ndarray, width: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    offsets = np.array([-1, 1, 0])[:, None] * (width * forecasts.widening)[:, None]
    quantiles = (weights[:, None] * forecasts.around(links, offsets)).sum(0)
    # Where there is no drug, the scatter above 0 is the assay's alone.
    is_nothing = quantiles[2] == 0
    lower, upper, median = np.maximum(
        quantiles, np.where(is_nothing, np.minimum(forecasts.floor, 0), forecasts.floor)
    )
    mean = np.where(is_nothing, 0, np.clip((weights * means(forecasts, links, spread)).sum(0), lower, upper))
    return np.stack([mean, lower, upper, median], 1)
