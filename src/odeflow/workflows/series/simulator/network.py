"""A neural state-space model, whose state an observer draws toward the values while they are known."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from odeflow.field.signals.signal import Signal
from odeflow.solve import solve

# Networks that extrapolate differently err differently, so their mean is better than any of them.
ACTIVATIONS: list[Callable[[Tensor], Tensor]] = [partial(functional.softplus, beta=3), torch.tanh, torch.relu]
_BOUND = 8.0  # standard deviations; the state can then not run away
_OBSERVER = 0.3
_SWING_RATE = 8.0  # the first guess at the fastest rate, times the swing
_MOST_RATE = 1.8  # in a step; beyond 2 the midpoint rule is unstable
_GAIN = 3.0  # on the noise's size, which has far to go
_NOISE_FLOOR = 0.01


class StateSpaceODE(nn.Module):
    """With time in steps of the grid, and the first entries of z standing for the variables:

        dz/dt = r ⊙ (f(z, u) − z) + K (y − g(z, u)),   forecast = g(z, u).

    f and g are each linear plus a small network. The last term acts only while y is known.
    `swing` is the number of steps over which the variables' autocorrelation halves.

    Attributes:
        backend: The backend of the latest solve, and `backend_reason` why.
    """

    def __init__(self, features: int, inputs: int, states: int, hidden: int, swing: float, activation: int):
        super().__init__()
        self.sizes = [inputs, features, features]
        self.activation = ACTIVATIONS[activation % len(ACTIVATIONS)]
        self.backend = self.backend_reason = ""
        self.inner = nn.Linear(states + inputs, hidden)
        self.outer = nn.Linear(hidden, states)
        self.linear = nn.Linear(states + inputs, states, bias=False)
        self.decoder = nn.Linear(states + inputs, hidden)
        self.readout = nn.Linear(hidden, features)
        self.start = nn.Linear(inputs + 2 * features, states)
        self.observer = nn.Parameter(torch.eye(features, states))
        fastest = min(_SWING_RATE / swing, _MOST_RATE / 3)
        slowest = min(1 / swing, fastest / 2)
        self.rate = nn.Parameter(
            (torch.logspace(math.log10(fastest), math.log10(slowest), states) / _MOST_RATE).logit()
        )
        self.log_noise = nn.Parameter(torch.full((features,), math.log(0.5) / _GAIN))
        with torch.no_grad():
            self.outer.weight.mul_(0.3)
            self.readout.weight.mul_(0.1)
            self.decoder.weight[:, states:] = 0

    @property
    def noise(self) -> Tensor:
        """The standard deviation of a free run's errors."""
        return (_GAIN * self.log_noise).exp() + _NOISE_FLOOR

    def size(self) -> Tensor:
        """The L1 norm of the weights. A penalty on it leaves few terms, which carry over to new inputs."""
        layers = (self.inner, self.outer, self.linear, self.readout)
        return (
            torch.stack([layer.weight.abs().sum() for layer in layers]).sum()
            + self.decoder.weight[:, len(self.rate) :].abs().sum()
        )

    def read(self, z: Tensor, u: Tensor) -> Tensor:
        return z[..., : self.sizes[1]] + self.readout(self.activation(self.decoder(torch.cat([z, u], -1))))

    def field(self, t: Tensor, z: Tensor, drive: Signal) -> Tensor:
        u, y, known = drive(t).split(self.sizes, -1)
        x = torch.cat([z.clamp(-_BOUND, _BOUND), u], -1)
        target = self.outer(self.activation(self.inner(x))) + self.linear(x)
        miss = (y - self.read(z, u)).clamp(-_BOUND, _BOUND)
        return _MOST_RATE * self.rate.sigmoid() * (target - z) + _OBSERVER * (known * miss) @ self.observer

    def forward(self, inputs: Tensor, values: Tensor) -> Tensor:
        """Forecasts `(T, B, V)` from `inputs` `(T, B, I)` and the known `values`; the rest are NaN."""
        known = (~values.isnan()).to(values)
        given = torch.cat([inputs, values.nan_to_num(), known], -1)
        z0 = self.start(given[0]) + functional.pad(
            values[0].nan_to_num(), (0, len(self.rate) - values.shape[-1])
        )
        # A step is drawn toward the value at its end, so that the last known value counts.
        held = torch.cat([inputs[:-1], given[1:, :, inputs.shape[-1] :]], -1)
        times = torch.arange(len(values), dtype=values.dtype)
        drive = Signal(times[:-1], held, kind="hold")
        solution = solve(self.field, z0, times, args=(drive,), method="midpoint", step_size=1.0)
        self.backend = solution.backend
        self.backend_reason = solution.backend_reason
        return self.read(solution.ys, inputs)
