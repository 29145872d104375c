"""The methods by torchdiffeq's names, and their options, read into the parts of a solve."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from odeflow.control.controller import Controller
from odeflow.integrate.options import Observer, Options
from odeflow.methods.base import Method
from odeflow.methods.explicit.runge_kutta import ExplicitRungeKutta
from odeflow.methods.explicit.tableaus import DOPRI5, EULER, HEUN, MIDPOINT
from odeflow.methods.implicit.runge_kutta import IMPLICIT_NAMES, ImplicitRungeKutta
from odeflow.methods.interpolation import Reinterpolated
from odeflow.methods.multistep.bashforth import FixedAdams
from odeflow.methods.registry import resolve_method
from odeflow.methods.tableau import Tableau
from odeflow.problem.errors import InputError, warn
from odeflow.problem.times import as_times
from odeflow.torchdiffeq.callbacks import UNLIMITED, Callbacks
from odeflow.torchdiffeq.errors import InputAssertion
from odeflow.torchdiffeq.grid import TimeGrid
from odeflow.torchdiffeq.norms import ROW_ALLOWANCE, Norm, NormMaker, state_norm
from odeflow.torchdiffeq.scipy_solver import ScipyMethod

Given: TypeAlias = dict[str, Any]
"""Each reader below removes the options that it takes."""

_HIGHEST_ADAMS_ORDER = 12

_FEHLBERG2 = Tableau(
    [[1 / 2], [1 / 256, 255 / 256]], [1 / 512, 255 / 256, 1 / 512], [1 / 256, 255 / 256, 0], name="fehlberg2"
)
_HEUN3 = Tableau([[1 / 3], [0, 2 / 3]], [1 / 4, 0, 3 / 4], name="heun3")
_THREE_EIGHTHS = Tableau([[1 / 3], [-1 / 3, 1], [1, -1, 1]], [1 / 8, 3 / 8, 3 / 8, 1 / 8], name="rk4")


_CONTROLLER = Controller()
_NO_CALLBACKS = Callbacks()

_PATIENCE = 100_000
"""The steps that chatter may take, unless `max_num_steps` is given."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to solve, whatever the problem and the tolerances.

    Attributes:
        dtype: That of the times which callbacks get, if it is given. The solver's own are on the host.
        stops: `[K]` float64, the times of `step_t` and `jump_t`.
    """

    method: Method
    grid: TimeGrid | None = None
    dtype: torch.dtype | None = None
    controller: Controller = _CONTROLLER
    norm: Norm = state_norm
    min_step: float = 0.0
    max_num_steps: int = UNLIMITED
    stops: Tensor | None = None
    perturb: bool = False
    callbacks: Callbacks = _NO_CALLBACKS

    @property
    def is_scipy(self) -> bool:
        return isinstance(self.method, ScipyMethod)

    @property
    def is_fixed(self) -> bool:
        """Whether there is no error control."""
        return self.grid is not None and not self.is_scipy

    def options(self, tolerances: Sequence[Any], observer: Observer | None) -> Options:
        return Options(
            method=self.method,
            rtol=tolerances[0],
            atol=tolerances[1],
            max_steps=UNLIMITED,
            controller=self.controller,
            grid=self.grid,
            norm=NormMaker(self.norm, ROW_ALLOWANCE if self.norm is state_norm else None),
            observer=observer,
            forced_step=self.min_step,
            perturb=self.perturb or self.stops is not None,
            patience=_PATIENCE if self.max_num_steps == UNLIMITED else self.max_num_steps,
        )


@cache
def _shampine() -> Method:
    """Dormand and Prince's pair with Shampine's error estimate, which is two thirds of theirs."""
    assert DOPRI5.error is not None
    parts = DOPRI5.a, DOPRI5.b, DOPRI5.b - 2 / 3 * DOPRI5.error, DOPRI5.interpolant
    return ExplicitRungeKutta(Tableau(*(part.tolist() for part in parts), name="dopri5"))  # type: ignore[misc]


@cache
def _linear(tableau: Tableau) -> Method:
    """The method without an error estimate, and with a linear interpolant."""
    a = tableau.a.tolist()
    b = tableau.b.tolist()
    return ExplicitRungeKutta(Tableau(a, b, None, [[weight] for weight in b], tableau.name))


def _adaptive(method: Callable[[], Method], options: Given, t_dtype: torch.dtype) -> Recipe:
    names = {"safety": "safety", "dfactor": "min_factor", "ifactor": "max_factor"}
    names |= {"first_step": "first_step", "max_step": "max_step"}
    given = {ours: options.pop(theirs, None) for theirs, ours in names.items()}
    given = {name: float(value) for name, value in given.items() if value is not None}
    if not options.pop("check_gradient", True):
        given["check_gradient"] = False
    controller = Controller(**given) if given else _CONTROLLER
    return Recipe(
        method(),
        dtype=options.pop("dtype", None),
        controller=controller,
        norm=options.pop("norm", state_norm),
        min_step=min(float(options.pop("min_step", 0)), controller.max_step),
        max_num_steps=int(min(options.pop("max_num_steps", UNLIMITED), UNLIMITED)),
        stops=_stops(options.pop("step_t", None), options.pop("jump_t", None)),
    )


def _stops(step_t: Any, jump_t: Any) -> Tensor | None:
    given = {"step_t": step_t, "jump_t": jump_t}
    parts = [as_times(name, t).flatten().cpu().double() for name, t in given.items() if t is not None]
    if not parts:
        return None
    stops = torch.cat(parts)
    if len(stops.detach().unique()) < len(stops):
        raise InputError("step_t and jump_t hold the same time twice between them. Give each time once.")
    return stops


def _fixed(method: Callable[[Given], Method], options: Given, t_dtype: torch.dtype) -> Recipe:
    size = options.pop("step_size", None)
    constructor = options.pop("grid_constructor", None)
    interp = options.pop("interp", "linear")
    options.pop("norm", None)
    if size is not None and constructor is not None:
        raise InputError("step_size and grid_constructor are mutually exclusive. Give one of them.")
    if size is not None and not 0 < size < math.inf:
        raise InputError(f"step_size is {size}. Give a positive size; the direction follows from t.")
    if interp not in ("linear", "cubic"):
        raise InputError(f'Unknown interpolation {interp!r}. Choose "linear" or "cubic".')
    chosen = method(options)
    must_be_even = isinstance(chosen, FixedAdams) and chosen.order > 3
    grid = TimeGrid(t_dtype, size and float(size), constructor, must_be_even)
    chosen = Reinterpolated(chosen, is_cubic=True) if interp == "cubic" else chosen
    return Recipe(chosen, grid, t_dtype, perturb=bool(options.pop("perturb", False)))


def _adams(name: str, is_implicit: bool, options: Given) -> Method:
    max_order = int(options.pop("max_order", _HIGHEST_ADAMS_ORDER))
    max_iters = options.pop("max_iters", 4)
    if max_order > _HIGHEST_ADAMS_ORDER:
        raise InputAssertion(f"max_order must be at most {_HIGHEST_ADAMS_ORDER}, but is {max_order}.")
    if max_order < 4:
        warn('max_order is below 4, so every step is one of "rk4". Raise it, or choose that method.')
    return FixedAdams(name, _linear(_THREE_EIGHTHS), max(max_order, 1), int(max_iters) if is_implicit else 0)


def _implicit(name: str, options: Given) -> Method:
    method = ImplicitRungeKutta(name, int(options.pop("max_iters", 100)), is_lenient=True)
    return Reinterpolated(method, is_cubic=False)


def _scipy(options: Given, t_dtype: torch.dtype) -> Recipe:
    limits: Given = {name: float(options.pop(name)) for name in ("min_step", "max_step") if name in options}
    options.pop("norm", None)
    return Recipe(ScipyMethod({"method": options.pop("solver", "LSODA"), **limits}), TimeGrid(torch.float64))


def _embedded(method: str | Tableau) -> Callable[[Given, torch.dtype], Recipe]:
    return partial(_adaptive, cache(lambda: resolve_method(method)))


def _explicit(tableau: Tableau) -> Callable[[Given, torch.dtype], Recipe]:
    return partial(_fixed, lambda options: _linear(tableau))


SOLVERS: dict[str, Callable[[Given, torch.dtype], Recipe]] = {
    "dopri8": _embedded("dopri8"),
    "dopri5": partial(_adaptive, _shampine),
    "tsit5": _embedded("tsit5"),
    "bosh3": _embedded("bosh3"),
    "fehlberg2": _embedded(_FEHLBERG2),
    "adaptive_heun": _embedded(HEUN),
    "euler": _explicit(EULER),
    "midpoint": _explicit(MIDPOINT),
    "heun2": _explicit(HEUN),
    "heun3": _explicit(_HEUN3),
    "rk4": _explicit(_THREE_EIGHTHS),
    **{
        name: partial(_fixed, partial(_adams, name, name != "explicit_adams"))
        for name in ("explicit_adams", "implicit_adams", "fixed_adams")
    },
    **{name: partial(_fixed, partial(_implicit, name)) for name in IMPLICIT_NAMES},
    "scipy_solver": _scipy,
}


def read_recipe(
    method: str | None, options: Mapping[str, Any] | None, func: Any, t_dtype: torch.dtype, suffix: str = ""
) -> Recipe:
    """The recipe of a call, with the callbacks that `func` has under names that end in `suffix`."""
    method = "dopri5" if method is None else method
    if not isinstance(method, str) or method not in SOLVERS:
        raise InputError(f'Invalid method "{method}". Choose one of {", ".join(SOLVERS)}.')
    if isinstance(SOLVERS[method], type):
        raise InputError(
            f'"{method}" is a solver class added to SOLVERS. Solver subclasses are not supported: '
            "pass an odeflow.Tableau to odeflow.solve instead."
        )
    rest = {name: value for name, value in (options or {}).items() if name != "backend"}
    recipe = SOLVERS[method](rest, t_dtype) if rest else _default_recipe(SOLVERS[method], t_dtype)
    if rest:
        warn(f"{method}: Unexpected arguments {sorted(rest)}. This method ignores them; leave them out.")
    found = {name: _attribute(func, f"callback_{name}{suffix}") for name in Callbacks._fields}
    if not any(found.values()):
        return recipe
    supported = Callbacks._fields[: 0 if recipe.is_scipy else 1 if recipe.is_fixed else None]
    unsupported = [f"callback_{name}{suffix}" for name in found if found[name] and name not in supported]
    if unsupported:
        warn(f"Solver '{method}' does not support callbacks {unsupported}. Use an adaptive method for them.")
    return replace(recipe, callbacks=Callbacks(*(found[name] for name in supported)))


@cache
def _default_recipe(reader: Callable[[Given, torch.dtype], Recipe], t_dtype: torch.dtype) -> Recipe:
    return reader({}, t_dtype)


def _attribute(func: Any, name: str) -> Any:
    """`getattr` with None as the default, without the exception by which a plain module says it has none."""
    is_plain = getattr(type(func), "__getattr__", None) is nn.Module.__getattr__
    if is_plain and not (name in vars(func) or hasattr(type(func), name)):
        return func._modules.get(name)
    return getattr(func, name, None)
