"""Checks the times that users pass: outputs, stops and jumps."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.checks import as_tensor, broadcastable
from odeflow.problem.devices import in_float64, moved
from odeflow.problem.errors import InputError, PrecisionWarning
from odeflow.problem.schedule import Jumps
from odeflow.problem.tree import Tree, leaves_like, leaves_of
from odeflow.torch_private.transforms import is_batched, to_host

_COARSE = 1e-4 / torch.finfo(torch.float32).eps
"""Beyond so many spans from zero, float32 cannot tell apart times that are 1e-4 of the span apart."""


def as_times(name: str, value: Any) -> Tensor:
    """A float32 or float64 tensor of one or two dimensions."""
    times = as_tensor(name, value)
    if times.is_complex() or times.ndim > 2:
        raise InputError(
            f"{name} is {times.dtype} of shape {tuple(times.shape)}. "
            "Give real times, 1-D or with a column per sample."
        )
    if is_batched(times):
        raise InputError(f"{name} cannot be mapped over by vmap. Give it a column per sample instead.")
    if times.dtype not in (torch.float32, torch.float64):
        times = times.float() if times.is_floating_point() else in_float64(times)
    return times if times.ndim else times[None]


def output_times(t: Tensor) -> np.ndarray:
    """`t` on the host, as float64 `[T, columns]`, each column finite and monotone."""
    if not t.shape[0]:
        raise InputError("t is empty. Give at least the time of y0.")
    times = to_host(t).astype(np.float64)
    times = times[:, None] if times.ndim == 1 else times
    gaps = times[1:] - times[:-1]
    # On short arrays, argmin and argmax take a fraction of the time of min and max.
    if gaps.size and gaps.item(gaps.argmin()) >= 0 and gaps.item(gaps.argmax()) < np.inf:
        return times
    if not np.isfinite(times).all():
        raise InputError(
            f"t[{_place(t, ~np.isfinite(times))}] is not finite. Give finite times; pad a short column by "
            "repeating its last time."
        )
    unordered = (gaps > 0).any(0) & (gaps < 0).any(0)
    if unordered.any():
        first = np.sign(np.take_along_axis(gaps, (gaps != 0).argmax(0)[None], 0))
        turns = np.concatenate([np.zeros_like(unordered)[None], gaps * first < 0])
        raise InputError(
            f"t is not monotone: it turns back at t[{_place(t, turns)}] = {times[turns][0]:g}. "
            "Sort the times; pad a short column by repeating its last time."
        )
    return times


def _place(t: Tensor, mask: np.ndarray) -> str:
    return ", ".join(map(str, np.argwhere(mask)[0][: t.ndim]))


def field_time_dtype(t: Tensor, times: np.ndarray, dtype: torch.dtype) -> torch.dtype:
    """The type of the field's `t`: the state's, unless float32 would blur the times."""
    if dtype == torch.float64 or not times.size:
        return dtype
    if times.shape[1] == 1:
        offset = abs(times.item(0))
        span = abs(times.item(-1) - times.item(0))
    else:
        offset = np.abs(times[0]).max()
        span = np.abs(times[-1] - times[0]).max()
    if span == 0 or offset < _COARSE * span:
        return dtype
    if t.dtype == torch.float32:
        warnings.warn(
            f"float32 cannot resolve a span of {span:g} at times near {offset:g}. "
            "Pass t as float64, or count time from the start.",
            PrecisionWarning,
            stacklevel=5,
        )
    return t.dtype


def stop_times(times: Tensor | None, t: Tensor) -> Tensor | None:
    """Stops or jump times as float64 `[K, columns]`, or None if there are none.

    One that differs from an output time only by rounding takes its value. Otherwise rounding would
    decide whether the output at 0.7 includes the jump at 0.7.
    """
    if times is None or not len(times):
        return None
    eps = max(torch.finfo(times.dtype).eps, torch.finfo(t.dtype).eps)
    t = in_float64(t.detach())
    stops = moved(times[:, None] if times.ndim == 1 else times, t.device, torch.float64)
    if not stops.numel() or not t.numel():
        return stops
    outputs = t.reshape(len(t), -1)
    columns = max(stops.shape[1], outputs.shape[1])
    stops = stops.expand(-1, columns)
    outputs = outputs.expand(-1, columns).T.sort().values.contiguous()
    exact = stops.detach().T.contiguous()
    slack = 2 * eps * exact.abs()
    nearest = outputs.gather(1, torch.searchsorted(outputs, exact - slack).clamp_max(len(t) - 1))
    return stops + torch.where((nearest - exact).abs() <= slack.nan_to_num(0, 0), nearest - exact, 0).T


def jump_deltas(jumps: Jumps, count: int, y0: Tree) -> Sequence[Tensor]:
    """Per leaf of `y0`, the `count` deltas at full shape."""
    if not count:
        return ()
    deltas = []
    for given, leaf in zip(leaves_like(y0, jumps.deltas, "Jumps.deltas"), leaves_of(y0), strict=True):
        delta = as_tensor("Jumps.deltas", given)
        if delta.shape[:1] != (count,):
            raise InputError(
                f"Jumps.deltas has shape {tuple(delta.shape)} for {count} times. Give {(count, *leaf.shape)}."
            )
        delta = delta.reshape(count, *[1] * (leaf.ndim + 1 - delta.ndim), *delta.shape[1:])
        shape = (count, *leaf.shape)
        deltas.append(broadcastable("Jumps.deltas", delta, leaf, shape).to(leaf.dtype).expand(shape))
    return deltas
