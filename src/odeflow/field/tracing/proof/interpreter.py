"""Makes a call without letting Python make it, so that nothing that it reads or does goes unseen."""

import inspect
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from odeflow.field.signals.reading import evaluate
from odeflow.field.tracing.changes import MISSING
from odeflow.field.tracing.proof.guards import Guards
from odeflow.field.tracing.proof.instructions import Frame
from odeflow.field.tracing.proof.library import call_builtin, call_operation
from odeflow.field.tracing.proof.operations import Operations
from odeflow.field.tracing.proof.values import demand, is_fixed
from odeflow.torch_private.callables import is_operation

_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Interpreter:
    """Serves one call of a field. It changes nothing outside that call, and raises where it would have to."""

    def __init__(self) -> None:
        self.guards = Guards()
        self.run = Operations(self.guards, self.call)

    def call_field(self, field: Any, args: tuple[Any, ...], t: Any, y: Any) -> Any:
        self.guards.read("field", field)
        self.guards.require(f"len(args) == {len(args)}")
        for at, argument in enumerate(args):
            self.guards.read(f"args[{at}]", argument)
        result = self.call(field, t, y, *args)
        self.run.contents(result)
        # What a call counts, it must not read.
        demand(self.guards.keys.isdisjoint(name for _, name, _ in self.run.attributes.counts))
        return result

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        part = partial(self.guards.part, function)
        if is_operation(function) or function is evaluate:
            return call_operation(self.run, function, *args, **kwargs)
        if is_fixed(function):
            return call_builtin(self.run, function, *args, **kwargs)
        if type(function) is FunctionType:
            return self._interpret(function, args, kwargs)
        if type(function) is MethodType:
            return self.call(part("__func__"), part("__self__"), *args, **kwargs)
        if type(function) is partial:
            keywords = self.guards.opened(part("keywords")) | kwargs
            return self.call(part("func"), *self.run.iterate(part("args")), *args, **keywords)
        method = self.run.attributes.special(function, "__call__")
        demand(method is not MISSING)
        return self.call(method, *args, **kwargs)

    def _interpret(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code = function.__code__
        demand(not code.co_flags & _ASYNCHRONOUS)
        variables = self._arguments(function, args, kwargs)
        if code.co_freevars:
            cells = self.run.iterate(self.guards.part(function, "__closure__"))
            variables.update(zip(code.co_freevars, cells, strict=True))
        frame = Frame(self.run, function, variables)
        return frame.yields() if code.co_flags & inspect.CO_GENERATOR else frame.result()

    def _arguments(self, function: FunctionType, args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
        """By the names of the function's parameters."""
        code = function.__code__
        count = code.co_argcount + code.co_kwonlyargcount
        variables = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False))
        for name in kwargs.keys() & code.co_varnames[code.co_posonlyargcount : count]:
            demand(name not in variables)
            variables[name] = kwargs.pop(name)
        for at, name in enumerate(code.co_varnames[:count]):
            if name not in variables:
                variables[name] = self._default(function, at)
        collectors = iter(code.co_varnames[count:])
        for flag, rest in [(inspect.CO_VARARGS, args[code.co_argcount :]), (inspect.CO_VARKEYWORDS, kwargs)]:
            if code.co_flags & flag:
                variables[next(collectors)] = rest
            else:
                demand(not rest)
        return variables

    def _default(self, function: FunctionType, at: int) -> Any:
        code = function.__code__
        if at < code.co_argcount:
            return self.run.item(self.guards.part(function, "__defaults__"), at - code.co_argcount)
        return self.run.item(self.guards.part(function, "__kwdefaults__"), code.co_varnames[at])
