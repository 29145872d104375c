"""The paper's baseline: a stack of discrete planar maps (Rezende and Mohamed 2015)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus


class PlanarFlow(nn.Module):
    """`depth` maps z + u·tanh(wᵀz + b). They have no inverse in closed form, so a stack runs one way."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.w = nn.Parameter(0.7 * torch.randn(depth, 2))
        self.u = nn.Parameter(0.1 * torch.randn(depth, 2))
        self.b = nn.Parameter(0.7 * torch.randn(depth, 1))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The images of `[rows, 2]`, and log |det| of the Jacobian."""
        # A map is invertible while wᵀu > −1. The shift makes u = 0 the identity.
        free = (self.w * self.u).sum(1, keepdim=True)
        product = softplus(free + math.log(math.e - 1)) - 1
        us = self.u + (product - free) * self.w / self.w.square().sum(1, keepdim=True)
        units = []
        for w, u, b in zip(self.w, us, self.b, strict=True):
            units.append(torch.addmv(b, z, w).tanh())
            z = torch.addr(z, units[-1], u)
        return z, (product * (1 - torch.stack(units).square())).log1p().sum(0)
