"""The whole text of a kernel: its constants, the headers, and the field between them."""

from enum import Enum, auto
from functools import cache
from importlib.resources import files

import numpy as np
import torch

from odeflow.backends.native.emit import Emitter
from odeflow.backends.native.lower import Lowered
from odeflow.control.dormant import STEPS_AT_REST
from odeflow.control.stiffness import CHECK_EVERY
from odeflow.core.errors import BackendError
from odeflow.methods.tableau import Tableau

CUDA_CELLS = 512
"""The most values that a CUDA thread may compute. It keeps them, for each stage, in its local memory."""

_WORTH_REGROUPING = 48
"""For a field with fewer values, moving rows between lanes costs more than idle lanes do."""


class Passes(Enum):
    """What a kernel can do."""

    FORWARD = auto()
    REVERSIBLE = auto()  # the solve, and the exact reverse of its steps
    ADJOINT = auto()  # only the continuous adjoint's backward solve


def kernel_source(field: Lowered, tableau: Tableau, passes: Passes, cuda: bool = False) -> str:
    """C++ for the CPU or for CUDA."""
    emitter, is_adjoint = Emitter(field), passes is Passes.ADJOINT
    if cuda and emitter.cells > CUDA_CELLS:
        raise BackendError(
            f"the field is too large for a CUDA thread: over {CUDA_CELLS} values for one sample"
        )
    text = emitter.source(passes is not Passes.FORWARD, is_adjoint)
    widths, norm_widths, cells = field.widths, field.norm_widths, _aligned(emitter.cells)
    if is_adjoint:
        widths, norm_widths = [*widths, *widths, 1], [*norm_widths, *norm_widths, 1]
        text = f"{text}constexpr int PLAIN_CELLS = {cells};\n{_header('augment')}"
        cells = _aligned(sum(widths) + 1) + 2 * cells
    in_lanes = field.rows > 1 and not cuda
    regroups = in_lanes and not is_adjoint and cells >= _WORTH_REGROUPING
    integers = {
        "LEAVES": len(widths),
        "WIDTH": sum(widths),
        "TIME": sum(widths),
        "CELLS": cells,
        "USES_TIME": int(field.time in emitter.read_elsewhere),
        "TENSORS": max(1, field.prelude.size),
        "NUMBERS": max(1, len(field.program.numbers)),
        # The adjoint's quadrature needs the cells of every stage, so it always evaluates the first.
        "FSAL": int(tableau.fsal and not is_adjoint),
        "CHECK_EVERY": CHECK_EVERY,
        "STEPS_AT_REST": STEPS_AT_REST,
    }
    last = {
        Passes.FORWARD: ["stream"] * regroups,
        Passes.REVERSIBLE: ["reverse", *["regroup"] * regroups],
        Passes.ADJOINT: ["adjoint"],
    }
    parts = [
        f"typedef {'double' if field.dtype == torch.float64 else 'float'} S;",
        f"#define ROWS_IN_LANES {int(in_lanes)}",
        f"#define REVERSIBLE {int(passes is not Passes.FORWARD)}",
        f"#define REGROUPS {int(regroups)}",
        f"#define ADJOINT {int(is_adjoint)}",
        *(f"constexpr int {name} = {value};" for name, value in integers.items()),
        *map(_header, ["lanes", "math", "warp" if cuda else "dense"]),
        _table("int OFFSETS[]", np.cumsum([0, *widths])),
        _table("int NORM_WIDTHS[]", np.array(norm_widths)),
        *_method(tableau),
        text,
        *map(_header, ["state", "control", "forward", "tape", *last[passes], "cuda" if cuda else "cpu"]),
    ]
    return "\n".join(parts)


def _method(tableau: Tableau) -> list[str]:
    return [
        f"constexpr int STAGES = {tableau.stages}, DEGREE = {tableau.interpolant.shape[1]};",
        f"constexpr int ORDER = {tableau.order}, ERROR_ORDER = {tableau.error_order or 0};",
        f"constexpr double STABILITY_LIMIT = {tableau.stability_limit!r};",
        _table("double A[STAGES][STAGES]", tableau.a),
        _table("double B[STAGES]", tableau.b),
        _table("double C[STAGES]", tableau.c),
        _table("double E[STAGES]", np.zeros(1) if tableau.error is None else tableau.error),
        _table("double INTERPOLANT[STAGES][DEGREE]", tableau.interpolant),
    ]


def _aligned(cells: int) -> int:
    return -(-cells // 16) * 16 if cells > 16 else cells


@cache
def _header(name: str) -> str:
    return files(__package__).joinpath("kernels", f"{name}.h").read_text(encoding="utf-8")


def _table(declaration: str, values: np.ndarray) -> str:
    return f"TABLE {declaration} = {str(values.tolist()).replace('[', '{').replace(']', '}')};"
