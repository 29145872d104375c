"""Gives a solve in Python the breaks of its field, if the first call shows that it may have any.

Only a traced field can be looked at ahead. Any other meets its switches on the way, as it does those of y.
"""

from collections.abc import Callable
from typing import TypeVar

import torch

from odeflow.backends.breaks import with_breaks
from odeflow.field.binding import Binding
from odeflow.field.survey import Source
from odeflow.field.tracing.outline import RefusedFields
from odeflow.field.tracing.refusal import Refusal
from odeflow.field.tracing.trace import Trace
from odeflow.problem.errors import OdeflowError
from odeflow.problem.problem import Problem
from odeflow.problem.tree import leaves_of
from odeflow.torch_private.dispatch import is_observed
from odeflow.torch_private.transforms import is_transformed

_Result = TypeVar("_Result")
_REFUSED = RefusedFields()


class _Found(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


def scouted(problem: Problem, solve: Callable[[Problem, Binding], _Result]) -> _Result:
    """The result of `solve`, which starts over after its first call if there are breaks to land on."""
    binding = _binding(problem)

    def look() -> None:
        binding.after_survey = None
        found = _with_breaks(problem) if binding.survey.shapes_time else None
        if found is not None and found is not problem:
            raise _Found(found)
        if found is problem and not binding.survey.branches:
            binding.switches.least = Source.LEARNED_TIME

    binding.after_survey = look
    try:
        return solve(problem, binding)
    except _Found as found:
        problem = found.problem
    again = _binding(problem)
    # A branch that the trace has not met may have switches of its own.
    again.switches.least = Source.TIME if binding.survey.branches else Source.LEARNED_TIME
    again.earlier_calls = 1
    return solve(problem, again)


def _binding(problem: Problem) -> Binding:
    return Binding(problem.terms.args, leaves_of(problem.y0)[0].device)


@torch.no_grad()
def _with_breaks(problem: Problem) -> Problem | None:
    if is_transformed() or is_observed() or _REFUSED.reason(problem):
        return None
    try:
        with Trace(problem, is_optional=True) as trace:
            trace.caller.undo()
    except OdeflowError as error:
        if isinstance(error, Refusal) and error.lasts:
            _REFUSED.add(problem, str(error))
        return None
    return with_breaks(problem, trace.pure, trace.inputs)
