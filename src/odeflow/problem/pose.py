"""Poses a `Problem` from what users pass."""

from collections.abc import Callable, Sequence
from typing import Any

from odeflow.problem.checks import checked_clocks, checked_state
from odeflow.problem.errors import InputError
from odeflow.problem.layout import working_dtype
from odeflow.problem.problem import Problem, Terms
from odeflow.problem.schedule import Event, Jumps, Schedule
from odeflow.problem.times import as_times, field_time_dtype, jump_deltas, output_times, stop_times
from odeflow.problem.tree import Tree, leaves_of


def pose(
    field: Callable[..., Tree],
    y0: Tree,
    t: Any,
    args: Sequence[Any] = (),
    *,
    per_sample: bool | None = None,
    stops: Any = None,
    jumps: Jumps | None = None,
    events: Event | Sequence[Event] = (),
    dense: bool = False,
) -> Problem:
    """The problem of those arguments of `solve`, checked."""
    events = leaves_of(events) if events else ()
    _check_kinds(field, args, jumps, events)
    y0, leaves = checked_state(y0, t)
    t = as_times("t", t)
    stops = None if stops is None else as_times("stops", stops)
    jump_times = None if jumps is None else as_times("Jumps.times", jumps.times)
    may_part = per_sample is None
    per_sample = checked_clocks(per_sample, leaves, {"t": t, "stops": stops, "Jumps.times": jump_times})
    times = output_times(t)
    schedule = Schedule(
        t=t,
        times=times,
        time_dtype=field_time_dtype(t, times, working_dtype(leaves)),
        per_sample=per_sample,
        stops=stop_times(stops, t),
        jump_times=stop_times(jump_times, t),
        jump_deltas=() if jumps is None or jump_times is None else jump_deltas(jumps, len(jump_times), y0),
        events=events,
        dense=dense,
        may_part=may_part,
    )
    return Problem(Terms(field, tuple(args)), y0, schedule)


def _check_kinds(field: Any, args: Any, jumps: Any, events: Sequence[Any]) -> None:
    if not callable(field):
        raise InputError(
            f"The field is a {type(field).__name__}. Pass a function or module, as in solve(field, y0, t)."
        )
    if not isinstance(args, (tuple, list)):
        raise InputError(f"args is a {type(args).__name__}. Pass a tuple, as in args=(value,).")
    has_strays = events and not all(isinstance(event, Event) for event in events)
    if has_strays or not (jumps is None or isinstance(jumps, Jumps)):
        raise InputError(
            "Wrap each condition as odeflow.Event(condition), and jumps as odeflow.Jumps(times, deltas)."
        )
