"""The events' conditions along one step. `theta` is a fraction of the step, per clock."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.integrate.outputs import LocalInterpolation
from odeflow.integrate.timeline import Interval, Timeline
from odeflow.linalg.jacobian import recording
from odeflow.problem.devices import moved
from odeflow.problem.errors import InputError
from odeflow.torch_private.transforms import is_batched, to_host


def resolution(dtype: torch.dtype) -> float:
    """The relative rounding of a time or a state. Float64 can spare digits for that of a tableau."""
    return max(8 * torch.finfo(dtype).eps, 1e-12)


class Tangents(NamedTuple):
    """The conditions to first order at one point, `[events, clocks]`.

    Attributes:
        rate: The derivative in time along the path.
        noise: How far the rounding of the time and the state can move each.
    """

    rate: np.ndarray
    noise: np.ndarray


class Conditions(NamedTuple):
    """Evaluates the conditions on the path along one interval."""

    timeline: Timeline
    interval: Interval
    path: LocalInterpolation

    def positions(self, theta: np.ndarray) -> np.ndarray:
        """Unlike the field, a condition is called on a stop itself, so that a root there is seen."""
        return np.minimum(self.interval.start + theta * np.abs(self.path.h), self.interval.end)

    def points(self, theta: np.ndarray, variation: Tensor | None = None) -> list[tuple[Tensor, Tensor]]:
        """The time and state at each row of fractions `[n, clocks]`."""
        layout = self.path.system.layout
        clock = np.tile(self.timeline.clocks, len(theta))
        times = self.path.system.times(self.positions(theta) * self.timeline.direction, variation)
        ys = self.path.at(clock, (theta * self.path.h).ravel(), variation)
        return list(zip(times, ys.reshape(len(theta), layout.rows, layout.width), strict=True))

    def at(self, t: Tensor, y: Tensor) -> Tensor:
        """The values `[events, clocks]` at a packed state."""
        system = self.path.system
        values = [self._checked(system.call(x.condition, t, y)) for x in self.timeline.schedule.events]
        return torch.stack([moved(value, y.device, y.dtype).expand(system.clocks) for value in values])

    def _checked(self, result: Tensor | float) -> Tensor:
        value = torch.as_tensor(result).reshape(-1)
        clocks = self.path.system.clocks
        if len(value) not in (1, clocks) or not value.is_floating_point():
            raise InputError(
                f"An event's condition gave {len(value)} values of {value.dtype} for {clocks} clock(s). "
                "Return one real number per clock; per_sample=True gives each row its own clock."
            )
        if is_batched(value):
            raise InputError(
                "Events cannot run under vmap. Put the members in a batch, with per_sample=True."
            )
        return value

    @torch.no_grad()
    def sample(self, theta: np.ndarray) -> np.ndarray:
        """From fractions `[n, clocks]`, the values `[n, events, clocks]` on the host."""
        return to_host(torch.stack([self.at(t, y) for t, y in self.points(theta)])).astype(float)

    def tangents(self, theta: np.ndarray) -> Tangents:
        """The rates and the noise at fractions `[clocks]`."""
        path = self.path
        # A state inside a step is a sum, and is as uncertain as its terms are large.
        travel = path.polynomial[0].detach().abs().amax(0) * self.path.system.column(np.abs(theta * path.h))

        def nudged(nudges: Tensor) -> Tensor:
            """Per clock: a shift along the path, then the roundings of t and of each entry."""
            ((t, y),) = self.points(theta[None], nudges[:, 0])
            of_t = moved(nudges[:, 1], t.device, t.dtype).reshape(t.shape) * t.detach().abs()
            of_y = nudges[:, 2:].reshape(y.shape) * (y.detach().abs() + travel.reshape(y.shape))
            return self.at(t + resolution(t.dtype) * of_t, y + resolution(y.dtype) * of_y)

        nudges = path.y.new_zeros(len(theta), 2 + path.y.shape[1])
        with recording(nudged, [nudges], connected=False) as recorded:
            values = recorded.value
            picks = torch.eye(len(values), dtype=values.dtype, device=values.device)
            pulled = recorded.pull(picks[..., None].expand(-1, *values.shape))
        rate, noise = to_host(torch.stack([pulled[..., 0], pulled[..., 1:].abs().sum(-1)])).astype(float)
        return Tangents(rate, np.nan_to_num(noise, posinf=0))
