"""Mixtures of normals, from which a table's flow starts.

A flow cannot tear, so making tight clusters out of one normal takes a violent field and long training.
A mixture describes clusters cheaply, and leaves the flow their curves.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_COUNTS = (4, 8, 16, 32, 64, 128, 256)
_WIDEST = 1024  # The most components × features in one fit.
_ROWS = 8000
_ITERATIONS = 30
_TRIALS = 3
_MOST_RUNS = 16
_NORMAL_SHARES = (0.02, 0.1, 0.25, 0.5)
_PRIOR = 0.7  # Imagined rows for each feature.
_FLOOR = 3e-4  # The least scatter of a component.


class Mixture(NamedTuple):
    """Σₖ wₖ N(centreₖ, (PₖPₖᵀ)⁻¹), where the factors P are upper triangular."""

    log_weights: Tensor
    centres: Tensor
    factors: Tensor

    def log_prob(self, z: Tensor) -> Tensor:
        return torch.cat([_joint(rows, self).logsumexp(1) for rows in z.split(256)])

    def part(self, chosen: Tensor) -> "Mixture":
        """Some components. They keep their weights, so the densities of all parts add up to the whole."""
        return Mixture(*(tensor[chosen] for tensor in self))

    def sample(self, n: int) -> Tensor:
        chosen = torch.multinomial(self.log_weights.exp(), n, replacement=True)
        centres = self.centres[chosen]
        return centres + (torch.randn_like(centres)[:, None] @ self.factors.inverse()[chosen])[:, 0]


def standard_normal(features: int) -> Mixture:
    return Mixture(torch.zeros(1), torch.zeros(1, features), torch.eye(features)[None])


def _joint(z: Tensor, mixture: Mixture) -> Tensor:
    """log wₖ N(z; k), `[rows, components]`."""
    log_weights, centres, factors = mixture
    count, size = centres.shape
    offsets = -(centres[:, None] @ factors)[:, 0].T.flatten()
    matrix = factors.permute(1, 2, 0).flatten(1)
    constant = log_weights + factors.diagonal(dim1=1, dim2=2).log().sum(1) - size / 2 * math.log(2 * math.pi)
    squares = [
        torch.addmm(offsets, rows, matrix).square_().reshape(len(rows), size, count).sum(1)
        for rows in z.split(512)  # Pieces that fit the cache.
    ]
    return constant - 0.5 * torch.cat(squares)


def _expectation_maximization(z: Tensor, count: int) -> Mixture:
    """One fit, from `count` rows chosen at random."""
    z = z[torch.randperm(len(z))[:_ROWS]]
    found = _maximize(z, torch.eye(count)[torch.cdist(z, z[:count]).argmin(1)])
    for _ in range(_ITERATIONS):
        joint = _joint(z, found)
        # The clamp keeps out denormal numbers, which are very slow.
        found = _maximize(z, (joint - joint.amax(1, keepdim=True)).clamp_min(-40).softmax(1))
    return found


def _maximize(z: Tensor, shares: Tensor) -> Mixture:
    """The components for given shares of the rows. A weak prior keeps a small one from collapsing."""
    size = z.shape[1]
    counts = shares.sum(0).double() + 1e-3
    centres = (shares.T @ z) / counts[:, None]
    moments = torch.stack([shares.T @ (z * column[:, None]) for column in z.T], 1)
    scatter = moments - counts[:, None, None] * centres[:, :, None] * centres[:, None]
    total = scatter.diagonal(dim1=1, dim2=2).sum(1).clamp_min(0)
    rounding = 1e-5 * moments.diagonal(dim1=1, dim2=2).sum(1)
    prior = (_PRIOR * total / counts + _FLOOR + rounding)[:, None, None] * torch.eye(size)
    covariance = (scatter + prior) / (counts + _PRIOR * size)[:, None, None]
    factors = torch.linalg.cholesky(covariance).inverse().mT.triu()
    return Mixture((counts / counts.sum()).log().float(), centres.float(), factors.float())


def blend(members: Sequence[Mixture], shares: Sequence[float]) -> Mixture:
    _, centres, factors = map(torch.cat, zip(*members, strict=True))
    log_weights = [m.log_weights + math.log(share) for m, share in zip(members, shares, strict=True)]
    return Mixture(torch.cat(log_weights), centres, factors)


def best_shares(log_probs: Tensor) -> list[float]:
    """The blend under which rows with these `[members, rows]` log-densities are likeliest.

    Each member also has one imagined row, so that a few real ones cannot rule it out.
    """
    shares = torch.ones(len(log_probs), 1, dtype=torch.float64)
    for _ in range(_ITERATIONS):
        counts = (log_probs + shares.log()).softmax(0).sum(1, keepdim=True) + 1
        shares = counts / counts.sum()
    return shares[:, 0].tolist()


def _pooled(fits: list[Mixture], normal_share: float) -> Mixture:
    """The mean of several densities, with a share of the standard normal to cover what they all missed."""
    members = [standard_normal(fits[0].centres.shape[1]), *fits]
    return blend(members, [normal_share] + [(1 - normal_share) / len(fits)] * len(fits))


def fit_mixture(train: Tensor, held_out: Tensor) -> Mixture:
    """The mixture with the best held-out likelihood; the standard normal, unless one is clearly better.

    Any one fit is noisy, so fits from several random starts are averaged.
    """
    size = train.shape[1]
    best = standard_normal(size)
    plain = best.log_prob(held_out)
    scores = plain
    misses = 0
    chosen: list[Mixture] = []
    for count in _COUNTS:
        if 4 * count > len(train) or count * size > _WIDEST or misses == 2:
            break
        fits = [_expectation_maximization(train, count) for _ in range(_TRIALS)]
        trial = _pooled(fits, _NORMAL_SHARES[0]).log_prob(held_out)
        if not chosen or trial.mean() > scores.mean():
            scores = trial
            chosen = fits
            misses = 0
        else:
            misses += 1
    if not chosen:
        return best
    count = len(chosen[0].centres)
    runs = min(_MOST_RUNS, 4 * _WIDEST // (count * size))
    chosen += [_expectation_maximization(train, count) for _ in range(runs - _TRIALS)]
    candidates = (_pooled(chosen, share) for share in _NORMAL_SHARES)
    mixture = max(candidates, key=lambda m: float(m.log_prob(held_out).sum()))
    gains = mixture.log_prob(held_out) - plain
    return mixture if gains.mean() > gains.std() / math.sqrt(len(gains)) else best
