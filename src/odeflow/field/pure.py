"""A traced field: a pure function of t, the state and every tensor that it reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from odeflow.field.system import System
from odeflow.problem.errors import BackendError
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import wrapped
from odeflow.problem.tree import Tree, leaves_of, rebuild


@dataclass(eq=False)
class PureField:
    """Called as `field(t, y, *inputs)`, on the inputs of its graph.

    Attributes:
        varying: The places of t and of each leaf among those inputs; None for one that is not used.
        order: For each leaf of the state, its place among the graph's outputs.
        rows: Those of the state on which it was traced. If it `is_dynamic`, it takes other sizes too.
        compiled: What the backends have made of it, or the reasons why they could not.
    """

    graph: torch.fx.GraphModule
    varying: list[int | None]
    order: list[int]
    rows: int
    is_dynamic: bool
    compiled: dict[Any, Any] = field(default_factory=dict)
    _impurity: str | None = None

    def rates(self, t: Tensor, leaves: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
        """The field's value, leaf by leaf."""
        inputs = list(inputs)
        for place, tensor in zip(self.varying, [t, *leaves]):  # noqa: B905
            if place is not None:
                inputs[place] = tensor
        outputs = self.graph(*inputs)
        return [outputs[place] for place in self.order]

    def __call__(self, t: Tensor, y: Tree, *inputs: Any) -> Tree:
        return rebuild(y, self.rates(t, leaves_of(y), inputs))

    def posed(self, problem: Problem, inputs: Sequence[Any]) -> Problem:
        """The problem that it was traced from, with this as its field and the graph's inputs as its args."""

        def bound(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda t, y, *_: function(t, y, *problem.terms.args)

        events = [wrapped(event, bound, bound) for event in problem.schedule.events]
        args = tuple(None if place in self.varying else x for place, x in enumerate(inputs))
        return problem.with_terms(field=self, args=args).with_schedule(events=events)

    def check_pure(self, posed: Problem) -> None:
        """Raises `BackendError` if a call has effects that tracing lets pass. It is tried once, on copies."""
        if self._impurity is None:
            self._impurity = _impurity(posed)
        if self._impurity:
            raise BackendError(self._impurity)


def _impurity(problem: Problem) -> str:
    args = problem.terms.args
    copies = tuple(x.detach().clone() if isinstance(x, Tensor) else x for x in args)
    system = System(problem.with_terms(args=copies))
    state = system.binding.state
    with torch.no_grad():
        system(*system.initial())
    state.restore(state.initial)
    if state.drew:
        return "the field draws random numbers"
    pairs = [(copy, x) for copy, x in zip(copies, args, strict=True) if isinstance(x, Tensor)]
    if not all(copy.nan_to_num().equal(x.detach().nan_to_num()) for copy, x in pairs):
        return "the field changes its own tensors, as BatchNorm does in training"
    return ""
