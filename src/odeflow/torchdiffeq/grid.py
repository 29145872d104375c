"""The times of fixed steps: the outputs, multiples of `step_size`, or the caller's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.errors import warn
from odeflow.problem.problem import Problem
from odeflow.problem.tree import leaves_of, rebuild
from odeflow.torch_private.transforms import to_host
from odeflow.torchdiffeq.errors import InputAssertion
from odeflow.torchdiffeq.states import flatten, unflatten


@dataclass(frozen=True)
class TimeGrid:
    """The `grid` of `Options`. Its points are laid out in `dtype`, and have their gradient from `t`."""

    dtype: torch.dtype
    step_size: float | None = None
    constructor: Callable[..., Tensor] | None = None
    must_be_even: bool = False

    @property
    def is_on_outputs(self) -> bool:
        return self.step_size is None and self.constructor is None

    def __call__(self, problem: Problem) -> Tensor:
        t = (
            problem.schedule.t
            if problem.schedule.t.dtype == self.dtype
            else problem.schedule.t.to(self.dtype)
        )
        if self.step_size is not None:
            first, last = problem.schedule.times[[0, -1], 0]
            count = math.ceil(abs(last - first) / self.step_size)
            multiples = torch.arange(count, dtype=t.dtype, device=t.device)
            return torch.cat([t[0] + multiples * math.copysign(self.step_size, last - first), t[-1:]])
        grid = t if self.constructor is None else _constructed(self.constructor, problem, t)
        lengths = np.diff(np.unique(to_host(grid))) if self.must_be_even else None
        if lengths is not None and len(lengths) > 2 and lengths.max() > 1.01 * lengths.min():
            warn("The Adams formulas hold for even steps, and these are uneven. Give a step_size.")
        return grid


def _constructed(constructor: Callable[..., Tensor], problem: Problem, t: Tensor) -> Tensor:
    """The caller's grid. Its constructor sees a tuple state, and the field, in flat form."""
    field = problem.terms.field
    y0 = problem.y0

    def flat_field(t: Tensor, y: Tensor) -> Tensor:
        return flatten(leaves_of(field(t, rebuild(y0, unflatten(y, [leaf.shape for leaf in leaves_of(y0)])))))

    arguments = (field, y0) if isinstance(y0, Tensor) else (flat_field, flatten(leaves_of(y0)))
    grid = constructor(*arguments, t)
    has_the_ends = grid.ndim == 1 and grid[0] == t[0] and grid[-1] == t[-1]
    if not (has_the_ends and (grid.diff() * (t[-1] - t[0]) >= 0).all()):
        raise InputAssertion(
            f"grid_constructor must return 1-D times that lead from {t[0]:g} to {t[-1]:g}. It gave {grid}. "
            "In odeint_adjoint it is also called for each interval of the backward pass."
        )
    return grid
