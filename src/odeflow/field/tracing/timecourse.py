"""The part of a traced field that depends on t and not on y. It can be looked at before the solve."""

import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from odeflow.field.names import FIND_PIECE, READ_SIGNAL, SEARCHES
from odeflow.field.tracing.graph import TIME, AtenGraph, Call, Use, Value
from odeflow.field.tracing.switches import is_switch, side_of

_PEAKED = {"exp", "reciprocal", "div", "pow", "tanh", "sigmoid", "erf", "atan", "softplus", "sinc", "rsqrt"}
_PEAKED |= {"relu", "clamp", "clamp_min", "clamp_max", "maximum", "minimum", "hardtanh", "exp2"}
"""What a narrow bump is made with."""

_NO_BUMPS = SEARCHES | {"mm", "addmm", "bmm", "mv", "index", "index_select", "gather", READ_SIGNAL}
"""What follows these is a layer or a table, which is too large to look through at every solve."""

_MOST_BUMPS = 512

Reader = Callable[[dict[int, Tensor]], Tensor]
"""Makes a tensor of the graph's values."""


class Timecourse:
    """Four lists of functions of t.

    Attributes:
        sides: They are constant between the times at which the field may jump.
        pieces: Those of the signals that are read at other times than t.
        hides_pieces: Whether there are more, which cannot be looked at ahead.
        effects: The values that the rest of the field reads.
        bumps: Those that could be narrow peaks.
    """

    def __init__(self, graph: AtenGraph) -> None:
        self.graph = graph
        calls, effects = _time_part(graph)
        pieces = [index for index, call in calls.items() if call.name == FIND_PIECE]
        found = (index for index, call in calls.items() if is_switch(call, graph.values[index], graph.values))
        switches = [index for index in found if index not in pieces]
        # Two switches may lie close together on either side of the point where a level turns.
        turns = [call.args[0].value for call in calls.values() if switches and _is_even(call)]
        bumps = self._bumps(calls)
        self.sides = [*(_side(x, calls[x]) for x in switches), *(_reading(x, torch.sign) for x in turns)]
        self.pieces = list(map(_reading, pieces))
        self.hides_pieces = len(pieces) < len(_searches_in_time(graph))
        self.effects = list(map(_reading, effects))
        self.bumps = list(map(_reading, bumps))
        results = {"sides": [*switches, *turns], "pieces": pieces, "effects": effects, "bumps": bumps}
        self._needs = {name: graph.behind(map(Use, indices)) for name, indices in results.items()}

    def places(self, name: str) -> list[int]:
        """The field's inputs on which the list of that name depends."""
        places = (self.graph.values[index].place for index in self._needs[name])
        return [place for place in places if place is not None]

    def _bumps(self, calls: dict[int, Call]) -> list[int]:
        values = self.graph.values
        large = self.graph.after(index for index, call in calls.items() if call.name in _NO_BUMPS)
        peaked = [index for index, call in calls.items() if _is_peaked(call, values) and index not in large]
        peaked = [index for index in peaked if values[index].dtype.is_floating_point]
        entries = sum(math.prod(values[index].shape) for index in peaked)
        return peaked if entries <= _MOST_BUMPS * math.prod(values[TIME].shape) else []

    def entries(self, name: str) -> int:
        """How many numbers it takes to compute that list at one time."""
        values = (self.graph.values[index] for index in self._needs[name])
        return sum(math.prod(value.shape) for value in values if value.varies)

    @torch.no_grad()
    def at(self, name: str, times: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The list of that name, for `times` that have one more leading dimension than t."""

        def at_one(t: Tensor) -> list[Tensor]:
            known = self.graph.computed(self._needs[name], [t], inputs, {})
            return [reader(known) for reader in getattr(self, name)]

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of operations for which vmap falls back on a loop.
            return torch.vmap(at_one)(times)


def _time_part(graph: AtenGraph) -> tuple[dict[int, Call], list[int]]:
    """By their results, the calls that depend on t and not on y; and the results that the others read."""
    values = graph.values
    needed = graph.behind(graph.results)
    # A write into a tensor cannot be made for many times at once.
    writes = (index for index, value in enumerate(values) if value.call and value.call.name == "write")
    own = graph.after([TIME]) - graph.after([*graph.leaves, *writes])
    pairs = ((index, values[index].call) for index in needed if index in own)
    uses = [use for index in needed if index not in own for use in _uses(values[index])]
    effects = {use.value for use in (*uses, *graph.results)} & own - {TIME}
    return {index: call for index, call in pairs if call}, sorted(effects)


def _searches_in_time(graph: AtenGraph) -> list[int]:
    """The signals' searches that depend on t and not on y."""
    of_time = graph.after([TIME]) - graph.after(graph.leaves)
    calls = {index: graph.values[index].call for index in graph.behind(graph.results) if index in of_time}
    return [index for index, call in calls.items() if call and call.name == FIND_PIECE]


def _uses(value: Value) -> list[Use]:
    return value.call.uses() if value.call else []


def _is_even(call: Call) -> bool:
    is_square = call.name in ("pow", "mul") and call.args[1] in (2, call.args[0])
    return call.name == "abs" or (is_square and isinstance(call.args[0], Use))


def _is_peaked(call: Call, values: list[Value]) -> bool:
    if call.name == "div":  # A change of the unit of time is none.
        return isinstance(call.args[1], Use) and values[call.args[1].value].varies
    return call.name in _PEAKED


def _reading(index: int, function: Callable[[Tensor], Tensor] | None = None) -> Reader:
    return lambda known: known[index] if function is None else function(known[index])


def _side(index: int, call: Call) -> Reader:
    return lambda known: side_of(call, known[index], known)
