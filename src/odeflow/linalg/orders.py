"""Refuses a derivative of higher order than a value's graph gets right."""

from typing import Any

import torch
from torch import Tensor

from odeflow.problem.errors import GradientError

EXACT_ORDERS = 3
"""How many orders of derivative plain autograd gets exactly through a root, such as an event's time."""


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
    return root + _Remainder.apply(root, orders, message)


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
