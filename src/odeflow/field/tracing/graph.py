"""A field as ATen operations on values that never change."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeflow.field.tracing.refusal import Line
from odeflow.torch_private.dispatch import arguments

TIME = 0
"""The first value of a graph is t. The leaves of the state follow it."""


@dataclass(frozen=True)
class Use:
    """A value as an argument. A gradient flows back through it only if it is `live`."""

    value: int
    live: bool = True


@dataclass(eq=False)
class Call:
    """`function(*args, **kwargs)`, with a `Use` for each tensor. `origin` is the name that users know."""

    name: str
    origin: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    line: Line | None = None
    results: list[int] = field(default_factory=list)

    def uses(self) -> list[Use]:
        return list(find([*self.args, *self.kwargs.values()], Use))

    def arguments(self) -> list[Any]:
        return arguments(self.function, self.args, self.kwargs)

    def apply(self, tensor_of: Callable[[Use], Tensor]) -> dict[int, Tensor]:
        """The results by their values, given a tensor for each use."""
        kwargs = {key: replace(value, Use, tensor_of) for key, value in self.kwargs.items()}
        result = self.function(*replace(self.args, Use, tensor_of), **kwargs)
        return dict(zip(self.results, find(result, Tensor), strict=True))


@dataclass(eq=False)
class Value:
    """A tensor of the graph. It `varies` with t or y, is `pure` if it depends on no input, or is neither.

    Attributes:
        place: For an input, where it stands among the field's.
        is_active: Whether it is, or is computed from, an input that requires a gradient.
        is_number: Whether it is an input that stands for a Python number.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    call: Call | None = None
    varies: bool = False
    pure: bool = False
    place: int | None = None
    is_active: bool = False
    is_number: bool = False


class Guard(NamedTuple):
    """A decision of the field's Python code: a tensor of one truth value, and what that was."""

    condition: Use
    outcome: bool


class Path(NamedTuple):
    """One way through the field's code. Where its guards hold, the derivative is its outputs."""

    guards: list[Guard]
    outputs: list[Use]


@dataclass(eq=False)
class AtenGraph:
    """Each value comes after those that it is computed from.

    Attributes:
        switches: The values at whose changes a kernel must stop, as `moving_switches` gives them.
    """

    values: list[Value] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    switches: dict[int, bool] = field(default_factory=dict)

    def add(self, call: Call, results: Iterable[tuple[Sequence[int], torch.dtype]]) -> list[int]:
        """Appends the results of a call, given by their shapes and types."""
        sources = [(use, self.values[use.value]) for use in call.uses()]
        varies = any(source.varies for _, source in sources)
        pure = all(source.pure for _, source in sources)
        is_active = any(use.live and source.is_active for use, source in sources)
        for shape, dtype in results:
            call.results.append(len(self.values))
            value = Value(tuple(shape), dtype, call, varies, pure)
            value.is_active = is_active and dtype.is_floating_point
            self.values.append(value)
        return call.results

    def behind(self, uses: Iterable[Use]) -> list[int]:
        """The values that it takes to compute those, in order."""
        needed = {use.value for use in uses}
        for index in reversed(range(len(self.values))):
            call = self.values[index].call
            if call and index in needed:
                needed.update(use.value for use in call.uses())
        return sorted(needed)

    @property
    def leaves(self) -> range:
        """The values that are those of the state."""
        return range(TIME + 1, TIME + 1 + len(self.paths[0].outputs))

    @property
    def results(self) -> list[Use]:
        """The outputs of every path, and the conditions of its guards."""
        return [use for path in self.paths for use in (*path.outputs, *(x for x, _ in path.guards))]

    def after(self, sources: Iterable[int]) -> set[int]:
        """Those values, and all that are computed from them."""
        found = set(sources)
        for index, value in enumerate(self.values):
            if value.call and any(use.value in found for use in value.call.uses()):
                found.add(index)
        return found

    def untracked_time(self) -> set[int]:
        """What depends on t alone, if t had no gradient as it was recorded. A switch needs its rate."""
        if any(value.call and Use(TIME) in value.call.uses() for value in self.values):
            return set()
        return {x for x in self.after([TIME]) - self.after(self.leaves) if not self.values[x].is_active}

    @torch.no_grad()
    def evaluate(
        self, uses: Sequence[Use], varying: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Those values, from `[t, *leaves]` and the inputs. For one use, it beats writing code."""
        known = self.computed(self.behind(uses), varying, inputs, {})
        return [known[use.value] for use in uses]

    def computed(
        self,
        needed: Iterable[int],
        varying: Sequence[Tensor],
        inputs: Sequence[Tensor],
        known: dict[int, Tensor],
    ) -> dict[int, Tensor]:
        """Those values, among which is all that they are computed from. It adds to those `known`."""
        for index in needed:
            value = self.values[index]
            if value.call is None:
                known[index] = varying[index] if value.place is None else inputs[value.place]
            elif index not in known:
                known.update(value.call.apply(lambda use: known[use.value]))
        return known


def fetch(known: dict[int, Tensor], use: Use) -> Tensor:
    """The tensor of a use among the `known` values, with a gradient only if it is live."""
    tensor = known[use.value]
    return tensor.detach() if tensor.requires_grad and not use.live else tensor


def replace(nest: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Nested lists, with every member of that kind changed."""
    if isinstance(nest, list | tuple):
        return [replace(member, kind, change) for member in nest]
    return change(nest) if isinstance(nest, kind) else nest


def find(nest: Any, kind: Any) -> Iterator[Any]:
    """Every member of that kind in nested lists."""
    if isinstance(nest, list | tuple):
        for member in nest:
            yield from find(member, kind)
    elif isinstance(nest, kind):
        yield nest
