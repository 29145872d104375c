"""A fixed bijection from a table's units to roughly standard normal coordinates, with its exact Jacobian.

It has three stages, and leaves the flow only what they cannot do:

1. Each column goes through asinh((x − centre)/scale), which can be a line or a logarithm.
2. Each column has its regression on the earlier ones taken away, which opens up thin ridges.
3. A monotone spline makes each residual standard normal.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from odeflow.workflows.density.splines import Spline, best_spline

_FREEDOM = 6.0  # Stages 1 and 2 fit a Student's t, so that outliers do not steer them.
_WARP_ROWS = 4000
_MOST_ROWS = 100_000


@dataclass(frozen=True)
class Normalizer:
    """`mixing` is triangular once its columns are put in order, with a unit diagonal."""

    centre: np.ndarray
    scale: np.ndarray
    mixing: np.ndarray
    splines: list[Spline]

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the images of `[rows, columns]`, and log |det| of the Jacobian for each row."""
        offset = x - self.centre
        residuals = np.arcsinh(offset / self.scale) @ self.mixing.T
        images, log_slopes = zip(*map(Spline.forward, self.splines, residuals.T), strict=True)
        return np.stack(images, 1), sum(log_slopes) - np.log(np.hypot(offset, self.scale)).sum(1)

    def inverse(self, u: np.ndarray) -> np.ndarray:
        residuals = np.stack(list(map(Spline.inverse, self.splines, u.T)))
        return self.centre + self.scale * np.sinh(np.linalg.solve(self.mixing, residuals).T.clip(-200, 200))

    def tensors(self) -> dict[str, Tensor]:
        arrays = {"centre": self.centre, "scale": self.scale, "mixing": self.mixing}
        arrays |= {f"knots.{k}": spline.knots for k, spline in enumerate(self.splines)}
        return {f"normalizer.{name}": torch.from_numpy(array) for name, array in arrays.items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Normalizer":
        centre, scale, mixing = (tensors[f"normalizer.{n}"].numpy() for n in ("centre", "scale", "mixing"))
        knots = [tensors[f"normalizer.knots.{k}"].numpy() for k in range(len(centre))]
        return cls(centre, scale, mixing, list(map(Spline, knots)))

    @classmethod
    def fit(cls, rows: np.ndarray, folds: np.ndarray) -> "Normalizer":
        """Fits to dequantised rows in random order. Cross-validation chooses how much detail to keep."""
        centre, scale = _fit_warp(rows[:_WARP_ROWS])
        warped = np.arcsinh((rows[:_MOST_ROWS] - centre) / scale)
        folds = folds[:_MOST_ROWS]
        scatter = _robust_scatter(torch.from_numpy(warped))[0].numpy()
        alone = [best_spline(column, folds) for column in warped.T]
        mixing = np.eye(len(centre))
        splines = [spline for spline, _, _ in alone]
        # A regression would blur a column's fine detail, such as favourite values, so those come first.
        order = np.argsort([-detail for _, _, detail in alone], kind="stable")
        for place, column in enumerate(order[1:], 1):
            earlier = order[:place]
            row = mixing[column].copy()
            row[earlier] = -np.linalg.solve(scatter[np.ix_(earlier, earlier)], scatter[earlier, column])
            spline, score, _ = best_spline(warped @ row, folds)
            if score > alone[column][1]:
                mixing[column] = row
                splines[column] = spline
        return cls(centre, scale, mixing, splines)


def _scatter(y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted covariance, and the centred rows. A small ridge admits columns that repeat others."""
    centred = y - weights @ y / weights.sum()
    scatter = (centred.T * weights) @ centred / weights.sum()
    return scatter + 1e-10 * scatter.diag().diag(), centred


def _robust_scatter(y: Tensor) -> tuple[Tensor, Tensor]:
    """The scatter matrix of a Student's t and the rows' weights in it, by expectation-maximisation."""
    weights = y.new_ones(len(y))
    for _ in range(12):
        scatter, centred = _scatter(y, weights)
        distances = (centred.T * torch.linalg.solve(scatter, centred.T)).sum(0)
        weights = (_FREEDOM + y.shape[1]) / (_FREEDOM + distances)
    return scatter, weights


def _fit_warp(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centres and scales under which the columns together are most like a Student's t."""
    low, middle, high = np.quantile(rows, [0.1, 0.5, 0.9], axis=0)
    spread = np.where(high > low, (high - low) / 2, 1.0)
    x = torch.from_numpy((rows - middle) / spread)
    free = x.new_zeros(2, x.shape[1], requires_grad=True)

    def parameters() -> tuple[Tensor, Tensor]:
        return 30 * (free[0] / 30).tanh(), (5 * (free[1] / 5).tanh()).exp()

    def loss() -> Tensor:
        free.grad = None
        centre, scale = parameters()
        scatter = _scatter(((x - centre) / scale).asinh(), weights)[0]
        value = scatter.slogdet()[1] / 2 + (x - centre).hypot(scale).log().mean(0).sum()
        value.backward()
        return value.detach()

    for _ in range(5):
        with torch.no_grad():
            centre, scale = parameters()
            weights = _robust_scatter(((x - centre) / scale).asinh())[1]
        torch.optim.LBFGS([free], max_iter=30, line_search_fn="strong_wolfe").step(loss)
    centre, scale = parameters()
    return middle + spread * centre.detach().numpy(), spread * scale.detach().numpy()
