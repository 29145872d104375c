"""Picks the backend for a problem."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from odeflow.backends.eager.forward import EAGER
from odeflow.backends.eager.short import ShortFirst
from odeflow.backends.graph import GraphBackend
from odeflow.backends.log import log_choice
from odeflow.backends.native.forward import NativeBackend
from odeflow.backends.protocol import Backend, Keep, Residuals
from odeflow.integrate.options import Options
from odeflow.problem.errors import BackendError, InputError
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome

_FASTEST = "it is the fastest that accepts this problem"


@dataclass
class FirstAccepting(Backend):
    """Tries others in turn, and notes in the outcome which one ran, and why."""

    name: str
    candidates: Sequence[Backend]

    def compiled(self, problem: Problem, options: Options) -> Outcome | None:
        backend = self.candidates[0]
        try:
            return backend.compiled(problem, options)
        except BackendError as error:
            if self.name != "auto":
                raise _cannot_run(backend, error) from error.__cause__
            raise BackendError(f"{backend.name} cannot run this problem: {error}") from None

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
                    raise _cannot_run(backend, error) from error.__cause__
                refusals.append(f"{backend.name} cannot run this problem: {error}")
            else:
                reason = "; ".join(refusals) or (_FASTEST if self.name == "auto" else outcome.reason)
                log_choice(problem, backend.name, reason)
                return outcome._replace(backend=backend.name, reason=reason), residuals
        raise BackendError("; ".join(refusals))


def _cannot_run(backend: Backend, error: BackendError) -> BackendError:
    return BackendError(
        f"The {backend.name} backend cannot run this problem: {str(error).rstrip('.')}. "
        'Or use backend="auto" or "eager".'
    )


@dataclass
class Refusing(Backend):
    """Stands for a backend that has been ruled out."""

    name: str
    reason: str

    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        raise BackendError(self.reason)


def ruled_out(name: str, reason: str) -> Backend:
    """What the backend of that name comes to, where nothing may be compiled for that reason."""
    if resolve_backend(name) is EAGER:
        return EAGER
    return FirstAccepting(name, [Refusing("native" if name == "auto" else name, reason), EAGER])


_BACKENDS: dict[str, Backend] = {
    "eager": EAGER,
    "native": FirstAccepting("native", [NativeBackend(is_optional=False)]),
    "graph": FirstAccepting("graph", [GraphBackend()]),
    "auto": ShortFirst(FirstAccepting("auto", [NativeBackend(is_optional=True), EAGER])),
}
_TURNED_OFF = FirstAccepting("auto", [Refusing("native", "ODEFLOW_COMPILE is 0"), EAGER])


def resolve_backend(name: str) -> Backend:
    """The backend that `solve`'s argument stands for."""
    if not isinstance(name, str) or name not in _BACKENDS:
        raise InputError(f"Unknown backend {name!r}. Choose one of {', '.join(_BACKENDS)}.")
    return _TURNED_OFF if name == "auto" and os.environ.get("ODEFLOW_COMPILE") == "0" else _BACKENDS[name]
