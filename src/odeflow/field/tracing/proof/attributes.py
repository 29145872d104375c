"""Python's rules for attributes, followed step by step so that every step leaves its condition."""

from abc import ABCMeta
from collections import OrderedDict, namedtuple
from collections.abc import Callable
from types import (
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

from odeflow.field.tracing.changes import MISSING
from odeflow.field.tracing.proof.guards import Guards
from odeflow.field.tracing.proof.values import demand, is_atom, is_class, is_tensor
from odeflow.torch_private.callables import MODULE_TABLES, is_module_method

_PLAIN_CLASSES = (object, tuple, list, dict, OrderedDict, str, int, float, SimpleNamespace, FunctionType)
_PLAIN_LOOKUPS = [kind.__getattribute__ for kind in _PLAIN_CLASSES]
_SLOTS = (MemberDescriptorType, type(vars(namedtuple("_Pair", "first"))["first"]))
_METHODS = (FunctionType, MethodDescriptorType, WrapperDescriptorType)
_OF_TENSORS = {"shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cpu", "is_cuda"}
_OF_TENSORS |= {"is_sparse", "is_nested", "T", "mT", "data"}
"""The attributes that follow from a tensor's form, and those that are operations."""


class Super:
    """Stands for `super(kind, thing)`."""

    def __init__(self, kind: type, thing: Any) -> None:
        self.kind = kind
        self.thing = thing


class Attributes:
    """Those of one call.

    Args:
        call: Runs a property, or a class's `__getattr__`.

    Attributes:
        counts: What the call adds to integers: the dict that holds each, its name there, and the step.
    """

    def __init__(self, guards: Guards, call: Callable[..., Any]) -> None:
        self.counts: list[tuple[dict[str, Any], str, int]] = []
        self._guards = guards
        self._call = call

    def get(self, thing: Any, name: str) -> Any:
        found = self.find(thing, name)
        demand(found is not MISSING)
        return found

    def find(self, thing: Any, name: str) -> Any:
        """The attribute, or `MISSING`."""
        if type(thing) is ModuleType:
            return self._of_module(thing, name)
        if type(thing) is Super:
            kind = type(thing.thing)
            return self._bound(self._guards.inherited(kind, name, thing.kind), thing.thing)
        return self._of_class(thing, name) if is_class(thing) else self._of_instance(thing, name)

    def special(self, thing: Any, name: str) -> Any:
        """A method such as `__len__`, for which Python asks only the class; or `MISSING`."""
        entry = self._guards.inherited(type(thing), name)
        return MISSING if entry is MISSING else self._bound(entry, thing)

    def is_instance(self, thing: Any, kind: Any) -> bool:
        demand(is_class(kind))
        demand(self._guards.inherited(type(thing), "__class__") is vars(object)["__class__"])
        demand(type(self._guards.inherited(type(thing), "__getattribute__")) is WrapperDescriptorType)
        check = self._guards.inherited(type(kind), "__instancecheck__")
        if check is vars(type)["__instancecheck__"]:
            return kind in self._guards.bases(type(thing))
        demand(check is vars(ABCMeta)["__instancecheck__"])
        # Any class may come to be registered with an abstract one.
        answer = issubclass(type(thing), kind)
        names = self._guards.name(type(thing)), self._guards.name(kind)
        self._guards.require(f"issubclass({', '.join(names)}) is {answer}")
        return answer

    def count(self, thing: Any, name: str, step: Any) -> None:
        """Notes `thing.name += step`. The number itself is neither read nor changed."""
        self._demand_plain(thing)
        demand(self._guards.inherited(type(thing), name) is MISSING)
        own = self._guards.part(thing, "__dict__")
        demand(self._guards.is_outside(own) and type(own[name]) is type(step) is int)
        setter = self._guards.inherited(type(thing), "__setattr__")
        if setter is not object.__setattr__:
            demand(is_module_method(setter, "__setattr__") and self._member(thing, name) is MISSING)
        self._guards.require(f"type({self._guards.name(own)}[{name!r}]) is int")
        self.counts.append((own, name, step))

    def _demand_plain(self, thing: Any) -> None:
        lookup = self._guards.inherited(type(thing), "__getattribute__")
        demand(any(lookup is plain for plain in _PLAIN_LOOKUPS))

    def _of_module(self, module: ModuleType, name: str) -> Any:
        found = self._guards.entry(self._guards.part(module, "__dict__"), name)
        demand(found is not MISSING)
        return found

    def _of_class(self, kind: type, name: str) -> Any:
        demand(self._guards.inherited(type(kind), "__getattribute__") is type.__getattribute__)
        demand(self._guards.inherited(type(kind), name) is MISSING)
        entry = self._guards.inherited(kind, name)
        return entry if type(entry) in _METHODS else self._unbound(entry, kind)

    def _of_instance(self, thing: Any, name: str) -> Any:
        if is_atom(thing) and type(getattr(type(thing), name, None)) is GetSetDescriptorType:
            return getattr(thing, name)
        self._demand_plain(thing)
        entry = self._guards.inherited(type(thing), name)
        if type(entry) is property:
            return self._call(self._guards.part(entry, "fget"), thing)
        if type(entry) in _SLOTS:
            return self._guards.part(thing, name)
        if type(entry) is GetSetDescriptorType:
            demand(is_tensor(thing) and name in _OF_TENSORS)
            return getattr(thing, name)
        inherited = MISSING if entry is MISSING else self._bound(entry, thing)
        own = self._own(thing, name)
        if own is not MISSING:
            return own
        return self._last_resort(thing, name) if inherited is MISSING else inherited

    def _own(self, thing: Any, name: str) -> Any:
        if not type(thing).__dictoffset__:
            return MISSING
        return self._guards.entry(self._guards.part(thing, "__dict__"), name)

    def _last_resort(self, thing: Any, name: str) -> Any:
        lookup = self._guards.inherited(type(thing), "__getattr__")
        if lookup is MISSING:
            return MISSING
        if is_module_method(lookup, "__getattr__"):
            return self._member(thing, name)
        return self._call(self._bound(lookup, thing), name)

    def _member(self, module: Any, name: str) -> Any:
        """A module's parameter, buffer or child, or `MISSING`."""
        for table in MODULE_TABLES:
            entries = self._own(module, table)
            demand(type(entries) in (dict, OrderedDict))
            found = self._guards.entry(entries, name)
            if found is not MISSING:
                return found
        return MISSING

    def _bound(self, entry: Any, thing: Any) -> Any:
        """What a class's entry comes to for an instance."""
        return MethodType(entry, thing) if type(entry) in _METHODS else self._unbound(entry, type(thing))

    def _unbound(self, entry: Any, kind: type) -> Any:
        if type(entry) is staticmethod:
            return self._guards.part(entry, "__func__")
        if type(entry) is classmethod:
            function = self._guards.part(entry, "__func__")
            demand(type(function) is FunctionType)
            return MethodType(function, kind)
        demand(entry is not MISSING and self._guards.inherited(type(entry), "__get__") is MISSING)
        return entry
