"""A solve that runs until an event, however long that takes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.devices import in_float64
from odeflow.problem.errors import InputError, Status, warn
from odeflow.problem.schedule import Event, strictly_within
from odeflow.problem.solution import Outcome
from odeflow.torchdiffeq.call import Request
from odeflow.torchdiffeq.errors import InputAssertion, SolveAssertion
from odeflow.torchdiffeq.states import contiguous

_HORIZON = 1e30
_MOST_FIXED_STEPS = 20_000


def until_event(call: Request, event_fn: Callable[..., Tensor]) -> Request | None:
    """The call with its end moved out of reach, or None if the event is met at the start."""
    schedule = call.problem.schedule
    grid = call.recipe.grid
    if len(schedule.times) != 2 or schedule.times[0] == schedule.times[1]:
        raise InputError(
            f"An event needs len(t) == 2, the start and a time that gives the direction. t is {schedule.t}."
        )
    if call.recipe.is_scipy:
        raise InputError('"scipy_solver" cannot stop at an event. Use a method such as "dopri5".')
    if grid and grid.step_size is None:
        raise InputAssertion(
            'An event under fixed steps requires a step_size. Pass options={"step_size": ...}.'
        )
    with torch.no_grad():
        signs = event_fn(schedule.t[0], call.problem.y0).sign()
    if not signs.all():
        warn(
            "event_fn is zero at the start, so the solve ends there. To find the next crossing, start "
            "a little off zero, or use odeflow.solve with an odeflow.Event."
        )
        return None
    start, given_end = schedule.times[:, 0]
    reach = grid.step_size * _MOST_FIXED_STEPS if grid and grid.step_size else _HORIZON
    times = np.array([start, start + np.copysign(reach, given_end - start)])
    first = in_float64(schedule.t[:1])
    t = torch.cat([first, first.new_tensor(times[1:])])
    # With each condition made positive, the smallest is the first to cross zero.
    event = Event(lambda t, y: (event_fn(t, contiguous(y)) * signs).min())
    problem = call.problem.with_schedule(
        t=t,
        times=times[:, None],
        stops=strictly_within(call.recipe.stops, times),
        events=[event],
        time_scale=abs(given_end - start),
    )
    recipe = replace(call.recipe, grid=grid and replace(grid, dtype=torch.float64))
    return replace(call, problem=problem, recipe=recipe)


def event_time(outcome: Outcome) -> Tensor:
    """When the event fired."""
    assert outcome.event_t is not None
    if outcome.event_t.isnan():
        raise SolveAssertion(
            f"max_num_steps exceeded: event_fn has not crossed zero by t = {outcome.reached_t[0]:g}. "
            "Check it, or add an end time to its conditions. "
            f"Fixed-step methods give up after {_MOST_FIXED_STEPS} steps.",
            Status.MAX_STEPS,
            float(outcome.reached_t[0]),
        )
    return outcome.event_t[0]
