"""A traced field: a pure function of t, the state and every tensor that it reads."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Tensor, fx

from odeflow.field.names import READ_SIGNAL, is_kink
from odeflow.field.roots import guarded_base
from odeflow.field.signals.pieces import Spline
from odeflow.field.tracing.graph import TIME, AtenGraph, Call, Use, fetch, replace
from odeflow.problem.errors import GradientError
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import wrapped
from odeflow.problem.tree import Tree, leaves_of, rebuild
from odeflow.torch_private.dispatch import returns_several

Function = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]
"""Of `[t, *leaves]` and the inputs."""


def unknown_branch() -> GradientError:
    return GradientError(
        'This gradient needs the field on a branch that the compiled solve never took. Use backend="eager".'
    )


@dataclass(eq=False)
class PureField:
    """Called as `field(t, y, *inputs)`.

    Attributes:
        numbers: The plain numbers in its arithmetic, as they were when it was recorded.
        promoted: The positions of those that have been seen to change. They are its last inputs.
        compiled: What the backends have made of it, or the reasons why they could not.
    """

    graph: AtenGraph
    numbers: list[float]
    promoted: list[int]
    compiled: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def computes_with_time(self) -> bool:
        """Whether it uses t for anything but to read signals."""
        return TIME in self._given_readings(0).behind(self.graph.results)

    @cached_property
    def readings(self) -> list[Call]:
        """Its calls of signals at t."""
        calls = (self.graph.values[index].call for index in self.graph.behind(self.graph.results))
        return [call for call in calls if call and call.name == READ_SIGNAL]

    def _given_readings(self, first: int) -> AtenGraph:
        """The graph in which those are inputs, from that place on."""
        values = list(self.graph.values)
        for place, call in enumerate(self.readings, first):
            value = values[call.results[0]] = copy(values[call.results[0]])
            value.call = None
            value.place = place
        return AtenGraph(values, self.graph.paths)

    @cached_property
    def apart_from_signals(self) -> tuple[Function, Function]:
        """Of a field with one path: its `readings`, and its outputs from inputs that end with those."""
        readings = [Use(call.results[0]) for call in self.readings]
        rest = self._given_readings(-len(readings))
        return _function(self.graph, readings), _function(rest, self.graph.paths[0].outputs)

    def splines(self, inputs: Sequence[Tensor]) -> list[Spline]:
        """Those of its `readings`."""
        needed = self.graph.behind(use for call in self.readings for use in call.uses()[1:])
        known = self.graph.computed(needed, (), inputs, {})
        return [Spline(*replace(call.args[1:], Use, partial(fetch, known))) for call in self.readings]

    @cached_property
    def has_kinks(self) -> bool:
        calls = (self.graph.values[index].call for index in self.graph.after(self.graph.leaves))
        return any(call and is_kink(call.origin) for call in calls)

    @cached_property
    def functions(self) -> list[tuple[Function, Function]]:
        """For each path, the conditions of its guards, and its outputs."""
        uses = [([guard.condition for guard in path.guards], path.outputs) for path in self.graph.paths]
        return [(_function(self.graph, guards), _function(self.graph, outputs)) for guards, outputs in uses]

    def __call__(self, t: Tensor, y: Tree, *inputs: Any) -> Tree:
        varying = [t, *leaves_of(y)]
        for path, (conditions, outputs) in zip(self.graph.paths, self.functions, strict=True):
            if [*map(bool, conditions(varying, inputs))] == [guard.outcome for guard in path.guards]:
                return rebuild(y, outputs(varying, inputs))
        raise unknown_branch()

    def posed(self, problem: Problem, inputs: Sequence[Any]) -> Problem:
        """The problem that it was traced from, with this as its field and the graph's inputs as its args."""

        def bound(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda t, y, *_: function(t, y, *problem.terms.args)

        events = [wrapped(event, bound, bound) for event in problem.schedule.events]
        return problem.with_terms(field=self, args=tuple(inputs)).with_schedule(events=events)


def _function(aten: AtenGraph, results: Sequence[Use]) -> Function:
    """Plain Python code for those values, which `torch.compile` can take too."""
    graph = fx.Graph()
    constants: dict[str, Tensor] = {}
    varying, inputs = (fx.Proxy(graph.placeholder(name)) for name in ("varying", "inputs"))
    nodes: dict[int, fx.Node] = {}
    of_time = aten.untracked_time()

    def node(x: Use | Tensor) -> fx.Node:
        if isinstance(x, Tensor):
            constants[f"constant{len(constants)}"] = x
            return graph.get_attr(f"constant{len(constants) - 1}")
        is_live = x.live or x.value in of_time
        return nodes[x.value] if is_live else graph.call_method("detach", (nodes[x.value],))

    for index in aten.behind(results):
        call = aten.values[index].call
        place = aten.values[index].place
        if call is None:
            nodes[index] = (varying[index] if place is None else inputs[place]).node  # type: ignore[index]
        elif index not in nodes:
            whole = partial(call.function)
            args = (*whole.args, *replace(call.args, Use | Tensor, node))
            kwargs = whole.keywords | {key: replace(x, Use | Tensor, node) for key, x in call.kwargs.items()}
            if _may_be_root(call):
                args = (graph.call_function(guarded_base, args), *args[1:])
            made = graph.call_function(whole.func, args, kwargs)
            parts = _members(made, len(call.results)) if returns_several(whole.func) else [made]
            nodes.update(zip(call.results, parts, strict=True))
    graph.output([node(use) for use in results])
    return fx.GraphModule(constants, graph).forward  # Global hooks have had their say in the graph.


def _may_be_root(call: Call) -> bool:
    if call.name not in ("pow", "sqrt") or not isinstance(call.args[0], Use):
        return False
    return call.name == "sqrt" or isinstance(call.args[1], Use) or 0 < call.args[1] < 1


def _members(node: fx.Node, count: int) -> list[Any]:
    tensors = fx.Proxy(node.graph.call_function(_tensors, (node,)))
    return [tensors[at].node for at in range(count)]  # type: ignore[index]


def _tensors(results: Sequence[Tensor | None]) -> list[Tensor]:
    return [result for result in results if result is not None]
