"""The fields and inputs of the speed comparisons."""

import itertools

import numpy as np
import torch
from torch import Tensor, nn

Layers = list[tuple[np.ndarray, np.ndarray]]

# name: (state size, hidden width, batch, end time, output times, tolerance)
MLPS = {
    "small": (4, 32, 1024, 10.0, 100, 1e-5),
    "single": (4, 32, 1, 10.0, 100, 1e-5),
    "wide": (64, 256, 256, 2.0, 2, 1e-5),
}


def mlp(name: str, batch: int | None = None) -> tuple[Layers, np.ndarray, np.ndarray, float]:
    """The weights of a tanh network with two hidden layers, y0, the output times and the tolerance."""
    size, hidden, rows, end, outputs, tolerance = MLPS[name]
    rng = np.random.default_rng(0)
    layers = []
    for fan_in, fan_out in itertools.pairwise([size, hidden, hidden, size]):
        weight = rng.standard_normal((fan_out, fan_in)) / fan_in**0.5
        layers.append((weight.astype("f4"), (0.1 * rng.standard_normal(fan_out)).astype("f4")))
    y0 = rng.standard_normal((batch or rows, size)).astype("f4")
    return layers, y0, np.linspace(0, end, outputs, dtype="f4"), tolerance


class Network(nn.Module):
    """An autonomous field, written as a user would."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.net(y)


def torch_field(layers: Layers) -> Network:
    """The network with those weights."""
    parts: list[nn.Module] = []
    for weight, bias in layers:
        linear = nn.Linear(weight.shape[1], weight.shape[0])
        linear.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
        parts += [linear, nn.Tanh()]
    return Network(nn.Sequential(*parts[:-1]))


class Lorenz(nn.Module):
    """Lorenz's system at the classic parameters, a row per initial condition."""

    def forward(self, t: Tensor, state: Tensor) -> Tensor:
        x, y, z = state.unbind(-1)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)
