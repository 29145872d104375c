"""What the drop-in's steppers share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.control.norm import ErrorNorm
from odeflow.field.system import System
from odeflow.integrate.stepper import Stepper
from odeflow.integrate.timeline import Timeline
from odeflow.torchdiffeq.recipe import Recipe
from odeflow.torchdiffeq.states import contiguous


class PerturbedTimeline(Timeline):
    """Calls the field on its stops and its ends, or with `perturb` one unit in the last place inside them."""

    def __init__(self, system: System, stops: Tensor | None, perturb: bool) -> None:
        self._perturb = perturb
        super().__init__(system, stops)

    def _windows(self) -> tuple[np.ndarray, np.ndarray]:
        starts, ends = np.concatenate([self.start[None], self.stops[:-1]]), self.stops
        if not self._perturb:
            return starts, ends
        kind = np.float32 if self.system.problem.time_dtype == torch.float32 else np.float64
        low = np.nextafter(starts.astype(kind), kind(np.inf))
        high = np.nextafter(ends.astype(kind), kind(-np.inf))
        return np.where(low > high, ends, low), np.where(low > high, ends, high)


class RecipeStepper(Stepper):
    """A stepper under one clock that follows a `Recipe`."""

    def __init__(
        self,
        recipe: Recipe,
        system: System,
        derivatives: int,
        sensitive: bool,
        grid: Tensor | None = None,
        norm: ErrorNorm | None = None,
    ) -> None:
        super().__init__(
            system, derivatives, sensitive, PerturbedTimeline(system, grid, recipe.perturb), norm
        )
        self.recipe = recipe

    def _rescale(self, position: np.ndarray) -> None:
        """A search for an event has no end, so the time that it has run gives its scale."""
        if self.recipe.time_scale is not None:
            self.timeline.span = np.maximum(position - self.timeline.start, self.recipe.time_scale)

    def _report(
        self, callback: Callable[..., Any], start: np.ndarray, end: np.ndarray, y: Tensor, dtype: torch.dtype
    ) -> None:
        t0, dt = self.system.tensor(np.concatenate([start * self.timeline.direction, end - start]), dtype)
        callback(t0, contiguous(self.system.layout.tree(y.clone())), dt)
