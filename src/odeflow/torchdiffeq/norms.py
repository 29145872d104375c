"""Norms as torchdiffeq's callers write them: from the scaled error, shaped like the state, to one number."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from odeflow.control.norm import ErrorNorm
from odeflow.problem.tree import Tree, leaves_of
from odeflow.torch_private.transforms import to_host

Norm: TypeAlias = Callable[[Tree], Any]

ROW_ALLOWANCE = 2.0
"""How many tolerances one row's error may reach. Rows that are alike stay below this, and cost no steps."""


def rms(tensor: Tensor) -> Tensor:
    """The root mean square; zero for an empty tensor."""
    return torch.linalg.vector_norm(tensor) * max(tensor.numel(), 1) ** -0.5


def state_norm(state: Tree) -> Tensor:
    """The largest root mean square of a member, unless one row stands out, which the mean would hide."""
    if not isinstance(state, Tensor):
        return torch.stack([state_norm(leaf) for leaf in leaves_of(state)]).amax()
    if not state.ndim or len(state) <= ROW_ALLOWANCE**2 or not state.numel():
        return rms(state)
    rows = torch.linalg.vector_norm(state.reshape(len(state), -1), dim=1)
    worst = rows.amax() * (len(state) ** 0.5 / ROW_ALLOWANCE)
    return torch.maximum(torch.linalg.vector_norm(rows), worst) * state.numel() ** -0.5


class WholeNorm(ErrorNorm):
    """Measures the whole state at once by a `Norm`, so its sizes have one entry where rows would be."""

    def __init__(self, norm: Norm, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._norm = norm

    def size(self, scaled: Tensor) -> Tensor:
        if scaled.ndim > 2:
            return torch.stack([self.size(part) for part in scaled])
        self._latest = scaled
        return torch.as_tensor(self._norm(self.layout.tree(scaled))).abs().to(scaled).reshape(1)

    def worst_row(self, ratios: np.ndarray) -> int:
        """The row with the largest entry in what was measured last."""
        return int(to_host(self._latest.abs().amax(1)).argmax())


@dataclass(frozen=True)
class NormMaker:
    """The `norm` of `Options`. It has a `row_allowance` if the norm is the default, which kernels know."""

    norm: Norm
    row_allowance: float | None
    entry_allowance = math.inf

    def __call__(self, *arguments: Any) -> WholeNorm:
        return WholeNorm(self.norm, *arguments)
