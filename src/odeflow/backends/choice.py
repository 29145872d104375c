"""Picks the backend for a problem."""

from collections.abc import Callable, Iterator

import torch

from odeflow.backends.eager import EagerRun
from odeflow.core.errors import BackendError, InputError
from odeflow.core.problem import Problem, Run
from odeflow.core.torch_private.transforms import is_transformed
from odeflow.core.tree import leaves_of


def _native(problem: Problem) -> Run:
    from odeflow.backends.native import NativeRun  # Its tracer takes a second to import.

    return NativeRun(problem, torch.is_grad_enabled())


def _graph(problem: Problem) -> Run:
    from odeflow.backends.graph import GraphRun

    return GraphRun(problem)


def _candidates(problem: Problem) -> Iterator[str]:
    """The compiled backends that "auto" tries, fastest first. Their CUDA code has never run on a GPU."""
    leaves = leaves_of(problem.y0)
    if leaves[0].is_cpu:
        yield "native"
        if sum(leaf.numel() for leaf in leaves) >= _WORTH_A_GRAPH:
            yield "graph"


_WORTH_A_GRAPH = 2**18
"""Entries of the state from which fusing a step repays the minute that it can take to compile."""

_COMPILED: dict[str, Callable[[Problem], Run]] = {"native": _native, "graph": _graph}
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
        refusals = []
        for name in _candidates(problem):
            try:
                run = self._compiled(name, problem)
            except BackendError as refusal:
                refusals.append(f"{name} cannot run this problem: {refusal}")
            else:
                self.reason = "; ".join(refusals) or "it is the fastest that accepts this problem"
                return run
        self.reason = (
            "; ".join(refusals) or "the compiled backends are only chosen on the CPU; name one to try it"
        )
        return EagerRun(problem)

    def _compiled(self, name: str, problem: Problem) -> Run:
        if is_transformed():
            raise BackendError("torch.func and forward-mode differentiation need the eager backend")
        run = _COMPILED[name](problem)
        self.name = name
        return run
