"""Linear systems whose matrix is known only by its products."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.devices import in_float64, moved
from odeflow.problem.errors import warn

Product: TypeAlias = Callable[[Tensor], Tensor]

_LARGEST_BASIS = 300
_RESTARTS = 10


def gmres(product: Product, target: Tensor, tolerance: float) -> tuple[Tensor, float]:
    """The x with the least |product(x) - target| in a Krylov space (Saad and Schultz 1986).

    Returns:
        x, and that residual relative to the target. The space grows until it is below `tolerance`.
    """
    precise = in_float64(target)
    size = float(torch.linalg.vector_norm(precise))
    if not 0 < size < np.inf:
        return target.clone(), 0.0
    most = min(target.numel(), _LARGEST_BASIS)
    basis = moved(precise / size, target.device, target.dtype).reshape(1, -1)
    hessenberg = np.zeros((most + 1, most))
    residual = 1.0
    # The residual is one over the length of the Hessenberg matrix's left null vector that starts with 1.
    null = np.ones(1)
    for count in range(1, most + 1):
        vector = product(basis[-1].view_as(target)).reshape(-1)
        column = hessenberg[:, count - 1]
        for _ in range(2):  # One pass of Gram-Schmidt loses orthogonality.
            overlaps = basis @ vector
            vector = vector - overlaps @ basis
            column[:count] = column[:count] + overlaps.numpy(force=True)
        column[count] = float(vector.norm())
        if not np.isfinite(column).all():
            return target * torch.nan, 0.0
        null = np.append(null, -null @ column[:count] / max(column[count], 1e-100))
        residual = 1 / float(np.linalg.norm(null))
        if residual <= tolerance or not column[count]:
            break
        basis = torch.cat([basis, vector[None] / column[count]])
    weights = np.linalg.lstsq(hessenberg[: count + 1, :count], size * np.eye(count + 1)[0], rcond=0)[0]
    solution = moved(torch.from_numpy(weights), target.device, target.dtype) @ basis[:count]
    return solution.view_as(target), residual


def _solved(product: Product, target: Tensor) -> Tensor:
    tolerance = 16 * torch.finfo(target.dtype).eps
    solution, residual = gmres(product, target, tolerance)
    for _ in range(_RESTARTS):
        if residual <= tolerance:
            break
        correction, gain = gmres(product, target - product(solution), tolerance / residual)
        solution = solution + correction
        residual = residual * gain
    if residual > tolerance**0.5:
        warn("The gradient of an implicit step did not converge. Lower step_size, or use odeflow.solve.")
    return solution


class Inverse(torch.autograd.Function):
    """`apply(b, product, transposed)` is A⁻¹b for a constant A, differentiable in b to any order."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, product: Product, transposed: Product) -> Tensor:
        ctx.products = transposed, product
        return _solved(product, target)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return Inverse.apply(cotangent, *ctx.products), None, None
