"""A reverse pass that can itself be differentiated, for `create_graph=True` and batched cotangents."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from odeflow.backends.eager import EagerRun
from odeflow.field.binding import field_changed
from odeflow.field.partials import Partials
from odeflow.problem.checks import tightest
from odeflow.problem.problem import Outcome, Problem, Run


def differentiable_reverse(
    run: Run, outcome: Outcome, cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Solves again under plain autograd, and differentiates that. Its memory grows with the steps."""
    run.check_unchanged()
    partials = Partials(run.problem, run.reached, connected=True)
    problem = replace(partials.problem, dense=False)
    again = run.on(problem) if isinstance(run, EagerRun) else EagerRun(problem)
    binding = again.system.binding
    with torch.enable_grad(), again.system.arithmetic(), binding.replaying(run.reached, partials.stand_ins):
        binding.state.restore(binding.state.initial)
        repeated = again.backprop()
        if not isinstance(run, EagerRun):
            _check_same_path(problem, outcome, repeated)
        return partials.vjp(list(zip([*repeated.ys, repeated.event_t], cotangents, strict=False)), [])[1]


def _check_same_path(problem: Problem, first: Outcome, second: Outcome) -> None:
    """Another backend took other steps, so the paths agree roughly, unless the field has changed."""
    for stored, repeated in zip(first.ys, second.ys, strict=True):
        size = stored.abs().nan_to_num(0, 0).sum()
        rtol = max(tightest(problem.rtol), torch.finfo(stored.dtype).eps)
        slack = rtol**0.5 * size + 100 * tightest(problem.atol) * stored.numel()
        if (repeated.detach() - stored).abs().nan_to_num(0, 0).sum() > slack:
            raise field_changed()
