"""Makes stops of the knots of the signals that a field reads at its own t."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.compiled import with_grid_as_stops
from odeflow.field.signals.checks import check_unchanged
from odeflow.field.signals.pieces import Spline
from odeflow.integrate.options import Options
from odeflow.problem.columns import SortedColumns
from odeflow.problem.devices import in_float64
from odeflow.problem.errors import GradientError
from odeflow.problem.knots import STEPS_PER_KNOT, Knots, Signals, identity
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import Schedule
from odeflow.torch_private.transforms import is_differentiated, is_transformed, to_host

_APART = 8
"""Knots that tie are moved so many roundings of a float64 apart."""

_CLEAR = 3
"""A knot keeps so many roundings of the field's t before another stop, where the field may switch too."""


class _Stretch(NamedTuple):
    """The knots that lie within the span. `rows` is `[N, columns]`, and counts where it `is_inside`."""

    knots: Knots
    rows: np.ndarray
    is_inside: np.ndarray

    @property
    def places(self) -> np.ndarray:
        """Those of the `rows` among the flattened knots."""
        columns = self.knots.given.shape[1]
        return self.rows * columns + np.arange(columns)

    def stops(self) -> Tensor:
        """`[N, columns]`, with NaN for padding, and with the gradient of the times."""
        stops = torch.from_numpy(np.where(self.is_inside, self.knots.bounds.ravel()[self.places], np.nan))
        if not _is_learned(self.knots.times):
            return stops
        times = in_float64(self.knots.times).flatten()
        times = times[torch.from_numpy(self.places).to(times.device)].cpu()
        return stops + (times - times.detach()).nan_to_num(0)


def with_knots(problem: Problem, options: Options, splines: Sequence[Spline]) -> tuple[Problem, Options]:
    """The problem that lands on the knots of those signals, and the options that allow for that."""
    if not splines:
        return problem, options
    problem, options = with_room_for(problem, options, 0)
    schedule = problem.schedule
    for spline in splines:
        check_unchanged(spline)
    stretches = [_stretch(knots, schedule) for knots in _distinct([spline.times for spline in splines])]
    moving = schedule.stops, schedule.jump_times, *(spline.times for spline in splines)
    if problem.terms.noise:
        _check_steady_jumps(splines)
    elif any(times is not None and _is_learned(times) for times in moving):
        _break_ties(stretches, schedule)
    parts = [stretch.stops().detach() if problem.terms.noise else stretch.stops() for stretch in stretches]
    stops, own, places = _by_clock(parts) if schedule.per_sample else _on_one_clock(parts, schedule)
    learned = sum(x.numel() for spline in splines for x in spline[:2] if _is_learned(x))
    signals = Signals([stretch.knots for stretch in stretches], len(stops), own, places, learned)
    return with_room_for(problem.with_more_stops(stops).with_schedule(signals=signals), options, len(stops))


def with_room_for(problem: Problem, options: Options, knots: int) -> tuple[Problem, Options]:
    """With the steps that so many knots may take, and with stops for any grid, so that knots can join it."""
    problem, options = with_grid_as_stops(problem, options)
    options = options._replace(max_steps=options.max_steps + STEPS_PER_KNOT * knots)
    return problem.with_schedule(stops_are_grid=False), options


def _check_steady_jumps(splines: Sequence[Spline]) -> None:
    """With noise, a stop has no gradient. That of a knot is zero, unless its signal jumps there."""
    for spline in splines:
        jumps = spline.kind == "hold" or spline.order > 0
        if jumps and is_differentiated(spline.times):
            raise GradientError(
                "A path with noise has no derivative by the times at which a Signal jumps. Detach its times, "
                'or use kind="linear".'
            )


def _is_learned(tensor: Tensor) -> bool:
    return is_transformed() or (tensor.requires_grad and torch.is_grad_enabled())


def _distinct(tensors: Sequence[Tensor]) -> list[Knots]:
    """Equal times count once, unless they may have different gradients."""
    found: dict[object, Knots] = {}
    for times in {id(times): times for times in tensors}.values():
        knots = Knots.of(times)
        memory = identity(times) if times.requires_grad or is_transformed() else None
        found.setdefault((knots.given.shape, knots.given.tobytes(), memory), knots)
    return list(found.values())


def _stretch(knots: Knots, schedule: Schedule) -> _Stretch:
    low, high = np.sort(schedule.times[[0, -1]], 0) + np.zeros(knots.given.shape[1])
    columns = SortedColumns(knots.given)
    first = columns.count_up_to(low)
    last = columns.count_below(high)
    rows = first + np.arange((last - first).max())[:, None]
    return _Stretch(knots, np.minimum(rows, len(knots.given) - 1), rows < last)


def _given(schedule: Schedule) -> np.ndarray:
    parts = [to_host(times).ravel() for times in (schedule.stops, schedule.jump_times) if times is not None]
    times = np.unique(np.concatenate([np.empty(0), *parts]))
    return times[np.isfinite(times)]


def _break_ties(stretches: Sequence[_Stretch], schedule: Schedule) -> None:
    """Moves knots a little earlier, until each has a stop of its own.

    A stop's gradient is what the field changes by across it, so only one thing may change there.
    """
    places = [np.unique(stretch.places[stretch.is_inside]) for stretch in stretches]
    parts = [stretch.knots.given.ravel()[own] for stretch, own in zip(stretches, places, strict=True)]
    given = _given(schedule)
    times = np.concatenate([*parts, given])
    has_end = schedule.time_scale is None
    reach = np.abs(schedule.times[[0, -1]] if has_end else times).max(initial=0)
    gaps = np.full(len(times), _APART * np.spacing(reach))
    gaps[len(times) - len(given) :] += _CLEAR * torch.finfo(schedule.time_dtype).eps * np.abs(given)
    moved = np.split(_spaced(times, gaps), np.cumsum([len(part) for part in parts]))
    for stretch, own, bounds in zip(stretches, places, moved, strict=False):
        stretch.knots.bounds = stretch.knots.given.copy()
        stretch.knots.bounds.flat[own] = bounds


def _spaced(times: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """The latest times, none later than those given, of which each has its gap free before it."""
    order = np.argsort(times, kind="stable")[::-1]
    room = np.cumsum(gaps[order]) - gaps[order]
    keys = times[order] + room
    least = np.minimum.accumulate(keys)
    spaced = np.empty_like(times)
    spaced[order] = np.where(least < keys, least - room, times[order])
    return spaced


def _by_clock(parts: Sequence[Tensor]) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """Each clock's stops in its column. No row's are mixed with another's, so none need be told apart."""
    columns = max(part.shape[1] for part in parts)
    return torch.cat([part.expand(-1, columns) for part in parts]), np.empty((0, 1)), np.empty(0, int)


def _on_one_clock(parts: Sequence[Tensor], schedule: Schedule) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """Every sample's stops in one column, and the `own` and the `places` of `Signals`."""
    none = torch.from_numpy(np.empty((0, 1)))
    shared = torch.cat([none, *(part for part in parts if part.shape[1] == 1)])
    shared = shared[torch.from_numpy(_new(to_host(shared), _given(schedule)))]
    own = [part for part in parts if part.shape[1] > 1]
    flat = torch.cat([none, *(part.reshape(-1, 1) for part in own)])
    places = _new(to_host(flat), np.concatenate([to_host(shared)[:, 0], _given(schedule)]))
    # Rows can have their own clocks only if all signals have one number of samples.
    is_alike = len({part.shape[1] for part in own}) == 1
    by_row = to_host(flat).reshape(-1, own[0].shape[1]) if is_alike else np.empty((0, 1))
    return torch.cat([flat[torch.from_numpy(places)], shared]), by_row, places


def _new(times: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The place of each distinct time that is not yet known."""
    distinct, places = np.unique(times, return_index=True)
    return places[~np.isnan(distinct) & ~np.isin(distinct, known)]
