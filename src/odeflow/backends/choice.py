"""Picks the backend for a problem."""

from collections.abc import Sequence
from dataclasses import dataclass

from odeflow.backends.eager.forward import EAGER
from odeflow.backends.graph import GraphBackend
from odeflow.backends.native.forward import NativeBackend
from odeflow.backends.protocol import Backend, Keep, Residuals
from odeflow.integrate.options import Options
from odeflow.problem.errors import BackendError, InputError
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome

_FASTEST = "it is the fastest that accepts this problem"
_WORTH_A_GRAPH = 2**18
"""Entries of the state from which fusing a step repays the minute that it can take to compile."""


@dataclass
class FirstAccepting(Backend):
    """Tries others in turn, and notes in the outcome which one ran, and why."""

    name: str
    candidates: Sequence[Backend]

    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        refusals = []
        for backend in self.candidates:
            try:
                refusal = backend.refusal(problem, options)
                if refusal:
                    raise BackendError(refusal)
                outcome, residuals = backend.forward(problem, options, keep)
            except BackendError as error:
                if backend is EAGER:  # The field's own, from a solve inside it.
                    raise
                if self.name != "auto":
                    raise BackendError(
                        f"The {backend.name} backend cannot run this problem: {str(error).rstrip('.')}. "
                        'Use backend="auto" or "eager".'
                    ) from error.__cause__
                refusals.append(f"{backend.name} cannot run this problem: {error}")
            else:
                reason = _FASTEST if self.name == "auto" else outcome.reason
                return outcome._replace(backend=backend.name, reason="; ".join(refusals) or reason), residuals
        raise BackendError("; ".join(refusals))


COMPILED = FirstAccepting("auto", [NativeBackend(tries_cuda=False), GraphBackend(_WORTH_A_GRAPH)])
"""The compiled backends, as far as they are known to be faster than the eager one."""

_BACKENDS: dict[str, Backend] = {
    "eager": EAGER,
    "native": FirstAccepting("native", [NativeBackend(tries_cuda=True)]),
    "graph": FirstAccepting("graph", [GraphBackend()]),
    "auto": FirstAccepting("auto", [*COMPILED.candidates, EAGER]),
}


def resolve_backend(name: str) -> Backend:
    """The backend that `solve`'s argument stands for."""
    if not isinstance(name, str) or name not in _BACKENDS:
        raise InputError(f"Unknown backend {name!r}. Choose one of {', '.join(_BACKENDS)}.")
    return _BACKENDS[name]
