"""The whole text of a kernel: its constants, the headers, and the field between them."""

from functools import cache
from importlib.resources import files

import numpy as np
import torch

from odeflow.backends.native.emit import Emitter
from odeflow.backends.native.lower import Lowered
from odeflow.control.dormant import STEPS_AT_REST
from odeflow.control.stiffness import CHECK_EVERY
from odeflow.methods.tableau import Tableau


def kernel_source(field: Lowered, tableau: Tableau, reversible: bool, cuda: bool = False) -> str:
    """C++ for the CPU or for CUDA, with a reverse pass if `reversible`."""
    emitter = Emitter(field)
    text = emitter.source(reversible)
    integers = {
        "LEAVES": len(field.widths),
        "WIDTH": field.state.size,
        "TIME": field.state.size,
        "CELLS": -(-emitter.cells // 16) * 16 if emitter.cells > 16 else emitter.cells,
        "USES_TIME": int(field.time in emitter.read_elsewhere),
        "TENSORS": max(1, field.prelude.size),
        "NUMBERS": max(1, len(field.program.numbers)),
        "STAGES": tableau.stages,
        "DEGREE": tableau.interpolant.shape[1],
        "FSAL": int(tableau.fsal),
        "ORDER": tableau.order,
        "ERROR_ORDER": tableau.error_order or 0,
        "CHECK_EVERY": CHECK_EVERY,
        "STEPS_AT_REST": STEPS_AT_REST,
    }
    tables = {
        "int OFFSETS[]": np.cumsum([0, *field.widths]),
        "int NORM_WIDTHS[]": np.array(field.norm_widths),
        "double A[STAGES][STAGES]": tableau.a,
        "double B[STAGES]": tableau.b,
        "double C[STAGES]": tableau.c,
        "double E[STAGES]": np.zeros(1) if tableau.error is None else tableau.error,
        "double INTERPOLANT[STAGES][DEGREE]": tableau.interpolant,
    }
    parts = [
        f"typedef {'double' if field.dtype == torch.float64 else 'float'} S;",
        f"#define ROWS_IN_LANES {int(field.rows > 1 and not cuda)}",
        f"#define REVERSIBLE {int(reversible)}",
        *(f"constexpr int {name} = {value};" for name, value in integers.items()),
        f"constexpr double STABILITY_LIMIT = {tableau.stability_limit!r};",
        *map(_header, ["lanes", "math", "warp" if cuda else "dense"]),
        *(f"TABLE {name} = {_braces(values)};" for name, values in tables.items()),
        text,
        *map(_header, ["state", "control", "forward", "tape"]),
        _header("reverse") if reversible else _header("stream") if field.rows > 1 and not cuda else "",
        _header("cuda" if cuda else "cpu"),
    ]
    return "\n".join(parts)


@cache
def _header(name: str) -> str:
    return files(__package__).joinpath("kernels", f"{name}.h").read_text(encoding="utf-8")


def _braces(values: np.ndarray) -> str:
    return str(values.tolist()).replace("[", "{").replace("]", "}")
