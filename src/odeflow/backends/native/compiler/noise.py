"""The product of a diffusion and the random numbers of a stage, as steps of a field's program."""

from collections.abc import Sequence

import numpy as np

from odeflow.backends.native.compiler.program import Kind, Program
from odeflow.methods.wiener.threefry import WORDS
from odeflow.problem.noise import MATRIX_KINDS, NoiseForm


def pitch(form: NoiseForm) -> int:
    """The room for one row's processes. The generator fills whole groups, or a part of the only one."""
    return form.processes if form.processes < WORDS else -(-form.processes // WORDS) * WORDS


def random_numbers(program: Program, form: NoiseForm, rows: int) -> np.ndarray:
    """The ids `[noise rows, processes]` of one of so many rows of a kernel."""
    own_rows = form.rows // rows
    ids = program.allocate(Kind.NOISE, own_rows * pitch(form)).ids
    return ids.reshape(own_rows, -1)[:, : form.processes]


def product(program: Program, kind: str, diffusions: Sequence[np.ndarray], w: np.ndarray) -> np.ndarray:
    """g·w, from the ids of each member's diffusion."""
    rows, processes = w.shape
    if kind in MATRIX_KINDS:
        return np.concatenate(
            [program.matmul(g.reshape(rows, -1, processes), w[..., None]) for g in diffusions]
        )
    widths = [g.size // rows for g in diffusions]
    each = w if kind == "diagonal" else w.repeat(sum(widths), 1)
    factors = np.split(each, np.cumsum(widths[:-1]), 1)
    return np.concatenate(
        [program.map("mul", g, x.ravel()) for g, x in zip(diffusions, factors, strict=True)]
    )
