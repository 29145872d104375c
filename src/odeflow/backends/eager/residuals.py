"""The ways back that call the field again in Python. Every backend falls back on them."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from odeflow.backends.eager.backward import Sweep
from odeflow.backends.protocol import BackwardSolve, Cotangents, Irreversible, Residuals
from odeflow.field.partials import Pairs, Partials
from odeflow.field.recognition import changed_in_place
from odeflow.field.system import System
from odeflow.integrate.loop import integrate, stepper_for
from odeflow.integrate.options import Options
from odeflow.linalg.newton import EXACT_ORDERS
from odeflow.problem.problem import Inputs
from odeflow.problem.solution import Outcome
from odeflow.torch_private.transforms import checksum


def paired(outcome: Outcome, cotangents: Cotangents) -> Pairs:
    """Each tensor of the outcome, with its cotangent."""
    return [*zip(outcome.ys, cotangents.ys, strict=True), (outcome.event_t, cotangents.event_t)]


class Replayable(Residuals):
    """Residuals whose field can be called again, on stand-ins for its parameters."""

    @abstractmethod
    def as_solved(self) -> System:
        """The system to call. Raises `GradientError` if a tensor that it reads has other values by now.

        Autograd's own count of writes misses those through `.data`, and those of fused optimizers.
        """

    @contextmanager
    def replaying(
        self, connected: bool = False, given: Mapping[Tensor, Tensor] | None = None
    ) -> Iterator[tuple[System, Partials]]:
        """The system on stand-ins for its inputs; see `Partials`."""
        solved = self.as_solved()
        partials = Partials(
            solved.problem.with_schedule(dense=False), self.parameters, connected, given or {}
        )
        replay = solved.binding.replaying(self.parameters, partials.stand_ins.parameters)
        with torch.set_grad_enabled(connected), self.options.arithmetic(solved.layout.device), replay:
            yield System(partials.problem, solved.binding), partials

    def reverse_with_graph(self, cotangents: Cotangents, finer: Options | None = None) -> Inputs:
        """Solves again under plain autograd, and differentiates that. Its memory grows with the steps."""
        with self.replaying(connected=True) as (system, partials):
            system.binding.state.restore(system.binding.state.initial)
            repeated, _ = integrate(stepper_for(system, finer or self.options, EXACT_ORDERS, True))
            partials.pull(paired(repeated, cotangents))
        return partials.totals

    def solve_backward(self, cotangents: Sequence[Tensor], backward: BackwardSolve) -> Inputs:
        with self.replaying() as (system, partials):
            # A backward solve would draw other random numbers, or meet a field in another state.
            if system.binding.draws or system.binding.remembers:
                raise Irreversible
            # Nor does it know the gradient's jump at a switch.
            if system.binding.switches.has_crossed or system.binding.switches.has_learned_time:
                raise Irreversible
            return Sweep(self, system, partials, backward).gradients(cotangents)


@dataclass(eq=False)
class EagerResiduals(Replayable):
    """Those of a solve in Python, on `system`."""

    system: System

    def __post_init__(self) -> None:
        inputs = self.problem.inputs(self.parameters)
        read = inputs.flat() if inputs.need_gradients() else []
        self._checksums = {tensor: checksum(tensor) for tensor in read if tensor is not None}

    @property
    def eps(self) -> float:
        autocast = self.system.binding.autocast
        return max(super().eps, torch.finfo(autocast).eps if autocast else 0.0)

    @property
    def has_kinks(self) -> bool:
        # A field that changes its own buffers is a little different at every call.
        return self.system.binding.survey.has_kinks or bool(self.system.binding.state.initial.values)

    def as_solved(self) -> System:
        for tensor, then in self._checksums.items():
            if checksum(tensor) != then:
                raise changed_in_place(tensor)
        return self.system
