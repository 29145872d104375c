"""The system that a flow hands to `solve`: its state, the change of log-volume, and the regularisers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from odeflow.nn.flows.traces import autodiff_trace, hutchinson_trace, linearize, row_sum

State = tuple[Tensor, ...]


@dataclass(eq=False)
class FlowDynamics:
    """d(z, log det)/dt = (f, tr ∂f/∂z), or dz/dt = f alone if `trace` is None.

    Attributes:
        trace: "closed", "autodiff", "hutchinson" or None.
        weights: Those of the kinetic energy ‖f‖² and of ‖εᵀJ‖², whose mean is the squared Frobenius norm.
        extra_cost: The user's own running cost, or None.
        grouped: Whether the state and `args` are `[clocks, rows of a clock, ...]`, not `[rows, ...]`.
        probed: Whether `args` start with the probe ε. The context, if any, follows.
    """

    field: Any
    trace: str | None
    weights: tuple[float, float]
    extra_cost: Callable[..., Tensor] | None
    grouped: bool

    def __post_init__(self) -> None:
        self.probed = self.trace == "hutchinson" or self.weights[1] != 0

    def _rows(self, state: State, args: State) -> tuple[Tensor, Any, list[Tensor]]:
        z, *rest = [x.flatten(0, 1) if self.grouped else x for x in (state[0], *args)]
        return (z, rest[0], rest[1:]) if self.probed else (z, None, rest)

    def __call__(self, t: Tensor, state: State, *args: Tensor) -> State:
        z, probe, context = self._rows(state, args)

        def field(z: Tensor) -> Tensor:
            return self.field(t, z, *context)

        rates: State
        if self.trace is None:
            rates = (field(z),)
        elif self.trace == "closed":
            rates = tuple(self.field.with_trace(t, z, *context))
        elif self.trace == "autodiff":
            rates = autodiff_trace(field, z)
        else:
            rates = hutchinson_trace(field, z, probe)
        if self.grouped:
            return tuple(rate.reshape(leaf.shape) for rate, leaf in zip(rates, state, strict=True))
        return rates

    def cost(self, t: Tensor, state: State, *args: Tensor) -> Tensor:
        z, probe, context = self._rows(state, args)
        kinetic, jacobian = self.weights
        total = z.new_zeros(len(z))
        if jacobian:
            velocity, pull_back = linearize(lambda z: self.field(t, z, *context), z)
            total = kinetic * row_sum(velocity.square()) + jacobian * row_sum(pull_back(probe).square())
        elif kinetic:
            total = kinetic * row_sum(self.field(t, z, *context).square())
        if self.extra_cost is not None:
            total = total + self.extra_cost(t, z, *context)
        return total.reshape(state[0].shape[:2]) if self.grouped else total
