"""A flow as a `torch.distributions.Distribution`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

if TYPE_CHECKING:
    from odeflow.nn.flows.cnf import CNF


class FlowDistribution(Distribution):
    """Its batch shape is that of the context."""

    has_rsample = True

    def __init__(self, flow: "CNF", context: Tensor | None, batch_shape: Sequence[int] = ()) -> None:
        if context is not None:
            batch_shape = torch.broadcast_shapes(batch_shape, context.shape[:-1])
        self.flow = flow
        self.context = context
        super().__init__(torch.Size(batch_shape), flow.event_shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {}

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Any, _instance: Any = None) -> "FlowDistribution":
        return FlowDistribution(self.flow, self.context, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.flow.to_data(self.flow.sample_noise((*sample_shape, *self.batch_shape)), self.context)

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = self.flow.log_prob(value, self.context)
        return log_prob.expand(torch.broadcast_shapes(log_prob.shape, self.batch_shape))
