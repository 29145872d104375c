"""Turns what users pass as states and tolerances into what a `Problem` holds, or says what is wrong."""

import math
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.devices import float64_device, moved, widest_float
from odeflow.problem.errors import InputError, PrecisionWarning
from odeflow.problem.layout import shared_rows, working_dtype
from odeflow.problem.tree import Tree, leaves_like, leaves_of, rebuild
from odeflow.torch_private.transforms import to_host


def checked_state(y0: Tree, t: Any) -> tuple[Tree, list[Tensor]]:
    """`y0` with integers made floating, and its leaves."""
    if isinstance(y0, Tensor) and y0.is_floating_point():
        return y0, [y0]
    leaves = leaves_of(y0)
    strays = [leaf for leaf in leaves or [y0] if not isinstance(leaf, Tensor)]
    if strays:
        raise InputError(
            f"y0 holds a {type(strays[0]).__name__} where a tensor belongs. "
            "Pass a tensor, as from torch.as_tensor(...), or a tuple, list or dict of tensors."
        )
    devices = {str(leaf.device) for leaf in leaves}
    if len(devices) > 1:
        raise InputError(
            f"The members of y0 are on {' and '.join(sorted(devices))}. Move them to one device."
        )
    double = any(getattr(tensor, "dtype", None) == torch.float64 for tensor in [t, *leaves])
    dtype = widest_float(leaves[0].device) if double else torch.get_default_dtype()
    leaves = [leaf if leaf.is_floating_point() or leaf.is_complex() else leaf.to(dtype) for leaf in leaves]
    return rebuild(y0, leaves), leaves


def checked_clocks(per_sample: bool | None, leaves: Sequence[Tensor], times: Mapping[str, Any]) -> bool:
    """Whether each row has its own clock, given the times by name, of which some may have a column each."""
    columns = {name: t.shape[1] for name, t in times.items() if t is not None and t.ndim == 2}
    if per_sample is False and columns:
        raise InputError(
            f"{next(iter(columns))} has a column per sample, but per_sample=False asks for one clock. "
            "Leave per_sample out, or pass 1-D times."
        )
    if not per_sample and not columns:
        return False
    rows = shared_rows(leaves)
    if rows is None:
        raise InputError(
            f"A clock per sample needs a leading batch dimension, but y0 has shapes "
            f"{[tuple(leaf.shape) for leaf in leaves]}. Give every member the same one."
        )
    for name, count in columns.items():
        if count != rows:
            raise InputError(f"{name} has {count} columns, but y0 has {rows} rows. Give a column per sample.")
    return True


def checked_tolerances(rtol: Any, atol: Any, y0: Tree, is_adaptive: bool) -> tuple[Any, Any]:
    """Both as `checked_tolerance` gives them, and under error control within reach of the state's type."""
    rtol = checked_tolerance("rtol", rtol, y0)
    atol = checked_tolerance("atol", atol, y0)
    return _within_reach(rtol, atol, leaves_of(y0)) if is_adaptive else rtol, atol


def checked_tolerance(name: str, tolerance: Any, y0: Tree) -> float | list[Tensor]:
    """One number, or per leaf a tensor that broadcasts against it."""
    if type(tolerance) is float or isinstance(tolerance, Real):
        if not 0 <= float(tolerance) < math.inf:
            raise InputError(f"{name} is {tolerance}. Give a finite tolerance that is not negative.")
        return float(tolerance)
    leaves = leaves_of(y0)
    is_tree = isinstance(tolerance, tuple | list | Mapping) and not isinstance(y0, Tensor)
    parts = leaves_like(y0, tolerance, name) if is_tree else [tolerance] * len(leaves)
    pairs = zip(parts, leaves, strict=True)
    tensors = [broadcastable(name, part, leaf, leaf.shape).detach().real for part, leaf in pairs]
    if not all(bool((tensor >= 0).all()) for tensor in tensors):
        raise InputError(f"{name} has negative or NaN entries. Give tolerances that are not negative.")
    return tensors


def as_tensor(name: str, value: Any) -> Tensor:
    """`value` as a tensor. Python floats keep their precision, and tensors in a list their gradients."""
    try:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, tuple | list) and any(isinstance(item, Tensor) for item in leaves_of(value)):
            items = [as_tensor(name, item) for item in value]
            device = next((item.device for item in items if item.device.type != "cpu"), items[0].device)
            if any(item.dtype == torch.float64 for item in items):
                device = float64_device(device)
            return torch.stack([item.to(device) for item in items])
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers ({error}). Pass a tensor.") from None


def broadcastable(name: str, value: Any, leaf: Tensor, shape: Sequence[int]) -> Tensor:
    """`value` as a tensor that can meet `leaf` and that broadcasts to `shape`."""
    tensor = as_tensor(name, value)
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise InputError(
            f"{name} has shape {tuple(tensor.shape)}. Give one that broadcasts to {tuple(shape)}."
        )
    if tensor.is_complex() and not leaf.is_complex():
        raise InputError(f"{name} is complex, but y0 is real. Make y0 complex.")
    return moved(tensor, leaf.device, torch.promote_types(leaf.dtype, torch.float32))


def tightest(tolerance: float | Sequence[Tensor]) -> float:
    """The smallest entry of a tolerance."""
    if isinstance(tolerance, float):
        return tolerance
    return min((float(leaf.min()) for leaf in tolerance if leaf.numel()), default=math.inf)


def _within_reach(rtol: float | list[Tensor], atol: Any, leaves: Sequence[Tensor]) -> float | list[Tensor]:
    """`rtol`, raised with a warning if the tolerances ask for more digits than the state has."""
    dtype = working_dtype(leaves)
    eps = torch.finfo(dtype).eps
    if tightest(rtol) >= eps / 16:
        return rtol
    peaks = [to_host(leaf.abs().max().to(dtype)) for leaf in leaves if leaf.numel()]
    size = float(np.nan_to_num(peaks).max(initial=0))
    if tightest(atol) >= eps / 16 * (size or 1):
        return rtol
    warnings.warn(
        f"rtol={tightest(rtol):g} and atol={tightest(atol):g} are out of reach in {dtype}, so "
        f"rtol={eps:.1e} is used. Loosen them{', or solve in float64' if dtype == torch.float32 else ''}.",
        PrecisionWarning,
        stacklevel=5,
    )
    return eps if isinstance(rtol, float) else [leaf.clamp_min(eps) for leaf in rtol]
