"""The path over one accepted step."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.methods.base import Interpolant
from odeflow.problem.devices import float64_device, moved


class Piece:
    """Evaluates a step's interpolant. States are `[clocks, -1]` here: one row of values per clock.

    Attributes:
        start: Each clock's time at the beginning of the step, and `h` its signed size, on the host.
        shift: Zeros that carry the gradient of `start`, and `stretch` that of `h`; or None.
    """

    def __init__(
        self,
        system: System,
        y: Tensor,
        interpolant: Callable[[], Interpolant],
        start: np.ndarray,
        h: np.ndarray,
        shift: Tensor | None,
        stretch: Tensor | None,
    ) -> None:
        self.system, self.y, self._interpolant = system, y.reshape(system.clocks, -1), interpolant
        self.start, self.h, self.shift, self.stretch = start, h, shift, stretch

    @cached_property
    def polynomial(self) -> tuple[Tensor, np.ndarray]:
        """The interpolant's slopes `[J, clocks, -1]` and weights `[J, degree]`."""
        slopes, weights = self._interpolant()
        self._interpolant = None  # type: ignore[assignment]  # A dense solution must not keep the whole trial.
        return torch.stack(list(slopes)).reshape(len(slopes), *self.y.shape), weights

    def at(self, clock: np.ndarray, elapsed: np.ndarray, shift: Tensor | None = None) -> Tensor:
        """The states `[n, -1]` of the clocks `[n]`, each a signed time `elapsed` after its start.

        Args:
            shift: Zeros that carry the gradient of those times themselves, not of `elapsed`.
        """
        slopes, weights = self.polynomial
        index = self.system.tensor(clock)
        # Weights are summed in float64: the polynomial's coefficients are large and cancel.
        h = np.where(self.h == 0, 1.0, self.h)[clock]
        if shift is None and self.shift is None:
            powers = (elapsed / h)[:, None] ** np.arange(weights.shape[1])
            mix = self.system.tensor(elapsed[:, None] * (powers @ weights.T))
        else:
            mix = self._differentiable_mix(index, elapsed, h, shift)
        if self.system.clocks == 1:
            return torch.addmm(self.y, mix, slopes[:, 0])
        return self.y[index] + (mix.T[..., None] * slopes[:, index]).sum(0)

    def _differentiable_mix(
        self, index: Tensor, elapsed: np.ndarray, h: np.ndarray, shift: Tensor | None
    ) -> Tensor:
        device = float64_device(self.y.device)
        since, size, weights = (torch.from_numpy(x).to(device) for x in (elapsed, h, self.polynomial[1]))
        if shift is not None:
            since = since + shift.to(device)
        if self.shift is not None and self.stretch is not None:
            since, size = since - self.shift[index].to(device), size + self.stretch[index].to(device)
        theta, mix = (since / size)[:, None], weights[:, -1]
        for coefficient in weights.T.flip(0)[1:]:
            mix = mix * theta + coefficient
        return moved(since[:, None] * mix, self.y.device, self.y.dtype)
