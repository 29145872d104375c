"""A constant mass matrix in M·y′ = f.

A regular one is folded into the field, so that every method, backend and gradient takes it. A singular one
stays on the problem, after a change of equations that makes each algebraic one a zero row of M.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from odeflow.field.ambient import autocast_dtype, without_autocast
from odeflow.problem.checks import as_tensor
from odeflow.problem.devices import moved
from odeflow.problem.errors import InputError
from odeflow.problem.problem import Problem
from odeflow.problem.tree import Tree
from odeflow.torch_private.transforms import to_host


class MixedField:
    """The field, multiplied along its last dimension by a matrix `[n, n]` or `[B, 1, ..., n, n]`."""

    def __init__(self, field: Callable[..., Tree], matrix: Tensor) -> None:
        self.field = self.__wrapped__ = field
        self.matrix = matrix
        # Autocast would round a matrix product, but leaves products of entries alone.
        self.is_shared = matrix.ndim == 2 and autocast_dtype(matrix.device) is None

    def __call__(self, t: Tensor, y: Tensor, *args: Any) -> Tree:
        force = self.field(t, y, *args)
        if not isinstance(force, Tensor) or force.shape != y.shape or force.is_complex() > y.is_complex():
            return force  # The solver says what is wrong with it.
        if self.is_shared:
            return force.to(self.matrix.dtype) @ self.matrix.T
        return (self.matrix * force.unsqueeze(-2)).sum(-1)


def with_mass(problem: Problem, given: Any) -> Problem:
    """The problem M·y′ = field, from the one that has no mass yet."""
    y0 = problem.y0
    mass, eps = _checked(given, y0, bool(problem.schedule.per_sample))
    if not y0.numel():
        return problem
    with without_autocast(mass.device):
        # Each equation has its own units, so a small row is no sign of a singular matrix.
        sizes = mass.detach().abs().amax(-1, keepdim=True)
        scaling = 1 / sizes.where(sizes > 0, 1)
        mass = scaling * mass
        left, values, _ = torch.linalg.svd(mass.detach())
        null = values <= 2 * mass.shape[-1] ** 0.5 * eps * values[..., :1]
        if to_host(null.any()):
            if y0.is_complex():
                raise InputError(
                    "A singular mass needs a real state. Split y0 into its real and imaginary parts."
                )
            mix, mass = _separated(mass, left, null)
            problem = problem.with_terms(mass=mass)
        else:
            mix = torch.linalg.inv(mass)
    mix = mix * scaling.mT
    if mix.ndim == 3:
        mix = mix.reshape(len(mix), *[1] * (y0.ndim - 2), *mix.shape[1:])
    return problem.with_terms(field=MixedField(problem.terms.field, mix))


def _separated(mass: Tensor, left: Tensor, null: Tensor) -> tuple[Tensor, Tensor]:
    """A constant mix of the equations, and the mixed M, whose rank is its number of nonzero rows."""
    zero = (mass == 0).all(-1)
    is_plain = zero.sum(-1, keepdim=True) == null.sum(-1, keepdim=True)
    mix = torch.eye(mass.shape[-1]).to(mass).where(is_plain[..., None], left.mT)
    mixed = mix @ mass
    return mix, mixed - mixed.detach() * zero.where(is_plain, null)[..., None]


def _checked(given: Any, y0: Tree, per_sample: bool) -> tuple[Tensor, float]:
    """M in the state's type, and the rounding of its entries."""
    if not isinstance(y0, Tensor) or not y0.ndim:
        raise InputError(
            "mass acts on the last dimension of the state, so y0 must be one tensor with at least one "
            "dimension. Join its members with torch.cat."
        )
    mass = as_tensor("mass", given)
    size = y0.shape[-1]
    shapes = [(size, size), (len(y0), size, size)][: y0.ndim]
    if mass.shape not in shapes:
        raise InputError(
            f"mass has shape {tuple(mass.shape)}, but y0 has {tuple(y0.shape)}. Give "
            f"{' or '.join(map(str, shapes))}; torch.diag_embed makes a matrix of a diagonal."
        )
    if per_sample and y0.ndim == 1 and size > 1:
        raise InputError(
            "mass joins the entries of a 1-D state, but each has its own clock. Give y0 the shape (B, n)."
        )
    if (mass.is_complex() and not y0.is_complex()) or to_host(~mass.isfinite().all()):
        raise InputError(
            "mass holds NaN or infinity, or is complex while y0 is real. Check what produced it."
        )
    dtype = torch.promote_types(y0.dtype, torch.float32)
    is_coarse = torch.float32 in (mass.real.dtype, dtype.to_real())
    return moved(mass, y0.device, dtype), torch.finfo(torch.float32 if is_coarse else torch.float64).eps
