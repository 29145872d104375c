"""How accurate a gradient must be, by the estimates of its error."""

import math
from collections.abc import Sequence

import numpy as np

from odeflow.backends.protocol import Cotangents, Estimate, Residuals
from odeflow.linalg.norms import norm
from odeflow.problem.checks import tightest

_PER_STEP = 3
_FEWEST_STEPS = 4
"""On a smooth field, the estimate may reach so many times rtol for each step, of at least so many.

That is strict, because a step that is far too long can have a small estimate by chance.
"""

_KINKED = 8e-4
_ONE_OF_KINKED = 5
"""The share that it may reach on a field with kinks, at the default rtol: for all tensors together, and so
many times as much for any one. There the error is about ten times its estimate, and falls only as h does."""

DEFAULT_RTOL = 1e-5

_UNSEEN_KINKS = 3
"""When ambition has run out, a field that seemed smooth need be only so many times as accurate as that."""

_PER_ORDER = 5
"""The estimate is that of the embedded method. Each order below four overstates the error so many times."""

_LOOSEST = 0.2


def excess(
    residuals: Residuals, cotangents: Cotangents, estimates: Sequence[Estimate], is_ambitious: bool
) -> float:
    """How many times the worst estimate is what it may be; infinity if one is not finite."""
    if not estimates:
        return 0.0
    of_all, of_each = _shares(residuals, is_ambitious)
    sizes = [norm(estimate.gradient) for estimate in estimates]
    errors = [norm(estimate.error) for estimate in estimates]
    whole = math.hypot(*sizes)
    is_each_small = all(error <= of_each * size for error, size in zip(errors, sizes, strict=True))
    if is_each_small and math.hypot(*errors) <= of_all * whole < math.inf:
        return 0.0
    resolution = _resolution(residuals, cotangents)
    if not math.isfinite(resolution):  # The loss's own gradient is not finite.
        return 0.0
    if not np.isfinite([sizes, errors]).all():
        return math.inf
    floors = resolution / np.array([_scale(estimate, is_ambitious) for estimate in estimates])
    counted = np.where(floors < errors, errors, 0)
    worst = (counted / np.maximum(of_each * np.array(sizes), floors).clip(1e-300)).max()
    return max(float(worst), math.hypot(*counted) / max(of_all * whole, 1e-300))


def _shares(residuals: Residuals, is_ambitious: bool) -> tuple[float, float]:
    """How large an estimate may be against its gradient: that of all tensors together, and of each."""
    eps = residuals.eps
    rtol = max(tightest(residuals.options.rtol), eps / 8)
    looseness = rtol / DEFAULT_RTOL
    kinked = max(_KINKED * max(looseness**0.75, looseness**0.25 if is_ambitious else 1), 4 * eps)
    accepted = residuals.outcome.stats.accepted.numpy()
    steps = max(accepted.item(accepted.argmax()), _FEWEST_STEPS)
    overstated = _PER_ORDER ** max(4 - (residuals.options.method.error_order or 4), 0)
    smooth = min(_PER_STEP * steps * max(rtol, 16 * eps), overstated * _ONE_OF_KINKED * kinked)
    if not residuals.has_kinks:
        kinked = 0 if is_ambitious else kinked / _UNSEEN_KINKS
    elif overstated == 1:
        smooth = 0
    return min(max(kinked, smooth), _LOOSEST), min(max(_ONE_OF_KINKED * kinked, smooth), _LOOSEST)


def _resolution(residuals: Residuals, cotangents: Cotangents) -> float:
    """How far the tolerances let the loss be off. No gradient is asked to resolve a smaller change."""
    rtol = max(tightest(residuals.options.rtol), 16 * residuals.eps)
    atol = tightest(residuals.options.atol)
    outcome = residuals.outcome
    pairs = zip([*outcome.ys, outcome.event_t], [*cotangents.ys, cotangents.event_t], strict=True)
    changes = [
        of_y * (atol + rtol * y.detach().abs().nan_to_num(0, 0))
        for y, of_y in pairs
        if y is not None and of_y is not None
    ]
    return math.hypot(*map(norm, changes))


def _scale(estimate: Estimate, is_ambitious: bool) -> float:
    """How much the tensor may plausibly change. One that is small may only have been started so."""
    size = norm(estimate.value.detach().nan_to_num(0, 0, 0)) / max(estimate.value.numel(), 1) ** 0.5
    return max(size, 1.0) if is_ambitious or not size else size
