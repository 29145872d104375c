"""A recurrent layer in continuous time, driven by the series that it reads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from odeflow.field.signals.checks import checked_tensors
from odeflow.field.signals.signal import Signal
from odeflow.problem.errors import InputError
from odeflow.problem.solution import Stats
from odeflow.solve import solve


class NeuralCDE(nn.Module):
    """A neural controlled differential equation (Kidger, Morrill, Foster and Lyons 2020).

    With X the `Signal` through a series, it solves

        z(t₀) = initial(X(t₀)),    dz = field(z) dX,

    and gives `readout(z)`. Outside a series X is constant, so z rests, and series may differ in length.

    Args:
        channels: Those of the data.
        hidden: The size of z.
        outputs: The size of a linear readout. Without it, the layer gives z.
        field: Maps z to `hidden` times `inputs` numbers a row. By default, a network with one hidden layer
            of that `width`, and a final tanh.
        kind: "cubic" or "linear", as for `Signal`.
        time: Whether X's first channel is the time since the series began. Without it, z depends only on the
            order of the values.
        counts: Whether X ends with a channel for each of the data's, which counts its observations so far.
        options: Passed on to `solve`.

    Attributes:
        inputs: The number of X's channels.
        stats: The work done by the latest call.
        backend: The backend that it ran on, and `backend_reason` why.

    Example:
        >>> layer = NeuralCDE(channels=2, hidden=8, outputs=3, backend="eager")
        >>> layer(torch.arange(4.0), torch.randn(4, 5, 2)).shape
        torch.Size([5, 3])
    """

    def __init__(
        self,
        channels: int,
        hidden: int,
        outputs: int | None = None,
        *,
        field: Callable[[Tensor], Tensor] | None = None,
        width: int = 64,
        kind: str = "cubic",
        time: bool = True,
        counts: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if kind not in ("cubic", "linear"):
            raise InputError(
                f'kind is {kind!r}, but only a path with a slope drives z. Use "cubic" or "linear".'
            )
        self.channels = channels
        self.inputs = time + channels * (1 + counts)
        self.kind = kind
        self.time = time
        self.counts = counts
        self.options = options
        self.initial = nn.Linear(self.inputs, hidden)
        self.field = _network(hidden, width, self.inputs) if field is None else field
        self.readout = nn.Identity() if outputs is None else nn.Linear(hidden, outputs)
        self.stats: Stats | None = None
        self.backend = self.backend_reason = ""

    def forward(self, times: Tensor, values: Tensor, every_time: bool = False) -> Tensor:
        """The output `(B, outputs)` at each series' end, or `(K, B, outputs)` at `every_time`.

        Args:
            times: `(K,)`, or `(K, B)` with a column per series.
            values: `(K, B, channels)`. NaN is a missing value, and pads a short series.
        """
        path = self.path(times, values)
        t = path.times.nan_to_num(-torch.inf).cummax(0).values
        first = path.values.isnan().byte().argmin(0, keepdim=True)
        z0 = self.initial(path.values.gather(0, first)[0])
        solution = solve(self._rates, z0, t if every_time else t[[0, -1]], args=(path,), **self.options)
        self.stats = solution.stats
        self.backend = solution.backend
        self.backend_reason = solution.backend_reason
        return self.readout(solution.ys if every_time else solution.ys[-1])

    def path(self, times: Tensor, values: Tensor) -> Signal:
        """X. A channel of which a series has no value stays at zero."""
        times, values = checked_tensors(times, values)
        if values.shape[2:] != (self.channels,):
            raise InputError(f"values has shape {tuple(values.shape)}. Give (K, B, {self.channels}).")
        values = values.to(self.initial.weight.dtype)
        clock = times.reshape(len(times), -1, 1)
        observed = ~(values.isnan() | clock.isnan())
        has_any = observed.any(2, keepdim=True)
        if not has_any.any(0).all():
            raise InputError(
                f"Sample {has_any.any(0).byte().argmin()} has no value: all are NaN. Leave it out."
            )
        start = clock.where(has_any, torch.inf).amin(0)
        elapsed = [(clock - start).to(values.dtype)] if self.time else []
        counts = [observed.cumsum(0).to(values.dtype)] if self.counts else []
        channels = torch.cat([*elapsed, values.where(observed.any(0), 0), *counts], 2)
        return Signal(times, channels.where(has_any, torch.nan), self.kind)

    def _rates(self, t: Tensor, z: Tensor, path: Signal) -> Tensor:
        matrix = self.field(z)
        if matrix.shape[1:] not in ((z.shape[1], self.inputs), (z.shape[1] * self.inputs,)):
            raise InputError(
                f"field gave shape {tuple(matrix.shape)}. Return {z.shape[1]} by {self.inputs} numbers a "
                "row: one for each entry of z and each channel of the path, with its time and counts."
            )
        return (matrix.reshape(*z.shape, self.inputs) * path.derivative(t)[:, None]).sum(2)


def _network(hidden: int, width: int, inputs: int) -> nn.Module:
    """The tanh keeps z from growing faster than X does. A smooth activation spares the solver steps."""
    return nn.Sequential(nn.Linear(hidden, width), nn.SiLU(), nn.Linear(width, hidden * inputs), nn.Tanh())
