"""The memory in which a kernel leaves what its reverse pass needs."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.native.runtime.kernel import Kernel
from odeflow.backends.protocol import Keep
from odeflow.integrate.options import Options
from odeflow.problem.schedule import Schedule

_USUAL_BUDGET = 64
_TAPE_BYTES = 1 << 30
"""A larger budget than usual reserves at most this much, and so do the activations of `Keep.everything`."""

_idle: list[np.ndarray] = []
"""The last activations that were given up. Fresh pages would cost as much as keeping them saves."""


def most_attempts(schedule: Schedule, options: Options) -> int:
    if options.step_size is None:
        return options.max_steps + 2
    span = max(map(abs, (schedule.times[-1] - schedule.times[0]).tolist()))
    stops = sum(len(times) for times in (schedule.stops, schedule.jump_times) if times is not None)
    steps = options.max_steps if schedule.events else span / options.step_size + stops + 1
    return int(min(options.max_steps, steps)) + 2


def reserve(
    kernel: Kernel, rows: int, schedule: Schedule, options: Options, keep: Keep, like: Tensor
) -> tuple[dict[str, Any], ...]:
    """The arrays and the numbers of a `Job`. They are allocated before the number of steps is known."""
    attempts = most_attempts(schedule, options)
    is_foreseen = not (options.is_adaptive or schedule.events)
    budget = min(keep.states or (attempts if is_foreseen else _USUAL_BUDGET), attempts)
    if budget > _USUAL_BUDGET:
        budget = min(budget, max(_TAPE_BYTES // kernel.tape_bytes(rows, 1), _USUAL_BUDGET))
    arrays: dict[str, Any] = {"tape": like.new_empty(kernel.tape_bytes(rows, budget), dtype=torch.uint8)}
    each = kernel.activation_bytes(rows, 1)
    kept = min((_TAPE_BYTES if keep.everything else keep.memory) // each, attempts) if each else 0
    if kept:
        arrays["activations"] = _activations(kernel.activation_bytes(rows, kept))
    return arrays, {"budget": budget, "kept_attempts": kept}


def _activations(size: int) -> np.ndarray:
    """Only the pages that are written to take memory."""
    try:
        memory = _idle.pop()
    except IndexError:
        memory = np.empty(0, np.uint8)
    if not size <= len(memory) <= 2 * size:
        memory = np.empty(size, np.uint8)
    view = memory[:size]
    weakref.finalize(view, _idle.__setitem__, slice(None), [memory]).atexit = False
    return view
