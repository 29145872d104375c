"""States, fields and tolerances as torchdiffeq accepts them, put in the stricter form of odeflow."""

import functools
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from odeflow.problem.checks import as_tensor
from odeflow.problem.errors import InputError, warn
from odeflow.problem.tree import Tree, leaves_of, rebuild


def flatten(leaves: Sequence[Tensor], lead: tuple[int, ...] = ()) -> Tensor:
    """The members of a tuple state laid end to end, behind the dimensions `lead`."""
    return torch.cat([leaf.reshape(*lead, leaf.shape[len(lead) :].numel()) for leaf in leaves], -1)


def unflatten(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """The inverse of `flatten`."""
    leaves = []
    start = 0
    for shape in shapes:
        leaves.append(flat[..., start : start + shape.numel()].view((*flat.shape[:-1], *shape)))
        start += shape.numel()
    return leaves


def promoted(y0: Tree) -> Tree:
    """`y0` with one type for all of its members."""
    leaves = leaves_of(y0)
    if len(leaves) < 2 or not all(isinstance(leaf, Tensor) for leaf in leaves):
        return y0
    dtype = functools.reduce(torch.promote_types, [leaf.dtype for leaf in leaves])
    return rebuild(y0, [leaf.to(dtype) for leaf in leaves])


def contiguous(y: Tree) -> Tree:
    """The state with members on which `view` works."""
    return y if isinstance(y, Tensor) else rebuild(y, [leaf.contiguous() for leaf in leaves_of(y)])


def tolerance(name: str, value: Any, y0: Tree) -> Any:
    """A tolerance for `pose`. That of a tuple state may be any sequence, with a flat tensor per member."""
    if isinstance(value, Real):
        return value
    if isinstance(y0, tuple | list) and (isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0):
        if len(value) != len(y0):
            raise InputError(f"{name} has {len(value)} entries, but y0 has {len(y0)}. Give one per member.")
        return [_member_tolerance(name, part, member) for part, member in zip(value, y0, strict=True)]
    return value if isinstance(value, dict) else _member_tolerance(name, value, y0)


def _member_tolerance(name: str, value: Any, member: Tree) -> Any:
    tensor = as_tensor(name, value)
    if tensor.requires_grad:
        raise InputError(f"{name} requires a gradient, which it cannot have. Detach it.")
    if tensor.numel() == 1:
        return float(tensor)
    fits = isinstance(member, Tensor) and tensor.numel() == member.numel()
    return tensor.reshape(member.shape) if fits else tensor


class LenientField:
    """A field whose output need only have its state's size, or broadcast against it.

    Args:
        time_dtype: The type to lower `t` to, if any.
    """

    def __init__(self, func: Callable[..., Any], y0: Tree, time_dtype: torch.dtype | None) -> None:
        self.func = self.__wrapped__ = func
        self.time_dtype = time_dtype
        self.shape = y0.shape if isinstance(y0, Tensor) else None
        is_sequence = isinstance(y0, tuple | list) and all(isinstance(member, Tensor) for member in y0)
        self.shapes = [member.shape for member in y0] if is_sequence else None

    def __call__(self, t: Tensor, y: Tree) -> Tree:
        if self.time_dtype is not None:
            t = t.to(self.time_dtype)
        if self.shape is not None:
            slope = self.func(t, y)
            return slope if getattr(slope, "shape", None) == self.shape else _broadcast(slope, y)
        slopes = self.func(t, contiguous(y))
        if self.shapes is None:
            return slopes
        slopes = tuple(slopes)
        return tuple(map(_reshaped, slopes, self.shapes)) if len(slopes) == len(self.shapes) else slopes


def _broadcast(slope: Any, y: Tensor) -> Any:
    if isinstance(slope, Real):
        return torch.full_like(y, float(slope))
    if not isinstance(slope, Tensor):
        return slope
    if slope.numel() == y.numel():
        return slope.reshape(y.shape) if slope.squeeze().shape == y.squeeze().shape else slope
    sizes = zip(reversed(slope.shape), reversed(y.shape), strict=False)
    if slope.ndim > y.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        return slope
    warn(
        f"The field's output has shape {tuple(slope.shape)}, and was broadcast to the state's "
        f"{tuple(y.shape)}. If that is meant, return it with expand_as(y)."
    )
    return slope.expand_as(y)


def _reshaped(slope: Any, shape: torch.Size) -> Any:
    if not isinstance(slope, Tensor) or slope.shape == shape or slope.numel() != shape.numel():
        return slope
    have, want = ([size for size in sizes if size != 1] for sizes in (slope.shape, shape))
    if have != want and min(len(have), len(want)) > 1:
        warn(
            f"A member of the field's output has shape {tuple(slope.shape)}, and was reshaped to the state's "
            f"{tuple(shape)}. Check the order of the members, and return the state's shapes."
        )
    return slope.reshape(shape)
