"""The scales on which mixed models work. Unlike the networks', a logarithm here has no upper end."""

from dataclasses import dataclass, replace

import numpy as np

SURE = 2.5  # standard deviations
_MOST = 300.0  # whose sinh and its square are still finite


@dataclass(frozen=True)
class MixedLink:
    """x = (g(y) − centre) / scale, with g(y) = y, or asinh(y / knee).

    Attributes:
        top: The largest value in training.
        caution: In standard deviations; see `around`.
    """

    knee: float | None = None
    centre: float = 0.0
    scale: float = 1.0
    top: float = 0.0
    caution: float = SURE

    @classmethod
    def standard(cls, y: np.ndarray, logarithmic: bool) -> "MixedLink":
        """A scale on which `y` has mean 0 and variance 1."""
        link = cls(_knee(y) if logarithmic else None, top=float(y.max()))
        g = link.forward(y)
        return replace(
            link, centre=float(g.mean()), scale=float(g.std() if np.ptp(g) else 0.01 * abs(g[0]) or 0.01)
        )

    @classmethod
    def from_zero(cls, y: np.ndarray) -> "MixedLink":
        """A logarithm for all but the smallest of `y`, which takes 0 to 0. More drug needs no caution."""
        positive = y[y > 0]
        knee = max(np.quantile(positive, 0.1) / 2, np.median(positive) / 100)
        return cls(float(knee), top=float(y.max()), caution=-2.0)

    def forward(self, y: np.ndarray) -> np.ndarray:
        return ((y if self.knee is None else np.arcsinh(y / self.knee)) - self.centre) / self.scale

    def inverse(self, x: np.ndarray) -> np.ndarray:
        g = x * self.scale + self.centre
        return g if self.knee is None else self.knee * (np.sinh(np.clip(g, 0, _MOST)) + np.minimum(g, 0))

    def around(self, centre: np.ndarray, deviation: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Growth beyond the training values is exponential as far as it is sure, and linear from there on."""
        y = self.inverse(centre + offsets)
        if self.knee is None:
            return y
        bend = np.maximum(self.top, self.inverse(centre - self.caution * deviation))
        return np.where(y > bend, bend * (1 + np.log(np.maximum(y / bend, 1))), y)


def _knee(y: np.ndarray) -> float:
    """Far below the values if they keep away from 0, and among the smallest if they do not."""
    low = np.quantile(y, 0.01)
    positive = y[y > 0]
    return float(max(low / 10, np.median(positive) / 1e4) if low > 0 else np.quantile(positive, 0.2))
