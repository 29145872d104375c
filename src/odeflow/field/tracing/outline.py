"""Recognises a field that was refused, without calling it. A mistake here costs speed, and nothing else."""

from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from odeflow.field.tracing.recent import Recent
from odeflow.problem.problem import Problem
from odeflow.problem.tree import leaves_of

_OUTLINED = 200
"""How many objects an outline looks into."""

_OWN = frozenset(vars(nn.Module())) - {"training", "_modules"}


def unwrapped(field: Any) -> Any:
    """The user's own callable, inside those of ours that name it in `__wrapped__`."""
    while type(field).__module__.startswith("odeflow.") and "__wrapped__" in getattr(field, "__dict__", ()):
        field = field.__wrapped__
    return field


def name_of(field: Any) -> str:
    """The field for a reader: its name, and where its code is."""
    field = unwrapped(field)
    code = getattr(getattr(field, "forward", field), "__code__", None)
    name = getattr(field, "__qualname__", type(field).__qualname__)
    return f"{name} ({code.co_filename}:{code.co_firstlineno})" if code else name


class RefusedFields:
    """Spares a field that cannot be compiled the cost of being traced in every solve."""

    def __init__(self) -> None:
        self._kinds: Recent[Recent[str]] = Recent(256)

    def reason(self, problem: Problem) -> str | None:
        outlines = None if self._kinds.is_empty else self._kinds.get(_kind(problem))
        return outlines.get(hash(outline(problem.terms[:2], set()))) if outlines else None

    def add(self, problem: Problem, reason: str) -> None:
        self._kinds.obtain(_kind(problem), lambda: Recent(16)).put(
            hash(outline(problem.terms[:2], set())), reason
        )


def _kind(problem: Problem) -> Any:
    field = unwrapped(problem.terms.field)
    code = field.__code__ if isinstance(field, FunctionType) else type(field)
    forms = [(leaf.shape, leaf.dtype, leaf.is_cpu) for leaf in leaves_of(problem.y0)]
    return id(code), torch.is_grad_enabled(), problem.schedule.per_sample, *forms


def outline(thing: Any, seen: set[int]) -> Any:
    """The code, types, shapes and switches that make up a field; not its numbers, which may count calls."""
    if thing is None or isinstance(thing, bool | str | type):
        return thing
    if isinstance(thing, Tensor):
        return thing.shape, thing.dtype
    kind: Any = type(thing)
    is_container = isinstance(thing, tuple | list | dict)
    if not (is_container or callable(thing)) or id(thing) in seen or len(seen) > _OUTLINED:
        return kind
    seen.add(id(thing))
    if is_container:
        # A list that the field appends to must not look new each time.
        members = islice(thing.values() if isinstance(thing, dict) else thing, 32)
        return kind, *dict.fromkeys(
            [outline(member, seen) for member in members if type(member) not in (int, float)]
        )
    if isinstance(thing, FunctionType):
        kind = thing.__code__
        names = {} if str(thing.__module__).startswith("torch.") else thing.__globals__
        parts = [*map(_contents, thing.__closure__ or ()), thing.__defaults__, *map(names.get, kind.co_names)]
    elif isinstance(thing, MethodType):
        parts = [thing.__func__, thing.__self__]
    elif isinstance(thing, partial):
        parts = [thing.func, thing.args, thing.keywords]
    else:
        parts = [value for name, value in getattr(thing, "__dict__", {}).items() if name not in _OWN]
        kind = kind, getattr(getattr(kind, "forward", None), "__code__", None)
    return kind, *[outline(part, seen) for part in parts]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
