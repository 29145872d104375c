"""Monotone maps that make one variable standard normal."""

import math
from statistics import NormalDist

import numpy as np

_KNOT_COUNTS = (3, 5, 7, 11, 17, 33, 65, 129, 257, 513, 1025)
_ROWS_PER_PIECE = 8
_TAIL = 2.0  # Standard deviations beyond the last knot over which a line turns into a logarithm.
_PRICE = 0.02  # Nats that each finer spline must gain, since its wiggles make the flow's job harder.


class Spline:
    """A rational-quadratic spline through `knots`, `[2, K]` (Gregory and Delbourgo 1982).

    Beyond the knots it grows as a logarithm, so that no outlier lands far away.
    """

    def __init__(self, knots: np.ndarray) -> None:
        self.knots = knots
        self.x, self.y = knots
        self.widths, self.heights = np.diff(knots)
        secants = self.heights / self.widths
        self.slopes = np.r_[secants[0], 2 / (1 / secants[1:] + 1 / secants[:-1]), secants[-1]]

    def _pieces(self, edges: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
        inside = values.clip(edges[0], edges[-1])
        k = (np.searchsorted(edges, inside, side="right") - 1).clip(0, len(edges) - 2)
        secant = self.heights[k] / self.widths[k]
        bend = self.slopes[k] + self.slopes[k + 1] - 2 * secant
        return k, inside - edges[k], values - inside, secant, bend

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the images, and the logarithms of the slopes."""
        k, offset, beyond, secant, bend = self._pieces(self.x, x)
        s = offset / self.widths[k]
        divisor = secant + bend * s * (1 - s)
        y = self.y[k] + self.heights[k] * (secant * s**2 + self.slopes[k] * s * (1 - s)) / divisor
        blend = self.slopes[k + 1] * s**2 + 2 * secant * s * (1 - s) + self.slopes[k] * (1 - s) ** 2
        slope = blend * (secant / divisor) ** 2
        tail = np.log1p(slope * np.abs(beyond) / _TAIL)
        return y + np.sign(beyond) * _TAIL * tail, np.log(slope) - tail

    def inverse(self, y: np.ndarray) -> np.ndarray:
        k, rise, beyond, secant, bend = self._pieces(self.y, y)
        a = self.heights[k] * (secant - self.slopes[k]) + rise * bend
        b = self.heights[k] * self.slopes[k] - rise * bend
        s = 2 * secant * rise / (b + np.sqrt((b**2 + 4 * a * secant * rise).clip(0)))
        slope = np.where(beyond < 0, self.slopes[0], self.slopes[-1])
        tail = np.sign(beyond) * _TAIL * np.expm1(np.abs(beyond) / _TAIL) / slope
        return self.x[k] + s * self.widths[k] + tail

    def log_prob(self, x: np.ndarray) -> np.ndarray:
        """The log-density of `x`, if its image is standard normal."""
        y, log_slope = self.forward(x)
        return log_slope - 0.5 * (y**2 + math.log(2 * math.pi))


def through_quantiles(ordered: np.ndarray, count: int) -> Spline:
    """The spline that takes up to `count` quantiles of sorted data to those of the standard normal."""
    n = len(ordered)
    normal = NormalDist()
    spacing = min(_ROWS_PER_PIECE, n / 4)
    reach = normal.inv_cdf(1 - spacing / (2 * n))
    levels = np.array([normal.cdf(z) for z in np.linspace(-reach, reach, count)])
    # A piece that rests on a row or two would have a wild slope.
    levels = levels[np.unique(np.rint((levels - levels[0]) * n / spacing), return_index=True)[1]]
    x, first = np.unique(np.interp(levels * n - 0.5, np.arange(n), ordered), return_index=True)
    if len(x) < 2:
        return Spline(np.array([[x[0] - 1, x[0] + 1], [-1.0, 1.0]]))
    return Spline(np.stack([x, [normal.inv_cdf(level) for level in levels[first]]]))


def best_spline(values: np.ndarray, folds: np.ndarray) -> tuple[Spline, float, float]:
    """Chooses the number of knots by cross-validation; `folds` numbers each row's fold.

    Returns the spline, its mean log-likelihood, and how much of that comes from fine detail.
    """
    scores = np.zeros(len(_KNOT_COUNTS))
    for fold in np.unique(folds):
        ordered = np.sort(values[folds != fold])
        held_out = values[folds == fold]
        scores += [through_quantiles(ordered, count).log_prob(held_out).sum() for count in _KNOT_COUNTS]
    scores /= len(values)
    chosen = int(np.argmax(scores - _PRICE * np.arange(len(scores))))
    detail = scores[chosen] - scores[: min(chosen, 3) + 1].max()
    return through_quantiles(np.sort(values), _KNOT_COUNTS[chosen]), float(scores[chosen]), float(detail)
