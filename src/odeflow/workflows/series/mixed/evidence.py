"""The values that a mixed model is conditioned on, with stand-ins for those that are censored."""

import numpy as np
import torch

from odeflow.nn.latent.censoring import stand_ins
from odeflow.workflows.series.mixed.links import MixedLink
from odeflow.workflows.series.mixed.terms import diagonal
from odeflow.workflows.series.mixed.windows import Windows


class Evidence:
    """The values of windows on a link's scale. A censored one is replaced by a noisy stand-in."""

    def __init__(self, windows: Windows, link: MixedLink):
        self.real = windows.real
        self.side = windows.side * windows.real
        self.given = link.forward(windows.value) * windows.real
        self.value = self.given.copy()
        self.doubt = 0.1 * (self.side != 0)

    def precision(self, covariance: np.ndarray) -> np.ndarray:
        """The inverse of the real values' covariance, with zeros for the padding."""
        pairs = self.real[:, :, None] & self.real[:, None]
        covariance = covariance * pairs
        diagonal(covariance)[:] += self.doubt + ~self.real
        return np.linalg.inv(covariance) * pairs

    def revise(self, weights: np.ndarray, precision: np.ndarray) -> None:
        """Half a step of expectation propagation. `weights` is `precision` times the residuals."""
        cells = self.side != 0
        if not cells.any():
            return
        own = diagonal(precision)[cells]
        mean = self.value[cells] - weights[cells] / own
        variance = np.maximum(1 / own - self.doubt[cells], 1e-8)
        given = (mean[None], variance, self.given[cells][None], self.side[cells])
        value, doubt = (tensor.numpy().ravel() for tensor in stand_ins(*map(torch.tensor, given)))
        old = self.doubt[cells]
        self.value[cells] = (self.value[cells] * doubt + value * old) / (doubt + old)
        self.doubt[cells] = 2 * doubt * old / (doubt + old)
