"""Python's constants and coefficients as the C++ of config.h."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from numpy.polynomial import Polynomial

from odeflow.backends.native.compiler.lowered import EventForm
from odeflow.backends.native.compiler.noise import pitch
from odeflow.integrate.events import conditions, crossings, locator, sides
from odeflow.methods.scheme import Scheme
from odeflow.methods.wiener import brownian, threefry
from odeflow.problem.noise import NoiseForm


def constants(**values: float) -> list[str]:
    return [f"constexpr auto {name} = {value!r};" for name, value in values.items()]


def namespace(module: ModuleType) -> str:
    """A module's public numbers, under its name."""
    names = {name: x for name, x in vars(module).items() if name.isupper() and not name.startswith("_")}
    numbers = constants(**{name: x for name, x in names.items() if isinstance(x, int | float)})
    return f"namespace {module.__name__.rpartition('.')[2]} {{ {' '.join(numbers)} }}"


def table(declaration: str, values: np.ndarray) -> str:
    return f"TABLE {declaration} = {str(values.tolist()).replace('[', '{').replace(']', '}')};"


def method_config(scheme: Scheme, fsal: bool) -> list[str]:
    square = "[ALL_STAGES][ALL_STAGES]"
    tables = {
        f"A{square}": scheme.a,
        "B[ALL_STAGES]": scheme.b,
        "C[ALL_STAGES]": scheme.c,
        "E[ALL_STAGES]": scheme.error,
        "COARSE_E[ALL_STAGES]": np.zeros(1) if scheme.coarse_error is None else scheme.coarse_error,
        "INTERPOLANT[ALL_STAGES][DEGREE]": _centred(scheme.interpolant),
        f"COUPLING{square}": scheme.coupling,
        "RATES[ALL_STAGES]": scheme.rates,
    }
    return [
        f"#define ROSENBROCK {int(scheme.is_implicit)}",
        *constants(
            STAGES=len(scheme.b) - scheme.late_stages,
            ALL_STAGES=len(scheme.b),
            DEGREE=scheme.interpolant.shape[1],
            ERROR_ORDER=scheme.error_order,
            STABILITY_LIMIT=min(scheme.stability_limit, 1e30),
            FSAL=int(fsal),
            HAS_ERROR=int(scheme.error_order > 0 or scheme.error.any()),
            HAS_COARSE_ERROR=int(scheme.coarse_error is not None),
        ),
        *(table(f"double {name}", values) for name, values in tables.items() if values is not None),
    ]


def _centred(weights: np.ndarray) -> np.ndarray:
    """In the basis of stages.h. Powers of θ have far larger coefficients, whose roundings do not cancel."""
    change = np.eye(weights.shape[1])
    for power in range(1, len(change)):
        change[power, 1 : power + 1] = (Polynomial([0.5, 0.5]) ** (power - 1)).coef
    return weights @ change


def noise_config(scheme: Scheme, form: NoiseForm | None, rows: int) -> list[str]:
    if form is None or scheme.noise is None:
        return ["#define NOISE 0"]
    _, has_areas, has_signs = np.count_nonzero(scheme.noise, 0) > 0
    assert not (has_areas and has_signs), "A kernel has room for one of the two."
    return [
        "#define NOISE 1",
        *map(namespace, [brownian, threefry]),
        *constants(
            NOISE_ROWS=form.rows // rows,
            PITCH=pitch(form),
            DRAWS=form.rows // rows * pitch(form),
            HAS_AREAS=int(has_areas),
            HAS_SIGNS=int(has_signs),
            LAGS=int(scheme.lag is not None),
        ),
        table("int ROTATIONS[][2]", np.array(threefry.ROTATIONS)),
        table("double MIXES[][3]", scheme.noise),
        table("double LAG[]", scheme.b * 0 if scheme.lag is None else scheme.lag),
    ]


def events_config(events: Sequence[EventForm], dtype: torch.dtype) -> list[str]:
    if not events:
        return ["#define EVENTS 0"]
    return [
        f"#define EVENTS {len(events)}",
        *map(namespace, [crossings, locator, sides]),
        *constants(
            NODES=len(crossings.NODES),
            FINE_POINTS=len(crossings.TO_FINE_GRID),
            RESOLUTION=conditions.resolution(dtype),
            HAS_ACTIONS=int(any(event.has_action for event in events)),
        ),
        table("int DIRECTIONS[]", np.array([event.direction for event in events])),
        table("int TERMINAL[]", np.array([int(not event.has_action) for event in events])),
        table("double NODE[]", crossings.NODES),
        table("double TO_CHEBYSHEV[][NODES]", crossings.TO_CHEBYSHEV),
        table("double TO_FINE_GRID[][NODES]", crossings.TO_FINE_GRID),
    ]
