"""A power between 0 and 1 has an infinite derivative at zero, which would turn a whole gradient into NaN.

An entry that stays at zero has no sensitivity for that to multiply, so there the derivative is taken as zero.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from odeflow.field.ambient import outside_checkpoints
from odeflow.field.names import ROOTS, name_of


def is_root(name: str, args: Any, kwargs: Any) -> bool:
    """Whether the call may be such a power."""
    if name not in ROOTS or not (isinstance(args[0], Tensor) and args[0].is_floating_point()):
        return False
    exponent = _exponent(args, kwargs)
    return isinstance(exponent, Tensor) or (isinstance(exponent, float) and 0 < exponent < 1)


def _exponent(args: Any, kwargs: Any) -> Any:
    return args[1] if len(args) > 1 else (kwargs or {}).get("exponent", 0.5)


def guarded_base(base: Tensor, exponent: Any = 0.5) -> Tensor:
    """The same values, through which no gradient passes where that of the power would be infinite."""
    is_singular = (base == 0) & (exponent > 0) & (exponent < 1)
    return torch.where(is_singular, base.detach(), base)


def with_guarded_base(function: Any, args: Any, kwargs: Any) -> Any:
    """The result of a call for which `is_root` holds."""
    with outside_checkpoints():
        base = guarded_base(args[0], _exponent(args, kwargs))
    result = function(base, *args[1:], **kwargs or {})
    is_in_place = result is base
    return args[0].copy_(result) if is_in_place else result


class GuardedRoots(TorchFunctionMode):
    """Gives each such power inside a finite derivative."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and is_root(name_of(func), args, kwargs):
            return with_guarded_base(func, args, kwargs)
        return func(*args, **kwargs or {})
