"""Multiple shooting: a long path as short ones, solved side by side from states of their own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.problem import checks, times
from odeflow.problem.errors import InputError
from odeflow.problem.layout import shared_rows
from odeflow.problem.solution import Solution
from odeflow.problem.tree import Tree, leaves_of, rebuild
from odeflow.solve import solve


class Shots(NamedTuple):
    """The result of `multiple_shooting`.

    Attributes:
        ys: The state at each time, with a leading `T`. A time that starts a segment belongs to that segment.
        gaps: With a leading `S - 1`, where each segment starts less where the one before ended.
        solution: The solve behind them, with a clock per segment.
    """

    ys: Tree
    gaps: Tree
    solution: Solution


def multiple_shooting(
    field: Callable[..., Tree],
    states: Tree,
    t: Tensor | Sequence[float],
    starts: Sequence[int] | Tensor,
    **options: Any,
) -> Shots:
    """Solves segment s from `states[s]` at `t[starts[s]]` to the start of the next, all in one batch.

    Fit the states together with the field, and add the squared gaps to the loss. An error in the field then
    grows over one segment only, which spares the fit the local minima of a long oscillating path.

    Args:
        field: As for `solve`. It sees the segments as a leading batch dimension, each with its own `t`.
        states: A tree with a leading `S`. The observations at `starts` are a good first value.
        t: `(T,)`, monotone.
        starts: `S` rising indices into `t`, the first of them 0, such as `range(0, T - 1, 5)`.
        options: Those of `solve`.

    Example:
        >>> shots = multiple_shooting(lambda t, y: y * 0 + 1, torch.zeros(2, 1), [0, 1, 2, 3], [0, 2])
        >>> shots.ys[:, 0].round().tolist(), shots.gaps.round().tolist()
        ([0.0, 1.0, 0.0, 1.0], [[-2.0]])
    """
    t = times.as_times("t", t)
    first = checks.as_tensor("starts", starts).numpy(force=True)
    _check(states, t, first)
    last = np.append(first[1:], len(t) - 1)
    grid = np.minimum(first + np.arange((last - first).max() + 1)[:, None], last)
    solution = solve(field, states, t[torch.from_numpy(grid)], **options)
    segment = first.searchsorted(np.arange(len(t)), "right") - 1
    place = torch.from_numpy(np.arange(len(t)) - first[segment]), torch.from_numpy(segment)
    leaves = leaves_of(solution.ys)
    gaps = rebuild(states, [leaf[0, 1:] - leaf[-1, :-1] for leaf in leaves])
    return Shots(rebuild(states, [leaf[place] for leaf in leaves]), gaps, solution)


def _check(states: Tree, t: Tensor, first: np.ndarray) -> None:
    if t.ndim != 1:
        raise InputError(f"t has shape {tuple(t.shape)}. Multiple shooting takes one series of times, (T,).")
    times.output_times(t)
    is_index = first.ndim == 1 and first.size and first.dtype.kind == "i"
    if not is_index or first[0] != 0 or (np.diff(first) <= 0).any() or first[-1] >= len(t):
        raise InputError(
            f"starts is {first.tolist()}. Give rising indices into the {len(t)} times, the first of them 0."
        )
    leaves = checks.checked_state(states, t)[1]
    if shared_rows(leaves) != len(first):
        raise InputError(
            f"states has shapes {[tuple(leaf.shape) for leaf in leaves]} for {len(first)} segments. "
            "Give each a leading dimension with a state per segment."
        )
