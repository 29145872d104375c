"""The same problem on other tensors, also where the user's functions read those from outside."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from odeflow.field.watch import Mapper
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import wrapped
from odeflow.problem.tree import Tree


def substituted(problem: Problem, substitute: Callable[[Tensor], Tensor]) -> Problem:
    """`substitute` is given every tensor on its way into a torch function."""

    def on_substitutes(function: Callable[..., Tree]) -> Callable[..., Tree]:
        def called(t: Tensor, y: Tree, *_: Any) -> Tree:
            with Mapper(substitute) as mapper:
                result = function(t, y, *problem.terms.args)
            return mapper.through(result)

        return called

    events = [wrapped(event, on_substitutes, on_substitutes) for event in problem.schedule.events]
    posed = problem.with_inputs(problem.inputs(()).map(substitute))
    return posed.with_terms(field=on_substitutes(problem.terms.field), args=()).with_schedule(events=events)
