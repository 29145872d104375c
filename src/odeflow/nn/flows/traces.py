"""A field's velocity together with the trace of its Jacobian, row by row.

Every function takes the field as a function of `z` alone, and assumes that its rows are independent.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from odeflow.problem.errors import InputError
from odeflow.torch_private.transforms import is_transformed

Velocity = Callable[[Tensor], Tensor]


def row_sum(x: Tensor) -> Tensor:
    return x.reshape(len(x), math.prod(x.shape[1:])).sum(1)


def _call(field: Velocity, z: Tensor) -> Tensor:
    velocity = field(z.clone())  # The field may write into its argument.
    if not isinstance(velocity, Tensor) or velocity.shape != z.shape:
        found = tuple(velocity.shape) if isinstance(velocity, Tensor) else type(velocity).__name__
        raise InputError(f"The flow's field gave {found} for a state of {tuple(z.shape)}. Return that shape.")
    return velocity


def linearize(field: Velocity, z: Tensor) -> tuple[Tensor, Velocity]:
    """Returns f(z), and the map from ε to εᵀ ∂f/∂z."""
    if torch.compiler.is_compiling() or is_transformed():
        velocity, pull, *_ = torch.func.vjp(lambda z: _call(field, z), z)
        return velocity, lambda cotangent: pull(cotangent)[0]
    # Plain autograd also takes what torch.func refuses, such as a field that is itself a gradient.
    # It makes the same calls with and without gradients: a backward pass lines them up with the solve's.
    recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        fresh = z.detach().requires_grad_()
        point = z if z.requires_grad and recorded else fresh
        velocity = _call(field, point)
    detached = velocity.detach()

    def pull_back(cotangent: Tensor) -> Tensor:
        if not velocity.requires_grad:
            return torch.zeros_like(z)
        return torch.autograd.grad(
            velocity, point, cotangent, retain_graph=True, create_graph=recorded, materialize_grads=True
        )[0]

    return velocity if recorded else detached, pull_back


def autodiff_trace(field: Velocity, z: Tensor) -> tuple[Tensor, Tensor]:
    """tr J = Σᵢ eᵢᵀ J eᵢ, by one vector-Jacobian product for each feature."""
    velocity, pull_back = linearize(field, z)
    size = math.prod(z.shape[1:])
    index = torch.arange(size, device=z.device).reshape(z.shape[1:])
    diagonal = [
        pull_back((index == i).to(velocity.dtype).expand_as(z)).reshape(len(z), size)[:, i].clone()
        for i in range(size)
    ]
    return velocity, torch.stack(diagonal, 1).sum(1)


def hutchinson_trace(field: Velocity, z: Tensor, probe: Tensor) -> tuple[Tensor, Tensor]:
    """εᵀ J ε, whose mean is tr J when ε has mean 0 and covariance I."""
    velocity, pull_back = linearize(field, z)
    return velocity, row_sum(pull_back(probe) * probe)


def draw_probe(like: Tensor, noise: str) -> Tensor:
    """Draws Hutchinson's ε. Random signs have the lower variance."""
    if noise == "gaussian":
        return torch.randn_like(like)
    return torch.randint_like(like, 2) * 2 - 1


def has_closed_form(field: Any) -> bool:
    """Whether `field.with_trace` is there, and describes the field: a subclass may have changed that."""
    for kind in type(field).__mro__:
        if "with_trace" in vars(kind):
            return True
        if "forward" in vars(kind) or "__call__" in vars(kind):
            break
    return False
