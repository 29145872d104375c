"""Python numbers that depend on t or y: `t.item()`, `float(t)`, `math.sin(t)`.

Each is a `Number`, whose arithmetic is done on a float64 tensor, and so is traced like any other. Python's
own conversions would lose the tensor. While a function that was seen to need it is traced, its `float`, `int`
and `math` are therefore replaced by ones that differ only for such numbers.
"""

import builtins
import math
import operator
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor


class Tracer(Protocol):
    @property
    def dtype(self) -> torch.dtype:
        """That of the state."""

    def number(self, tensor: Tensor) -> "Number | None":
        """What stands for a tensor's value, if that depends on t or y."""

    def lose(self) -> NoReturn:
        """Gives up a call in which such a value is about to become a plain number."""


class _Active(threading.local):
    tracer: Tracer | None = None


ACTIVE = _Active()


def _binary(function: Callable[[Any, Any], Tensor], keeps_integers: bool = True) -> tuple[Any, Any]:
    """The method for an operator, and the one for its reflection."""

    def applied(a: Any, b: Any) -> Any:
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return NotImplemented
        is_int = keeps_integers and isinstance(a, int) and isinstance(b, int)
        return Number(function(_plain(a), _plain(b)), is_int)

    return applied, lambda a, b: applied(b, a)


def _compared(function: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Any]:
    def compare(a: "Number", b: Any) -> Any:
        is_scalar = isinstance(b, int | float) or getattr(b, "shape", None) == ()
        return (
            bool(function(a.tensor, _plain(b))) if is_scalar and not isinstance(b, Tensor) else NotImplemented
        )

    return compare


def _plain(x: Any) -> Any:
    return x.tensor if isinstance(x, Number) else builtins.float(x)


def _floor_divide(a: Any, b: Any) -> Tensor:
    """As Python's, which is not the floor of the rounded quotient."""
    return ((a - a % b) / b).round()


class Number:
    """Acts as the float, or the int, that a 0-d float64 tensor holds. Comparing it is a branch of the field.

    It is no subclass of those, whose value C code would read unseen.
    """

    def __init__(self, tensor: Tensor, is_int: bool) -> None:
        self.tensor = tensor
        self.is_int = is_int

    @staticmethod
    def of(x: Any) -> Any:
        """A `Number` for a tensor that varies; anything else as it is."""
        number = ACTIVE.tracer.number(x) if ACTIVE.tracer and isinstance(x, Tensor) else None
        return x if number is None else number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if self.is_int else float

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __mod__, __rmod__ = _binary(operator.mod)
    __floordiv__, __rfloordiv__ = _binary(_floor_divide)
    __truediv__, __rtruediv__ = _binary(operator.truediv, False)
    __pow__, __rpow__ = _binary(operator.pow, False)
    __lt__ = _compared(operator.lt)
    __le__ = _compared(operator.le)
    __gt__ = _compared(operator.gt)
    __ge__ = _compared(operator.ge)
    __eq__ = _compared(operator.eq)
    __ne__ = _compared(operator.ne)

    def __neg__(self) -> "Number":
        return Number(-self.tensor, self.is_int)

    def __pos__(self) -> "Number":
        return self

    def __abs__(self) -> "Number":
        return Number(self.tensor.abs(), self.is_int)

    def __floor__(self) -> "Number":
        return Number(self.tensor.floor(), True)

    def __ceil__(self) -> "Number":
        return Number(self.tensor.ceil(), True)

    def __trunc__(self) -> "Number":
        return Number(self.tensor.trunc(), True)

    def __round__(self, digits: int | None = None) -> "Number":
        return Number(self.tensor.round(), True) if digits is None else self._lose()

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __index__(self) -> int:
        return self.tensor.long().__index__() if self.is_int else self._lose()

    def __hash__(self) -> int:
        return hash(self.__index__())

    def _lose(self, *_: Any) -> Any:
        if ACTIVE.tracer is None:  # The field has kept it.
            return self.tensor.item()
        ACTIVE.tracer.lose()

    __float__ = __format__ = __str__ = __array__ = _lose

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__.removeprefix("arc")
        function = _FUNCTIONS.get(name if name == ufunc.__name__ else f"a{name}") or _UFUNCS.get(name)
        if function is None or method != "__call__" or kwargs or any(getattr(x, "ndim", 0) for x in inputs):
            self._lose()
        assert function is not None
        return function(*(x if isinstance(x, Number) else builtins.float(x) for x in inputs))

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """With this PyTorch accepts it as an argument, and hands it to the tracer."""
        return NotImplemented


def _elementary(name: str) -> Callable[[Number], Number]:
    return lambda x: Number(getattr(torch, name)(x.tensor), False)


_NAMES = "sin cos tan asin acos atan sinh cosh tanh exp expm1 log log1p log2 log10 sqrt erf"
_FUNCTIONS: dict[str, Callable[..., Number]] = {name: _elementary(name) for name in _NAMES.split()}
_FUNCTIONS |= {"fabs": _elementary("abs"), "pow": operator.pow}

_UFUNCS: dict[str, Callable[..., Any]] = {name: _elementary(name) for name in ("floor", "ceil", "sign")}
_UFUNCS |= {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "power": operator.pow}
_UFUNCS |= {"divide": operator.truediv, "remainder": operator.mod, "absolute": abs}
_UFUNCS |= {"less": operator.lt, "less_equal": operator.le, "greater": operator.gt}
_UFUNCS |= {"greater_equal": operator.ge}

_MATH = _FUNCTIONS | {"floor": Number.__floor__, "ceil": Number.__ceil__, "trunc": Number.__trunc__}


def _substitute(original: Callable[..., Any], traced: Callable[..., Any], arity: int) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        numbers = [Number.of(x) for x in args]
        if len(args) != arity or not any(isinstance(x, Number) for x in numbers):
            return original(*args, **kwargs)
        return traced(*(x if isinstance(x, Number) else builtins.float(x) for x in numbers))

    return function


def _conversion(original: type, traced: Callable[[Number], Number]) -> type:
    """A stand-in for `float` or `int`, which also serves `isinstance`."""
    convert = _substitute(original, traced, 1)
    members = {
        "__call__": lambda _, *args, **kwargs: convert(*args, **kwargs),
        "__instancecheck__": lambda _, x: isinstance(x, original),
        "__eq__": lambda own, other: other is original or other is own,
        "__hash__": lambda _: hash(original),
    }
    return type("Conversion", (type,), members)(original.__name__, (original,), {})


SUBSTITUTES: dict[Any, Any] = {
    getattr(math, name): _substitute(getattr(math, name), traced, 1 + (name == "pow"))
    for name, traced in _MATH.items()
}
"""For each of Python's functions that would lose a `Number`, one that keeps it."""


def _interpolate(*args: Any, **kwargs: Any) -> Any:
    """`numpy.interp`. The table is read in the field's own type, as any other tensor would be."""
    x = Number.of(args[0]) if len(args) == 3 and not kwargs else None
    if type(x) is not Number or ACTIVE.tracer is None or len(args[1]) < 2:
        return np.interp(*args, **kwargs)
    times, values = (torch.tensor(np.asarray(column), dtype=ACTIVE.tracer.dtype) for column in args[1:])
    at = x.tensor.to(times.dtype).clamp(times[0], times[-1])
    right = torch.searchsorted(times, at, right=True).clamp_max(len(times) - 1)
    share = (at - times[right - 1]) / (times[right] - times[right - 1])
    return Number(torch.lerp(values[right - 1], values[right], share).double(), False)


SUBSTITUTES[np.interp] = _interpolate
SUBSTITUTES[float] = _conversion(float, lambda x: Number(x.tensor, False))
SUBSTITUTES[int] = _conversion(int, Number.__trunc__)
