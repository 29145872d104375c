"""Picks the members of a `vmap` that need a rehearsal, since one for each would undo the `vmap`'s gain."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.protocol import Backend, Keep
from odeflow.field.substitution import substituted
from odeflow.gradients.accuracy import DEFAULT_RTOL
from odeflow.gradients.refinement import irregular, tightened
from odeflow.integrate.options import Options
from odeflow.problem.checks import tightest
from odeflow.problem.errors import OdeflowError
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome
from odeflow.torch_private.transforms import Member, by_member, is_batched

_SUSPECT = 3e-3
"""At the default rtol, the share by which a gradient must change when the steps are halved."""

_NEGLIGIBLE = 1e-3
"""No tensor's gradient counts as smaller than this share of them all."""


@torch.no_grad()
def suspects(problem: Problem, options: Options, backend: Backend, read: dict[Tensor, bool]) -> list[Member]:
    """Those whose gradient changes on finer steps, the worst last.

    Args:
        read: For the tensors that the solve reads, whether anything differentiates them.
    """
    mapped = list(filter(is_batched, read))
    tracked = [tensor for tensor, is_tracked in read.items() if is_tracked]
    if not (mapped and tracked):
        return []
    try:
        change = _change(problem, options, backend, tracked)
    except (RuntimeError, OdeflowError):  # torch.func.vjp allows a field less than vmap does.
        change = sum((x.new_zeros(()).real for x in mapped), torch.tensor(np.inf))
    allowed = _SUSPECT * max(tightest(options.rtol) / DEFAULT_RTOL, 1) ** 0.75
    pairs = [pair for pair in by_member(change) if pair[1] > allowed]
    return [member for member, _ in sorted(pairs, key=lambda pair: pair[1])]


def _change(problem: Problem, options: Options, backend: Backend, tracked: Sequence[Tensor]) -> Tensor:
    """The largest among the tensors' gradients, relative to its size."""
    coarse, outcome = _gradients(problem, options, backend, tracked)
    span = float(np.abs(outcome.reached_t - problem.schedule.times[0]).max())
    longest = span / (2 * max(int(outcome.stats.accepted.max()), 1))
    eps = max(torch.finfo(leaf.dtype).eps for leaf in outcome.ys)
    fine, _ = _gradients(problem, tightened(options, 2, longest, eps), backend, tracked)
    sizes = _norms(fine)
    changes = _norms([new - old for new, old in zip(fine, coarse, strict=True)])
    return (changes / sizes.maximum(_NEGLIGIBLE * sizes.max())).max()


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(x).to(tensors[0].device) for x in tensors])


def _gradients(
    problem: Problem, options: Options, backend: Backend, tracked: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Outcome]:
    """For a loss without a pattern, in all members at once."""
    outcomes = []

    def outputs(*given: Tensor) -> list[Tensor]:
        own = dict(zip(tracked, given, strict=True))
        posed = substituted(problem, lambda tensor: own.get(tensor, tensor))
        outcomes.append(backend.forward(posed, options, Keep(everything=True))[0])
        return list(outcomes[0].ys)

    ys, pull, *_ = torch.func.vjp(outputs, *(tensor.detach() for tensor in tracked))
    return pull([irregular(y) for y in ys]), outcomes[0]
