"""A solve that runs until an event, however long that takes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.devices import in_float64
from odeflow.problem.errors import InputError, warn
from odeflow.problem.hybrid import Event
from odeflow.problem.problem import Outcome
from odeflow.problem.status import Status
from odeflow.torchdiffeq.errors import InputAssertion, SolveAssertion
from odeflow.torchdiffeq.running import Call
from odeflow.torchdiffeq.states import contiguous

_HORIZON = 1e30
_MOST_FIXED_STEPS = 20_000


def until_event(call: Call, event_fn: Callable[..., Tensor]) -> Call | None:
    """The call with its end moved out of reach, or None if the event is met at the start."""
    problem, recipe = call.problem, call.recipe
    if len(problem.times) != 2 or problem.times[0] == problem.times[1]:
        raise InputError(
            f"An event needs len(t) == 2, the start and a time that gives the direction. t is {problem.t}."
        )
    if recipe.scipy:
        raise InputError('"scipy_solver" cannot stop at an event. Use a method such as "dopri5".')
    if recipe.is_fixed and recipe.step_size is None:
        raise InputAssertion(
            'An event under fixed steps requires a step_size. Pass options={"step_size": ...}.'
        )
    with torch.no_grad():
        signs = event_fn(problem.t[0], problem.y0).sign()
    if not signs.all():
        warn(
            "event_fn is zero at the start, so the solve ends there. To find the next crossing, start "
            "a little off zero, or use odeflow.solve with an odeflow.Event."
        )
        return None
    start, given_end = problem.times[:, 0]
    reach = recipe.step_size * _MOST_FIXED_STEPS if recipe.step_size else _HORIZON
    times = np.array([start, start + np.copysign(reach, given_end - start)])
    first = in_float64(problem.t[:1])
    t = torch.cat([first, first.new_tensor(times[1:])])
    # With each condition made positive, the smallest is the first to cross zero.
    event = Event(lambda t, y: (event_fn(t, contiguous(y)) * signs).min())
    return replace(
        call,
        problem=replace(problem, t=t, times=times[:, None], events=[event]),
        recipe=replace(recipe, t_dtype=torch.float64, time_scale=abs(given_end - start)),
    )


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
