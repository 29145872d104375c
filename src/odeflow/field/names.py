"""The functions that are not smooth, by the names that PyTorch and ATen have for them."""

from typing import Any

COMPARISONS = {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
SIGNS = {"sign", "sgn", "heaviside"}
ROUNDINGS = {"floor", "ceil", "round", "trunc"}
QUOTIENTS = {"floordiv", "floor_divide"}
REMAINDERS = {"remainder", "mod", "fmod", "frac"}
READ_SIGNAL = "read_signal"
FIND_PIECE = "find_piece"
"""These two are odeflow's own; see signals/reading.py."""

SEARCHES = {"searchsorted", "bucketize", FIND_PIECE}
SWITCHES = COMPARISONS | SIGNS | ROUNDINGS | QUOTIENTS | REMAINDERS | SEARCHES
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
    is_listed = name in SWITCHES or name in _EXTREMES
    return is_listed or ("gelu" not in name and any(part in name for part in _KINKS))
