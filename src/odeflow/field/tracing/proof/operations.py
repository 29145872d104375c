"""What Python's operators and statements do to objects, as far as that is free of effects outside the call.

They work on the real objects. C code is given only those of which it can see no more than the guards hold.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any

from torch import nn

from odeflow.field.tracing.changes import MISSING
from odeflow.field.tracing.proof.attributes import Attributes
from odeflow.field.tracing.proof.guards import Guards
from odeflow.field.tracing.proof.values import demand, is_atom, is_class, is_fixed, is_sealed, is_tensor
from odeflow.torch_private.callables import CHILDREN, REGISTRATION_HOOKS, SLICING, is_operation, is_stock

_DICTS = (dict, OrderedDict)
_SEQUENCES = (list, tuple)
_OF_TUPLES = ("__iter__", "__len__", "__getitem__")
_REFLECTED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_MOST_STEPS = 50_000


class Operations:
    """Those of one call.

    Args:
        call: Takes a callable and its arguments.
    """

    def __init__(self, guards: Guards, call: Callable[..., Any]) -> None:
        self.guards = guards
        self.call = call
        self.attributes = Attributes(guards, call)
        self._steps = 0

    def step(self) -> None:
        """Gives up on a call that is too long for its proof to pay."""
        self._steps += 1
        demand(self._steps <= _MOST_STEPS)

    def contents(self, thing: Any) -> list[Any]:
        """The tensors in a nest of plain containers, which may hold nothing else but atoms."""
        if is_tensor(thing):
            return [thing]
        if is_atom(thing) or thing is float or thing is int or thing is bool:
            return []
        return [tensor for member in self._members(thing) for tensor in self.contents(member)]

    def truth(self, thing: Any) -> bool:
        if is_atom(thing):
            return bool(thing)
        if type(thing) in (*_DICTS, *_SEQUENCES):
            if self.guards.is_outside(thing):
                self.guards.require(f"{'' if thing else 'not '}{self.guards.name(thing)}")
            return bool(thing)
        if self.attributes.special(thing, "__bool__") is not MISSING:
            return self.truth(self._special(thing, "__bool__"))
        return self.attributes.special(thing, "__len__") is MISSING or self.length(thing) > 0

    def length(self, thing: Any) -> int:
        if self._is_native(thing):
            return len(thing)
        if self._is_container(thing):
            self.guards.require(f"len({self.guards.name(thing)}) == {len(thing)}")
            return len(thing)
        length = self._special(thing, "__len__")
        demand(type(length) is int)
        return length

    def iterate(self, thing: Any) -> Iterator[Any]:
        if self._is_native(thing) or self._is_container(thing):
            return iter(self._whole(thing))
        iterator = self._special(thing, "__iter__")
        demand(self._is_native(iterator))
        return iterator

    def backward(self, thing: Any) -> Iterator[Any]:
        """`reversed(thing)`."""
        if self._is_native(thing) or type(thing) in (*_DICTS, *_SEQUENCES):
            return reversed(self._whole(thing))
        demand(self.attributes.special(thing, "__reversed__") is MISSING)
        return (self.item(thing, at) for at in reversed(range(self.length(thing))))

    def item(self, thing: Any, key: Any) -> Any:
        if type(thing) in _DICTS:
            found = self.guards.entry(thing, key)
            demand(found is not MISSING)
            return found
        if is_atom(thing) or self._is_container(thing):
            demand(not self.contents(key))
            return self._whole(thing)[key]
        if type(thing) is nn.ModuleList and type(key) is slice:
            return self._some_modules(thing, key)
        return self._special(thing, "__getitem__", key)

    def set_item(self, thing: Any, key: Any, value: Any) -> None:
        if is_tensor(thing):
            self._special(thing, "__setitem__", key, value)
            return
        demand(type(thing) in (list, dict) and not self.guards.is_outside(thing))
        demand(type(key) in (int, str))
        thing[key] = value

    def contains(self, thing: Any, member: Any) -> bool:
        if type(thing) in _DICTS:
            return self.guards.entry(thing, member) is not MISSING
        if is_atom(thing) or type(thing) in (*_SEQUENCES, frozenset):
            demand(not self.contents([thing, member]))
            return member in thing
        return self.truth(self._special(thing, "__contains__", member))

    def is_same(self, left: Any, right: Any) -> bool:
        """The guards hold the identity of only some objects."""
        demand(any(is_fixed(side) or is_class(side) for side in (left, right)))
        return left is right

    def operate(self, name: str, *operands: Any, in_place: bool = False) -> Any:
        """Applies the operator whose method is `__name__`."""
        if name == "or" and all(is_class(x) or type(x) is UnionType for x in operands):
            demand(all(type(x) is UnionType or is_sealed(type(x)) for x in operands))
            return operands[0] | operands[1]
        for tensor in self.contents(operands):
            self._demand_stock(tensor, name)
        demand(
            not (in_place and type(operands[0]) in (list, *_DICTS) and self.guards.is_outside(operands[0]))
        )
        return getattr(operator, f"__{'i' * in_place}{name}__")(*operands)

    def _demand_stock(self, tensor: Any, name: str) -> None:
        for form in (name, f"i{name}", _REFLECTED.get(name, f"r{name}")):
            method = self.guards.inherited(type(tensor), f"__{form}__")
            demand(method is MISSING or is_operation(method))

    def _special(self, thing: Any, name: str, *args: Any) -> Any:
        method = self.attributes.special(thing, name)
        demand(method is not MISSING)
        return self.call(method, *args)

    def _is_native(self, thing: Any) -> bool:
        """Whether it is of one of Python's own types, and holds only what the call has seen already."""
        return is_atom(thing) or (is_sealed(type(thing)) and not self.guards.is_outside(thing))

    def _is_container(self, thing: Any) -> bool:
        kind = type(thing)
        if kind in (*_DICTS, *_SEQUENCES):
            return True
        methods = ((self.guards.inherited(kind, name), vars(tuple)[name]) for name in _OF_TUPLES)
        return issubclass(kind, tuple) and all(own is plain for own, plain in methods)

    def _whole(self, thing: Any) -> Any:
        return thing if is_atom(thing) else self.guards.opened(thing)

    def _members(self, thing: Any) -> list[Any]:
        if type(thing) in _DICTS:
            return [*self.guards.opened(thing), *thing.values()]
        if type(thing) in _SEQUENCES:
            return [*self.guards.opened(thing)]
        demand(type(thing) in (slice, frozenset) and not self.guards.is_outside(thing))
        return [thing.start, thing.stop, thing.step] if type(thing) is slice else [*thing]

    def _some_modules(self, modules: nn.ModuleList, part: slice) -> Any:
        """A slice, which is a new `ModuleList`. What stands for it can only be counted and gone through."""
        demand(all(is_stock(self.guards.inherited(nn.ModuleList, name)) for name in SLICING))
        demand(not self.contents(part) and not REGISTRATION_HOOKS)
        self.guards.require(f"not {self.guards.name(REGISTRATION_HOOKS)}")
        children = self.attributes.get(modules, CHILDREN)
        demand(type(children) in _DICTS)
        return dict(enumerate([*self.guards.opened(children).values()][part])).values()
