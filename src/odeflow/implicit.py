"""`solve_implicit`: equations h(t, y, y′) = 0, posed to `solve` with a singular mass matrix."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from odeflow.control.norm import spread
from odeflow.control.units import DefaultAtol, fitted_atol, known_sizes
from odeflow.field.ambient import outside_compile, without_autocast
from odeflow.linalg.jacobian import equilibrated, jacobian, recording
from odeflow.linalg.jacobian import times as product
from odeflow.linalg.newton import EXACT_ORDERS, Function, damped_newton, through_root
from odeflow.methods.registry import resolve_method
from odeflow.problem.checks import checked_tolerance
from odeflow.problem.devices import moved, time_device
from odeflow.problem.errors import InputError
from odeflow.problem.layout import Layout, shared_rows
from odeflow.problem.pose import pose
from odeflow.problem.problem import Problem
from odeflow.problem.scatter import scattered
from odeflow.problem.schedule import Schedule, wrapped
from odeflow.problem.solution import Solution
from odeflow.problem.tree import Tree, leaves_of, rebuild
from odeflow.solve import DEFAULT_ATOL, solve
from odeflow.torch_private.transforms import is_transformed, to_host


@outside_compile
def solve_implicit(
    residual: Callable[..., Tree],
    y0: Tree,
    t: Tensor | Sequence[Any],
    initial: Callable[..., Tree] | None = None,
    *,
    ydot0: Tree | None = None,
    args: Sequence[Any] = (),
    method: Any = "rodas5",
    rtol: Any = 1e-5,
    atol: Any = DEFAULT_ATOL,
    per_sample: bool | None = None,
    **options: Any,
) -> Solution:
    """Solves residual(t, y, y′, *args) = 0, an implicit ODE or a DAE of index 1.

    With Q the projector on the derivatives that the residual does not use, this is the system

        (I - Q)·y′ = v,    0 = residual(t, y, v),

    of index 1 in (y, v). Q must be the same at all times and states.

    Args:
        residual: Returns a tree shaped like `y0`. Every tensor that it reaches gets its gradient.
        y0: The first state. Its algebraic variables are only a guess, and with `initial` all of it is.
        t: As for `solve`.
        initial: `initial(y0, *args) = 0` fixes the first state, together with the algebraic equations.
            Every tensor that it reaches gets its gradient too.
        ydot0: A guess at the first y′, where the residual has several roots or is flat at zero, the default.
        method: "rodas5" or "kvaerno5".
        options: Those of `solve`, except `mass`. So are `args`, `rtol`, `atol` and `per_sample`.

    Example:
        >>> solution = solve_implicit(lambda t, y, ydot: ydot.sinh() + y.sinh(), torch.ones(1), [0, 1])
        >>> round(solution.ys[-1].item(), 4)
        0.3679
    """
    if "mass" in options or not resolve_method(method).is_stiff:
        raise InputError(
            'solve_implicit takes method="rodas5" or "kvaerno5", and any mass inside the residual.'
        )
    given = {name: options[name] for name in ("stops", "jumps", "events") if name in options}
    problem = pose(residual, y0, t, args, per_sample=per_sample, **given)
    t = problem.schedule.t
    per_sample = problem.schedule.per_sample
    leaves = leaves_of(problem.y0)
    if not any(leaf.numel() for leaf in leaves):
        return solve(residual, y0, t, method=method, per_sample=per_sample, **options)
    with without_autocast(leaves[0].device):
        form, mass, state = _first_order(problem, initial, ydot0)
    posed = form.options(options, problem.schedule)
    posed.update(args=args, method=method, per_sample=per_sample)
    rtol = form.tolerance("rtol", rtol, 0)
    if isinstance(atol, DefaultAtol):
        sizes = known_sizes(problem._replace(y0=form.tree(state)))
        fitted = fitted_atol(float(atol), sizes, state)
        atol = fitted if isinstance(fitted, float) else rebuild(problem.y0, fitted)
    atol = form.tolerance("atol", atol, torch.inf)
    solution = solve(form.field, state, t, mass=mass, rtol=rtol, atol=atol, **posed)
    path = (lambda at: form.tree(solution(at))) if options.get("dense") else None
    return replace(solution, ys=form.tree(solution.ys), _path=path)


class _Form:
    """Translates between the user's state y and the packed `[y, v]`."""

    def __init__(self, residual: Callable[..., Tree], y0: Tree, per_sample: bool, one_row: bool) -> None:
        self.residual = residual
        self.y0 = y0
        self.layout = Layout(y0, one_row)
        self.per_sample = per_sample

    def tree(self, state: Tensor) -> Tree:
        return self.layout.tree(state[..., : self.layout.width].contiguous())

    def packed(self, y: Tree, what: str, v: Tensor | None = None) -> Tensor:
        flat = self.layout.flat(y, what)
        return torch.cat([flat, torch.zeros_like(flat) if v is None else v], -1)

    def time(self, t: Tensor) -> Tensor:
        return t.reshape(-1, *[1] * (len(self.layout.shapes[0]) - 1)) if self.per_sample else t

    def field(self, t: Tensor, state: Tensor, *args: Any) -> Tensor:
        y, v = state.chunk(2, -1)
        value = self.residual(self.time(t), self.layout.tree(y.clone()), self.layout.tree(v.clone()), *args)
        return torch.cat([v, self.layout.flat(value, "The residual")], -1)

    def tolerance(self, name: str, given: Any, of_v: float) -> Tensor:
        """The error in v is not controlled: it counts only as far as it moves y."""
        of_y = spread(self.layout, checked_tolerance(name, given, self.y0)).expand(
            self.layout.rows, self.layout.width
        )
        of_y = of_y * 0.5**0.5  # The error norm is a mean over v too.
        return torch.cat([of_y, torch.full_like(of_y, of_v)], -1)

    def options(self, options: dict[str, Any], schedule: Schedule) -> dict[str, Any]:
        """The options of `solve` that speak of the state, on the packed one."""
        events = [wrapped(event, self._of_y, self._action) for event in schedule.events]
        options = options | {"events": events}
        if options.get("running_cost") is not None:
            options["running_cost"] = self._of_y(options["running_cost"])
        if schedule.jump_deltas:
            deltas = self.layout.pack(schedule.jump_deltas, (len(schedule.jump_deltas[0]),))
            options["jumps"] = replace(options["jumps"], deltas=pad(deltas, (0, self.layout.width)))
        return options

    def _of_y(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        return lambda t, state, *args: function(self.time(t), self.tree(state), *args)

    def _action(self, action: Callable[..., Tree]) -> Callable[..., Tensor]:
        def packed(t: Tensor, state: Tensor, *args: Any) -> Tensor:
            v = state.chunk(2, -1)[1]
            return self.packed(self._of_y(action)(t, state, *args), "An action's output", v)

        return packed


def _first_order(
    problem: Problem, initial: Callable[..., Tree] | None, ydot0: Tree | None
) -> tuple[_Form, Tensor, Tensor]:
    """The form, its mass matrix and its first state. Rows stay apart unless their derivatives mix."""
    y0 = problem.y0
    args = problem.terms.args
    per_sample = bool(problem.schedule.per_sample)
    dtype = problem.schedule.time_dtype
    # Conditions without a row per sample, such as y[0] - 1 on a 1-D state, speak of the state as a whole.
    is_whole = initial is not None and not per_sample and _rows_of(initial(y0, *args)) != _rows_of(y0)
    for one_row in (is_whole, True):
        form = _Form(problem.terms.field, y0, per_sample, one_row)
        layout = form.layout
        ends = moved(problem.schedule.t[[0, -1]], time_device(dtype, layout.device, per_sample), dtype)
        t0, t1 = ends.reshape(2, -1, 1).expand(-1, layout.rows, 1) if per_sample else ends
        state = form.packed(y0, "y0", None if ydot0 is None else layout.flat(ydot0, "ydot0").detach())
        unused = _unused_derivatives(form, t0.detach(), t1.detach(), state.detach(), args)
        if len(unused) == layout.rows:
            break
    used = torch.eye(layout.width).to(unused) - unused
    mass = pad(used, (0, layout.width, 0, layout.width))
    return form, mass, state if initial is None else _first_state(form, initial, unused, t0, state, args)


def _rows_of(tree: Tree) -> int | None:
    return shared_rows([leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)])


def _unused_derivatives(form: _Form, t0: Tensor, t1: Tensor, state: Tensor, args: Sequence[Any]) -> Tensor:
    """Q, from the null space that ∂residual/∂y′ has at the start and at two points scattered around it."""
    y, v = state.chunk(2, -1)
    stack: list[Tensor] = []
    connected = torch.is_grad_enabled() or is_transformed()
    for radius in (0, 0.05, 0.3):
        near = y + radius * (y.abs() * scattered(y, len(stack)) + 0.1 * scattered(y, 5).abs())

        def of_v(v: Tensor, near: Tensor = near, t: Tensor = t0 + radius * (t1 - t0)) -> Tensor:
            return form.field(t, torch.cat([near, v], -1), *args).chunk(2, -1)[1]

        moved = v + radius * (1 + v.abs()) * scattered(v, 9 + len(stack)).abs()
        connected = connected and (is_transformed() or of_v(moved).requires_grad)
        with recording(of_v, [moved], connected) as call:
            stack.append(jacobian(call.pull, v, form.per_sample, connected).nan_to_num(0, 0, 0))
    if len({len(matrix) for matrix in stack}) > 1 or len(stack[0]) != len(y):
        return y.new_zeros(1, 0, 0)
    return _null_projector(torch.cat(stack, -2))


def _null_projector(matrix: Tensor) -> Tensor:
    """A projector on the null space, exact along the columns that are zero. Its gradient keeps the rank."""
    scaled, _, columns = equilibrated(matrix)
    eps = torch.finfo(matrix.dtype).eps
    size = matrix.shape[-1]
    atol, rtol = scaled.new_tensor([0, 8 * size * eps])  # Numbers would become float64 on the device.
    projector = torch.eye(size).to(matrix) - torch.linalg.pinv(scaled, atol=atol, rtol=rtol) @ scaled
    rounding = (projector - projector.round()).detach()
    return (projector - rounding.where(rounding.abs() < eps**0.5, 0)) * columns / columns.mT


def _first_state(
    form: _Form, initial: Callable[..., Tree], unused: Tensor, t0: Tensor, guess: Tensor, args: Sequence[Any]
) -> Tensor:
    """The `[y, v]` at which `initial`, the residual and Q·v all vanish, by the method of Gauss and Newton."""
    rows = len(guess)
    eps = torch.finfo(guess.dtype).eps

    def equations(state: Tensor) -> Tensor:
        v, value = form.field(t0, state, *args).chunk(2, -1)
        conditions = _conditions(initial(form.tree(state.clone()), *args), state)
        return torch.cat([value, product(unused, v), conditions], -1)

    def matrix_at(state: Tensor) -> Tensor:
        with recording(equations, [state], False) as call:
            return jacobian(call.pull, call.value.detach(), form.per_sample).nan_to_num(0, 0, 0)

    def solver_at(state: Tensor) -> Function:
        scaled, of_rows, of_columns = equilibrated(matrix_at(state))
        inverse = torch.linalg.pinv(scaled) / of_columns.mT / of_rows.mT
        return lambda value: product(inverse, value).reshape(state.shape)

    groups = len(matrix_at(guess + 0.1 * scattered(guess).abs()))
    floor = guess.new_tensor(torch.finfo(guess.dtype).tiny ** 0.25)
    state, found = damped_newton(equations, solver_at, guess, floor, groups)
    with torch.no_grad():
        scaled, of_rows, of_columns = equilibrated(matrix_at(state))
        reach = (of_columns * state.reshape(len(scaled), 1, -1).abs()).amax(-1) + floor
        left = equations(state).reshape(len(scaled), -1).abs() / of_rows[..., 0]
        unmet = to_host(~found.all() | ~(left <= eps**0.5 * reach).all(-1))
        loose = to_host(torch.linalg.matrix_rank(scaled) < scaled.shape[-1])
    _check_first_state(unmet, loose, rows)
    connected = torch.is_grad_enabled() or is_transformed()
    return through_root(state, equations, solver_at(state), EXACT_ORDERS) if connected else state


def _conditions(value: Tree, state: Tensor) -> Tensor:
    """What `initial` returned, as `[rows, conditions]`."""
    leaves = leaves_of(value)
    rows = len(state)
    if not all(isinstance(leaf, Tensor) and (rows == 1 or leaf.shape[:1] == (rows,)) for leaf in leaves):
        raise InputError(
            "initial must return tensors with a row per sample, which are zero at the first state."
        )
    real = [torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf for leaf in leaves]
    return torch.cat([leaf.reshape(rows, -1).to(state.dtype) for leaf in real], -1)


def _check_first_state(unmet: np.ndarray, loose: np.ndarray, rows: int) -> None:
    faults = {
        "No first state near y0 satisfies both initial and the residual{}. Give a nearer y0 or ydot0, and "
        "check that the conditions agree with the algebraic equations.": unmet,
        "initial and the residual do not determine the first state{}. Give a condition for each differential "
        "variable, and check that the index is at most 1.": loose,
    }
    for message, marks in faults.items():
        if marks.any():
            raise InputError(message.format(f" in sample {marks.argmax()}" if len(marks) == rows > 1 else ""))
