"""The paper's two spirals, and noisy, irregular samples of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from odeflow.nn.latent.batch import SeriesBatch

GRID = 500
WINDOW = 100
NOISE = 0.3
SCALE = 3.0  # the networks see positions divided by this, and a window as one unit of time


def position(index: Tensor, clockwise: Tensor) -> Tensor:
    """The noise-free point at a grid index, which need not be whole."""
    t = index * 6 * math.pi / (GRID - 1)
    s = 6 * math.pi + 1 - t
    angle = torch.where(clockwise, s, t)
    radius = torch.where(clockwise, 15 / s, 0.3 * t)
    return torch.stack([radius * angle.cos() + torch.where(clockwise, -5, 5), radius * angle.sin()], -1)


@dataclass(frozen=True)
class Spirals:
    """Stretches of the spirals, half in each direction.

    Attributes:
        start: The grid index at which each begins, `(B,)`.
        clockwise: Its direction, `(B,)`.
        offsets: The grid steps from its start at which it was observed, `(T, B)`, rising.
        points: The noisy observations, `(T, B, 2)`.
    """

    start: Tensor
    clockwise: Tensor
    offsets: Tensor
    points: Tensor

    @classmethod
    def draw(cls, count: int, kept: int, starts: tuple[int, int]) -> "Spirals":
        """Keeps `kept` random points of one window. `starts` gives the first and last possible start."""
        start = torch.randint(starts[0], starts[1] + 1, (count,))
        clockwise = torch.arange(count) % 2 == 0
        offsets = torch.rand(WINDOW, count).argsort(0)[:kept].sort(0).values
        points = position(start + offsets, clockwise)
        return cls(start, clockwise, offsets, points + NOISE * torch.randn_like(points))

    def series(self, device: torch.device, rows: Tensor | slice = slice(None)) -> SeriesBatch:
        times = self.offsets[:, rows] / WINDOW
        values = self.points[:, rows] / SCALE
        return SeriesBatch(times.to(device), values.to(device))

    def truth(self, offsets: Tensor) -> Tensor:
        """The noise-free points `(Q, B, 2)` at `offsets`, `(Q,)`."""
        return position(self.start + offsets[:, None], self.clockwise)
