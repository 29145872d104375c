"""Where a field is not smooth, as far as the names of the functions in one call of it show."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from odeflow.field.watch import WeakTensors
from odeflow.problem.tree import leaves_of

COMPARISONS = {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
SIGNS = {"sign", "sgn", "heaviside"}
ROUNDINGS = {"floor", "ceil", "round", "trunc"}
REMAINDERS = {"remainder", "mod", "fmod", "frac"}
SEARCHES = {"searchsorted", "bucketize"}
SWITCHES = COMPARISONS | SIGNS | ROUNDINGS | REMAINDERS | SEARCHES | {"floordiv", "floor_divide"}
"""Their results jump."""

ROOTS = {"pow", "ipow", "sqrt", "float_power"}

_KINKS = ("elu", "abs", "clamp", "clip", "hard", "shrink", "threshold", "maximum", "minimum", "max_pool")
_EXTREMES = {"max", "min", "amax", "amin", "fmax", "fmin", "sort", "topk", "median"}


def plain_name(name: str) -> str:
    """The same for `Tensor.__lt__`, `lt_` and ATen's `lt.Scalar`."""
    return name.partition(".")[0].strip("_")


def name_of(function: Any) -> str:
    return plain_name(getattr(function, "__name__", ""))


def is_kink(name: str) -> bool:
    """Whether the function's first or second derivative may jump."""
    name = plain_name(name)
    return (
        name in SWITCHES or name in _EXTREMES or (any(part in name for part in _KINKS) and "gelu" not in name)
    )


def is_root(name: str, args: Any, kwargs: Any) -> bool:
    """Whether the call may be a power between 0 and 1, whose derivative at zero is infinite."""
    if name not in ROOTS:
        return False
    exponent = exponent_of(args, kwargs)
    return isinstance(exponent, Tensor) or (isinstance(exponent, float) and 0 < exponent < 1)


def exponent_of(args: Any, kwargs: Any) -> Any:
    return args[1] if len(args) > 1 else (kwargs or {}).get("exponent", 0.5)


class Survey(TorchFunctionMode):
    """Follows t and y through the first call.

    Attributes:
        has_kinks: Whether y passes through a function that is not smooth.
        has_roots: Whether anything is raised to a fractional power, or might be on another branch.
        has_switches: Whether t or y passes through a function that jumps.
        shapes_time: Whether anything is computed from t without y, beyond a change of its shape or type.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_kinks = self.has_roots = self.has_switches = self.shapes_time = False
        self._of_t = WeakTensors()
        self._of_y = WeakTensors()

    def of(self, t: Tensor, leaves: Iterable[Tensor]) -> "Survey":
        """Ready for a call with those arguments."""
        self._of_t.add(t)
        self._of_y.update(leaves)
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = name_of(func)
        tensors = [x for x in leaves_of([args, kwargs or {}]) if isinstance(x, Tensor)]
        reads_y = any(x in self._of_y for x in tensors) and not name.endswith("_like") and "new_" not in name
        self.has_roots |= is_root(name, args, kwargs)
        if reads_y or any(x in self._of_t for x in tensors):
            made = args[:1] if name == "setitem" else result if isinstance(result, tuple | list) else [result]
            (self._of_y if reads_y else self._of_t).update(made)
            self.has_kinks |= reads_y and is_kink(name)
            self.has_roots |= name in ("bool", "item", "float")
            self.has_switches |= name in SWITCHES
            self.shapes_time |= not reads_y and name not in _INERT
        return result


_INERT = {
    "get",
    "to",
    "type_as",
    "view",
    "reshape",
    "expand",
    "repeat",
    "unsqueeze",
    "clone",
    "cat",
    "mul",
    "add",
}
