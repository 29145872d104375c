"""Fields for flows on vectors, with the traces of their Jacobians in closed form."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from odeflow.nn.flows.traces import autodiff_trace
from odeflow.problem.errors import InputError


def _silu_slope(x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return gate + x * gate * (1 - gate)


_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "tanh": (torch.tanh, lambda x: 1 - x.tanh().square()),
    "softplus": (functional.softplus, torch.sigmoid),
    "silu": (functional.silu, _silu_slope),
    "sin": (torch.sin, torch.cos),
}
"""Each function, and its derivative."""


def _context_term(layer: nn.Linear | None, context: Tensor | None) -> Tensor | None:
    wanted = layer.in_features if layer else 0
    given = 0 if context is None else context.shape[-1]
    if wanted != given:
        raise InputError(f"The field was built with context={wanted}, but the context has {given} features.")
    return layer(context) if layer else None


class _TimedLinear(nn.Module):
    """(Wx + b)(1 + gs) + ds, for the centred time s."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.gain = nn.Parameter(torch.zeros(outputs))
        self.drift = nn.Parameter(torch.empty(outputs).uniform_(-0.5, 0.5))

    def forward(self, s: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        gate = 1 + self.gain * s
        return self.linear(x) * gate + self.drift * s, gate


class MLPField(nn.Module):
    """A multilayer perceptron in which time scales and shifts every hidden unit, as in FFJORD.

    It starts as the zero field. With two hidden layers the Jacobian is W₃ diag(d₂) W₂ diag(d₁) W₁, where d
    holds the units' slopes, so its trace is d₂ᵀ (W₂ ∘ (W₁W₃)ᵀ) d₁: one more matrix product, however many
    features there are. One layer is cheaper still. Beyond two, the trace comes from autodiff.

    Args:
        features: The size of the state.
        hidden: The widths of the hidden layers.
        context: The size of the context, which shifts the first layer.
        activation: "tanh", "softplus", "silu" or "sin"; or one of these for each hidden layer.

    Reference: Grathwohl et al. 2018, arXiv 1810.01367.
    """

    def __init__(
        self,
        features: int,
        hidden: Sequence[int] = (64, 64),
        *,
        context: int = 0,
        activation: str | Sequence[str] = "silu",
    ) -> None:
        super().__init__()
        if isinstance(hidden, int) or not hidden or min(features, *hidden) < 1:
            raise InputError(f"features is {features} and hidden {hidden}. Give sizes such as 2, (64, 64).")
        self.activations = [activation] * len(hidden) if isinstance(activation, str) else list(activation)
        if len(self.activations) != len(hidden) or not set(self.activations) <= set(_ACTIVATIONS):
            raise InputError(
                f"activation is {activation!r}. Choose from {', '.join(_ACTIVATIONS)}: one, or one per layer."
            )
        self.layers = nn.ModuleList(_TimedLinear(*sizes) for sizes in pairwise([features, *hidden]))
        self.context = nn.Linear(context, hidden[0], bias=False) if context else None
        self.output = nn.Linear(hidden[-1], features)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def _run(self, t: Tensor, z: Tensor, context: Tensor | None, traced: bool) -> tuple[Tensor, list[Tensor]]:
        s = 2 * t.to(z.dtype) - 1
        shift = _context_term(self.context, context)
        slopes = []
        for layer, name in zip(self.layers, self.activations, strict=True):
            z, gate = layer(s, z)
            if shift is not None:
                z = z + shift
                shift = None
            function, slope = _ACTIVATIONS[name]
            if traced:
                slopes.append(slope(z) * gate)
            z = function(z)
        return self.output(z), slopes

    def forward(self, t: Tensor, z: Tensor, context: Tensor | None = None) -> Tensor:
        return self._run(t, z, context, False)[0]

    def with_trace(self, t: Tensor, z: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The velocity, and the trace of its Jacobian for each row."""
        if len(self.layers) > 2:
            return autodiff_trace(lambda z: self(t, z, context), z)
        velocity, slopes = self._run(t, z, context, True)
        first, *second = [cast(_TimedLinear, layer).linear.weight for layer in self.layers]
        if not second:
            return velocity, (slopes[0] * (first * self.output.weight.T).sum(1)).sum(-1)
        loops = second[0] * (first @ self.output.weight).T
        return velocity, (functional.linear(slopes[0], loops) * slopes[1]).sum(-1)


class PlanarField(nn.Module):
    """The paper's gated planar units: f = Σₙ σₙ uₙ tanh(wₙᵀz + bₙ) / √M.

    A hypernetwork of t gives every σ, u, w and b. The trace is Σₙ σₙ tanh′(wₙᵀz + bₙ) uₙᵀwₙ / √M, so its
    cost is linear in the width M.

    Args:
        features: The size of the state.
        width: The number of units, M.
        hidden: The width of the hypernetwork's two hidden layers.
        context: The size of the context, which shifts b.

    Attributes:
        rows_per_clock: The hypernetwork costs more than the units and runs once for each clock, so a `CNF`
            lets up to this many consecutive rows share one.

    Reference: Chen et al. 2018, arXiv 1806.07366, section 4.
    """

    rows_per_clock = 16

    def __init__(self, features: int, width: int = 64, *, hidden: int = 32, context: int = 0) -> None:
        super().__init__()
        if min(features, width, hidden) < 1:
            raise InputError("features, width and hidden must each be at least 1.")
        self.features = features
        self.width = width
        self.hypernetwork = nn.Sequential(
            nn.Linear(1, hidden),
            nn.Tanh(),
            nn.Linear(hidden, hidden),
            nn.Tanh(),
            nn.Linear(hidden, (2 * features + 2) * width),
        )
        self.context = nn.Linear(context, width, bias=False) if context else None
        with torch.no_grad():  # Units that start out with different directions and offsets learn sooner.
            self.get_parameter("hypernetwork.4.bias")[: (features + 1) * width].normal_()

    def _run(self, t: Tensor, z: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        weights = self.hypernetwork(2 * t.reshape(-1, 1).to(z.dtype) - 1)
        size = self.features
        affine, u, gate = weights.reshape(len(weights), -1, self.width).split([size + 1, size, 1], 1)
        u = u * (gate.sigmoid() * self.width**-0.5)
        # b is the last row of the product, which saves a pass over all the units.
        inner = torch.cat([z, torch.ones_like(z[:, :1])], 1).reshape(len(weights), -1, size + 1) @ affine
        shift = _context_term(self.context, context)
        units = (inner if shift is None else inner + shift.reshape(inner.shape)).tanh()
        return (units @ u.transpose(1, 2)).reshape(z.shape), units, u, affine[:, :size]

    def forward(self, t: Tensor, z: Tensor, context: Tensor | None = None) -> Tensor:
        return self._run(t, z, context)[0]

    def with_trace(self, t: Tensor, z: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The velocity, and the trace of its Jacobian for each row."""
        velocity, units, u, w = self._run(t, z, context)
        loops = (u * w).sum(1).unsqueeze(2)
        return velocity, (loops.sum(1, keepdim=True) - (units * units) @ loops).reshape(len(z))
