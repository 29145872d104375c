"""A method's name and its `options`, read into the parts of a solve."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from odeflow.control.controller import Controller
from odeflow.integrate.options import Observer, Options
from odeflow.methods.base import Method
from odeflow.torchdiffeq.callbacks import UNLIMITED, Callbacks
from odeflow.torchdiffeq.grid import Grid
from odeflow.torchdiffeq.norms import Norm, WholeNorm, state_norm
from odeflow.torchdiffeq.scipy_solver import ScipyMethod

_PATIENCE = 100_000
"""The steps that chatter may take, unless `max_num_steps` is given."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to solve, whatever the problem and the tolerances.

    Attributes:
        dtype: That of the times which callbacks get, if it is given. The solver's own are on the host.
        stops: `[K]` float64, the times of `step_t` and `jump_t`.
    """

    method: Method
    grid: Grid | None = None
    dtype: torch.dtype | None = None
    controller: Controller = field(default_factory=Controller)
    norm: Norm = state_norm
    min_step: float = 0.0
    max_num_steps: int = UNLIMITED
    stops: Tensor | None = None
    perturb: bool = False
    callbacks: Callbacks = field(default_factory=Callbacks)

    @property
    def is_scipy(self) -> bool:
        return isinstance(self.method, ScipyMethod)

    @property
    def is_fixed(self) -> bool:
        """Whether there is no error control."""
        return self.grid is not None and not self.is_scipy

    def options(
        self, rtol: float | Sequence[Tensor], atol: float | Sequence[Tensor], observer: Observer | None
    ) -> Options:
        return Options(
            method=self.method,
            rtol=rtol,
            atol=atol,
            max_steps=UNLIMITED,
            controller=self.controller,
            grid=self.grid,
            norm=partial(WholeNorm, self.norm),
            observer=observer,
            forced_step=self.min_step,
            perturb=self.perturb or self.stops is not None,
            patience=_PATIENCE if self.max_num_steps == UNLIMITED else self.max_num_steps,
        )
