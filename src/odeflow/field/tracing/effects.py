"""What one call of a field changes in Python: attributes, entries of containers, and variables.

Only a function that has an instruction to write is looked at. Whatever it can reach by the names in its code
is noted as it starts, and compared after the call.
"""

import random
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from odeflow.field.tracing.changes import Change, Draw, Effect, Place, differences, snapshot, state_of
from odeflow.field.tracing.frames import Script
from odeflow.field.tracing.refusal import Line, Refusal

_ATOMS = {int, float, bool, str, type(None), Tensor, nn.Parameter}
_CONTAINERS = (dict, list, set, deque, bytearray, np.ndarray)
_HOLDERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_ALL_CHILDREN = {"modules", "named_modules", "children", "named_children", "_modules"}
_ALL_CHILDREN |= {"apply", "getattr", "get_submodule"}
_LONGEST_FOLLOWED = 256
"""Members of a container. Those of a longer one are data, and are not looked into."""


class Effects:
    """Collects the changes of one call.

    Attributes:
        scripts: The user's functions that have run.
    """

    def __init__(self, field: Any) -> None:
        self.scripts: list[Script] = []
        self._field = field
        self._made: dict[int, Any] = {}
        self._waiting: list[tuple[FrameType, Script]] = []
        self._names: frozenset[str] = frozenset()
        self._stores: dict[str, Line] = {}
        self._mutation: Line | None = None
        self._visited: set[int] = set()
        self._places: dict[tuple[int, Any], tuple[Place, Any, Line]] = {}
        self._copies: dict[int, tuple[Any, Any, Line]] = {}
        self._closures: set[CodeType] = set()
        self._generators: dict[int, Draw] = {}

    def visit(self, frame: FrameType, script: Script) -> None:
        """Looks around as a function starts. Once one may write, it can be handed anything by the others."""
        is_new = script not in self.scripts
        self.scripts.append(script)
        self._waiting.append((frame, script))
        if not (script.stores or script.mutation or self._stores or self._mutation):
            return
        if is_new:
            self._stores = self._stores | script.stores
            self._mutation = script.mutation or self._mutation
            self._names = self._names.union(*(script.names for _, script in self._waiting))
            self._visited = set()
        for waiting in self._waiting:
            self._look_around(*waiting)
        self._waiting = []
        if not script.stores.keys().isdisjoint(script.code.co_freevars):
            self._find_cells(script)

    def _look_around(self, frame: FrameType, script: Script) -> None:
        variables = [value for name, value in frame.f_locals.items() if name != ".0"]  # Not a loop's own.
        if script.code.co_name in ("__init__", "__post_init__") and variables:
            self._made[id(variables[0])] = variables[0]
        self._attributes(frame.f_globals, script.names)
        for variable in variables:
            self._walk(variable)

    def _find_cells(self, script: Script) -> None:
        """A frame does not show the cells of its enclosing variables, so its function must be found."""
        self._walk(self._field)
        is_local = any(script.code in other.code.co_consts for other in self.scripts)
        if script.code not in self._closures and not is_local:
            line = next(line for name, line in script.stores.items() if name in script.code.co_freevars)
            raise Refusal("assigns to a nonlocal variable", "Keep it in an attribute", line)

    def _walk(self, thing: Any) -> None:
        if type(thing) in _ATOMS or id(thing) in self._visited or id(thing) in self._made:
            return
        self._visited.add(id(thing))
        if isinstance(thing, nn.Module):
            self._module(thing)
        elif isinstance(thing, (*_CONTAINERS, tuple)):
            self._container(thing)
        elif isinstance(thing, FunctionType):
            self._function(thing)
        elif isinstance(thing, MethodType):
            self._walk_all([thing.__func__, thing.__self__])
        elif isinstance(thing, BuiltinFunctionType):
            self._walk(None if isinstance(thing.__self__, ModuleType) else thing.__self__)
        elif isinstance(thing, random.Random | np.random.RandomState | np.random.Generator):
            self._generators.setdefault(id(thing), Draw(thing, state_of(thing), self._mutation))
        elif isinstance(thing, partial):
            self._walk_all([thing.func, thing.args, thing.keywords])
        elif isinstance(thing, ModuleType):
            if thing is np and "random" in self._names:
                self._walk(np.random.rand)
            elif thing.__name__.partition(".")[0] not in ("torch", "math") and thing is not np:
                self._attributes(vars(thing), self._names)
        else:
            self._object(thing)

    def _module(self, module: nn.Module) -> None:
        for entries in (vars(module), module._buffers, module._parameters):
            self._attributes(entries, self._names if entries else frozenset())
        takes_all = isinstance(module, _HOLDERS) or not self._names.isdisjoint(_ALL_CHILDREN)
        self._walk_all([child for name, child in module._modules.items() if takes_all or name in self._names])
        self._class(type(module))

    def _walk_all(self, things: Any) -> None:
        for thing in things:
            self._walk(thing)

    def _attributes(self, entries: dict[str, Any], names: frozenset[str]) -> None:
        for name in self._stores.keys() & names:
            self._note(Place(entries, name), self._stores[name])
        if self._mutation and not names.isdisjoint(("setattr", "__dict__", "vars", "globals")):
            self._copy(entries)
        for name in names:
            if name in entries:
                self._walk(entries[name])

    def _note(self, place: Place, line: Line) -> None:
        if place.identity not in self._places:
            self._places[place.identity] = place, place.get(), line

    def _copy(self, container: Any) -> None:
        if self._mutation and id(container) not in self._copies:
            self._copies[id(container)] = container, snapshot(container), self._mutation

    def _container(self, thing: Any) -> None:
        if not isinstance(thing, tuple):
            self._copy(thing)
        if isinstance(thing, dict | list | tuple | deque) and len(thing) <= _LONGEST_FOLLOWED:
            self._walk_all(thing.values() if isinstance(thing, dict) else thing)

    def _function(self, function: FunctionType) -> None:
        self._closures.add(function.__code__)
        self._attributes(vars(function), self._names)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            place = Place(cell, "cell_contents")
            if name in self._stores:
                self._note(place, self._stores[name])
            self._walk(place.get())

    def _object(self, thing: Any) -> None:
        if isinstance(thing, type):
            self._class(thing)
            return
        if isinstance(thing, Iterator) and "next" in self._names:
            remedy = "Look the value up by t, or read solution.stats.nfe"
            raise Refusal("takes values from an iterator", remedy, self._mutation)
        if isinstance(getattr(thing, "__dict__", None), dict):
            self._attributes(thing.__dict__, self._names)
        self._class(type(thing))
        for name in self._names if hasattr(type(thing), "__slots__") else ():
            if isinstance(getattr(type(thing), name, None), MemberDescriptorType):
                if name in self._stores:
                    self._note(Place(thing, name), self._stores[name])
                self._walk(getattr(thing, name, None))

    def _class(self, kind: type) -> None:
        for base in kind.__mro__[:-1]:
            if base.__module__.partition(".")[0] in ("torch", "builtins", "types", "numpy"):
                return
            for name in vars(base).keys() & self._names:
                is_method = hasattr(type(vars(base)[name]), "__get__")
                if not (is_method or name.startswith("__")):
                    if name in self._stores:
                        self._note(Place(base, name), self._stores[name])
                    self._walk(vars(base)[name])

    def changes(self) -> list[Effect]:
        """All that differs by now, but for containers that have not outlived the call."""
        self._waiting = []
        found: dict[tuple[int, Any], Effect] = {}
        for entry in self._copies.values():
            for change in differences(*entry) if _references(entry) > _UNSHARED else ():
                found[change.place.identity if isinstance(change, Change) else (id(entry[0]), None)] = change
        for identity, (place, old, line) in self._places.items():
            if place.get() is not old:
                found[identity] = Change(place, old, place.get(), line)
        return [*found.values(), *(draw for draw in self._generators.values() if draw.has_happened)]


def _references(entry: tuple[Any, ...]) -> int:
    return sys.getrefcount(entry[0])


_UNSHARED = _references(([],))
