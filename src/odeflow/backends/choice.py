"""Picks the backend for a problem."""

from collections.abc import Callable

import torch

from odeflow.backends.eager import EagerRun
from odeflow.core.errors import BackendError, InputError
from odeflow.core.problem import Problem, Run
from odeflow.core.torch_private.transforms import is_transformed


def _native(problem: Problem) -> Run:
    from odeflow.backends.native import NativeRun  # Its tracer takes a second to import.

    return NativeRun(problem, torch.is_grad_enabled())


_COMPILED: dict[str, Callable[[Problem], Run]] = {"native": _native}
_NAMES = ("eager", "native", "graph", "auto")


class BackendChoice:
    """Starts a problem on the backend that was asked for, or on the fastest that accepts it.

    Attributes:
        name: After a start, the backend that took the problem.
        reason: Why that one.
    """

    def __init__(self, wanted: str) -> None:
        if wanted not in _NAMES:
            raise InputError(f"Unknown backend {wanted!r}. Choose one of {', '.join(_NAMES)}.")
        self.wanted, self.name, self.reason = wanted, "eager", "it was asked for"

    def __call__(self, problem: Problem) -> Run:
        if self.wanted == "eager":
            return EagerRun(problem)
        if self.wanted == "auto":
            return self._fastest(problem)
        try:
            return self._compiled(self.wanted, problem)
        except BackendError as refusal:
            raise BackendError(
                f"The {self.wanted} backend cannot run this problem: {str(refusal).rstrip('.')}. "
                'Use backend="auto" or "eager".'
            ) from refusal.__cause__

    def _fastest(self, problem: Problem) -> Run:
        try:
            run = self._compiled("native", problem)
        except BackendError as refusal:
            self.reason = f"native cannot run this problem: {refusal}"
            return EagerRun(problem)
        self.reason = "it is the fastest that accepts this problem"
        return run

    def _compiled(self, name: str, problem: Problem) -> Run:
        if is_transformed():
            raise BackendError("torch.func and forward-mode differentiation need the eager backend")
        run = _COMPILED[name](problem)
        self.name = name
        return run
