"""Picks the backend for a problem."""

from collections.abc import Callable
from typing import TypeVar

import torch

from odeflow.backends.eager import EagerRun
from odeflow.backends.graph import GraphRun
from odeflow.backends.native import NativeRun
from odeflow.problem.errors import BackendError, InputError
from odeflow.problem.problem import Problem, Run
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.transforms import is_transformed

_COMPILED = ("native", "graph")
_NAMES = ("eager", *_COMPILED, "auto")
_Result = TypeVar("_Result")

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
        self._refusals: dict[str, str] = {}

    def __call__(self, problem: Problem) -> Run:
        if self.wanted == "eager":
            return EagerRun(problem)
        return self._fastest(problem) if self.wanted == "auto" else self._compiled(self.wanted, problem)

    def settle(self, solve: Callable[[], _Result]) -> _Result:
        """Calls `solve`, which starts its problem here, until a backend has seen it through.

        A compiled backend can give up midway: its compiler fails, or it meets a value that it cannot hold.
        It has changed nothing by then, since it takes no field with side effects.
        """
        while True:
            try:
                return solve()
            except BackendError as refusal:
                if self.wanted in _COMPILED:
                    raise BackendError(
                        f"The {self.wanted} backend cannot run this problem: {str(refusal).rstrip('.')}. "
                        'Use backend="auto" or "eager".'
                    ) from refusal.__cause__
                if self.name == "eager":
                    raise
                self._refusals[self.name], self.name = str(refusal), "eager"

    def _fastest(self, problem: Problem) -> Run:
        for name in _COMPILED:
            if name not in self._refusals and (name == "native" or _suits_graph(problem)):
                self.reason = self._explained() or "it is the fastest that accepts this problem"
                try:
                    return self._compiled(name, problem)
                except BackendError as refusal:
                    self._refusals[name] = str(refusal)
        self.reason = self._explained()
        return EagerRun(problem)

    def _explained(self) -> str:
        return "; ".join(f"{name} cannot run this problem: {why}" for name, why in self._refusals.items())

    def _compiled(self, name: str, problem: Problem) -> Run:
        if is_transformed():
            raise BackendError("torch.func and forward-mode differentiation need the eager backend")
        asked = self.wanted == name
        run = NativeRun(problem, torch.is_grad_enabled(), asked) if name == "native" else GraphRun(problem)
        self.name = name
        return run
