"""Methods by name."""

from odeflow.methods.base import Method
from odeflow.methods.explicit.dopri8 import Dopri8
from odeflow.methods.explicit.runge_kutta import ExplicitRungeKutta
from odeflow.methods.explicit.tableaus import BOSH3, DOPRI5, EULER, HEUN, MIDPOINT, RK4, TSIT5
from odeflow.methods.implicit.esdirk import Kvaerno5
from odeflow.methods.implicit.rosenbrock import Rodas5
from odeflow.methods.multistep.adams import Adams
from odeflow.methods.tableau import Tableau
from odeflow.problem.errors import InputError

METHODS: dict[str, Method] = {
    method.name: method
    for method in [
        *map(ExplicitRungeKutta, [EULER, MIDPOINT, HEUN, RK4, BOSH3, DOPRI5, TSIT5]),
        Dopri8(),
        Adams(),
        Rodas5(),
        Kvaerno5(),
    ]
}


def resolve_method(method: str | Tableau | Method) -> Method:
    """The method that `solve`'s argument stands for."""
    if isinstance(method, str) and method in METHODS:
        return METHODS[method]
    if isinstance(method, Tableau):
        return ExplicitRungeKutta(method)
    if isinstance(method, Method):
        return method
    raise InputError(f"Unknown method {method!r}. Choose one of {', '.join(METHODS)}, or pass a Tableau.")
