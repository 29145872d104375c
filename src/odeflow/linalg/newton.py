"""Newton's method from a rough guess, for initial values; and derivatives through a root."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from odeflow.problem.errors import GradientError
from odeflow.torch_private.transforms import to_host

Function: TypeAlias = Callable[[Tensor], Tensor]
SolverAt: TypeAlias = Callable[[Tensor], Function]
"""Gives the map from a residual to its correction, with the Jacobian at a point."""

EXACT_ORDERS = 3
"""How many orders of derivative plain autograd gets exactly through a root, such as an event's time."""

_ITERATIONS = 50
_HALVINGS = 20


@torch.no_grad()
def damped_newton(
    residual: Function, solver_at: SolverAt, guess: Tensor, floor: Tensor, groups: int
) -> tuple[Tensor, Tensor]:
    """A root, without a graph, and `[groups, 1]`: whether it was found. Where not, the guess is returned.

    A step is halved until the next correction is shorter, whatever the units of the equations.

    Args:
        floor: Entries smaller than this are measured as if they were this large.
        groups: 1, or the number of rows if each is a problem of its own.
    """
    x = guess.detach()
    eps = torch.finfo(guess.dtype).eps
    done = failed = torch.zeros(groups, 1, dtype=torch.bool, device=x.device)
    for _ in range(_ITERATIONS):
        solve = solver_at(x)
        delta = solve(residual(x)).detach()
        scale = torch.maximum(x.abs(), (x - delta).abs()) + floor
        scale = scale + eps**0.25 * scale.reshape(groups, -1).amax(1, keepdim=True)
        size = _size(delta / scale, groups)
        failed = failed | (~done & ~size.isfinite())
        delta = delta.where(~(done | failed), 0)
        done = done | (size <= eps**0.6)  # Convergence is quadratic, so this last correction leaves rounding.
        if not to_host((~(done | failed)).any()):
            x = x - delta
            break
        for _ in range(_HALVINGS):
            worse = ~(_size(solve(residual(x - delta)) / scale, groups) < size) & ~(done | failed)
            if not to_host(worse.any()):
                break
            delta = delta.where(~worse, delta / 2)
        x = x - delta
        failed = failed | worse
    found = done & ~failed
    return x.where(found, guess.detach()), found


def _size(scaled: Tensor, groups: int) -> Tensor:
    return torch.linalg.vector_norm(scaled.reshape(groups, -1), dim=1, keepdim=True)


def through_root(root: Tensor, residual: Function, solve: Function, derivatives: int) -> Tensor:
    """The root, with its derivatives by the implicit function theorem.

    `solve` must invert the residual's Jacobian at the root. Each correction is zero in value, and makes one
    more order of derivative exact.
    """
    root = root.detach()
    for _ in range(derivatives):
        value = residual(root)
        root = root - solve(value - value.detach())
    return exact_to_order(root, derivatives, "The solution of an implicit equation")


def exact_to_order(root: Tensor, orders: int, what: str) -> Tensor:
    """`root`, whose first `orders` derivatives are as they were, and whose next one raises.

    A single order is only ever asked for by odeflow's own reverse pass, which takes no second.
    """
    if orders < 2:
        return root
    message = (
        f"{what} has exact derivatives up to order {orders}, and a higher one was asked for. "
        f"Take finite differences of the derivative of order {orders}."
    )
    return only_to_order(root, orders, message)


def only_to_order(value: Tensor, orders: int, message: str) -> Tensor:
    """The same for any number of orders, with the message of the `GradientError`."""
    return value + _Remainder.apply(value, orders, message)


class _Remainder(torch.autograd.Function):
    """The remainder of a Taylor series at its centre: zero, as its first `orders` derivatives are."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, orders: int, message: str) -> Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, str], output: Tensor) -> None:
        x, ctx.orders, ctx.message = inputs
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return cotangent * _derivative(ctx), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return tangent * _derivative(ctx)


def _derivative(ctx: Any) -> Tensor:
    if not ctx.orders:
        raise GradientError(ctx.message)
    return _Remainder.apply(ctx.saved_tensors[0], ctx.orders - 1, ctx.message)
