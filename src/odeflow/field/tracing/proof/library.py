"""The functions written in C that a proved call may use, each with what it takes to use it safely."""

import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import islice
from types import BuiltinFunctionType, FunctionType, UnionType
from typing import Any

import torch

from odeflow.field.tracing.changes import MISSING
from odeflow.field.tracing.proof.attributes import Super
from odeflow.field.tracing.proof.operations import Operations
from odeflow.field.tracing.proof.values import demand, is_fixed, is_tensor
from odeflow.torch_private.callables import SETTINGS

_OF_FORM = {"size", "dim", "ndimension", "numel", "nelement", "__len__", "is_floating_point", "is_complex"}
_OF_FORM |= {"stride", "is_contiguous", "__setitem__"}
"""The operations that give no tensor, and yet nothing that depends on more than the forms of tensors."""

_PURE = [float, int, str, round, min, max, pow, divmod, range, slice, operator.index, *SETTINGS]
_PURE += [torch.Size, torch.Size.numel, torch.device, str.startswith, str.endswith, str.lower]
_PURE += [function for function in vars(math).values() if type(function) is BuiltinFunctionType]


def call_operation(run: Operations, function: Any, *args: Any, **kwargs: Any) -> Any:
    """One of PyTorch's. The probe sees it, and finds out whether it reads any tensor's values."""
    run.contents([args, kwargs])
    if type(function) is FunctionType:  # Its defaults are among the arguments that the probe notes.
        run.guards.require(f"{run.guards.name(function)}.__code__ is {run.guards.name(function.__code__)}")
        run.contents([run.guards.part(function, name) for name in ("__defaults__", "__kwdefaults__")])
    result = function(*args, **kwargs)
    parts = result if isinstance(result, tuple | list) else [result]
    demand(function.__name__ in _OF_FORM or all(map(is_tensor, parts)))
    return result


def call_builtin(run: Operations, function: Any, *args: Any, **kwargs: Any) -> Any:
    demand(is_fixed(function) and function in _BUILTINS)
    return _BUILTINS[function](run, *args, **kwargs)


def _pure(function: Any, run: Operations, *args: Any, **kwargs: Any) -> Any:
    demand(not run.contents([args, kwargs]))
    return function(*args, **kwargs)


def _iterating(function: Any, run: Operations, things: Any = (), *args: Any, **kwargs: Any) -> Any:
    demand(not run.contents([args, kwargs]))
    return function(run.iterate(things), *args, **kwargs)


def _viewing(method: Any, run: Operations, mapping: Any) -> Any:
    demand(type(mapping) in (dict, OrderedDict))
    return method(run.guards.opened(mapping))


def _get(run: Operations, mapping: Any, key: Any, default: Any = None) -> Any:
    demand(type(mapping) in (dict, OrderedDict))
    found = run.guards.entry(mapping, key)
    return default if found is MISSING else found


def _extend(run: Operations, target: Any, things: Any) -> None:
    demand(type(target) is list and not run.guards.is_outside(target))
    target.extend(run.iterate(things))


def _getattr(run: Operations, thing: Any, name: Any, default: Any = MISSING) -> Any:
    demand(type(name) is str)
    found = run.attributes.find(thing, name)
    demand(found is not MISSING or default is not MISSING)
    return default if found is MISSING else found


def _hasattr(run: Operations, thing: Any, name: Any) -> bool:
    demand(type(name) is str)
    return run.attributes.find(thing, name) is not MISSING


def _isinstance(run: Operations, thing: Any, kinds: Any) -> bool:
    if type(kinds) is UnionType:
        return _isinstance(run, thing, run.guards.part(kinds, "__args__"))
    if type(kinds) is tuple:
        return any(_isinstance(run, thing, kind) for kind in run.iterate(kinds))
    return run.attributes.is_instance(thing, kinds)


def _next(run: Operations, iterator: Any, *default: Any) -> Any:
    demand(run.iterate(iterator) is iterator)
    return next(iterator, *default)


def _zip(run: Operations, *things: Any, strict: Any = False) -> Iterator[Any]:
    return zip(*map(run.iterate, things), strict=run.truth(strict))


def _map(run: Operations, function: Any, *things: Any) -> Iterator[Any]:
    return (run.call(function, *args) for args in _zip(run, *things))


def _sum(run: Operations, things: Any, start: Any = 0) -> Any:
    """Of tensors only: Python's own sum of floats rounds less than a loop does."""
    total = reduce(partial(run.operate, "add"), run.iterate(things), start)
    demand(is_tensor(total) or type(total) is int)
    return total


_BUILTINS: dict[Any, Callable[..., Any]] = {
    **{function: partial(_pure, function) for function in _PURE},
    **{function: partial(_iterating, function) for function in (list, tuple, enumerate, islice)},
    **{
        getattr(kind, name): partial(_viewing, getattr(kind, name))
        for kind in (dict, OrderedDict)
        for name in ("keys", "values", "items")
    },
    dict.get: _get,
    list.append: lambda run, target, thing: _extend(run, target, [thing]),
    list.extend: _extend,
    abs: lambda run, thing: run.operate("abs", thing),
    all: lambda run, things: all(map(run.truth, run.iterate(things))),
    any: lambda run, things: any(map(run.truth, run.iterate(things))),
    bool: Operations.truth,
    getattr: _getattr,
    hasattr: _hasattr,
    isinstance: _isinstance,
    iter: Operations.iterate,
    len: Operations.length,
    map: _map,
    next: _next,
    reversed: Operations.backward,
    sum: _sum,
    super: lambda run, kind, thing: Super(kind, thing),
    type: lambda run, thing: type(thing),
    zip: _zip,
}
