"""The fields and inputs of the speed comparisons."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Layers = list[tuple[np.ndarray, np.ndarray]]

ACTIVATIONS = {"tanh": nn.Tanh, "silu": nn.SiLU, "softplus": nn.Softplus, "gelu": nn.GELU}


class Mlp(NamedTuple):
    """A network whose first width is one more than its last takes sin t beside the state."""

    widths: list[int]
    activations: list[str]
    batch: int
    end: float = 10.0
    outputs: int = 100
    tolerance: float = 1e-5


MLPS = {
    "small": Mlp([4, 32, 32, 4], ["tanh", "tanh"], 1024),
    "odd": Mlp([7, 40, 24, 6], ["silu", "tanh"], 777, 5.0, 50),
    "softplus": Mlp([3, 50, 3], ["softplus"], 501, 2.0, 20),
    "gelu": Mlp([11, 45, 45, 10], ["gelu", "gelu"], 203, 3.0, 10),
    "single": Mlp([4, 32, 32, 4], ["tanh", "tanh"], 1),
    "wide": Mlp([64, 256, 256, 64], ["tanh", "tanh"], 256, 2.0, 2),
}


def drawn(mlp: Mlp, batch: int | None = None) -> tuple[Layers, np.ndarray, np.ndarray]:
    """The weights, y0 and the output times."""
    rng = np.random.default_rng(0)
    layers = []
    for fan_in, fan_out in itertools.pairwise(mlp.widths):
        weight = rng.standard_normal((fan_out, fan_in)) / fan_in**0.5
        layers.append((weight.astype("f4"), (0.1 * rng.standard_normal(fan_out)).astype("f4")))
    y0 = rng.standard_normal((batch or mlp.batch, mlp.widths[-1])).astype("f4")
    return layers, y0, np.linspace(0, mlp.end, mlp.outputs, dtype="f4")


class Network(nn.Module):
    """An autonomous field, written as a user would."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.net(y)


class ForcedNetwork(Network):
    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return self.net(torch.cat([y, torch.sin(t).reshape(-1, 1).expand(len(y), 1)], 1))


def torch_field(mlp: Mlp, layers: Layers) -> Network:
    """The network with those weights."""
    parts: list[nn.Module] = []
    for (weight, bias), activation in itertools.zip_longest(layers, mlp.activations):
        linear = nn.Linear(weight.shape[1], weight.shape[0])
        linear.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
        parts += [linear, ACTIVATIONS[activation]()] if activation else [linear]
    kind = ForcedNetwork if mlp.widths[0] > mlp.widths[-1] else Network
    return kind(nn.Sequential(*parts))


class Lorenz(nn.Module):
    """Lorenz's system at the classic parameters, a row per initial condition."""

    def forward(self, t: Tensor, state: Tensor) -> Tensor:
        x, y, z = state.unbind(-1)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)
