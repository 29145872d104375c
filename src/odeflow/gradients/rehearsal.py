"""Steps that suit the gradient, for the solves that no reverse pass of odeflow's own will see.

`torch.func` and forward mode differentiate each operation as it runs, and a dense solution is differentiated
wherever it is called. So the problem is first solved and reversed on plain tensors, for a loss without a
pattern, and the solve itself then takes the steps that this needed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.protocol import Backend, Cotangents, Keep
from odeflow.field.system import System
from odeflow.field.watch import Mapper
from odeflow.gradients.refinement import Unresolved, irregular, refined_reverse
from odeflow.integrate.options import Options
from odeflow.linalg.newton import only_to_order
from odeflow.problem.errors import GradientError
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import wrapped
from odeflow.problem.solution import Outcome
from odeflow.problem.tree import Tree
from odeflow.torch_private.transforms import is_forward_mode, unobserved, untransformed, unwrapped

_STATES = 64
_DENSE_OUTPUTS = 9


def solve_rehearsed(problem: Problem, options: Options, backend: Backend) -> Outcome:
    """Under plain autograd. If no steps will do, it is differentiating the outcome that raises."""
    keep = Keep(everything=True)
    system = System(problem)
    system(*system.initial())  # What the field sets up in its first call must be made of the real tensors.
    has_tangents = is_forward_mode()
    try:
        with untransformed(), torch.enable_grad():
            finer, breaks = _rehearse(_plain(problem, has_tangents), options._replace(observer=None), backend)
    except Unresolved as error:
        return _spoiled(backend.forward(problem, options, keep)[0], str(error))
    except GradientError:  # The field cannot be repeated, so only plain autograd can follow it.
        return backend.forward(problem, options, keep)[0]
    options = finer._replace(observer=options.observer) if finer else options
    return backend.forward(problem.with_more_stops(breaks), options, keep)[0]


def _rehearse(problem: Problem, options: Options, backend: Backend) -> tuple[Options | None, np.ndarray]:
    """The options that the gradient needs, and the stops that the backend has added."""
    outcome, residuals = backend.forward(problem, options, Keep(_STATES))
    assert residuals is not None
    given, found = (x.schedule.stops for x in (problem, residuals.problem))
    added = 0 if found is None else len(found) - (0 if given is None else len(given))
    breaks = np.zeros((0, 1)) if found is None else found[:added].numpy(force=True)
    if not problem.inputs(residuals.parameters).need_gradients():
        return None, breaks
    event_t = None if outcome.event_t is None else irregular(outcome.event_t)
    with torch.no_grad():
        return refined_reverse(
            residuals, Cotangents([irregular(y) for y in outcome.ys], event_t)
        ).finer, breaks


def _plain(problem: Problem, has_tangents: bool) -> Problem:
    """Its twin outside every transform. Being dense keeps it on the backend that the real one needs."""
    twins: dict[Tensor, Tensor] = {}

    def twin(tensor: Tensor) -> Tensor:
        if tensor in twins:
            return twins[tensor]
        with unobserved():
            plain = unwrapped(tensor, has_tangents)
        return tensor if plain is tensor else twins.setdefault(tensor, plain)

    def on_twins(function: Callable[..., Tree]) -> Callable[..., Tree]:
        def called(t: Tensor, y: Tree, *_: Any) -> Tree:
            with Mapper(twin) as mapper:
                result = function(t, y, *problem.terms.args)
            return mapper.through(result)

        return called

    plain = problem.with_inputs(problem.inputs(()).map(twin)).with_terms(
        field=on_twins(problem.terms.field), args=()
    )
    events = [wrapped(event, on_twins, on_twins) for event in problem.schedule.events]
    if problem.schedule.dense:  # It may be called at any time.
        times = np.linspace(problem.schedule.times[0], problem.schedule.times[-1], _DENSE_OUTPUTS)
        t = torch.from_numpy(times if problem.schedule.per_sample else times[:, 0])
        plain = plain.with_schedule(t=t, times=times)
    return plain.with_schedule(events=events, dense=True)


def _spoiled(outcome: Outcome, message: str) -> Outcome:
    def spoiled(leaves: Any) -> list[Tensor]:
        return [only_to_order(leaf, 0, message) for leaf in leaves]

    path = outcome.path
    return outcome._replace(ys=spoiled(outcome.ys), path=path and (lambda times: spoiled(path(times))))
