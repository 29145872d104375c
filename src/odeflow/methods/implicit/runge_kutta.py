"""Implicit Runge-Kutta methods on fixed steps.

No step can be refused, and rows may be coupled. So the stage equations are solved to rounding by Newton's
method without a matrix, on differences of the field, which also serves the adjoint's backward solve.
"""

from functools import cache
from math import sqrt

import numpy as np
import torch
from torch import Tensor

from odeflow.linalg.krylov import Inverse, Product, gmres
from odeflow.linalg.newton import through_root
from odeflow.methods.base import Interpolant, Method, Point, Step, Trial
from odeflow.methods.order import natural_interpolant, order_of
from odeflow.problem.errors import GradientError, warn
from odeflow.torch_private.transforms import is_transformed


def _collocation(*nodes: float) -> np.ndarray:
    """The rows of a, then b: each integrates the polynomial through the stages, from 0 to its node."""
    powers = np.arange(1, len(nodes) + 1)
    integrals = np.array([*nodes, 1.0])[:, None] ** powers / powers
    return integrals @ np.linalg.inv(np.vander(nodes, increasing=True))


_GAMMA = 1 - sqrt(2) / 2
_TRBDF2 = [sqrt(2) / 4, sqrt(2) / 4, _GAMMA]

_TABLEAUS = {
    "implicit_euler": _collocation(1),
    "implicit_midpoint": _collocation(1 / 2),
    "trapezoid": _collocation(0, 1),
    "radauIIA3": _collocation(1 / 3, 1),
    "radauIIA5": _collocation((4 - sqrt(6)) / 10, (4 + sqrt(6)) / 10, 1),
    "gl4": _collocation(1 / 2 - sqrt(3) / 6, 1 / 2 + sqrt(3) / 6),
    "gl6": _collocation(1 / 2 - sqrt(15) / 10, 1 / 2, 1 / 2 + sqrt(15) / 10),
    "sdirk2": np.array([[_GAMMA, 0], [1 - _GAMMA, _GAMMA], [1 - _GAMMA, _GAMMA]]),
    "trbdf2": np.array([[0, 0, 0], [_GAMMA, _GAMMA, 0], _TRBDF2, _TRBDF2]),
}
IMPLICIT_NAMES = tuple(_TABLEAUS)


@cache
def _derived(name: str) -> tuple[int, np.ndarray]:
    """The order and the interpolant."""
    tableau = _TABLEAUS[name]
    return order_of(tableau[:-1], tableau[-1]), natural_interpolant(tableau[:-1], tableau[-1])


class ImplicitRungeKutta(Method):
    """Solves kᵢ = f(t + cᵢh, y + h Σⱼ aᵢⱼkⱼ) for all stages at once (Hairer and Wanner II, section IV.5).

    It has no Jacobian, so it takes no singular mass matrix; and the adjoint solves backward with it.

    Args:
        is_lenient: Whether stages that do not converge cause a warning. Otherwise the step ends in NaN.
    """

    def __init__(self, name: str, iterations: int = 100, is_lenient: bool = False) -> None:
        self.name = name
        self.iterations = iterations
        self.is_lenient = is_lenient
        self.order, self._interpolant = _derived(name)
        self._known = int(not _TABLEAUS[name][0].any())
        self._weights = _TABLEAUS[name][self._known :]
        self._nodes = self._weights[:-1].sum(1).round(14)

    def attempt(self, step: Step, start: Point) -> Trial:
        assert start.slope is not None
        if is_transformed():
            raise GradientError(
                f'{self.name!r} cannot run under torch.func or forward mode. Use "rodas5" or "kvaerno5".'
            )
        weights = step.system.tensor(self._weights)
        times = step.times(self._nodes)
        known = start.slope[None][: self._known]

        def means(slopes: Tensor) -> Tensor:
            return torch.tensordot(weights, torch.cat([known, slopes]), 1)

        def residual(slopes: Tensor) -> Tensor:
            stages = torch.addcmul(start.y, step.h, means(slopes)[:-1])
            return slopes - torch.stack([step.system(t, y) for t, y in zip(times, stages, strict=True)])

        with torch.no_grad():
            scale = float(start.y.abs().max()) / (float(step.h.abs().max()) or np.inf)
            slopes = self._newton(residual, start.y.new_zeros(len(times), *start.y.shape), scale)
        if step.derivatives and residual(slopes).requires_grad:
            slopes = _with_derivatives(residual, slopes, step.derivatives)
        end = Point(torch.addcmul(start.y, step.h, means(slopes)[-1]))
        return Trial(end, lambda: Interpolant([*known, *slopes], self._interpolant))

    def _newton(self, residual: Product, slopes: Tensor, scale: float) -> Tensor:
        """The root. A change of the slopes by `scale` would change the stages by their own size."""
        eps = torch.finfo(slopes.dtype).eps
        previous = np.inf
        for _ in range(self.iterations):
            value = residual(slopes)
            size = scale + float(slopes.abs().max())
            nudge = eps**0.5 * (size or float(value.abs().max()))
            correction, left = gmres(_differences(residual, slopes, value, nudge), value, 10 * eps**0.5)
            slopes = slopes - correction
            change = float(correction.abs().max())
            if not np.isfinite(change):
                break
            expected = change * min(max(change / previous, left), 1) if previous < np.inf else change
            has_stalled = previous / 2 < change <= eps**0.5 * size
            if left < 0.5 and (expected <= 4 * eps * size or has_stalled):
                return slopes
            previous = change
        if not self.is_lenient:
            return slopes * torch.nan
        warn("The stages of an implicit step did not converge. Lower step_size, or raise max_iters.")
        return slopes


def _differences(function: Product, point: Tensor, value: Tensor, nudge: float) -> Product:
    def product(direction: Tensor) -> Tensor:
        length = nudge / direction.abs().max()
        return (function(point + length * direction) - value) / length

    return product


def _with_derivatives(residual: Product, root: Tensor, orders: int) -> Tensor:
    """The root with its graph, by the implicit function theorem and GMRES."""
    probe = root.clone().requires_grad_()
    probed = residual(probe)

    def transposed(cotangent: Tensor) -> Tensor:
        return torch.autograd.grad(probed, probe, cotangent, True, torch.is_grad_enabled())[0]

    def product(tangent: Tensor) -> Tensor:
        with torch.enable_grad():
            cotangent = torch.zeros_like(tangent, requires_grad=True)
            return torch.autograd.grad(transposed(cotangent), cotangent, tangent)[0]

    return through_root(root, residual, lambda value: Inverse.apply(value, product, transposed), orders)
