"""All that a gradient strategy knows of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.integrate.options import Options
from odeflow.methods.base import Method
from odeflow.problem.problem import Inputs, Problem
from odeflow.problem.solution import Outcome


class Keep(NamedTuple):
    """What a forward pass holds for the way back. By default nothing, and there is no gradient.

    Attributes:
        states: The most checkpoints.
        everything: As much as spares the reverse pass any recomputation.
        path: The dense output too, if the backend has one.
        backward: The method of a backward solve that is to follow, for which a backend may get ready.
        memory: The most bytes of the field's activations, which spare their steps a repetition.
    """

    states: int = 0
    everything: bool = False
    path: bool = False
    backward: Method | None = None
    memory: int = 0


class Cotangents(NamedTuple):
    """The loss's gradient by the tensors of an `Outcome`. None stands for zero."""

    ys: Sequence[Tensor | None]
    event_t: Tensor | None = None

    def filled(self, ys: Sequence[Tensor]) -> list[Tensor]:
        """Those of `ys`, with zeros for None."""
        pairs = zip(ys, self.ys, strict=True)
        return [y.new_zeros(()).expand_as(y) if of_y is None else of_y for y, of_y in pairs]


class Estimate(NamedTuple):
    """A tensor, the gradient by it, and about how far that is from the ODE's own."""

    value: Tensor
    gradient: Tensor
    error: Tensor


def estimates(values: Inputs, gradients: Inputs, errors: Inputs) -> list[Estimate]:
    """One for each input that has a gradient. Those of the times follow the path, which is under control."""
    errors = errors._replace(t=None, stops=None, jump_times=None)
    triples = zip(values.flat(), gradients.flat(), errors.flat(), strict=True)
    return [Estimate(*triple) for triple in triples if triple[1] is not None and triple[2] is not None]


class Reversal(NamedTuple):
    """The result of a reverse pass.

    Attributes:
        estimates: None are made on fixed steps.
        solved: The solve whose steps were reversed.
        nfe: The evaluations that it took, with those of a new solve.
        is_rough: Whether the estimates come from only some steps, and may be far too high.
    """

    gradients: Inputs
    estimates: Sequence[Estimate]
    solved: Outcome
    nfe: int
    is_rough: bool = False


class BackwardSolve(NamedTuple):
    """How to solve for the state z, the adjoint a and the parameters' gradient g, backward in time.

    Attributes:
        options: Its tolerances are those of z. Its norm and its observer see the state `[z, a, *g]`.
        seminorm: Whether to leave g out of the error control.
        interpolated: Whether to read z from the forward solve's dense output.
        checks: `[n, clocks]`, the outputs that serve only to check z, in the order in which they are met.
        drift: The share of its size by which z may drift. None leaves that to the tolerances.
        rounding: The share of the largest state below which no drift counts.
        stops: `[K]`, more times for one clock to land on.
        sums_time: Whether the gradient of t₀ is the integral of aᵀ ∂f/∂t, and not aᵀf at that time.
    """

    options: Options
    seminorm: bool = False
    interpolated: bool = False
    drift: float | None = None
    checks: np.ndarray = np.zeros((0, 1), int)
    rounding: float = 0.0
    stops: Tensor | None = None
    sums_time: bool = False


class Irreversible(Exception):
    """The problem cannot be solved backward."""


class Drift(Irreversible):
    """The backward solve cannot be trusted. The message continues "The adjoint ..."."""


@dataclass(eq=False)
class Residuals(ABC):
    """What a forward pass leaves for its gradient. Each way back may be taken more than once.

    Attributes:
        parameters: As in `Inputs`. Which tensors the field reads is known only after the solve.
    """

    problem: Problem
    options: Options
    outcome: Outcome
    parameters: Sequence[Tensor]

    strategy = "checkpoint"

    @property
    def eps(self) -> float:
        """The relative rounding of the field's arithmetic."""
        return max(torch.finfo(leaf.dtype).eps for leaf in self.outcome.ys)

    @property
    @abstractmethod
    def has_kinks(self) -> bool:
        """Whether the field's derivative by y may jump, as that of ReLU does."""

    @abstractmethod
    def reverse(self, cotangents: Cotangents, finer: Options | None = None) -> Reversal:
        """The exact reverse of the steps taken, or of those of a new solve with the `finer` options."""

    @abstractmethod
    def reverse_with_graph(self, cotangents: Cotangents, finer: Options | None = None) -> Inputs:
        """The same under plain autograd, for higher derivatives and batched cotangents."""

    @abstractmethod
    def solve_backward(self, cotangents: Sequence[Tensor], backward: BackwardSolve) -> Inputs:
        """The gradients, by the continuous adjoint from the cotangents of `ys`. It may be `Irreversible`."""

    def attached(self, outcome_ys: Sequence[Tensor]) -> None:  # noqa: B027
        """Is told the outputs, once autograd can differentiate them."""

    def count_calls(self, nfe: int) -> None:  # noqa: B027
        """Is told the evaluations of a backward pass, for a field that counts them and was not called."""


class PiecewisePath(ABC):
    """A dense output without a gradient, which it can take from the outputs of the same solve."""

    @abstractmethod
    def __call__(self, times: Tensor) -> Sequence[Tensor]:
        """As `Outcome.path`."""

    @abstractmethod
    def nodes(self) -> np.ndarray:
        """`[N, clocks]`: times whose states determine the whole path."""

    @abstractmethod
    def differentiable(self, at_nodes: list[Tensor], last: list[Tensor]) -> "PiecewisePath":
        """The same, with the gradient of those states and of the last output."""


class Backend(ABC):
    """A way to run a solve."""

    name: str

    def refusal(self, problem: Problem, options: Options) -> str | None:
        """Why it cannot run this, as far as that shows without looking at the field."""
        return None

    def compiled(self, problem: Problem, options: Options) -> Outcome | None:
        """A solve in a kernel, without a gradient; None if it has no kernels. It raises as `forward` does."""
        return None

    @abstractmethod
    def forward(self, problem: Problem, options: Options, keep: Keep) -> tuple[Outcome, Residuals | None]:
        """Solves. There are no residuals if there is to be no gradient, or if autograd has recorded it all.

        Raises:
            BackendError: With the reason, if it finds on the way that it cannot. Nothing has changed then.
        """
