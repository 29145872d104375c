"""The switches of one call of the field: comparisons, signs, roundings and searches of t or y.

Each has a *level*, which is smooth, and a *side*, which jumps as the level passes certain values. Both have
the shape of the switch's result.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from odeflow.field.ambient import outside_checkpoints
from odeflow.field.names import COMPARISONS, FIND_PIECE, QUOTIENTS, REMAINDERS, SEARCHES, SWITCHES, name_of
from odeflow.field.survey import Source, Sources
from odeflow.problem.tree import leaves_of


class Switch(NamedTuple):
    """`side_of(level)` gives the side. `key` is the same in every call that takes the same path.

    Attributes:
        table: For a search, the values that the level passes.
    """

    key: tuple[Any, ...]
    source: Source
    level: Tensor
    side: Tensor
    side_of: Callable[[Tensor], Tensor]
    table: Tensor | None

    def distance(self, other_side: Tensor) -> Tensor:
        """Up to a constant, how far each level is from the value that parts its side from the other."""
        if self.table is None:
            return self.level
        index = self.side.minimum(other_side).long().clamp_max(self.table.shape[-1] - 1)
        return self.level - (self.table[index] if self.table.ndim == 1 else self.table.gather(-1, index))


def differ(side: Any, other: Any) -> Any:
    """For tensors or arrays. Unlike `!=`, it takes NaN for no side at all."""
    return (side < other) | (side > other)


class SwitchLog:
    """The switches of one field, across its calls.

    Attributes:
        least: If given, each call notes as `latest` its switches that depend on at least this much.
        forced: By their keys, the sides that some are to take whatever their levels.
        has_crossed: Whether a step has gone across one.
        has_learned_time: Whether one has been seen whose time has a gradient, and is known without y.
    """

    def __init__(self) -> None:
        self.least: Source | None = None
        self.forced: Mapping[Any, Tensor] = {}
        self.latest: list[Switch] = []
        self.has_crossed = self.has_learned_time = False

    def reader(self, t: Tensor, leaves: Iterable[Tensor]) -> "SwitchReader":
        """The mode for a call with those arguments."""
        self.latest = []
        return SwitchReader(self, Sources(t, leaves))


class SwitchReader(TorchFunctionMode):
    """Notes the switches of one call, and forces their sides."""

    def __init__(self, log: SwitchLog, sources: Sources) -> None:
        super().__init__()
        self._log = log
        self._sources = sources
        self._count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        kwargs = kwargs or {}
        parts = _level(func, name, args, kwargs) if name in SWITCHES else None
        result = func(*args, **kwargs)
        source = self._sources.follow(name, args, kwargs, result)
        self._count += parts is not None
        if parts is None or source < (self._log.least or Source.TIME) or not isinstance(result, Tensor):
            return result
        level, side_of = parts
        key = self._count, name, result.shape
        natural = side_of(level.detach()) if name in REMAINDERS else result.detach().clone()
        side = self._log.forced.get(key, natural)
        table = args[name == "bucketize"] if name in SEARCHES else None
        self._log.has_learned_time |= source is Source.LEARNED_TIME
        self._log.latest.append(Switch(key, source, level.expand(result.shape), side, side_of, table))
        if side is natural:
            return result
        forced = result + (natural - side) * _divisor(args) if name in REMAINDERS else side.clone()
        self._sources.follow(name, args, kwargs, forced)
        return result.copy_(forced) if result is args[0] else forced


def _divisor(args: Any) -> Any:
    return args[1] if len(args) > 1 else 1


def _level(func: Any, name: str, args: Any, kwargs: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
    """With the function that makes a side of it; None for a call on integers, or in an unusual form."""
    tensors = [x for x in leaves_of(args[:2]) if isinstance(x, Tensor)]
    is_real = any(x.is_floating_point() for x in tensors) and not any(x.is_complex() for x in tensors)
    takes_two = name in COMPARISONS | QUOTIENTS | SEARCHES | (REMAINDERS - {"frac"})
    if not is_real or "out" in kwargs or len(args) < 1 + takes_two:
        return None
    if name in COMPARISONS:
        return args[0] - args[1], lambda level: getattr(torch, name)(level, 0)
    if name in QUOTIENTS or name in REMAINDERS:
        with outside_checkpoints():
            return args[0] / _divisor(args), torch.trunc if name in ("fmod", "frac") else torch.floor
    place = int(name in ("searchsorted", FIND_PIECE))
    if not isinstance(args[place], Tensor):
        return None
    return args[place].clone(), lambda level: func(*args[:place], level.clone(), *args[place + 1 :], **kwargs)
