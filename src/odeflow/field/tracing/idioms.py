"""Torch calls that would read a tensor as a Python number, and calls that are given a `Number`.

Each is written again so that the value stays a tensor, and so a part of the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from odeflow.field.tracing.graph import find
from odeflow.field.tracing.numbers import Number

_OPERATORS = "add sub mul div truediv floordiv mod pow lt le gt ge eq ne"
_OTHERS = "rsub true_divide multiply divide subtract remainder fmod where lerp masked_fill fill __setitem__"
_OTHERS += " clamp clip clamp_min clamp_max"

FILLS = {"full", "full_like", "new_full"}
FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
ARITHMETIC = {
    form.format(name)
    for name in (*_OPERATORS.split(), *_OTHERS.split())
    for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
} | FILLS
"""The functions that take a 0-d tensor wherever they take a number as an operand."""

_POWERS = {name for name in ARITHMETIC if "pow" in name}
BINARY = ARITHMETIC - FILLS - _POWERS

_OPERANDS = {"other", "exponent", "min", "max", "weight", "value", "fill_value"}
_NOT_OPERANDS = {"__setitem__": 1, "full": 0, "new_full": 1}


def operands(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int | str]:
    """The positions and keywords at which one of `ARITHMETIC` is given a plain number."""
    skipped = _NOT_OPERANDS.get(name)
    if (
        name in _POWERS and type(args[-1]) is int
    ):  # A whole power is a few products, which an input would not be.
        return []
    places: list[int | str] = [at for at, x in enumerate(args) if _is_plain(x) and at != skipped]
    return (
        places + [key for key, x in kwargs.items() if key in _OPERANDS and _is_plain(x)] if kwargs else places
    )


def _is_plain(x: Any) -> bool:
    kind = type(x)
    return kind is float or kind is int or (kind is not Number and issubclass(kind, float))


def holds_tensors(nest: Any) -> bool:
    return any(True for _ in find(nest, Tensor | Number))


def is_masked_fill(index: Any, value: Any) -> bool:
    """Whether `x[index] = value` puts one number wherever a mask is true."""
    return isinstance(index, Tensor) and index.dtype == torch.bool and not getattr(value, "ndim", 0)


def with_tensors(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of the call, for which no `Number` and no 0-d tensor has been read on the host."""
    if name in FROM_DATA:
        return _from_data(func, args, kwargs)
    if name in FILLS:
        return _filled(func, args, kwargs)
    if name in ("__getitem__", "__setitem__"):
        return _indexed(func, args, kwargs) if name == "__getitem__" else _assigned(*args)
    if name in ARITHMETIC and any(type(x) is Number for x in (*args, *kwargs.values())):
        return _computed(func, name, list(args), dict(kwargs))
    return func(*map(_decided, args), **{key: _decided(value) for key, value in kwargs.items()})


def _decided(x: Any) -> Any:
    """The argument with each `Number` read. An integer's value is then a branch of the field."""
    if type(x) is Number:
        return x.__index__() if x.is_int else x.__float__()
    if isinstance(x, slice):
        return slice(_decided(x.start), _decided(x.stop), _decided(x.step))
    return type(x)(map(_decided, x)) if type(x) in (list, tuple) else x


def _as_operand(x: Any, others: Sequence[Any]) -> Tensor:
    """A number as a tensor of the type in which PyTorch would take it beside those."""
    floats = [other.dtype for other in others if isinstance(other, Tensor) and other.is_floating_point()]
    dtype = floats[0] if floats else torch.int64 if isinstance(x, int) else torch.get_default_dtype()
    return x.tensor.to(dtype) if type(x) is Number else torch.tensor(x, dtype=dtype)


def _computed(func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    given = [*args, *kwargs.values()]
    places = [*operands(name, args, kwargs), *(at for at, x in enumerate(args) if type(x) is Number)]
    for place in [*places, *(key for key, x in kwargs.items() if type(x) is Number)]:
        holder: Any = kwargs if isinstance(place, str) else args
        holder[place] = _as_operand(holder[place], given)
    return func(*args, **kwargs)


def _filled(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    level: Any = kwargs.get("fill_value", args[-1])
    if not holds_tensors(level):
        return func(*map(_decided, args), **kwargs)
    tensor = level.tensor if type(level) is Number else level
    is_float = not level.is_int if type(level) is Number else level.is_floating_point()
    leading = args if "fill_value" in kwargs else args[:-1]
    zeros = func(*map(_decided, leading), **kwargs | {"fill_value": 0.0 if is_float else 0})
    return zeros + tensor.detach().to(zeros.dtype)


def _from_data(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """`torch.tensor([y[1], -y[0]])`, which passes on no gradient."""
    *leading, data = args
    if isinstance(data, Tensor) or not holds_tensors(data):
        return func(*args, **kwargs)
    like = func(*leading, _nested(data, _placeholder), **kwargs)

    def stacked(part: Any) -> Tensor:
        if isinstance(part, list | tuple):
            return torch.stack([stacked(member) for member in part])
        tensor = part.tensor if type(part) is Number else torch.as_tensor(part, dtype=like.dtype)
        return tensor.detach().reshape(()).to(like)

    return stacked(data)


def _nested(data: Any, change: Callable[[Any], Any]) -> Any:
    return [_nested(part, change) for part in data] if isinstance(data, list | tuple) else change(data)


def _placeholder(x: Any) -> Any:
    if type(x) is Number:
        return 0 if x.is_int else 0.0
    return torch.tensor(0, dtype=x.dtype) if isinstance(x, Tensor) else x


def _is_lookup(x: Any) -> bool:
    if type(x) is Number:
        return x.is_int
    return isinstance(x, Tensor) and not x.ndim and x.dtype in (torch.int64, torch.int32)


def _indexed(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """`table[..., i, :]` for a 0-d `i`. Such dimensions are taken first, as PyTorch takes plain integers."""
    source, index = args
    parts = list(index) if isinstance(index, tuple) else [index]
    while any(map(_is_lookup, parts)):
        at = next(at for at, part in enumerate(parts) if _is_lookup(part))
        before = parts[:at]
        after_ellipsis = any(part is ... for part in before)
        dim = source.ndim - sum(map(_taken, parts[at:])) if after_ellipsis else sum(map(_taken, before))
        part = parts.pop(at)
        position = (part.tensor.long() if type(part) is Number else part).reshape(1)
        source = source[(*[slice(None)] * dim, position)].squeeze(dim)
    return func(source, _decided(tuple(parts) if isinstance(index, tuple) or not parts else index))


def _taken(part: Any) -> int:
    """How many dimensions a part of an index uses up."""
    if part is None or part is ... or isinstance(part, bool):
        return 0
    return part.ndim if isinstance(part, Tensor) and part.dtype == torch.bool else 1


def _assigned(target: Tensor, index: Any, value: Any) -> None:
    """`x[mask] = number` has a shape that does not depend on the mask, if it is written as a fill."""
    value = value.tensor.to(target.dtype) if type(value) is Number else value
    if is_masked_fill(index, value):
        target.masked_fill_(index.reshape(*index.shape, *[1] * (target.ndim - index.ndim)), value)
    else:
        target[_decided(index)] = value
