"""`solve`: poses a problem, checks the options, and hands both to a gradient strategy and a backend."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.choice import resolve_backend
from odeflow.control.controller import Controller
from odeflow.control.units import DefaultAtol
from odeflow.field.ambient import outside_compile
from odeflow.field.cost import cost_tolerance, with_cost
from odeflow.field.mass import with_mass
from odeflow.field.noise import with_noise
from odeflow.gradients.adjoint import Adjoint
from odeflow.gradients.base import Gradient
from odeflow.gradients.checkpoint import Backprop, Checkpoint
from odeflow.gradients.units import solve_in_units
from odeflow.integrate.options import Options
from odeflow.methods.base import Method
from odeflow.methods.registry import method_for_noise, resolve_method
from odeflow.methods.tableau import Tableau
from odeflow.problem.checks import checked_tolerances
from odeflow.problem.devices import time_device
from odeflow.problem.errors import InputError, failure
from odeflow.problem.noise import Noise
from odeflow.problem.pose import pose
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import Event, Jumps
from odeflow.problem.solution import Outcome, Solution, Stats, dense_output
from odeflow.problem.tree import Tree, leaves_of, rebuild

_GRADIENTS: dict[str, Gradient] = {"checkpoint": Checkpoint(), "adjoint": Adjoint(), "backprop": Backprop()}
_CONTROLLER = Controller()
DEFAULT_ATOL = DefaultAtol(1e-7)


@outside_compile
def solve(
    field: Callable[..., Tree],
    y0: Tree,
    t: Tensor | Sequence[Any],
    *,
    args: Sequence[Any] = (),
    method: str | Tableau | Method | None = None,
    rtol: Any = 1e-5,
    atol: Any = DEFAULT_ATOL,
    step_size: float | None = None,
    max_steps: int = 100_000,
    gradient: str | Gradient = "checkpoint",
    backend: str = "auto",
    per_sample: bool | None = None,
    stops: Tensor | Sequence[Any] | None = None,
    jumps: Jumps | None = None,
    events: Event | Sequence[Event] = (),
    running_cost: Callable[..., Tensor] | None = None,
    mass: Tensor | None = None,
    noise: Noise | None = None,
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
        args: Passed on to the field, the diffusion, the cost and the events.
        method: A name, or a `Tableau`. The default is "tsit5", or with noise a method that suits it.
        rtol: A step's error is kept below atol + rtol·|y|. A number, a tensor, or one per member of `y0`.
        atol: Likewise. The default, 1e-7, shrinks in proportion for a state that is much smaller than one.
        step_size: Selects fixed steps of this size.
        max_steps: The most steps that a clock may try.
        gradient: "checkpoint", "adjoint" or "backprop"; or a `Checkpoint` or `Adjoint` with options.
        backend: "auto" compiles the solve where it can, and runs it in plain PyTorch otherwise. "eager",
            "native" or "graph" runs there or raises.
        per_sample: True gives each row its own clock, and the field a `t` of shape `(B, 1, ...)`. False
            gives one clock. None gives one each only if any times are 2-D.
        stops: Times to land on, `(K,)` or `(K, B)`; the field may be discontinuous there.
        jumps: Changes of the state at known times.
        events: Things that happen where a condition crosses zero.
        running_cost: `cost(t, y, *args)`, integrated in the same solve into `Solution.cost`.
        mass: The constant M in M·y′ = field, possibly singular: `(n, n)` on the state's last dimension, or
            `(B, n, n)`.
        noise: Makes the field the drift of dy = field dt + diffusion dW. It needs a `step_size`.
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
    strategy = _strategy(gradient)
    runner = resolve_backend(backend)
    if noise is None:
        method = resolve_method("tsit5" if method is None else method)
    else:
        _check_noise(noise, step_size, mass)
        method = method_for_noise(method, noise)
    step_size = _checked_steps(method, step_size, max_steps)
    problem = pose(
        field, y0, t, args, per_sample=per_sample, stops=stops, jumps=jumps, events=events, dense=dense
    )
    fits_atol = isinstance(atol, DefaultAtol) and step_size is None
    rtol, atol = checked_tolerances(rtol, atol, problem.y0, step_size is None)
    if mass is not None:
        problem = with_mass(problem, mass)
        _check_singular(problem, method)
    if noise is not None:
        problem = with_noise(problem, noise)
    if running_cost is not None:
        problem = with_cost(problem, running_cost)
        rtol, atol = map(cost_tolerance, (rtol, atol))
    options = Options(
        method=method,
        rtol=rtol,
        atol=atol,
        max_steps=int(max_steps),
        controller=controller or _CONTROLLER,
        step_size=step_size,
    )
    run = partial(strategy.solve, problem, backend=runner)
    if not any(leaf.numel() for leaf in leaves_of(problem.y0)):
        outcome = _empty_outcome(problem)
    else:
        outcome = solve_in_units(run, problem, options) if fits_atol else run(options)
    if on_failure == "raise":
        _raise_failure(outcome)
    return _solution(problem, outcome)


def _check_noise(noise: Noise, step_size: float | None, mass: Tensor | None) -> None:
    if not isinstance(noise, Noise):
        raise InputError(
            f"noise is a {type(noise).__name__}. Wrap the diffusion as odeflow.Noise(diffusion)."
        )
    if step_size is None:
        raise InputError("A solve with noise takes fixed steps. Give a step_size, such as 1/100 of the span.")
    if mass is not None:
        raise InputError(
            "mass does not work with noise. Multiply the drift and the diffusion by its inverse."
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


def _check_singular(problem: Problem, method: Method) -> None:
    if problem.terms.mass is not None and not method.is_stiff:
        raise InputError(
            f"mass is singular, so some equations are algebraic, and {method.name!r} cannot "
            'solve those. Use method="rodas5" or "kvaerno5".'
        )


def _empty_outcome(problem: Problem) -> Outcome:
    leaves = leaves_of(problem.y0)
    zeros = np.zeros(len(leaves[0]) if problem.schedule.per_sample else 1, np.int64)

    def path(times: Tensor) -> list[Tensor]:
        return [leaf.expand(len(times), *leaf.shape).clone() for leaf in leaves]

    stats = Stats(0, torch.from_numpy(zeros), torch.from_numpy(zeros))
    ys = path(problem.schedule.t)
    return Outcome(ys, zeros, zeros, stats, path=path if problem.schedule.dense else None)


def _raise_failure(outcome: Outcome) -> None:
    """Raises the `SolveError` of the first clock that failed, if one did."""
    if np.count_nonzero(outcome.status):
        failed = np.flatnonzero(outcome.status)
        sample = int(failed[0]) if len(outcome.status) > 1 else outcome.culprit
        raise failure(outcome.status[failed[0]], float(outcome.reached_t[failed[0]]), sample, len(failed))


def _solution(problem: Problem, outcome: Outcome) -> Solution:
    like = problem.y0[0] if problem.terms.has_cost else problem.y0
    event_t = outcome.event_t
    if event_t is None:
        dtype = problem.schedule.time_dtype
        device = time_device(dtype, outcome.ys[0].device, per_sample=False)
        event_t = torch.full(outcome.status.shape, torch.nan, dtype=dtype, device=device)
    return Solution(
        ys=rebuild(like, outcome.ys),
        ts=problem.schedule.t,
        status=torch.from_numpy(outcome.status),
        stats=outcome.stats,
        cost=outcome.ys[-1][-1] if problem.terms.has_cost else None,
        event_t=event_t,
        backend=outcome.backend,
        backend_reason=outcome.reason,
        _path=outcome.path and dense_output(outcome.path, like),
    )
