"""`solve`: check the input, choose a plan, run it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.choice import BackendChoice
from odeflow.control.controller import Controller
from odeflow.field.ambient import outside_compile
from odeflow.field.cost import with_cost
from odeflow.field.mass import with_mass
from odeflow.gradients.adjoint import Adjoint
from odeflow.gradients.backprop import Backprop
from odeflow.gradients.base import Gradient
from odeflow.gradients.checkpoint import Checkpoint
from odeflow.methods.base import Method
from odeflow.methods.registry import resolve_method
from odeflow.methods.tableau import Tableau
from odeflow.problem import checks as inputs
from odeflow.problem import times
from odeflow.problem.devices import time_device
from odeflow.problem.errors import InputError
from odeflow.problem.hybrid import Event, Jumps
from odeflow.problem.layout import working_dtype
from odeflow.problem.problem import Outcome, Problem
from odeflow.problem.solution import Solution, Stats
from odeflow.problem.status import failure
from odeflow.problem.tree import Tree, leaves_of, rebuild

_GRADIENTS: dict[str, Gradient] = {"checkpoint": Checkpoint(), "adjoint": Adjoint(), "backprop": Backprop()}
_CONTROLLER = Controller()


@outside_compile
def solve(
    field: Callable[..., Tree],
    y0: Tree,
    t: Tensor | Sequence[Any],
    *,
    args: Sequence[Any] = (),
    method: str | Tableau | Method = "tsit5",
    rtol: Any = 1e-5,
    atol: Any = 1e-7,
    step_size: float | None = None,
    max_steps: int = 100_000,
    gradient: str | Gradient = "checkpoint",
    backend: str = "eager",
    per_sample: bool | None = None,
    stops: Tensor | Sequence[Any] | None = None,
    jumps: Jumps | None = None,
    events: Event | Sequence[Event] = (),
    running_cost: Callable[..., Tensor] | None = None,
    mass: Tensor | None = None,
    dense: bool = False,
    on_failure: str = "raise",
    controller: Controller | None = None,
) -> Solution:
    """Solves y′ = field(t, y, *args) from y(t[0]) = y0.

    Args:
        field: Any callable or module. Every tensor that it reaches gets its gradient.
        y0: A tensor, or a tuple, list or dict of them.
        t: The output times, monotone either way, repeats allowed: `(T,)`, or `(T, B)` with a column per
            sample, padded by repeating its last time.
        args: Passed on to the field, the cost and the events.
        method: A name, or a `Tableau`.
        rtol: A step's error is kept below atol + rtol·|y|. A number, a tensor, or one per member of `y0`.
        atol: Likewise.
        step_size: Selects fixed steps of this size.
        max_steps: The most steps that a clock may try.
        gradient: "checkpoint", "adjoint" or "backprop"; or a `Checkpoint` or `Adjoint` with options.
        backend: "eager", "native" or "graph" runs there or raises; "auto" takes the fastest that accepts.
        per_sample: True gives each row its own clock, and the field a `t` of shape `(B, 1, ...)`. False
            gives one clock. None gives one each if any times are 2-D, or if the native backend has proved
            the rows independent.
        stops: Times to land on, `(K,)` or `(K, B)`; the field may be discontinuous there.
        jumps: Changes of the state at known times.
        events: Things that happen where a condition crosses zero.
        running_cost: `cost(t, y, *args)`, integrated in the same solve into `Solution.cost`.
        mass: The constant M in M·y′ = field, possibly singular: `(n, n)` on the state's last dimension, or
            `(B, n, n)`.
        dense: Makes the solution callable at any time.
        on_failure: "raise" a `SolveError`, or "status": failed clocks hold NaN, and the others go on.
        controller: Options of the step-size control.

    Example:
        >>> solution = solve(lambda t, y: -y, torch.ones(1), [0, 1])
        >>> round(solution.ys[-1].item(), 4)
        0.3679
    """
    if on_failure not in ("raise", "status"):
        raise InputError(f'on_failure is {on_failure!r}. Choose "raise" or "status".')
    strategy, choice = _strategy(gradient), BackendChoice(backend)
    problem = pose(field, y0, t, args, method, rtol, atol, step_size, max_steps, per_sample, controller)
    if stops is not None or jumps is not None or events or dense:
        problem = _hybrid(problem, stops, jumps, events, dense)
    if mass is not None:
        problem = with_mass(problem, mass)
    if running_cost is not None:
        problem = with_cost(problem, running_cost)
    is_empty = not any(leaf.numel() for leaf in leaves_of(problem.y0))
    outcome = _empty_outcome(problem) if is_empty else choice.settle(lambda: strategy.solve(problem, choice))
    if on_failure == "raise":
        raise_failure(outcome)
    return _solution(problem, outcome, running_cost is not None, choice)


def pose(
    field: Callable[..., Tree],
    y0: Tree,
    t: Any,
    args: Sequence[Any],
    method: str | Tableau | Method,
    rtol: Any,
    atol: Any,
    step_size: float | None,
    max_steps: int,
    per_sample: bool | None,
    controller: Controller | None,
) -> Problem:
    """The plain initial value problem of `solve`'s arguments, checked."""
    if not callable(field):
        raise InputError(
            f"The field is a {type(field).__name__}. Pass a function or module, as in solve(field, y0, t)."
        )
    if not isinstance(args, tuple | list):
        raise InputError(f"args is a {type(args).__name__}. Pass a tuple, as in args=(value,).")
    y0, leaves = inputs.checked_state(y0, t)
    t, dtype, method = times.as_times("t", t), working_dtype(leaves), resolve_method(method)
    per_sample = inputs.checked_clocks(per_sample, leaves, {"t": t.shape[1]} if t.ndim == 2 else {})
    rtol, atol = inputs.checked_tolerance("rtol", rtol, y0), inputs.checked_tolerance("atol", atol, y0)
    step_size = _checked_steps(method, step_size, max_steps)
    if step_size is None:
        rtol = inputs.within_reach(rtol, atol, leaves, dtype)
    host = times.output_times(t)
    time_dtype, controller = times.field_time_dtype(t, host, dtype), controller or _CONTROLLER
    return Problem(
        field,
        tuple(args),
        y0,
        t,
        host,
        time_dtype,
        method,
        controller,
        rtol,
        atol,
        step_size,
        int(max_steps),
        per_sample,
    )


def _checked_steps(method: Method, step_size: float | None, max_steps: int) -> float | None:
    if not 1 <= max_steps < math.inf:
        raise InputError(f"max_steps is {max_steps}. Allow a finite number of steps, at least one.")
    if step_size is None:
        if method.error_order is None:
            raise InputError(
                f"The method {method.name!r} takes fixed steps. "
                'Give a step_size, or use an adaptive one such as "tsit5".'
            )
        return None
    if not 0 < step_size < math.inf:
        raise InputError(f"step_size is {step_size}. Give a positive size; the direction follows from t.")
    return float(step_size)


def _strategy(gradient: str | Gradient) -> Gradient:
    strategy = _GRADIENTS.get(gradient) if isinstance(gradient, str) else gradient
    if not isinstance(strategy, Gradient):
        raise InputError(f"Unknown gradient {gradient!r}. Choose one of {', '.join(_GRADIENTS)}.")
    return strategy


def _hybrid(
    problem: Problem, stops: Any, jumps: Jumps | None, events: Event | Sequence[Event], dense: bool
) -> Problem:
    """Completes a problem that is still being posed."""
    problem.events, problem.dense = leaves_of(events), dense
    if not all(isinstance(event, Event) for event in problem.events) or not isinstance(jumps, Jumps | None):
        raise InputError(
            "Wrap each condition as odeflow.Event(condition), and jumps as odeflow.Jumps(times, deltas)."
        )
    given = {"stops": stops, "Jumps.times": jumps and jumps.times}
    found = {name: times.as_times(name, value) for name, value in given.items() if value is not None}
    columns = {name: value.shape[1] for name, value in found.items() if value.ndim == 2}
    problem.per_sample = inputs.checked_clocks(problem.per_sample, leaves_of(problem.y0), columns)
    if stops is not None and len(found["stops"]):
        problem.stops = times.stop_times(found["stops"], problem.t)
    if jumps is not None and (count := len(found["Jumps.times"])):
        problem.jump_times = times.stop_times(found["Jumps.times"], problem.t)
        problem.jump_deltas = times.jump_deltas(jumps, count, problem.y0)
    return problem


def _empty_outcome(problem: Problem) -> Outcome:
    leaves = leaves_of(problem.y0)
    zeros = np.zeros(len(leaves[0]) if problem.per_sample else 1, np.int64)

    def path(times: Tensor) -> list[Tensor]:
        return [leaf.expand(len(times), *leaf.shape).clone() for leaf in leaves]

    stats = Stats(0, torch.from_numpy(zeros), torch.from_numpy(zeros))
    return Outcome(path(problem.t), zeros, zeros, stats, path=path if problem.dense else None)


def raise_failure(outcome: Outcome) -> None:
    """Raises the `SolveError` of the first clock that failed, if one did."""
    if np.count_nonzero(outcome.status):
        failed = np.flatnonzero(outcome.status)
        sample = int(failed[0]) if len(outcome.status) > 1 else outcome.culprit
        raise failure(outcome.status[failed[0]], float(outcome.reached_t[failed[0]]), sample, len(failed))


def _solution(problem: Problem, outcome: Outcome, has_cost: bool, choice: BackendChoice) -> Solution:
    def state(leaves: Sequence[Tensor]) -> Tree:
        return rebuild(problem.y0[0] if has_cost else problem.y0, leaves)

    def path(at: Any) -> Tree:
        assert outcome_path is not None
        at = inputs.as_tensor("The times", at)
        checked = times.as_times("The times", at)
        leaves = outcome_path(checked[:, None] if checked.ndim == 1 else checked)
        return state([leaf if at.ndim else leaf[0] for leaf in leaves])

    outcome_path, event_t = outcome.path, outcome.event_t
    if event_t is None:
        device = time_device(problem.time_dtype, outcome.ys[0].device, per_sample=False)
        event_t = torch.full(outcome.status.shape, torch.nan, dtype=problem.time_dtype, device=device)
    status, cost = torch.from_numpy(outcome.status), outcome.ys[-1][-1] if has_cost else None
    return Solution(
        state(outcome.ys), problem.t, status, outcome.stats, cost, event_t, choice.name, choice.reason,
        path if outcome_path else None,
    )  # fmt: skip
