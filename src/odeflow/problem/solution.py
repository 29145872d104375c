"""What a solve returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.checks import as_tensor
from odeflow.problem.errors import InputError
from odeflow.problem.times import as_times
from odeflow.problem.tree import Tree, rebuild


@dataclass(slots=True)
class Stats:
    """The work done. Read it as `stats.nfe` or `stats["nfe"]`.

    Attributes:
        nfe: Evaluations of the field on the batch. In a kernel with a clock per row, those of the busiest.
        accepted: Steps taken, per clock.
        rejected: Steps tried and thrown away, per clock.
        backward_nfe: Evaluations in the latest backward pass. It and the rest are None before one.
        backward_accepted: Steps that it reversed or took, per clock.
        backward_rejected: Steps that it threw away, per clock.
        refined: Steps that it added to the solve's own, per clock, because the gradient needed finer ones.
        gradient: How it ran: "checkpoint", "backprop" or "adjoint".
    """

    nfe: int
    accepted: Tensor
    rejected: Tensor
    backward_nfe: int | None = None
    backward_accepted: Tensor | None = None
    backward_rejected: Tensor | None = None
    refined: Tensor | None = None
    gradient: str | None = None

    def __getitem__(self, name: str) -> Any:
        if name not in self.__dataclass_fields__:
            raise KeyError(name)
        return getattr(self, name)

    def note_reversal(self, gradient: str, nfe: int, steps: Tensor) -> None:
        """Takes in a reverse pass over so many steps."""
        self.gradient = gradient
        self.backward_nfe = nfe
        self.backward_accepted = steps
        self.backward_rejected = torch.zeros_like(steps)
        self.refined = (
            self.backward_rejected if steps is self.accepted else (steps - self.accepted).clamp_min(0)
        )

    def note_adjoint(self, nfe: int, accepted: Tensor, rejected: Tensor) -> None:
        """Takes in a backward solve."""
        self.gradient = "adjoint"
        self.backward_nfe = nfe
        self.backward_accepted = accepted
        self.backward_rejected = rejected
        self.refined = accepted * 0


class Outcome(NamedTuple):
    """What a backend's forward pass gives, from which `solve` makes a `Solution`.

    Attributes:
        ys: Per leaf of `y0`, `[T, *leaf.shape]`; NaN from where a clock failed.
        status: A `Status` per clock, as int64.
        reached_t: How far each clock got, as float64.
        culprit: Under one clock, the row to blame for a failure.
        event_t: `[clocks]`, where the problem has events.
        path: The dense output, if it was asked for: from times `[N, 1 or clocks]` to leaves `[N, ...]`.
    """

    ys: Sequence[Tensor]
    status: np.ndarray
    reached_t: np.ndarray
    stats: Stats
    culprit: int | None = None
    event_t: Tensor | None = None
    path: Callable[[Tensor], Sequence[Tensor]] | None = None
    backend: str = "eager"
    reason: str = "it was asked for"

    @torch.no_grad()
    def is_like(self, other: "Outcome") -> bool:
        """Whether the two paths are within a tenth of their size, where both have been reached."""
        for own, theirs in zip(self.ys, other.ys, strict=True):
            gap, size = (torch.linalg.vector_norm(x.abs().nan_to_num(0, 0)) for x in (own - theirs, own))
            if gap > 0.1 * size:
                return False
        return True


@dataclass(slots=True, eq=False)
class Solution:
    """The result of `solve`. After `dense=True`, call it to evaluate the path at any times.

    Attributes:
        ys: The states, shaped like `y0` with a leading `T`.
        ts: The times asked for.
        status: A `Status` per clock; 0 is success.
        stats: Evaluations and steps.
        cost: The integral of `running_cost` to the end, or None.
        event_t: When an event stopped each clock, else NaN.
        backend: The name of the backend that ran.
        backend_reason: Why that one.
    """

    ys: Tree
    ts: Tensor
    status: Tensor
    stats: Stats
    cost: Tensor | None
    event_t: Tensor
    backend: str
    backend_reason: str
    _path: Callable[[Any], Tree] | None = field(default=None, repr=False)

    def __call__(self, times: Tensor | Sequence[float] | float) -> Tree:
        """The states at `times`: one time, `(N,)`, or `(N, B)` with a clock per sample; in any order."""
        if self._path is None:
            raise InputError("This solution holds only its output times. Solve with dense=True to call it.")
        return self._path(times)


def dense_output(path: Callable[[Tensor], Sequence[Tensor]], like: Tree) -> Callable[[Any], Tree]:
    """An outcome's `path` as users call it: on any form of times, for states of the structure of `like`."""

    def states(times: Any) -> Tree:
        times = as_tensor("The times", times)
        checked = as_times("The times", times)
        leaves = path(checked[:, None] if checked.ndim == 1 else checked)
        return rebuild(like, [leaf if times.ndim else leaf[0] for leaf in leaves])

    return states
