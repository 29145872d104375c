"""Methods by name."""

from collections.abc import Callable
from functools import cache, partial

from odeflow.methods.base import Method
from odeflow.methods.explicit.dopri8 import Dopri8
from odeflow.methods.explicit.runge_kutta import ExplicitRungeKutta
from odeflow.methods.explicit.tableaus import TABLEAUS
from odeflow.methods.implicit.esdirk import Kvaerno5
from odeflow.methods.implicit.rosenbrock import Rodas5
from odeflow.methods.implicit.runge_kutta import IMPLICIT_NAMES, ImplicitRungeKutta
from odeflow.methods.multistep.adams import Adams
from odeflow.methods.stochastic.runge_kutta import StochasticRungeKutta
from odeflow.methods.stochastic.schemes import RECIPES
from odeflow.methods.tableau import Tableau
from odeflow.problem.errors import InputError
from odeflow.problem.noise import Noise

METHODS: dict[str, Callable[[], Method]] = {
    **{tableau.name: partial(ExplicitRungeKutta, tableau) for tableau in TABLEAUS},
    "dopri8": Dopri8,
    "adams": Adams,
    "rodas5": Rodas5,
    "kvaerno5": Kvaerno5,
    **{name: partial(ImplicitRungeKutta, name) for name in IMPLICIT_NAMES},
}


@cache
def _named(name: str) -> Method:
    """Made on first use, since deriving a method's order takes milliseconds."""
    return METHODS[name]()


def resolve_method(method: str | Tableau | Method) -> Method:
    """The method that `solve`'s argument stands for."""
    if isinstance(method, str) and method in METHODS:
        return _named(method)
    if isinstance(method, Tableau):
        return ExplicitRungeKutta(method)
    if isinstance(method, Method):
        return method
    if any(method == recipe.name for recipe in RECIPES):
        raise InputError(f'The method {method!r} is for equations with noise. Pass noise=, or use "tsit5".')
    raise InputError(f"Unknown method {method!r}. Choose one of {', '.join(METHODS)}, or pass a Tableau.")


@cache
def _suiting(kind: str, calculus: str) -> dict[str, Method]:
    """The methods for that noise, with the default first."""
    found: dict[str, Method] = {}
    for recipe in RECIPES:
        if recipe.suits(kind, calculus) and recipe.name not in found:
            found[recipe.name] = StochasticRungeKutta(recipe)
    return found


def method_for_noise(method: str | Tableau | Method | None, noise: Noise) -> Method:
    """The one that `solve`'s argument stands for beside that noise."""
    methods = _suiting(noise.kind, noise.calculus)
    if method is None:
        return next(iter(methods.values()))
    if isinstance(method, str) and method in methods:
        return methods[method]
    raise InputError(
        f"The method {getattr(method, 'name', method)!r} does not solve equations with {noise.kind} noise in "
        f'calculus="{noise.calculus}". Use {" or ".join(map(repr, methods))}, or leave method out.'
    )
