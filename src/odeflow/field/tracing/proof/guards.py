"""What a call has read from outside, written as a function that reads it all again and compares.

An object is *outside* if the call did not make it. Each gets a variable, and conditions that are just enough
for the call to do the same with it again: a number is held to its value, a tensor to its form, a function to
its code, and anything else to its class. What is then read from it has conditions of its own. So a new
closure or instance passes, and the conditions keep no model alive.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from keyword import iskeyword
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from odeflow.field.tracing.changes import MISSING
from odeflow.field.tracing.proof.values import demand, is_atom, is_class, is_fixed, is_sealed, is_tensor

Check = Callable[[Any, Sequence[Any]], Any]
"""Of a field and its args. It gives None, or raises, if something has changed."""

_MOST_MEMBERS = 256


class Guards:
    """Collects the conditions, in the order in which the call has met them.

    Attributes:
        keys: Those whose values have been read, from whatever dict.
    """

    def __init__(self) -> None:
        self.keys: set[Any] = set()
        self._lines: dict[str, None] = {}
        self._expressions: set[str] = set()
        self._names: dict[int, str] = {}
        self._named: list[Any] = []  # While they live, no other object has one of their ids.
        self._constants: dict[str, Any] = {"same": _same}
        self._tensors: list[str] = []
        self._namespaces: dict[int, Mapping[str, Any]] = {}

    def is_outside(self, thing: Any) -> bool:
        return id(thing) in self._names

    def name(self, thing: Any) -> str:
        """Its variable. What has none yet becomes a constant, and so is kept alive."""
        if not self.is_outside(thing):
            self._remember(thing, self._constant(thing))
        return self._names[id(thing)]

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def read(self, expression: str, value: Any) -> Any:
        """Holds the expression to the value that it has now, which is returned."""
        if expression in self._expressions:
            return value
        self._expressions.add(expression)
        if is_fixed(value) or self.is_outside(value):
            self.require(f"{expression} is {self.name(value)}")
        elif is_atom(value):
            constant = self._constant(value)
            self.require(f"{expression} is {constant} or same({expression}, {constant})")
        else:
            self._hold(self._bind(expression, value), value)
        return value

    def part(self, thing: Any, name: str) -> Any:
        """An attribute that is read without running any Python code."""
        demand(not iskeyword(name))
        value = getattr(thing, name)
        return self.read(f"{self.name(thing)}.{name}", value) if self.is_outside(thing) else value

    def entry(self, mapping: Mapping[Any, Any], key: Any) -> Any:
        """That of a plain dict, or `MISSING`."""
        demand(type(key) is str or type(key) is int)
        if not self.is_outside(mapping):
            return mapping.get(key, MISSING)
        if key not in mapping:
            self.require(f"{key!r} not in {self.name(mapping)}")
            return MISSING
        self.keys.add(key)
        return self.read(f"{self.name(mapping)}[{key!r}]", mapping[key])

    def opened(self, container: Any) -> Any:
        """The plain dict, list or tuple, with all of its members read."""
        if not self.is_outside(container):
            return container
        demand(len(container) <= _MOST_MEMBERS)
        name = self.name(container)
        if isinstance(container, dict):
            for key in container:
                self.entry(container, key)
            self.require(f"[*{name}] == {[*container]!r}")
        else:
            self.require(f"len({name}) == {len(container)}")
            for at, member in enumerate(container):
                self.read(f"{name}[{at}]", member)
        return container

    def bases(self, kind: type) -> tuple[type, ...]:
        """The class's order of resolution."""
        for at, base in enumerate(() if is_sealed(kind) else kind.__mro__[1:], 1):
            self.read(f"{self.name(kind)}.__mro__[{at}]", base)
        return kind.__mro__

    def inherited(self, kind: type, name: str, after: type | None = None) -> Any:
        """What the class, or one of its bases, has under that name; or `MISSING`."""
        bases = self.bases(kind)
        for base in bases[bases.index(after) + 1 :] if after else bases:
            found = self.entry(self._namespace(base), name)
            if found is not MISSING:
                return found
        return MISSING

    def compiled(self, *results: Sequence[Any]) -> Check:
        """The check, which gives for each of the `results` the objects that are now in their places."""
        # Tensors that have become one would be one input of the graph.
        self.require(f"len({{*map(id, [{', '.join(self._tensors)}])}}) == {len(self._tensors)}")
        lists = [f"[{', '.join(map(self.name, result))}]" for result in results]
        lines = ["def check(field, args):", *self._lines, f"return {', '.join(lists)},"]
        namespace = dict(self._constants)
        exec(compile("\n    ".join(lines), "<odeflow guards>", "exec"), namespace)
        return namespace.pop("check")

    def _namespace(self, kind: type) -> Mapping[str, Any]:
        if id(kind) not in self._namespaces:
            self._namespaces[id(kind)] = vars(kind)
            if not is_sealed(kind):
                self._bind(f"{self.name(kind)}.__dict__", self._namespaces[id(kind)])
        return self._namespaces[id(kind)]

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _remember(self, thing: Any, name: str) -> None:
        self._names[id(thing)] = name
        self._named.append(thing)

    def _bind(self, expression: str, value: Any) -> str:
        name = f"v{len(self._named)}"
        self._lines[f"{name} = {expression}"] = None
        self._remember(value, name)
        return name

    def _hold(self, name: str, value: Any) -> None:
        if is_class(value):
            self.require(f"{name} is {self._constant(weakref.ref(value))}() is not None")
            return
        self.read(f"type({name})", type(value))
        if type(value) is FunctionType:
            self.require(f"{name}.__code__ is {self._constant(value.__code__)}")
        elif is_tensor(value):
            self._hold_tensor(name, value)

    def _hold_tensor(self, name: str, tensor: Tensor) -> None:
        demand(tensor.layout is torch.strided)
        self._tensors.append(name)
        self.part(tensor, "layout")
        self.part(tensor, "is_cpu" if tensor.is_cpu else "device")
        self.part(tensor, "dtype")
        self.part(tensor, "requires_grad")
        self.require(f"{name}.shape == {tuple(tensor.shape)}")
        self.require(f"{name}.stride() == {tensor.stride()}")


def _same(new: Any, old: Any) -> bool:
    """Unlike `==`, this tells 0.0 from -0.0, and 1 from 1.0."""
    return type(new) is type(old) and repr(new) == repr(old)
