"""Steps that suit the gradient, for the solves that no reverse pass of odeflow's own will see.

`torch.func` and forward mode differentiate each operation as it runs, and a dense solution is differentiated
wherever it is called. So the problem is first solved and reversed on plain tensors, for a loss without a
pattern, and the solve itself then takes the steps that this needed.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.protocol import Backend, Cotangents, Keep
from odeflow.field.substitution import substituted
from odeflow.field.system import System
from odeflow.gradients.members import suspects
from odeflow.gradients.refinement import Unresolved, irregular, refined_reverse
from odeflow.integrate.options import Options
from odeflow.linalg.newton import only_to_order
from odeflow.problem.errors import GradientError
from odeflow.problem.problem import Problem
from odeflow.problem.solution import Outcome
from odeflow.torch_private.transforms import Member, is_forward_mode, unobserved, untransformed, unwrapped

_STATES = 64
_DENSE_OUTPUTS = 9


def solve_rehearsed(problem: Problem, options: Options, backend: Backend) -> Outcome:
    """Under plain autograd. If no steps will do, it is differentiating the outcome that raises."""
    keep = Keep(everything=True)
    system = System(problem)
    system(*system.initial())  # What the field sets up in its first call must be made of the real tensors.
    try:
        posed, finer = _rehearsed(problem, options._replace(observer=None), backend)
    except Unresolved as error:
        return _spoiled(backend.forward(problem, options, keep)[0], str(error))
    except GradientError:  # The field cannot be repeated, so only plain autograd can follow it.
        return backend.forward(problem, options, keep)[0]
    return backend.forward(posed, finer._replace(observer=options.observer), keep)[0]


def _rehearsed(problem: Problem, options: Options, backend: Backend) -> tuple[Problem, Options]:
    """With the stops and the steps that every member of a `vmap` needs."""
    waiting: list[Member] = [{}]
    done: list[Member] = []
    while waiting:
        twins = _Twins(waiting.pop(), is_forward_mode())
        with untransformed(), torch.enable_grad():
            found = _rehearse(substituted(_with_outputs(problem), twins), options, backend)
        problem = problem.with_more_stops(found.breaks)
        options = found.finer or options
        if found.finer or not done:
            waiting = suspects(_with_outputs(problem), options, backend, twins.originals(found.tracked))
        done.append(twins.member)
        waiting = [member for member in waiting if any(member.values()) and member not in done]
    return problem, options


class _Found(NamedTuple):
    """The options that the gradient needs, the stops that the backend has added, and what has a gradient."""

    finer: Options | None
    breaks: np.ndarray
    tracked: list[Tensor]


def _rehearse(problem: Problem, options: Options, backend: Backend) -> _Found:
    """Being dense keeps it on the backend that the real solve needs."""
    outcome, residuals = backend.forward(problem.with_schedule(dense=True), options, Keep(_STATES))
    assert residuals is not None
    given, found = (x.schedule.stops for x in (problem, residuals.problem))
    added = 0 if found is None else len(found) - (0 if given is None else len(given))
    signals = residuals.problem.schedule.signals
    knots = signals.count if signals else 0  # The real solve finds those itself, with their gradients.
    breaks = np.zeros((0, 1)) if found is None else found[knots:added].numpy(force=True)
    tracked = [x for x in problem.inputs(residuals.parameters).flat() if x is not None and x.requires_grad]
    if not tracked:
        return _Found(None, breaks, tracked)
    event_t = None if outcome.event_t is None else irregular(outcome.event_t)
    cotangents = Cotangents([irregular(y) for y in outcome.ys], event_t)
    with torch.no_grad():
        return _Found(refined_reverse(residuals, cotangents).finer, breaks, tracked)


class _Twins:
    """Gives each tensor's twin outside every transform, with the values of one member."""

    def __init__(self, member: Member, has_tangents: bool) -> None:
        self.member = member
        self._has_tangents = has_tangents
        self._of: dict[Tensor, Tensor] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor in self._of:
            return self._of[tensor]
        with unobserved():
            plain = unwrapped(tensor, self.member, self._has_tangents)
        return tensor if plain is tensor else self._of.setdefault(tensor, plain)

    def originals(self, tracked: list[Tensor]) -> dict[Tensor, bool]:
        """Of all twins and of the `tracked` tensors; and whether each is among those."""
        original = {twin: tensor for tensor, twin in self._of.items()}
        return dict.fromkeys(self._of, False) | {original.get(x, x): True for x in tracked}


def _with_outputs(problem: Problem) -> Problem:
    """A dense solution may be called at any time."""
    if not problem.schedule.dense:
        return problem
    times = np.linspace(problem.schedule.times[0], problem.schedule.times[-1], _DENSE_OUTPUTS)
    t = torch.from_numpy(times if problem.schedule.per_sample else times[:, 0])
    return problem.with_schedule(t=t, times=times)


def _spoiled(outcome: Outcome, message: str) -> Outcome:
    def spoiled(leaves: Any) -> list[Tensor]:
        return [only_to_order(leaf, 0, message) for leaf in leaves]

    path = outcome.path
    return outcome._replace(ys=spoiled(outcome.ys), path=path and (lambda times: spoiled(path(times))))
