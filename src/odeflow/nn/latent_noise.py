"""Observation noise that is correlated in time, and what past residuals say about future ones."""

import math

import torch
from torch import Tensor, nn

GAIN = 3.0  # scalar parameters have far to go, so they are stored divided by this and move faster
_NEIGHBOURS = 8
_NOISE_FLOOR = 0.005


class ObservationNoise(nn.Module):
    """Each variable's departure from the decoded path: white noise of a learned size σ, plus a drift.

    The drift is a Gaussian process of size s(t), which the decoder gives. With Δ = |t − t′|,

        cov(r(t), r(t′)) = σ² δ + s(t) s(t′) [w₀ + w₁ exp(−Δ/ℓ₁) + w₂ (1 + Δ/ℓ₂) exp(−Δ/ℓ₂)],

    an offset, a rough part and a smooth part, with weights that sum to 1. A prediction is conditioned on
    the nearest few residuals of its own variable, so the cost is linear in the number of observations.
    """

    def __init__(self, features: int):
        super().__init__()
        self.log_sigma = nn.Parameter(torch.full((features,), math.log(0.3) / GAIN))
        self.log_weights = nn.Parameter(torch.zeros(features, 3))
        self.log_lengths = nn.Parameter(torch.full((features, 2), math.log(0.4) / GAIN))

    @property
    def sigma(self) -> Tensor:
        return (GAIN * self.log_sigma).exp() + _NOISE_FLOOR

    def correlation(self, variable: Tensor, lag: Tensor) -> Tensor:
        """The bracket above. `variable` broadcasts against `lag`."""
        shape = torch.cat([(GAIN * self.log_weights).softmax(-1), (-GAIN * self.log_lengths).exp()], -1)
        rows = shape.to(lag).index_select(0, variable.flatten()).view(*variable.shape, 5)
        offset, rough, smooth, rough_rate, smooth_rate = rows.unbind(-1)
        scaled = lag.abs() * smooth_rate
        return offset + rough * (-lag.abs() * rough_rate).exp() + smooth * (1 + scaled) * (-scaled).exp()

    def condition(
        self, times: Tensor, residuals: Tensor, size: Tensor, seen: Tensor, wanted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Predicts the residuals of the `wanted` cells from those of the `seen` cells.

        Args:
            times: `(T, B)`.
            residuals: `(S, T, B, V)`, for each of `S` draws of the path; finite everywhere.
            size: s(t), `(T, B, V)`.
            seen: A mask, `(T, B, V)`; `wanted` likewise.

        Returns:
            The mean `(S, N)` and the variance `(N,)` of the `N` wanted cells, in row-major order.
        """
        features = seen.shape[-1]
        cells = wanted.flatten().nonzero()[:, 0]
        own, times, size = size.flatten()[cells], times.flatten().double(), size.flatten()
        prior = own**2 + self.sigma[cells % features] ** 2
        if not (len(cells) and seen.any()):
            return residuals.new_zeros(len(residuals), len(cells)), prior
        near, real, window = _windows(seen, cells)
        # In float64, since smooth drift with little white noise gives nearly singular matrices.
        at, scale, variable = (
            times[near // features],
            _take(size, near).double() * real,
            near[:, :1] % features,
        )
        among = self.correlation(variable[..., None], at[:, :, None] - at[:, None, :])
        white = torch.diag_embed(self.sigma.double()[variable].square().expand_as(at))
        precision = torch.linalg.inv_ex(among * scale[:, :, None] * scale[:, None, :] + white).inverse
        toward = self.correlation(cells[:, None] % features, at[window] - times[cells // features, None])
        toward = toward * scale.index_select(0, window) * own[:, None]
        weights = (precision.index_select(0, window) * toward[:, None, :]).sum(-1)
        mean = (_take(residuals.flatten(1), near[window]) * weights.to(residuals)).sum(-1)
        return mean, (prior - (weights * toward).sum(-1).to(prior)).clamp(min=_NOISE_FLOOR**2)

    def sample(self, times: Tensor, size: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draws residuals `(T, B, V)` at `times`, `(T, B)`."""
        white = torch.randn(size.shape, generator=generator).to(size.device, torch.float64)
        lag = (times.T[:, :, None] - times.T[:, None, :]).double()
        draws = []
        for v, sigma in enumerate(self.sigma.double()):
            scale = size[..., v].T.double()
            drift = (
                self.correlation(torch.tensor(v, device=lag.device), lag) * scale[..., None] * scale[:, None]
            )
            root = torch.linalg.cholesky(drift + sigma**2 * torch.eye(len(times), device=lag.device))
            draws.append((root @ white[..., v].T[..., None])[..., 0].T)
        return torch.stack(draws, -1).to(size)


def _take(source: Tensor, index: Tensor) -> Tensor:
    # Unlike indexing, index_select sums the gradient of a repeated index in a fixed order, so seeds repeat.
    return source.index_select(-1, index.flatten()).unflatten(-1, index.shape)


def _windows(seen: Tensor, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Finds, for each cell, a run of seen cells of its series and variable that is centred on it.

    Returns:
        The distinct runs as flat indices `(W, M)`, which of those are real, and each cell's run.
    """
    tracks = seen.flatten(1)  # one column for each series and variable
    track_of, row_of = tracks.T.nonzero().unbind(1)
    counts = tracks.sum(0)
    width = min(_NEIGHBOURS, int(counts.max()))
    track, row = cells % tracks.shape[1], cells // tracks.shape[1]
    begin = (counts.cumsum(0) - counts)[track]
    before = torch.searchsorted(track_of * len(tracks) + row_of, track * len(tracks) + row) - begin
    skip = torch.minimum(before - width // 2, counts[track] - width).clamp(min=0)
    keys, window = torch.unique(track * len(tracks) + skip, return_inverse=True)
    track = keys[:, None] // len(tracks)
    rank = keys[:, None] % len(tracks) + torch.arange(width, device=seen.device)
    position = ((counts.cumsum(0) - counts)[track] + rank).clamp(max=len(row_of) - 1)
    return row_of[position] * tracks.shape[1] + track, rank < counts[track], window
