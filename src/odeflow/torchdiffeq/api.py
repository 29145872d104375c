"""The four functions of torchdiffeq."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from odeflow.backends.choice import resolve_backend
from odeflow.control.units import DefaultAtol
from odeflow.field.ambient import outside_compile
from odeflow.problem.checks import as_tensor, checked_tolerance, checked_tolerances, tightest
from odeflow.problem.devices import moved
from odeflow.problem.errors import InputError
from odeflow.problem.pose import pose
from odeflow.problem.problem import Problem
from odeflow.problem.schedule import strictly_within
from odeflow.problem.solution import dense_output
from odeflow.problem.times import as_times
from odeflow.problem.tree import Tree, leaves_of, rebuild
from odeflow.solve import solve
from odeflow.torch_private.transforms import is_transformed
from odeflow.torchdiffeq.adjoint import RecipeAdjoint, adjoint_norm, declared
from odeflow.torchdiffeq.call import Request
from odeflow.torchdiffeq.errors import InputAssertion
from odeflow.torchdiffeq.events import event_time, until_event
from odeflow.torchdiffeq.solvers import read_recipe
from odeflow.torchdiffeq.states import LenientField, contiguous, promoted, tolerance

Given = Mapping[str, Any] | None

_ATOL = DefaultAtol(1e-9)

_default_backend = "auto"


def set_default_backend(backend: str) -> None:
    """Chooses the backend of the calls whose `options` name none."""
    global _default_backend
    resolve_backend(backend)
    _default_backend = backend


@outside_compile
def odeint(
    func: Callable[..., Tree],
    y0: Tree,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = _ATOL,
    method: str | None = None,
    options: Given = None,
    event_fn: Callable[..., Tensor] | None = None,
) -> Any:
    """Solves y′ = func(t, y) from y(t[0]) = y0, and differentiates the steps taken.

    Args:
        y0: A tensor, or a tuple of tensors.
        t: The output times, increasing or decreasing.
        method: A name in `SOLVERS`; "dopri5" by default.
        options: Those of the method, and "backend".
        event_fn: Ends the solve where any entry of `event_fn(t, y)` crosses zero. `t` then holds the start,
            and one more time that gives the direction.

    Returns:
        The states, shaped like `y0` with a leading `len(t)`; with `event_fn`, the event's time before them.

    Example:
        >>> round(odeint(lambda t, y: -y, torch.ones(1), torch.tensor([0.0, 1.0]))[-1].item(), 4)
        0.3679
    """
    call = _call(func, y0, t, rtol, atol, method, options)
    if call.recipe.is_scipy and torch.is_grad_enabled():
        call = replace(call, adjoint=RecipeAdjoint(call.recipe, call.tolerances, False, call.outputs, {}))
    return _result(call, event_fn)


@outside_compile
def odeint_adjoint(
    func: Callable[..., Tree],
    y0: Tree,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = _ATOL,
    method: str | None = None,
    options: Given = None,
    event_fn: Callable[..., Tensor] | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: Given = None,
    adjoint_params: Iterable[Tensor] | None = None,
) -> Any:
    """`odeint`, with its gradient from a solve backward in time, in memory that does not grow with the steps.

    Args:
        adjoint_rtol: That of the backward solve. Like the next three, it defaults to the forward solve's.
        adjoint_options: Its "norm" may be "seminorm", which leaves the parameters out of the error control.
        adjoint_params: The parameters to differentiate; by default all that `func`, a module, reads. Tensors
            that are no `nn.Parameter` get their gradient whether they are listed or not.
    """
    if adjoint_params is None and not isinstance(func, nn.Module):
        raise InputError(
            "func must be an instance of nn.Module, or its parameters must be given as adjoint_params. "
            "If it has none, pass adjoint_params=()."
        )
    if adjoint_method not in (None, method or "dopri5") and options is not None and adjoint_options is None:
        raise InputError(
            "adjoint_method differs from method, so options do not carry over. Pass adjoint_options."
        )
    call = _call(func, y0, t, rtol, atol, method, options)
    if not torch.is_grad_enabled() or is_transformed():
        return _result(call, event_fn)
    if adjoint_options is None:
        adjoint_options = {name: value for name, value in (options or {}).items() if name != "norm"}
    listed = func.parameters() if adjoint_params is None else adjoint_params  # type: ignore[attr-defined]
    parameters = [parameter for parameter in listed if parameter.requires_grad]
    tolerances = adjoint_rtol, adjoint_atol
    adjoint = _adjoint(call, tolerances, adjoint_method or method, adjoint_options, parameters)
    call = replace(call, adjoint=adjoint, listed=None if adjoint_params is None else parameters)
    return _result(call, event_fn)


def odeint_event(
    func: Callable[..., Tree],
    y0: Tree,
    t0: Tensor,
    *,
    event_fn: Callable[..., Tensor],
    reverse_time: bool = False,
    odeint_interface: Callable[..., Any] = odeint,
    **kwargs: Any,
) -> Any:
    """Solves from `t0` until `event_fn(t, y)` crosses zero.

    Returns:
        The event's time, and the states at `t0` and at the event. Gradients account for the event's moving.
    """
    start = as_times("t0", t0).reshape(-1)
    # Far from zero, a step of one would be lost in rounding.
    step = (4 * torch.finfo(start.dtype).eps * start.detach().abs()).clamp_min(1)
    t = torch.cat([start, start.detach() + (-step if reverse_time else step)])
    return odeint_interface(func, y0, t, event_fn=event_fn, **kwargs)


@outside_compile
def odeint_dense(
    func: Callable[..., Tree],
    y0: Tree,
    t0: Tensor | float,
    t1: Tensor | float,
    *,
    rtol: Any = 1e-7,
    atol: Any = _ATOL,
    method: str | None = None,
    options: Given = None,
) -> Callable[[Any], Tree]:
    """Solves from `t0` to `t1`, and returns the solution as a function of a time, or of a tensor of times."""
    call = _call(func, y0, as_tensor("t0 and t1", [t0, t1]).reshape(2), rtol, atol, method, options)
    if call.recipe.is_scipy:
        raise InputError('"scipy_solver" has no dense output. Use a method such as "dopri5".')
    path = replace(call, problem=call.problem.with_schedule(dense=True)).solve().path
    assert path is not None
    states = dense_output(path, call.problem.y0)

    def solution(t_eval: Any) -> Tree:
        times = as_tensor("t_eval", t_eval)
        return contiguous(states(times.flatten() if times.ndim else times))

    return solution


def _call(func: Any, y0: Tree, t: Any, rtol: Any, atol: Any, method: str | None, options: Given) -> Request:
    try:
        t = as_times("t", t)
        if t.ndim != 1:
            raise InputError(f"t must be one dimensional, but has shape {tuple(t.shape)}.")
        recipe = read_recipe(method, options, func, t.dtype)
        problem = pose(func, promoted(y0), t, per_sample=False)
        given = tolerance("rtol", rtol, problem.y0), tolerance("atol", atol, problem.y0)
        tolerances = checked_tolerances(*given, problem.y0, not recipe.is_fixed)
    except InputError as error:
        raise InputAssertion(str(error)) from None
    times = problem.schedule.times[:, 0]
    if recipe.stops is not None:
        problem = problem.with_schedule(stops=strictly_within(recipe.stops, times))
    backend = (options or {}).get("backend", _default_backend)
    return Request(problem, recipe, tolerances, backend, times, isinstance(atol, DefaultAtol))


def _adjoint(
    call: Request,
    given: Iterable[Any],
    method: str | None,
    options: Mapping[str, Any],
    parameters: list[Tensor],
) -> RecipeAdjoint:
    chosen = options.get("norm")
    if not (chosen is None or callable(chosen) or chosen == "seminorm"):
        raise InputError(f'The adjoint\'s norm is {chosen!r}. Give a function, or "seminorm".')
    problem = call.problem
    recipe = read_recipe(method, options, problem.terms.field, problem.schedule.t.dtype, "_adjoint")
    pairs = zip(given, call.tolerances, strict=True)
    norm = adjoint_norm(chosen, call.recipe.norm, problem.y0)
    return RecipeAdjoint(
        recipe=recipe,
        tolerances=[forward if own is None else _tightest(own) for own, forward in pairs],
        is_fixed=recipe.is_fixed or call.recipe.is_fixed,
        outputs=call.outputs,
        inherits_atol=tuple(given)[1] is None,
        options={**options, "norm": norm},
        parameters=parameters,
        controls_all=not callable(chosen),
        default_norm=None if callable(chosen) else norm,
        seminorm=chosen == "seminorm",
    )


def _tightest(given: Any) -> Any:
    name = "An adjoint tolerance"
    return checked_tolerance(name, tightest([as_tensor(name, part) for part in leaves_of(given)]), None)


def _without_span(problem: Problem) -> Tree:
    """Every output is y0, but has a gradient by the times. Any method's step of no length gives it."""
    field = LenientField(problem.terms.field, problem.y0, None)
    return solve(
        field, problem.y0, problem.schedule.t, step_size=1.0, gradient="backprop", backend="eager"
    ).ys


def _result(call: Request, event_fn: Callable[..., Tensor] | None) -> Any:
    y0 = call.problem.y0
    t = call.problem.schedule.t
    has_span = call.outputs[0] != call.outputs[-1]
    posed = call if event_fn is None else until_event(call, event_fn)
    if not has_span and (t.requires_grad or is_transformed()):
        return contiguous(_without_span(call.problem))
    if posed is None or not has_span or not any(leaf.numel() for leaf in leaves_of(y0)):
        ys = rebuild(y0, [torch.stack([leaf] * len(t)) for leaf in leaves_of(y0)])
        return ys if event_fn is None else (t[0].clone(), ys)
    outcome = posed.solve()
    ys = declared(call.adjoint, y0, outcome.ys) if call.adjoint else contiguous(rebuild(y0, outcome.ys))
    return ys if event_fn is None else (moved(event_time(outcome), t.device, t.dtype), ys)
