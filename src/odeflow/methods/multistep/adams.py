"""The Adams-Moulton method with variable step and order (Hairer, Nørsett and Wanner I, section III.5)."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from odeflow.field.system import System
from odeflow.methods.base import ErrorEstimate, Interpolant, Method, Point, Step, Trial
from odeflow.methods.explicit.runge_kutta import ExplicitRungeKutta
from odeflow.methods.explicit.tableaus import TSIT5
from odeflow.problem.devices import moved, widest_float
from odeflow.torch_private.transforms import to_host

MOST_POINTS = 12
_FIXED_POINTS = 4
_GROWTH = 2.0  # Faster growth amplifies the errors in the past slopes.
_MARGIN = 2.0  # The next step aims this many times below the tolerance.
_STARTER = ExplicitRungeKutta(TSIT5)


class History(NamedTuple):
    """What a clock remembers.

    Attributes:
        guesses: `[K + 1, rows, width]`, the slope here as extrapolated from the last 0, 1, ... points.
        ages: `[K, clocks, 1]`, the distances ψ₁, ψ₂, ... back to those points.
        points: `[clocks, 1]`, the number k of points that the predictor is to use, this one included.
        known: `[clocks, 1]`, how many it could use.
    """

    guesses: Tensor
    ages: Tensor
    points: Tensor
    known: Tensor


class Adams(Method):
    """Predicts by Adams-Bashforth on k points, and corrects once by implicit Adams-Moulton, of order k + 1.

    With αᵢ = h / (h + ψᵢ), the slope over the step is the polynomial Σⱼ Φⱼ Π (1 - αᵢ + αᵢθ), with
    products over i < j and scaled divided differences Φⱼ. Each clock chooses its own k, from 1 to 12, as that
    which allows the longest next step. Fixed steps have k = 4, after three Runge-Kutta steps.
    """

    name = "adams"
    order = _FIXED_POINTS + 1
    error_order = 1
    stability_limit = 1.0  # That of the middle orders, at which a stiff problem settles.

    def start(self, system: System, t: Tensor, y: Tensor, is_adaptive: bool) -> Point:
        most = MOST_POINTS if is_adaptive else _FIXED_POINTS
        one = torch.ones(system.clocks, 1, dtype=torch.int64, device=y.device)
        ages = one.to(widest_float(y.device)).expand(most, -1, -1)
        return Point(y, system(t, y), History(y.new_zeros(()).expand(most + 1, *y.shape), ages, one, one))

    def attempt(self, step: Step, start: Point) -> Trial:
        assert start.slope is not None
        past = History(*start.memory)
        dtype = start.y.dtype
        index = torch.arange(len(past.guesses), device=start.y.device)[:, None, None]
        reach, alpha, beta = _ratios(step.h, past.ages.detach())
        differences = beta.where(index < past.known, 0).to(dtype) * (start.slope - past.guesses)
        guesses = pad(differences[:-1].cumsum(0), (0, 0, 0, 0, 1, 0))
        means = _means(alpha)
        older = index < past.points
        newest = index == past.points
        predicted = (means.where(older, 0).to(dtype) * differences).sum(0)
        (t,) = step.times(np.ones(1))
        slope = step.system(t, torch.addcmul(start.y, step.h, predicted))
        surprise = slope - differences.where(older, 0).sum(0)
        y = torch.addcmul(start.y, step.h, predicted + means.where(newest, 0).sum(0).to(dtype) * surprise)

        def interpolant() -> Interpolant:
            return _interpolant(alpha, differences.where(older, 0) + newest * surprise)

        if step.controller is None:
            points = (past.points + 1).clamp_max(_FIXED_POINTS)
            trial = Trial(Point(y, None, (guesses, reach, points, points)), interpolant)
            return _started(step, start, trial, past.points < _FIXED_POINTS)
        with torch.no_grad():
            near = guesses.gather(0, _candidates(past).expand(-1, *y.shape))
            errors = step.norm(step.h * (slope - near), start.y, y)
            error, points = _judge(step, errors.detach(), alpha.detach(), means.detach(), past)
        known = torch.minimum(past.known, past.points) + 1

        def deviation() -> Tensor:
            """From the corrector that has one point less."""
            return step.h * (means - means.roll(1, 0)).where(newest, 0).sum(0).to(dtype) * surprise

        return Trial(Point(y, None, (guesses, reach, points, known)), interpolant, lambda: error, deviation)


def _ratios(h: Tensor, ages: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """h + ψᵢ and αᵢ for i < K, and the βⱼ that rescale the differences to this step, for j ≤ K."""
    size = h.abs().to(ages)
    reach = size + pad(ages[:-1], (0, 0, 0, 0, 1, 0))
    reach = reach.where(reach > 0, 1)  # A clock that stands still.
    alpha = pad(size / reach[1:], (0, 0, 0, 0, 1, 0), value=1)
    return reach.detach(), alpha, pad((reach / ages).cumprod(0), (0, 0, 0, 0, 1, 0), value=1)


@cache
def _quadrature() -> np.ndarray:
    """Gauss's nodes and weights on [0, 1], exact for the highest degree."""
    nodes, weights = np.polynomial.legendre.leggauss(MOST_POINTS // 2 + 1)
    return np.stack([nodes + 1, weights]) / 2


def _means(alpha: Tensor) -> Tensor:
    """gⱼ, the mean of each Newton polynomial over the step: `[K + 1, clocks, 1]`."""
    nodes, weights = moved(torch.from_numpy(_quadrature()), alpha.device, alpha.dtype)
    means = (1 - alpha * nodes).cumprod(0) @ weights[:, None]
    return pad(means, (0, 0, 0, 0, 1, 0), value=1)


@cache
def _error_constants() -> np.ndarray:
    """|gⱼ - gⱼ₋₁| for equal steps."""
    nodes, weights = _quadrature()
    means = np.cumprod(1 - nodes / np.arange(1, MOST_POINTS + 1)[:, None], 0) @ weights
    return np.abs(np.diff([0, 1, *means]))


def _candidates(past: History) -> Tensor:
    """k - 1, k and k + 1, as far as the history allows: `[3, clocks, 1]`."""
    near = past.points + torch.arange(-1, 2, device=past.points.device)[:, None, None]
    return torch.minimum(near, past.known).clamp(1, MOST_POINTS)


def _judge(
    step: Step, errors: Tensor, alpha: Tensor, means: Tensor, past: History
) -> tuple[ErrorEstimate, Tensor]:
    """The error and the next k, from the sizes `[3, rows]` of h·Φ at each candidate for k."""
    assert step.controller is not None
    system = step.system
    errors = (errors if system.clocks > 1 else errors.amax(1, keepdim=True))[..., None].to(alpha)
    near = _candidates(past)
    constants = system.tensor(_error_constants(), alpha.dtype)[near]
    # After a cut in the step, the true constant all but vanishes, and would let a kink pass unseen.
    constant = torch.maximum(means.gather(0, near - 1) - means.gather(0, near), constants)[1]
    counts = torch.arange(1, len(alpha) + 1, device=alpha.device)[:, None, None]
    evened = (counts * alpha).cumprod(0).gather(0, near - 1)  # What equal steps would make of Φ.
    shrinks = (_MARGIN * constants * evened * errors) ** (1 / (near + 1))
    shrinks = shrinks.clamp_min(step.controller.safety / _GROWTH)
    # Where growth is all that limits the step, the order makes for that of fixed steps, which is stable.
    best = (shrinks * (1 + 1e-6 * (near - _FIXED_POINTS).abs())).argmin(0, keepdim=True)
    points = near.gather(0, best)[0]
    shrink = shrinks.gather(0, best)[0]
    ratio = constant * errors[1]
    parts = [ratio, shrink ** (points + 1), points.to(alpha)]
    return ErrorEstimate(*(part[:, 0].expand(system.layout.rows) for part in parts)), points


def _interpolant(alpha: Tensor, differences: Tensor) -> Interpolant:
    """The slope's coefficients of 1, θ, θ², ... Those of the Newton polynomials are positive: none cancel."""
    basis = [pad(torch.ones_like(alpha[0]), (0, len(alpha)))]
    for ratio in alpha:
        basis.append((1 - ratio) * basis[-1] + ratio * basis[-1].roll(1, -1))
    mix = torch.stack(basis).to(differences.dtype).expand(-1, differences.shape[1], -1)
    slopes = torch.einsum("jrp,jrw->prw", mix, differences)
    return Interpolant(slopes.unbind(), np.diag(1 / np.arange(1, len(slopes) + 1)))


def _started(step: Step, start: Point, trial: Trial, young: Tensor) -> Trial:
    """The trial, with a Runge-Kutta step in its place on the clocks that have too short a history."""
    if not to_host(young.any()):
        return trial
    starter = _STARTER.attempt(step, start)

    def interpolant() -> Interpolant:
        own = trial.interpolant()
        other = starter.interpolant()
        slopes = [slope.where(~young, 0) for slope in own.slopes] + [k.where(young, 0) for k in other.slopes]
        padding = own.weights.shape[1] - other.weights.shape[1]
        return Interpolant(slopes, np.vstack([own.weights, np.pad(other.weights, [(0, 0), (0, padding)])]))

    return Trial(trial.end._replace(y=starter.end.y.where(young, trial.end.y)), interpolant)
