"""Sorts the objects that a proof meets."""

from types import BuiltinFunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from odeflow.torch_private.callables import SETTINGS, is_operation

_SINGLETONS = (type(None), bool, type(...), torch.dtype, torch.layout, torch.memory_format)
_ATOMS = (*_SINGLETONS, int, float, np.float64, str, range, torch.Size, torch.device)
_IMMUTABLE_TYPE = 1 << 8


class Unproved(Exception):
    """The call does something that the proof does not cover."""


def demand(condition: Any) -> None:
    if not condition:
        raise Unproved


def is_atom(thing: Any) -> bool:
    """Whether it cannot change, and its type and its `repr` say all about it."""
    return type(thing) in _ATOMS


def is_tensor(thing: Any) -> bool:
    return type(thing) is Tensor or type(thing) is nn.Parameter


def is_class(thing: Any) -> bool:
    return issubclass(type(thing), type)


def is_sealed(kind: type) -> bool:
    """Whether nobody can assign to the class's attributes, as with Python's own."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def is_fixed(thing: Any) -> bool:
    """Whether it is known by its identity, and holding it keeps nothing of the user's alive."""
    kind = type(thing)
    if kind is BuiltinFunctionType:
        return thing.__self__ is None or type(thing.__self__) is ModuleType or thing in SETTINGS
    if is_class(thing):
        return is_sealed(thing)
    return kind in (*_SINGLETONS, MethodDescriptorType, WrapperDescriptorType) or is_operation(thing)
