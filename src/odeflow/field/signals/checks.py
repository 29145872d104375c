"""Turns what users pass to `Signal` into its tensors, or says what is wrong."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.field.signals.pieces import Spline, by_sample
from odeflow.problem.checks import as_tensor
from odeflow.problem.devices import moved, widest_float
from odeflow.problem.errors import InputError
from odeflow.problem.knots import checked_knots, repeated_time
from odeflow.torch_private.transforms import to_host


def checked_tensors(times: Any, values: Any) -> tuple[Tensor, Tensor]:
    """Floating tensors on one device, of shapes that fit. Each is the user's own, if that will do."""
    times = as_tensor("A Signal's times", times)
    values = as_tensor("A Signal's values", values)
    if times.is_complex() or values.is_complex():
        raise InputError("A Signal is real. Give the real and the imaginary part a channel each.")
    _check_shapes(tuple(times.shape), tuple(values.shape))
    if not values.is_floating_point():
        values = values.to(widest_float(values.device))
    dtype = torch.float32 if times.dtype == torch.float32 else widest_float(values.device)
    return moved(times, values.device, dtype), values


def _check_shapes(times: tuple[int, ...], values: tuple[int, ...]) -> None:
    shapes = f"A Signal has times of shape {times} and values of shape {values}"
    wanted = "Give times as (K,) or (K, B), and values as (K, C) or (K, B, C)"
    if len(times) not in (1, 2) or len(values) not in (1, 2, 3) or 0 in (*times, *values):
        raise InputError(f"{shapes}. {wanted}, with at least one of each.")
    if times[0] != values[0]:
        hint = "; time comes first, so transpose what is batch first" * bool({*times} & {*values[:2]})
        raise InputError(f"{shapes}: {times[0]} times, but {values[0]} rows. {wanted}{hint}.")
    if len(times) == 2 and len(values) == 3 and times[1] != values[1]:
        lacking = "values" if values[1] < times[1] else "times"
        raise InputError(f"{shapes}: sample {min(times[1], values[1])} has no {lacking}. {wanted}.")


def checked_observed(times: Tensor, values: Tensor) -> Tensor:
    """`[K, samples, channels]`: where there is a value. Either may be 1, to stand for all."""
    is_padding = np.isinf(checked_knots(times))
    if not (is_padding.any() or to_host(~values.detach().sum().isfinite())):
        return torch.ones(len(times), 1, 1, dtype=torch.bool, device=values.device)
    observed = _observed(times, values)
    on_host = to_host(observed)
    if (is_padding & on_host.any(2)).any():
        repeats = is_padding & on_host.any(2)
        raise repeated_time(times, repeats if times.ndim == 2 else repeats.any(1, keepdims=True))
    has_samples = times.ndim == 2 or values.ndim == 3
    infinite = to_host(observed & by_sample(values).isinf())
    if infinite.any():
        row, sample, channel = np.argwhere(infinite)[0]
        raise InputError(
            f"A Signal's value is infinite in row {row} of {_channel(sample, channel, has_samples)}. "
            "Give a finite one, or NaN if it is missing."
        )
    empty = to_host(~observed.any(0))
    if empty.any():
        sample, channel = np.argwhere(empty)[0]
        raise InputError(
            f"A Signal has no value in {_channel(sample, channel, has_samples)}: all are NaN. "
            "Give it at least one, such as the channel's mean at the first time."
        )
    return observed


def _channel(sample: int, channel: int, has_samples: bool) -> str:
    return f"channel {channel} of sample {sample}" if has_samples else f"channel {channel}"


def _observed(times: Tensor, values: Tensor) -> Tensor:
    return ~(by_sample(values).isnan() | times.reshape(len(times), -1, 1).isnan())


def check_unchanged(spline: Spline) -> None:
    """A signal's tensors may be written into, but its neighbours are those of the gaps that it had."""
    if _has_its_gaps(*spline[:3]):
        return
    raise InputError(
        "A Signal has NaN in other places than when it was made, or another length. If you have given it "
        "other data, make a new Signal. If it is being learned, its training has diverged."
    )


def _has_its_gaps(times: Tensor, values: Tensor, neighbours: Tensor) -> bool:
    if not len(times) == len(values) == neighbours.shape[1] - 1:
        return False
    row = torch.arange(len(times), device=times.device).view(-1, 1, 1)
    was_observed = neighbours[1, 1:] == row
    return not to_host((was_observed != _observed(times, values)).any())
