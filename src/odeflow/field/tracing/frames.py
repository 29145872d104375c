"""Sees each of the user's Python functions start during one call of a field."""

import dis
import logging
import math
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FrameType, MappingProxyType, ModuleType
from typing import Any, NoReturn, Protocol

import numpy as np

from odeflow.field.tracing.numbers import SUBSTITUTES, Number
from odeflow.field.tracing.refusal import Line, Refusal, is_library, is_standard
from odeflow.torch_private.dispatch import CUSTOM_FUNCTION

_READERS = {*dir(tuple), *dir(frozenset), *dir(MappingProxyType)}
_MUTATORS = {*dir(list), *dir(dict), *dir(set), *dir(deque), "setattr", "delattr", "next", "fill"} - _READERS
_MUTATORS |= {"random", "normal", "standard_normal", "uniform", "gauss", "randint", "choice", "integers"}
_WRITES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF"}
_ITEM_WRITES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_LOGGING = logging.Handler.handle.__code__
_MOST_SCRIPTS = 8192

PAUSES_HOOK = sys.version_info < (3, 12)
"""Whether a trace function slows all code down, and is cheap to take off while the probe's own runs."""

_SUBSTITUTING = threading.RLock()
_ABSENT = object()


@dataclass(eq=False)
class Script:
    """What a function's code can do, from its instructions.

    Attributes:
        stores: The attributes, globals and enclosing variables that it assigns, each with its line.
        mutation: The first line that may change a container, if any may.
        counts: The attributes that it names only to add a constant to them.
        converts: Whether it has been seen to turn t or y into a Python number.
        is_standard: Whether it is Python's own. It then counts as the user's only where their code calls it.
    """

    code: CodeType
    names: frozenset[str]
    stores: dict[str, Line] = field(default_factory=dict)
    mutation: Line | None = None
    counts: frozenset[str] = frozenset()
    converts: bool = False
    is_standard: bool = False


_scripts: dict[int, tuple[CodeType, Script | None]] = {}


def _read(frame: FrameType) -> Script:
    code = frame.f_code
    script = Script(code, frozenset(code.co_names), is_standard=is_standard(frame))
    steps = list(dis.get_instructions(code))
    script.counts = _counted(steps)
    for step in steps:
        line = Line(code.co_filename, (step.positions and step.positions.lineno) or code.co_firstlineno)
        is_augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        names_a_mutator = step.opcode in dis.hasname and step.argval in _MUTATORS
        if step.opname in _WRITES and (step.opname != "STORE_DEREF" or step.argval in code.co_freevars):
            script.stores.setdefault(step.argval, line)
        elif step.opname in _ITEM_WRITES or names_a_mutator or (is_augmented and not script.mutation):
            script.mutation = line
    return script


def _counted(steps: list[dis.Instruction]) -> frozenset[str]:
    uses = Counter(step.argval for step in steps if step.opcode in dis.hasname)
    for load, constant, add, swap, store in zip(*(steps[at:] for at in range(5)), strict=False):
        is_addition = constant.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and add.argrepr == "+="
        if is_addition and (load.opname, swap.opname, store.opname) == ("LOAD_ATTR", "SWAP", "STORE_ATTR"):
            uses[store.argval] -= 2
    return frozenset(name for name, count in uses.items() if not count)


def script_of(frame: FrameType) -> Script | None:
    """None for PyTorch's code and our own, which has no effects that matter."""
    code = frame.f_code
    if id(code) not in _scripts:
        if len(_scripts) == _MOST_SCRIPTS:
            _scripts.clear()
        _scripts[id(code)] = code, None if is_library(frame) else _read(frame)
    return _scripts[id(code)][1]


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


class _Module:
    """Stands for `math` or NumPy, with some of their functions replaced."""

    def __init__(self, module: ModuleType, replaced: Callable[[Any], Any]) -> None:
        self.__dict__.update(_module=module, _replaced=replaced)

    def __getattr__(self, name: str) -> Any:
        return self._replaced(getattr(self._module, name))


class _Probe(Protocol):
    is_inside: bool

    def refuse(self, cause: str, remedy: str) -> NoReturn: ...

    def give_up(self, error: Exception) -> NoReturn: ...


class Frames:
    """A context that hands `visit` each frame of the user's code as it starts.

    Args:
        probe: Nothing counts as the user's while that is inside a torch function.
    """

    def __init__(self, visit: Callable[[FrameType, Script], None], probe: _Probe) -> None:
        self._visit = visit
        self._probe = probe
        self._import: FrameType | None = None
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []

    def __enter__(self) -> None:
        # A debugger or a coverage tool keeps its own hook, if the other one is free.
        self._profiles = sys.gettrace() is not None and sys.getprofile() is None
        self._before: Any = None if self._profiles else sys.gettrace()
        (sys.setprofile if self._profiles else sys.settrace)(self._event)

    def __exit__(self, *_: object) -> None:
        (sys.setprofile if self._profiles else sys.settrace)(self._before)
        for namespace, name, original in reversed(self._replaced):
            if original is _ABSENT:
                del namespace[name]
            else:
                namespace[name] = original
            _SUBSTITUTING.release()

    def _event(self, frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        known = _scripts.get(id(code))
        script = known[1] if known else script_of(frame)
        if script is None:
            if code is CUSTOM_FUNCTION:
                self._probe.refuse(
                    "uses a custom autograd function or a backward hook", "Write it with plain operations"
                )
        elif event == "call" and not self._probe.is_inside and self._is_users(frame, script):
            if frame.f_code is _LOGGING:
                self._probe.refuse("writes to a log", "Log outside the solve")
            if script.converts:
                self._substitute(frame, script)
            if "print" in script.names and "print" not in frame.f_globals:
                self._replace(frame.f_globals, "print", self._print)
            try:
                self._visit(frame, script)
            except Refusal as refusal:
                self._probe.give_up(refusal)

    def _is_users(self, frame: FrameType, script: Script) -> bool:
        """Not what an import runs, nor Python's own code where PyTorch has called it."""
        if self._import and self._import not in _callers(frame):
            self._import = None
        if self._import or script.code.co_filename.startswith("<frozen importlib"):
            self._import = self._import or frame
            return False
        if not script.is_standard:
            return True
        scripts = map(script_of, _callers(frame))
        return next((x for x in scripts if not x or not x.is_standard), None) is not None

    def _print(self, *args: Any, **kwargs: Any) -> None:
        if sys.gettrace() == self._event or sys.getprofile() == self._event:
            self._probe.refuse("prints", "Print outside the solve")
        print(*args, **kwargs)  # It is another thread's.

    def _substitute(self, frame: FrameType, script: Script) -> None:
        for name in script.names:
            found = frame.f_globals.get(name, frame.f_builtins.get(name))
            if found is float or found is int or isinstance(found, BuiltinFunctionType | np.ufunc):
                self._replace(frame.f_globals, name, _keeping_numbers(found))
            elif found is np:
                self._replace(frame.f_globals, name, _Module(np, _keeping_numbers))
            # However the module was imported, this finds its functions.
            if isinstance(vars(math).get(name), BuiltinFunctionType):
                self._replace(vars(math), name, _keeping_numbers(vars(math)[name]))

    def _replace(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        if value is not namespace.get(name, __builtins__.get(name)):  # type: ignore[attr-defined]
            _SUBSTITUTING.acquire()
            self._replaced.append((namespace, name, namespace.get(name, _ABSENT)))
            namespace[name] = value


def _keeping_numbers(function: Any) -> Any:
    """What takes the place of one of Python's or NumPy's functions."""
    if isinstance(function, np.ufunc):
        return lambda *args, **kwargs: function(*map(Number.of, args), **kwargs)
    return (
        SUBSTITUTES.get(function, function)
        if isinstance(function, type | BuiltinFunctionType) or function is np.interp
        else function
    )
