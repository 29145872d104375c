"""Error control for the reverse of a solve's steps.

Steps are chosen for the state. Where that is easy and its sensitivity is not, as when a weight starts at zero
or two oscillators start alike, their derivative is far from that of the ODE. So a reverse pass carries a
second cotangent, which each step feeds through its embedded error estimate:

    εₙ = εₙ₊₁ᵀ ∂Φₙ/∂yₙ + λₙ₊₁ᵀ ∂errorₙ/∂yₙ,    δ = Σₙ εₙ₊₁ᵀ ∂Φₙ/∂θ + λₙ₊₁ᵀ ∂errorₙ/∂θ.

To first order, δ is the gradient less that of the embedded method. While it is too large against the
gradient, for any input, the problem is solved again on finer steps and those are reversed instead.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.protocol import Cotangents, Estimate, Residuals, Reversal
from odeflow.integrate.options import Options
from odeflow.problem.checks import tightest
from odeflow.problem.errors import GradientError
from odeflow.problem.problem import Inputs
from odeflow.problem.scatter import scattered

_PER_STEP = 3
_FEWEST_STEPS = 4
"""On a smooth field, the estimate may reach so many times rtol for each step, of at least so many.

That is strict, because a step that is far too long can have a small estimate by chance.
"""

_KINKED = 8e-4
_ONE_OF_KINKED = 5
"""The share that it may reach on a field with kinks, at the default rtol: for all tensors together, and so
many times as much for any one. There the error is about ten times its estimate, and falls only as h does."""

_DEFAULT_RTOL = 1e-5

_AMBITIOUS_ROUNDS = 2
_UNSEEN_KINKS = 3
"""After so many refinements, a field that seemed smooth need be only so many times as accurate as that."""

_MOST_GROWTH = 64
_MOST_OF_FEW = 4096
"""A refined solve takes at most so many times the steps; or so many steps, if that is more."""


class Unresolved(GradientError):
    """No affordable number of steps gives an accurate gradient."""


class Refined(NamedTuple):
    """The gradients, and the options that they took if those are not the solve's own."""

    gradients: Inputs
    finer: Options | None


def refined_reverse(residuals: Residuals, cotangents: Cotangents) -> Refined:
    """Reverses ever finer steps until the gradient is accurate. Raises `GradientError` if it never is."""
    stats = residuals.outcome.stats
    first = reversal = residuals.reverse(cotangents)
    nfe = reversal.nfe
    finer = None
    rounds = 0
    while True:
        excess = _excess(residuals, cotangents, reversal, rounds < _AMBITIOUS_ROUNDS)
        # Finer steps can cure an overflow, but not a NaN of the field's own, which shows itself anyway.
        if excess <= 1 or (excess == math.inf and rounds > _AMBITIOUS_ROUNDS and _is_broken(first)):
            break
        finer = finer or residuals.options
        if not reversal.is_rough:
            finer = _finer(residuals, finer, reversal, excess)
            rounds += 1
        reversal = residuals.reverse(cotangents, finer)
        if (reversal.solved.status > residuals.outcome.status).any():
            raise _unresolved(int(reversal.solved.stats.accepted.max()))
        nfe += reversal.nfe
    stats.note_reversal(residuals.strategy, nfe, reversal.solved.stats.accepted)
    residuals.count_calls(nfe)
    return Refined(reversal.gradients, finer)


def irregular(output: Any) -> Tensor:
    """A cotangent without a pattern, for when the true one is not known. It is zero at a NaN."""
    return scattered(output).where(output.isfinite(), 0)


def _shares(residuals: Residuals, is_ambitious: bool) -> tuple[float, float]:
    """How large an estimate may be against its gradient: that of all tensors together, and of each."""
    eps = residuals.eps
    rtol = max(tightest(residuals.options.rtol), eps / 8)
    looseness = rtol / _DEFAULT_RTOL
    least = 1.0 if not is_ambitious else looseness**0.25
    kinked = max(_KINKED * max(looseness**0.75, least), 4 * eps)
    if residuals.has_kinks or not is_ambitious:
        kinked /= 1 if residuals.has_kinks else _UNSEEN_KINKS
        return min(kinked, 0.1), min(_ONE_OF_KINKED * kinked, 0.2)
    steps = max(int(residuals.outcome.stats.accepted.numpy().max()), _FEWEST_STEPS)
    smooth = min(_PER_STEP * steps * max(rtol, 16 * eps), _ONE_OF_KINKED * kinked, 0.2)
    return smooth, smooth


def _excess(residuals: Residuals, cotangents: Cotangents, reversal: Reversal, is_ambitious: bool) -> float:
    """How many times the worst estimate is what it may be."""
    if not reversal.estimates:
        return 0.0
    of_all, of_each = _shares(residuals, is_ambitious)
    sizes, errors = _norms([tensor for _, *pair in reversal.estimates for tensor in pair]).reshape(-1, 2).T
    whole = math.hypot(*sizes)
    if whole < math.inf and math.hypot(*errors) <= of_all * whole and (errors <= of_each * sizes).all():
        return 0.0
    resolution = _resolution(residuals, cotangents)
    if not math.isfinite(resolution):  # The loss's own gradient is not finite.
        return 0.0
    if not np.isfinite([sizes, errors]).all():
        return math.inf
    floors = resolution / np.array([_scale(estimate, is_ambitious) for estimate in reversal.estimates])
    errors = np.where(errors > floors, errors, 0)
    worst = (errors / np.maximum(of_each * sizes, floors).clip(1e-300)).max()
    return max(float(worst), math.hypot(*errors) / max(of_all * whole, 1e-300))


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
    return math.hypot(*_norms(changes)) if changes else 0.0


def _scale(estimate: Estimate, is_ambitious: bool) -> float:
    """How much the tensor may plausibly change. One that is small may only have been started so."""
    size = _norms([estimate.value.detach().nan_to_num(0, 0, 0)])[0] / max(estimate.value.numel(), 1) ** 0.5
    return max(size, 1.0) if is_ambitious or not size else size


def _norms(tensors: list[Tensor]) -> np.ndarray:
    """In float64 where the device has it, so that no square overflows or vanishes."""
    if all(tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) for tensor in tensors):
        arrays = (tensor.numpy(force=True).astype(float, copy=False).ravel() for tensor in tensors)
        return np.sqrt([np.einsum("i,i", array, array) for array in arrays])
    return np.array([_norm(tensor) for tensor in tensors])


def _norm(tensor: Tensor) -> float:
    sizes = tensor.detach().to_dense().abs()
    peak = float(sizes.max()) if sizes.numel() else 0.0
    return peak * float(torch.linalg.vector_norm((sizes / peak).float())) if 0 < peak < math.inf else peak


def _is_broken(reversal: Reversal) -> bool:
    return not np.isfinite(_norms([x for _, *pair in reversal.estimates for x in pair])).all()


def _finer(residuals: Residuals, options: Options, reversal: Reversal, excess: float) -> Options:
    """A cap cuts the steps that the state left long. Tighter tolerances reach the short ones too."""
    factor = min(max(1.2 * excess**0.25, 2.0), 4.0)
    steps = max(int(reversal.solved.stats.accepted.max()), 1)
    own = int(residuals.outcome.stats.accepted.max())
    most = min(max(_MOST_GROWTH * own, _MOST_OF_FEW), options.max_steps)
    if 1.5 * steps > most:
        raise _unresolved(steps)
    span = np.abs(reversal.solved.reached_t - residuals.problem.schedule.times[0]).max()
    longest = min(float(span) / min(steps * factor, 0.9 * most), options.controller.max_step)
    tightening = min(max(factor**-3, 8 * residuals.eps / max(tightest(options.rtol), 1e-300)), 1.0)
    return options._replace(
        rtol=_times(options.rtol, tightening),
        atol=_times(options.atol, tightening),
        controller=replace(options.controller, max_step=longest or math.inf, min_step=0.0),
        forced_step=0.0,
    )


def _times(tolerance: float | Sequence[Tensor], factor: float) -> float | Sequence[Tensor]:
    return tolerance * factor if isinstance(tolerance, float) else [member * factor for member in tolerance]


def _unresolved(steps: int) -> Unresolved:
    return Unresolved(
        f"The gradient is not yet within 1% of the ODE's own on {steps} steps: the sensitivity of the state "
        "changes much faster than the state does. If a fast decay that the state does not show is the cause, "
        'use method="rodas5". Otherwise shorten the span, or give Controller(max_step=...) to allow for more '
        "steps. Controller(check_gradient=False) gives the gradient of the steps as they are."
    )
