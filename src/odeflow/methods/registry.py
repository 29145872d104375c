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
from odeflow.methods.tableau import Tableau
from odeflow.problem.errors import InputError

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
    raise InputError(f"Unknown method {method!r}. Choose one of {', '.join(METHODS)}, or pass a Tableau.")
