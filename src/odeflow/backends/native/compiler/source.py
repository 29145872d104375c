"""The files of a kernel: the headers in kernels/, and the two that are generated, config.h and field.h."""

import os
from enum import Enum, IntEnum, auto
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import torch

from odeflow.backends.native.compiler.config import (
    constants,
    events_config,
    method_config,
    namespace,
    noise_config,
    table,
)
from odeflow.backends.native.compiler.cost import is_worth_keeping
from odeflow.backends.native.compiler.emit import Emitter
from odeflow.backends.native.compiler.emit_warp import WarpEmitter
from odeflow.backends.native.compiler.lowered import Lowered
from odeflow.backends.native.compiler.program import Dense, Kind, Lookup, Put, Scalar, is_strided
from odeflow.control import chatter, controller, defect, first_step, sampling, steps, stiffness, switching
from odeflow.control.norm import ErrorNorm, smallest_atol
from odeflow.methods.scheme import Scheme
from odeflow.problem.errors import BackendError, Status

THREAD_CELLS = 512
"""The most values that a CUDA thread may compute. It keeps them, for each stage, in its local memory."""

WARP_CELLS = 2560
WARP_WIDTH = 64
WARP_WEIGHTS = 2**17
"""A warp's values must fit in shared memory; each thread keeps the state and a 32nd of the gradients."""

_CROSSOVER = 1024
"""The rows from which a thread for each is faster than a warp; benchmarks/crossover.py finds it."""

_WORTH_REGROUPING = 48
"""For a field with fewer values, moving rows between lanes costs more than idle lanes do."""


class Passes(Enum):
    """What a kernel can do."""

    FORWARD = auto()
    REVERSIBLE = auto()  # the solve, and the exact reverse of its steps
    ADJOINT = auto()  # only the continuous adjoint's backward solve


class Interruption(IntEnum):
    """A kernel's own statuses."""

    OUT_OF_ROOM = -1  # for its steps
    NEEDS_PYTHON = -2


class Holder(Enum):
    """What holds a row."""

    LANE = "lane"  # of a CPU's vector
    THREAD = "thread"
    WARP = "warp"


def asked_layout() -> str:
    return os.environ.get("ODEFLOW_CUDA_LAYOUT", "")


def _needs_one_thread(step: object) -> bool:
    is_window = isinstance(step, Dense) and not is_strided(step.operands[1].index)
    return is_window or isinstance(step, Lookup | Put | Scalar)


def cuda_holder(field: Lowered) -> Holder:
    """A warp for each of few rows and a thread for each of many, unless ODEFLOW_CUDA_LAYOUT names one."""
    draws = sum(buffer.size for buffer in field.program.buffers if buffer.kind is Kind.NOISE)
    cells = max(draws, *(term.cells for term in Emitter(field).terms))
    weights = sum(step.operands[0].index.size for step in field.program.steps if isinstance(step, Dense))
    fits = {
        Holder.THREAD: cells <= THREAD_CELLS,
        Holder.WARP: cells <= WARP_CELLS and sum(field.widths) <= WARP_WIDTH and weights <= WARP_WEIGHTS,
    }
    if field.has_branches and (field.rows > 1 or not fits[Holder.THREAD]):
        raise BackendError("the field branches, and on CUDA each row has its own clock. Use torch.where")
    is_serial = field.has_branches or field.switches or any(map(_needs_one_thread, field.program.steps))
    if is_serial:
        del fits[Holder.WARP]
    asked = asked_layout()
    holders = [holder for holder in fits if not asked or holder.value == asked]
    if not holders:
        choices = "thread, as a warp cannot share out this field" if is_serial else "thread or warp"
        raise BackendError(f"ODEFLOW_CUDA_LAYOUT is {asked!r}. Set it to {choices}, or unset it")
    fitting = [holder for holder in holders if fits[holder]]
    if not fitting:
        raise BackendError(
            f"the field is too large for a CUDA {holders[-1].value}: a row has {sum(field.widths)} entries, "
            f"{cells} values and {weights} weights"
        )
    return fitting[-1 if field.rows < _CROSSOVER else 0]


class Source(NamedTuple):
    """The generated headers, and the name of the header that has the entry points."""

    config: str
    field: str
    entry: str

    def files(self) -> dict[str, str]:
        """Every header by name."""
        return {**headers(), "config.h": self.config, "field.h": self.field}


@cache
def headers() -> dict[str, str]:
    paths = files("odeflow.backends.native").joinpath("kernels").iterdir()
    return {path.name: path.read_text("utf-8") for path in sorted(paths, key=str) if path.name[-2:] == ".h"}


def kernel_source(field: Lowered, scheme: Scheme, passes: Passes, holder: Holder = Holder.LANE) -> Source:
    """C++ for the CPU or for CUDA."""
    emitter = WarpEmitter(field) if holder is Holder.WARP else Emitter(field, holder is Holder.LANE)
    dense = "dense.h" if holder is Holder.LANE else f"{holder.value}_dense.h"
    text = emitter.source(passes is not Passes.FORWARD, passes is Passes.ADJOINT)
    statuses = [*Status, *Interruption]
    config = [
        '#pragma once\n#include "platform.h"',
        f"enum Status {{ {', '.join(f'{status.name} = {status.value}' for status in statuses)} }};",
        *map(namespace, [chatter, controller, defect, first_step, sampling, steps, stiffness, switching]),
        *_shapes(field, emitter, passes, holder),
        # The quadrature of adjoint.h needs the cells of every stage, so it always evaluates the first.
        *method_config(scheme, scheme.fsal and (passes is not Passes.ADJOINT or field.one_clock)),
        *events_config(field.form.events, field.dtype),
        *noise_config(scheme, field.form.noise, field.rows),
    ]
    entry = "cpu.h" if holder is Holder.LANE else "cuda.h"
    return Source("\n".join(config), f'#pragma once\n#include "{dense}"\n#include "signals.h"\n{text}', entry)


def _shapes(field: Lowered, emitter: Emitter, passes: Passes, holder: Holder) -> list[str]:
    """The solver's state is the field's leaves; the adjoint's is those twice, and any sketch (augment.h)."""
    is_adjoint = passes is Passes.ADJOINT
    sketch = [] if field.one_clock else [1]
    widths, norm_widths = (x * 2 + sketch if is_adjoint else x for x in (field.widths, field.norm_widths))
    room, most_cells, values = np.max([(x.room, x.cells, x.values) for x in emitter.terms], 0).tolist()
    own_cells = room if is_adjoint else most_cells
    plain_cells = _aligned(sum(field.widths) + 1 if holder is Holder.WARP else own_cells)
    cells = _aligned(sum(widths) + 1) + 2 * plain_cells if is_adjoint else plain_cells
    in_lanes = field.rows > 1 and holder is Holder.LANE
    keeps = passes is Passes.REVERSIBLE and holder is Holder.LANE and is_worth_keeping(field, cells)
    is_free = not (is_adjoint or keeps or field.one_clock or field.form.events or field.form.noise)
    switch_cells = emitter.switch_cells()
    tables = zip(("LEVELS", "SIDES", "READS_Y"), switch_cells, strict=True)
    switches = {
        "ROWS_IN_LANES": in_lanes,
        "WARP_PER_ROW": holder is Holder.WARP,
        "REVERSIBLE": passes is not Passes.FORWARD,
        "REGROUPS": in_lanes and is_free and values >= _WORTH_REGROUPING,
        "KEEPS": keeps,
        "FRAMES": passes is Passes.REVERSIBLE and holder is Holder.LANE and bool(field.form.noise),
        "DENSE": field.form.is_dense,
        "HAS_MASS": field.form.has_mass,
        "ADJOINT": is_adjoint,
        "ONE_CLOCK": field.one_clock,
        "WATCHES": bool(field.switches) and not is_adjoint,
    }
    return [
        f"typedef {'double' if field.dtype == torch.float64 else 'float'} S;",
        *(f"#define {name} {int(value)}" for name, value in switches.items()),
        *constants(
            **array_sizes(field),
            MEMBERS=len(widths),
            FIELD_WIDTH=sum(field.widths),
            WIDTH=sum(widths),
            TIME=sum(widths),
            CELLS=cells,
            PLAIN_CELLS=plain_cells,
            TEMPORARIES=max(emitter.temporaries, 1),
            COTANGENTS=plain_cells if holder is Holder.WARP else _aligned(room),
            VALUES=cells if is_adjoint or holder is Holder.WARP else _aligned(values),
            CLEARED=min(emitter.cleared, plain_cells),
            WARP_CELLS=_aligned(most_cells),
            SWITCHES=switch_cells.shape[1],
            BRANCHES=len(field.branches),
            USES_TIME=int(any(field.time in term.read_elsewhere for term in emitter.terms)),
            READS_SIGNALS=int(bool(field.knots)),
            NARROW=int(ErrorNorm.entry_allowance**2),  # In no wider row can an entry hide.
            SMALLEST_ATOL=smallest_atol(field.dtype),
        ),
        *(table(f"int {name}[]", cells) for name, cells in tables if field.switches),
        table("int OFFSETS[]", np.cumsum([0, *widths])),
        table("int NORM_WIDTHS[]", np.array(norm_widths)),
    ]


def array_sizes(field: Lowered) -> dict[str, int]:
    """The lengths of the arrays in job.h."""
    tensors = field.hoisted.size + field.takes_notes
    return {"LEAVES": len(field.widths), "TENSORS": tensors or 1, "NUMBERS": len(field.program.numbers) or 1}


def _aligned(cells: int) -> int:
    return -(-cells // 16) * 16 if cells > 16 else cells
