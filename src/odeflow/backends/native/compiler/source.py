"""The whole text of a kernel: its constants, the headers, and the field between them."""

import os
from enum import Enum, auto
from functools import cache
from importlib.resources import files

import numpy as np
import torch

from odeflow.backends.native.compiler.emit import Emitter
from odeflow.backends.native.compiler.emit_warp import WarpEmitter
from odeflow.backends.native.compiler.lower import Lowered
from odeflow.backends.native.compiler.program import Dense
from odeflow.control.chatter import HALVINGS, LOOK_AHEAD, RETURN
from odeflow.control.rest import STEPS_AT_REST
from odeflow.control.stiffness import CHECK_EVERY
from odeflow.methods.tableau import Tableau
from odeflow.problem.errors import BackendError

THREAD_CELLS = 512
"""The most values that a CUDA thread may compute. It keeps them, for each stage, in its local memory."""

WARP_CELLS, WARP_WIDTH, WARP_WEIGHTS = 2560, 64, 2**17
"""A warp's values must fit in shared memory; each thread keeps the state and a 32nd of the gradients."""

_CROSSOVER = 256
"""Values a row from which a warp is preferred to a thread. An estimate: benchmarks/crossover.py finds it."""

_WORTH_REGROUPING = 48
"""For a field with fewer values, moving rows between lanes costs more than idle lanes do."""


class Passes(Enum):
    """What a kernel can do."""

    FORWARD = auto()
    REVERSIBLE = auto()  # the solve, and the exact reverse of its steps
    ADJOINT = auto()  # only the continuous adjoint's backward solve


class Holder(Enum):
    """What holds a row."""

    LANE = "lane"  # of a CPU's vector
    THREAD = "thread"
    WARP = "warp"


def asked_layout() -> str:
    return os.environ.get("ODEFLOW_CUDA_LAYOUT", "")


def cuda_holder(field: Lowered) -> Holder:
    """A thread for a tiny field and a warp for a larger one, unless ODEFLOW_CUDA_LAYOUT names one."""
    cells, steps = Emitter(field).cells, field.program.steps
    weights = sum(step.operands[0].index.size for step in steps if isinstance(step, Dense))
    fits = {
        Holder.THREAD: cells <= THREAD_CELLS,
        Holder.WARP: cells <= WARP_CELLS and sum(field.widths) <= WARP_WIDTH and weights <= WARP_WEIGHTS,
    }
    asked = asked_layout()
    holders = [holder for holder in fits if not asked or holder.value == asked]
    if not holders:
        raise BackendError(f"ODEFLOW_CUDA_LAYOUT is {asked!r}. Set it to thread or warp, or unset it")
    if not (fitting := [holder for holder in holders if fits[holder]]):
        raise BackendError(
            f"the field is too large for a CUDA {holders[-1].value}: a row has {sum(field.widths)} entries, "
            f"{cells} values and {weights} weights"
        )
    return fitting[0 if cells < _CROSSOVER else -1]


def kernel_source(field: Lowered, tableau: Tableau, passes: Passes, holder: Holder = Holder.LANE) -> str:
    """C++ for the CPU or for CUDA."""
    emitter = WarpEmitter(field) if holder is Holder.WARP else Emitter(field)
    is_adjoint, cuda = passes is Passes.ADJOINT, holder is not Holder.LANE
    text = emitter.source(passes is not Passes.FORWARD, is_adjoint)
    widths, norm_widths, cells = field.widths, field.norm_widths, _aligned(emitter.cells)
    if holder is Holder.WARP:
        text += f"constexpr int WARP_CELLS = {cells}, FIELD_WIDTH = {sum(widths)};\n{_header('warp_field')}"
        cells = _aligned(sum(widths) + 1)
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
        "TENSORS": max(1, field.prelude.size + field.has_integers),
        "NUMBERS": max(1, len(field.program.numbers)),
        # The adjoint's quadrature needs the cells of every stage, so it always evaluates the first.
        "FSAL": int(tableau.fsal and not is_adjoint),
        "CHECK_EVERY": CHECK_EVERY,
        "LOOK_AHEAD": LOOK_AHEAD,
        "HALVINGS": HALVINGS,
        "RETURN": RETURN,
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
        f"#define WARP_PER_ROW {int(holder is Holder.WARP)}",
        f"#define REVERSIBLE {int(passes is not Passes.FORWARD)}",
        f"#define REGROUPS {int(regroups)}",
        f"#define ADJOINT {int(is_adjoint)}",
        *(f"constexpr int {name} = {value};" for name, value in integers.items()),
        *map(_header, ["lanes", "math", *(["cuda_dense", f"{holder.value}_dense"] if cuda else ["dense"])]),
        _table("int OFFSETS[]", np.cumsum([0, *widths])),
        _table("int NORM_WIDTHS[]", np.array(norm_widths)),
        *_method(tableau),
        text,
        *map(
            _header,
            ["state", "control", "stall", "forward", "tape", *last[passes], "cuda" if cuda else "cpu"],
        ),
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
    return files("odeflow.backends.native").joinpath("kernels", f"{name}.h").read_text(encoding="utf-8")


def _table(declaration: str, values: np.ndarray) -> str:
    return f"TABLE {declaration} = {str(values.tolist()).replace('[', '{').replace(']', '}')};"
