"""Observation noise that is correlated in time, and what past residuals say about future ones."""

import math

import torch
from torch import Tensor, nn

from odeflow.problem.devices import float64_device, in_float64, moved

GAIN = 3.0  # scalar parameters have far to go, so they are stored divided by this and move faster
_NEIGHBOURS = 8
_NOISE_FLOOR = 0.005


class ObservationNoise(nn.Module):
    """Each variable's departure from the decoded path: white noise of a learned size σ, plus a drift.

    The drift is a Gaussian process with a passing and a lasting part, whose sizes a(t) and b(t) the decoder
    gives. With Δ = |τ(t) − τ(t′)|,

        cov(r(t), r(t′)) = σ² δ + a a′ exp(−Δ/ℓ₁) + b b′ [w + (1 − w)(1 + Δ/ℓ₂) exp(−Δ/ℓ₂)].

    The clock τ(t) = asinh(t/c) / asinh(1/c) runs fast at first if the learned c is small, as it does for
    a drug that is absorbed in an hour and cleared in a day. A prediction is conditioned on the nearest few
    residuals of its own variable, so the cost is linear in the number of observations.
    """

    def __init__(self, features: int):
        super().__init__()
        self.log_sigma = nn.Parameter(torch.full((features,), math.log(0.15) / GAIN))
        self.log_shape = nn.Parameter((torch.tensor([0.2, 0.4, 1.0, 0.15]).log() / GAIN).repeat(features, 1))

    @property
    def sigma(self) -> Tensor:
        return (GAIN * self.log_sigma).exp() + _NOISE_FLOOR

    def variance(self, size: Tensor) -> Tensor:
        """The variance `(..., V)` of a residual, from a and b, `(..., V, 2)`."""
        return size.square().sum(-1) + self.sigma**2

    def drift(self, variable: Tensor, t: Tensor, size: Tensor, other_t: Tensor, other_size: Tensor) -> Tensor:
        """The covariance of the drift at two times. Sizes end in a dimension of 2; the rest broadcast."""
        shape = moved((GAIN * self.log_shape).exp(), t.device, t.dtype).index_select(0, variable.flatten())
        short, long, odds, knee = shape.view(*variable.shape, 4).unbind(-1)
        unit = (1 / knee).asinh()
        lag = ((t / knee).asinh() / unit - (other_t / knee).asinh() / unit).abs()
        scaled = lag / long
        lasting = (odds + (1 + scaled) * (-scaled).exp()) / (odds + 1)
        a, b = size.unbind(-1)
        other_a, other_b = other_size.unbind(-1)
        return a * other_a * (lag / -short).exp() + b * other_b * lasting

    def _among(self, variable: Tensor, t: Tensor, size: Tensor) -> Tensor:
        """The drift's covariance matrix `(N, M, M)` for each row of times `(N, M)`."""
        return self.drift(variable, t[:, :, None], size[:, :, None], t[:, None], size[:, None])

    def condition(
        self,
        times: Tensor,
        residuals: Tensor,
        size: Tensor,
        seen: Tensor,
        wanted: Tensor,
        doubt: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Predicts the residuals of the `wanted` cells from those of the `seen` cells.

        Args:
            times: `(T, B)`.
            residuals: `(S, T, B, V)`, for each of `S` draws of the path; finite everywhere.
            size: a and b, `(T, B, V, 2)`.
            seen: A mask, `(T, B, V)`; `wanted` likewise.
            doubt: More white variance for each seen cell, `(T, B, V)`.

        Returns:
            The mean `(S, N)` and the variance `(N,)` of the `N` wanted cells, in row-major order.
        """
        home = residuals.device
        device = float64_device(home)
        given = (times, residuals, size, seen, wanted, self.sigma)
        times, residuals, size, seen, wanted, sigma = (x.to(device) for x in given)
        features = seen.shape[-1]
        cells = wanted.flatten().nonzero()[:, 0]
        times = times.flatten().double()
        size = size.flatten(0, 2)
        own = _take(size, cells)
        prior = own.square().sum(-1) + _take(sigma, cells % features) ** 2
        if not (len(cells) and seen.any()):
            return residuals.new_zeros(len(residuals), len(cells)).to(home), prior.to(home)
        near, real, window = _windows(seen, cells)
        # In float64, since smooth drift with little white noise gives nearly singular matrices.
        variable = near[:, :1] % features
        at = times[near // features]
        scale = _take(size, near).double() * real[..., None]
        among = self._among(variable[..., None], at, scale)
        white = _take(sigma, variable).double().square().expand_as(at)
        if doubt is not None:
            white = white + _take(doubt.to(device).flatten(), near)
        precision = torch.linalg.inv_ex(among + torch.diag_embed(white)).inverse
        target = times[cells // features, None], own[:, None]
        toward = self.drift(cells[:, None] % features, *target, at[window], _take(scale, window))
        weights = (_take(precision, window) * toward[:, None, :]).sum(-1)
        mean = (_take(residuals.flatten(1).T, near[window]) * weights.to(residuals)[..., None]).sum(1).T
        variance = (prior - (weights * toward).sum(-1).to(prior)).clamp(min=_NOISE_FLOOR**2)
        return mean.to(home), variance.to(home)

    def sample(self, times: Tensor, size: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draws residuals `(T, B, V)` at `times`, `(T, B)`."""
        at = in_float64(times.T)
        white = torch.randn(size.shape[:-1], generator=generator).to(at)
        draws = []
        for v, sigma in enumerate(in_float64(self.sigma)):
            scale = in_float64(size[:, :, v]).transpose(0, 1)
            drift = self._among(torch.tensor(v, device=at.device), at, scale)
            root = torch.linalg.cholesky(drift + sigma**2 * torch.eye(len(times), device=at.device))
            draws.append((root @ white[..., v].T[..., None])[..., 0].T)
        return moved(torch.stack(draws, -1), size.device, size.dtype)


def _take(source: Tensor, index: Tensor) -> Tensor:
    # Unlike indexing, index_select sums the gradient of a repeated index in a fixed order, so seeds repeat.
    return source.index_select(0, index.flatten()).view(*index.shape, *source.shape[1:])


def _windows(seen: Tensor, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Finds, for each cell, a run of seen cells of its series and variable that is centred on it.

    Returns:
        The distinct runs as flat indices `(W, M)`, which of those are real, and each cell's run.
    """
    tracks = seen.flatten(1)  # one column for each series and variable
    track_of, row_of = tracks.T.nonzero().unbind(1)
    counts = tracks.sum(0)
    width = min(_NEIGHBOURS, int(counts.max()))
    track = cells % tracks.shape[1]
    row = cells // tracks.shape[1]
    begins = counts.cumsum(0) - counts
    before = torch.searchsorted(track_of * len(tracks) + row_of, track * len(tracks) + row) - begins[track]
    skip = torch.minimum(before - width // 2, counts[track] - width).clamp(min=0)
    keys, window = torch.unique(track * len(tracks) + skip, return_inverse=True)
    track = keys[:, None] // len(tracks)
    rank = keys[:, None] % len(tracks) + torch.arange(width, device=seen.device)
    position = (begins[track] + rank).clamp(max=len(row_of) - 1)
    return row_of[position] * tracks.shape[1] + track, rank < counts[track], window
