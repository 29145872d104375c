"""The four functions of torchdiffeq."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from odeflow.backends.choice import BackendChoice
from odeflow.field.ambient import outside_compile
from odeflow.gradients.backprop import Backprop
from odeflow.problem.checks import as_tensor, tightest
from odeflow.problem.devices import moved
from odeflow.problem.errors import InputError
from odeflow.problem.problem import Problem
from odeflow.problem.times import as_times
from odeflow.problem.tree import Tree, leaves_of, rebuild
from odeflow.solve import pose, solve
from odeflow.torch_private.transforms import is_transformed
from odeflow.torchdiffeq.backward import RecipeAdjoint, adjoint_norm
from odeflow.torchdiffeq.errors import InputAssertion
from odeflow.torchdiffeq.events import event_time, until_event
from odeflow.torchdiffeq.recipe import UNLIMITED
from odeflow.torchdiffeq.running import Call, declared
from odeflow.torchdiffeq.solvers import read_recipe
from odeflow.torchdiffeq.states import LenientField, contiguous, promoted, tolerance

Options = Mapping[str, Any] | None

_default_backend = "eager"


def set_default_backend(backend: str) -> None:
    """Chooses the backend of the calls whose `options` name none."""
    global _default_backend
    _default_backend = BackendChoice(backend).wanted


@outside_compile
def odeint(
    func: Callable[..., Tree],
    y0: Tree,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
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
    if call.recipe.scipy and torch.is_grad_enabled():
        adjoint = RecipeAdjoint(recipe=call.recipe, options={}, parameters=(), controls_all=False)
        call = replace(call, gradient=adjoint)
    return _result(call, event_fn)


@outside_compile
def odeint_adjoint(
    func: Callable[..., Tree],
    y0: Tree,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
    event_fn: Callable[..., Tensor] | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: Options = None,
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
    adjoint = _adjoint(
        call, adjoint_rtol, adjoint_atol, adjoint_method or method, adjoint_options, parameters
    )
    has_hooks = any(adjoint.recipe.callbacks) or not adjoint.controls_all
    call.gradient, call.needs_eager = adjoint, "adjoint callbacks or a custom norm" if has_hooks else None
    call.parameters = None if adjoint_params is None else parameters
    return _result(call, event_fn, adjoint)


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
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
) -> Callable[[Any], Tree]:
    """Solves from `t0` to `t1`, and returns the solution as a function of a time, or of a tensor of times."""
    call = _call(func, y0, as_tensor("t0 and t1", [t0, t1]).reshape(2), rtol, atol, method, options)
    if call.recipe.scipy:
        raise InputError('"scipy_solver" has no dense output. Use a method such as "dopri5".')
    call.problem.dense = True
    path, like = call.solve()[0].path, call.problem.y0

    def solution(t_eval: Any) -> Tree:
        assert path is not None
        times = as_tensor("t_eval", t_eval)
        leaves = path(as_times("t_eval", times).reshape(-1, 1))
        return contiguous(rebuild(like, [leaf if times.ndim else leaf[0] for leaf in leaves]))

    return solution


def _call(func: Any, y0: Tree, t: Any, rtol: Any, atol: Any, method: str | None, options: Options) -> Call:
    try:
        y0, t = promoted(y0), as_times("t", t)
        if t.ndim != 1:
            raise InputError(f"t must be one dimensional, but has shape {tuple(t.shape)}.")
        recipe = read_recipe(method, options, func, t.dtype)
        rtol, atol = tolerance("rtol", rtol, y0), tolerance("atol", atol, y0)
        step_size = 1.0 if recipe.is_fixed else None  # `Recipe.applied` replaces it.
        problem = pose(func, y0, t, (), recipe.method, rtol, atol, step_size, UNLIMITED, False, None)
    except InputError as error:
        raise InputAssertion(str(error)) from None
    recipe.outputs = problem.times
    return Call(problem, recipe, (options or {}).get("backend", _default_backend), Backprop())


def _adjoint(
    call: Call, rtol: Any, atol: Any, method: str | None, options: Mapping[str, Any], parameters: list[Tensor]
) -> RecipeAdjoint:
    chosen = options.get("norm")
    if not (chosen is None or callable(chosen) or chosen == "seminorm"):
        raise InputError(f'The adjoint\'s norm is {chosen!r}. Give a function, or "seminorm".')
    rtol, atol = (
        None if value is None else tightest([as_tensor("An adjoint tolerance", x) for x in leaves_of(value)])
        for value in (rtol, atol)
    )
    return RecipeAdjoint(
        rtol=rtol,
        atol=atol,
        recipe=read_recipe(method, options, call.problem.field, call.recipe.t_dtype, "_adjoint"),
        options={**options, "norm": adjoint_norm(chosen, call.recipe.norm, call.problem.y0)},
        parameters=parameters,
        controls_all=not callable(chosen),
    )


def _without_span(problem: Problem) -> Tree:
    """Every output is y0, but has a gradient by the times. Any method's step of no length gives it."""
    field = LenientField(problem.field, problem.y0, None)
    return solve(field, problem.y0, problem.t, step_size=1.0, gradient="backprop").ys


def _result(call: Call, event_fn: Callable[..., Tensor] | None, adjoint: RecipeAdjoint | None = None) -> Any:
    y0, t, times = call.problem.y0, call.problem.t, call.problem.times
    posed = call if event_fn is None else until_event(call, event_fn)
    if times[0] == times[-1] and (t.requires_grad or is_transformed()):
        return contiguous(_without_span(call.problem))
    if posed is None or times[0] == times[-1] or not any(leaf.numel() for leaf in leaves_of(y0)):
        ys = rebuild(y0, [torch.stack([leaf] * len(t)) for leaf in leaves_of(y0)])
        return ys if event_fn is None else (t[0].clone(), ys)
    outcome, run = posed.solve()
    leaves = outcome.ys if adjoint is None else declared(outcome, run, adjoint.parameters, adjoint.options)
    ys = rebuild(y0, leaves) if adjoint else contiguous(rebuild(y0, leaves))
    return ys if event_fn is None else (moved(event_time(outcome), t.device, t.dtype), ys)
