"""Trajectories over the vector field."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from torch import Tensor

from odeflow.problem.devices import moved
from odeflow.problem.errors import InputError
from odeflow.problem.times import as_times
from odeflow.solve import solve

_POINTS = 200
_ARROWS = 21
_ARROW_STYLE: dict[str, Any] = {"angles": "xy", "pivot": "mid", "color": "0.7", "width": 0.003}
Rates = Callable[[float, np.ndarray], np.ndarray]


@torch.no_grad()
def trajectories(
    field: Callable[..., Tensor],
    y0: Tensor,
    t: Tensor | Sequence[float],
    *,
    dims: Sequence[int] | None = None,
    colors: Sequence[Any] | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draws the path from each row of `y0`, with a dot at its start, over arrows of the field.

    Two dimensions give a phase portrait, with the field as it is at `t[0]`. One is drawn against time, over
    the field's slopes. For the arrows, the other dimensions stay at their mean over the paths.

    Args:
        field: As for `solve`. It gets batches of the shape of `y0`, so `args` may have a row per sample.
        y0: `(B, D)`, or `(D,)` for one path.
        t: The times to start and to end at.
        dims: The one or two dimensions to show; by default the first two.
        colors: A Matplotlib colour per path.
        ax: Where to draw.
        options: Passed on to `solve`.
    """
    t = as_times("t", t)
    dims = _checked_dims(y0, t, dims)
    times = torch.linspace(t[0].item(), t[-1].item(), _POINTS, dtype=t.dtype)
    ys = solve(field, y0, times, **options).ys
    assert isinstance(ys, Tensor)
    paths = ys.reshape(_POINTS, -1, ys.shape[-1]).cpu().double().numpy(force=True)
    if colors is not None and len(colors) != paths.shape[1]:
        raise InputError(f"There are {len(colors)} colors for {paths.shape[1]} paths. Give one for each.")
    ax = ax or pyplot.gca()
    for row in range(paths.shape[1]):
        x, y = paths[:, row, dims].T if len(dims) == 2 else (times.numpy(), paths[:, row, dims[0]])
        color = "C0" if colors is None else colors[row]
        ax.plot(x, y, color=color, linewidth=1, marker="o", markersize=3, markevery=[0])
    draw = _phase_arrows if len(dims) == 2 else _slopes
    draw(ax, _rates(field, ys[0], np.nanmean(paths, (0, 1)), dims, options), dims, times.numpy())
    return ax


def _checked_dims(y0: Tensor, t: Tensor, dims: Sequence[int] | None) -> list[int]:
    if not isinstance(y0, Tensor) or y0.ndim not in (1, 2) or not y0.numel() or y0.is_complex() or t.ndim > 1:
        raise InputError(
            "trajectories draws a real tensor y0 of shape (B, D) or (D,), over times (T,). "
            "Wrap the field so that its state is one."
        )
    width = y0.shape[-1]
    dims = list(range(min(2, width)) if dims is None else dims)
    if len(dims) not in (1, 2) or len({d % width for d in dims if -width <= d < width}) < len(dims):
        raise InputError(f"dims is {dims}. Give one or two different dimensions, from 0 to {width - 1}.")
    return dims


def _rates(field: Any, like: Tensor, centre: np.ndarray, dims: list[int], options: dict[str, Any]) -> Rates:
    """The field in `dims` at any number of points, by calls of the one shape that it is known to take."""
    rows = like.numel() // like.shape[-1]
    per_row = (len(like), *[1] * (like.ndim - 1)) if options.get("per_sample") else ()

    def rates(t: float, points: np.ndarray) -> np.ndarray:
        states = np.tile(centre, (len(points), 1))
        states[:, dims] = points
        padded = np.resize(states, (-(-len(states) // rows), *like.shape))
        calls = (
            field(like.new_full(per_row, t), y, *options.get("args", ()))
            for y in moved(torch.from_numpy(padded), like.device, like.dtype)
        )
        values = torch.stack([value.clone() for value in calls]).reshape(-1, like.shape[-1])
        return values[: len(states)].cpu().double().numpy(force=True)[:, dims]

    return rates


def _phase_arrows(ax: Axes, rates: Rates, dims: list[int], times: np.ndarray) -> None:
    x, y = np.meshgrid(np.linspace(*ax.get_xlim(), _ARROWS), np.linspace(*ax.get_ylim(), _ARROWS))
    points = np.stack([x.ravel(), y.ravel()], 1)
    ax.quiver(*points.T, *rates(float(times[0]), points).T, **_ARROW_STYLE)
    ax.set(xlabel=f"y[{dims[0]}]", ylabel=f"y[{dims[1]}]")


def _slopes(ax: Axes, rates: Rates, dims: list[int], times: np.ndarray) -> None:
    low, high = ax.get_ylim()
    t, y = np.meshgrid(np.linspace(times[0], times[-1], _ARROWS), np.linspace(low, high, _ARROWS))
    slope = np.hstack([rates(float(time), y[:, :1]) for time in t[0]])
    # Arrows of one length on the page, whatever the units of the two axes.
    length = np.hypot(1, slope * abs(times[-1] - times[0]) / (high - low))
    ax.quiver(t, y, 1 / length, slope / length, **_ARROW_STYLE)
    ax.set(xlabel="t", ylabel=f"y[{dims[0]}]")
