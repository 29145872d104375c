"""Values that are known only to lie beyond a limit, such as a concentration too low to measure."""

import math

import numpy as np
import torch
from torch import Tensor

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(48)
_FAR = 8.0  # standard deviations: beyond this, a truncated normal sits at its limit


def log_cdf(x: Tensor, tails: float | None) -> Tensor:
    """log P(X < x) for the standard normal, or for Student's t with ν = `tails` degrees of freedom.

    PyTorch has no distribution function for t. With x = −√ν cot θ it is ∫₀^θ sin^(ν−1) / B(ν/2, 1/2), whose
    integrand is smooth, so Gauss-Legendre quadrature keeps its relative accuracy far into the tail.
    """
    if tails is None:
        return torch.special.log_ndtr(x)
    nodes, weights = (x.new_tensor(array.tolist()) for array in ((_NODES + 1) / 2, _WEIGHTS / 2))
    angle = torch.atan2(x.new_tensor(math.sqrt(tails)), torch.where(x < 0, -x, x))
    log_beta = math.lgamma(tails / 2) + math.lgamma(0.5) - math.lgamma((tails + 1) / 2)
    terms = (tails - 1) * (angle[..., None] * nodes).sin().log() + weights.log()
    tail = terms.logsumexp(-1) + angle.log() - log_beta
    return torch.where(x < 0, tail, torch.log1p(-tail.exp()))


def stand_ins(mean: Tensor, variance: Tensor, limit: Tensor, side: Tensor) -> tuple[Tensor, Tensor]:
    """Returns noisy measurements that move a normal belief as far as the news of a limit would.

    This is one step of expectation propagation (Minka 2001): conditioning on the stand-in gives the mean
    and variance of the truncated normal. A limit that the belief already obeys gets a large noise, and so
    changes nothing.

    Args:
        mean: The belief about each of `N` values, `(S, N)` for `S` draws of the path.
        variance: Its variance, `(N,)`.
        limit: Shaped like `mean`.
        side: −1 for a value below its limit and 1 for one above it, `(N,)`.

    Returns:
        The measurements `(S, N)`, and the variance `(N,)` of their noise.
    """
    deviation = variance.sqrt()
    inside = side * (mean - limit) / deviation
    near = inside.clamp(min=-_FAR)
    hazard = math.sqrt(2 / math.pi) * (-near.square() / 2).exp() / torch.erfc(-near / math.sqrt(2))
    shift = side * deviation * (hazard + near - inside)
    removed = (hazard * (hazard + near)).mean(0).clamp(0.01, 0.99)  # the share of the variance
    return mean + shift / removed, variance * (1 - removed) / removed
