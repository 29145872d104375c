"""Picks the backend for a problem."""

import torch

from odeflow.backends.eager import EagerRun
from odeflow.backends.graph import GraphRun
from odeflow.backends.native import NativeRun
from odeflow.core.errors import BackendError, InputError
from odeflow.core.problem import Problem, Run
from odeflow.core.torch_private.transforms import is_transformed
from odeflow.core.tree import leaves_of

_NAMES = ("eager", "native", "graph", "auto")

_WORTH_A_GRAPH = 2**18
"""Entries of the state from which fusing a step repays the minute that it can take to compile."""


def _suits_graph(problem: Problem) -> bool:
    """Not on a GPU, where the graph backend has never been run."""
    leaves = leaves_of(problem.y0)
    return leaves[0].is_cpu and sum(leaf.numel() for leaf in leaves) >= _WORTH_A_GRAPH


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
        refusals: list[str] = []
        for name in ("native", "graph"):
            if name == "native" or _suits_graph(problem):
                self.reason = "; ".join(refusals) or "it is the fastest that accepts this problem"
                try:
                    return self._compiled(name, problem)
                except BackendError as refusal:
                    refusals.append(f"{name} cannot run this problem: {refusal}")
        self.reason = "; ".join(refusals)
        return EagerRun(problem)

    def _compiled(self, name: str, problem: Problem) -> Run:
        if is_transformed():
            raise BackendError("torch.func and forward-mode differentiation need the eager backend")
        asked = self.wanted == name
        run = NativeRun(problem, torch.is_grad_enabled(), asked) if name == "native" else GraphRun(problem)
        self.name = name
        return run
