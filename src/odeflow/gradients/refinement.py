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
from torch import Tensor

from odeflow.backends.protocol import Cotangents, Estimate, Residuals, Reversal
from odeflow.gradients.accuracy import DEFAULT_RTOL, excess
from odeflow.integrate.options import Options
from odeflow.problem.checks import tightest
from odeflow.problem.errors import GradientError
from odeflow.problem.problem import Inputs
from odeflow.problem.scatter import scattered

_AMBITIOUS_ROUNDS = 2
"""After so many refinements, a tight tolerance asks no more of the gradient than the default does."""

_GAIN = 3
"""The change that a refinement makes is at least so many times the error that it leaves."""

_MOST_GROWTH = 64
_MOST_OF_FEW = 10_000
_MOST_OF_LIMIT = 4
"""A refined solve takes at most so many times the steps, or so many if that is more; and at most so many
times `max_steps`."""

_ASTRAY = (
    "On the finer steps that the gradient needs, the solve takes another path, so neither is the ODE's own. "
    "That is chaos, or an atol that is too large for the state. Shorten the span, or tighten the tolerances. "
    "Controller(check_gradient=False) gives the gradient of the steps as they are."
)


class Unresolved(GradientError):
    """No affordable number of steps gives an accurate gradient."""


class Refined(NamedTuple):
    """The gradients, and the options that they took if those are not the solve's own."""

    gradients: Inputs
    finer: Options | None


def refined_reverse(residuals: Residuals, cotangents: Cotangents) -> Refined:
    """Reverses ever finer steps until the gradient is accurate. Raises `GradientError` if it never is."""
    reversal = residuals.reverse(cotangents)
    nfe = reversal.nfe
    over = excess(residuals, cotangents, reversal.estimates, True)
    if over > 1 and reversal.is_rough:
        reversal = residuals.reverse(cotangents, residuals.options)
        nfe += reversal.nfe
        over = excess(residuals, cotangents, reversal.estimates, True)
    # Finer steps can cure an overflow, but not a NaN of the field's own, which shows itself anyway.
    is_broken = over == math.inf
    finer = None
    rounds = 0
    while over > 1 and not (is_broken and over == math.inf and rounds > _AMBITIOUS_ROUNDS):
        coarse = reversal
        finer = _finer(residuals, finer or residuals.options, coarse, over)
        reversal = residuals.reverse(cotangents, finer)
        if (reversal.solved.status.astype(bool) > residuals.outcome.status.astype(bool)).any():
            raise _unresolved(reversal)
        nfe += reversal.nfe
        rounds += 1
        both = reversal.estimates, _changes(coarse, reversal) or reversal.estimates
        over = min(excess(residuals, cotangents, x, rounds < _AMBITIOUS_ROUNDS) for x in both)
    is_promised = tightest(residuals.options.rtol) <= DEFAULT_RTOL
    if rounds and is_promised and not residuals.outcome.is_like(reversal.solved):
        raise Unresolved(_ASTRAY)
    residuals.outcome.stats.note_reversal(residuals.strategy, nfe, reversal.solved.stats.accepted)
    residuals.count_calls(nfe)
    return Refined(reversal.gradients, finer)


def irregular(output: Any) -> Tensor:
    """A cotangent without a pattern, for when the true one is not known. It is zero at a NaN."""
    return scattered(output).where(output.isfinite(), 0)


def _changes(coarse: Reversal, fine: Reversal) -> list[Estimate]:
    """A second opinion, for where the embedded method is far less accurate than the method itself."""
    if len(coarse.estimates) != len(fine.estimates):
        return []
    pairs = zip(coarse.estimates, fine.estimates, strict=True)
    return [new._replace(error=(new.gradient - old.gradient) / _GAIN) for old, new in pairs]


def _finer(residuals: Residuals, options: Options, reversal: Reversal, over: float) -> Options:
    """A cap cuts the steps that the state left long. Tighter tolerances reach the short ones too."""
    factor = min(max(1.2 * over**0.25, 2.0), 4.0)
    steps = max(_steps(reversal), 1)
    limit = _MOST_OF_LIMIT * residuals.options.max_steps
    most = min(max(_MOST_GROWTH * int(residuals.outcome.stats.accepted.max()), _MOST_OF_FEW), limit)
    if 1.5 * steps > most:
        raise _unresolved(reversal)
    span = np.abs(reversal.solved.reached_t - residuals.problem.schedule.times[0]).max()
    longest = min(float(span) / min(steps * factor, 0.9 * most), options.controller.max_step)
    return tightened(options, factor, longest, residuals.eps)._replace(
        # Clocks that have failed are to fail again, and no others for being slow.
        max_steps=options.max_steps if residuals.outcome.status.any() else min(limit, 16 * most),
        may_stall=not residuals.outcome.status.any(),
    )


def tightened(options: Options, factor: float, longest: float, eps: float) -> Options:
    """For steps that are shorter by about that factor, and none above the `longest`."""
    tightening = factor ** -min(options.method.error_order or 1, 3)
    tightening = min(max(tightening, 8 * eps / max(tightest(options.rtol), 1e-300)), 1.0)
    return options._replace(
        rtol=_times(options.rtol, tightening),
        atol=_times(options.atol, tightening),
        controller=replace(options.controller, max_step=longest or math.inf, min_step=0.0),
        forced_step=0.0,
    )


def _steps(reversal: Reversal) -> int:
    return int(reversal.solved.stats.accepted.max())


def _times(tolerance: float | Sequence[Tensor], factor: float) -> float | Sequence[Tensor]:
    return tolerance * factor if isinstance(tolerance, float) else [member * factor for member in tolerance]


def _unresolved(reversal: Reversal) -> Unresolved:
    return Unresolved(
        f"The gradient is not yet within 1% of the ODE's own on {_steps(reversal)} steps: the state's "
        "sensitivity changes much faster than the state does. If the cause is a fast decay, use "
        'method="rodas5". Otherwise shorten the span, or give Controller(max_step=...) to allow for more '
        "steps. Controller(check_gradient=False) gives the gradient of the steps as they are."
    )
