"""Algorithm 1 just as the paper writes it, to set beside `gradient="adjoint"`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from odeflow.problem.solution import Solution
from odeflow.solve import solve


@torch.no_grad()
def plain_adjoint(
    field: Callable[[Tensor, Tensor], Tensor],
    parameters: Sequence[Tensor],
    end: Tensor,
    cotangent: Tensor,
    t: Tensor,
    **options: Any,
) -> Solution:
    """Solves for [z, a, *gradients] from the last of `t` back to the first, with nothing but z's `end`.

    Nothing checks the rebuilt z, and the tolerances hold for all members as they are, however small a is.
    """

    def rates(t: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        with torch.enable_grad():
            z = state[0].detach().requires_grad_()
            slope = field(t, z)
            return [slope.detach(), *torch.autograd.grad(slope, [z, *parameters], -state[1])]

    return solve(rates, [end, cotangent, *map(torch.zeros_like, parameters)], t.flip(0), **options)
