"""A signal at the field's own t, as a cursor and a polynomial; kernels/signals.h has the cursor.

PyTorch computes the coefficients of all pieces once a solve. Their number is no part of the source.
"""

import math
from typing import Any

import numpy as np
from torch import Tensor

from odeflow.backends.native.compiler.program import Kind, Locate, Operand, Piece, Take, too_large
from odeflow.backends.native.compiler.rows import Rows, RowsMix
from odeflow.field.signals.pieces import DEGREES, Spline, samples_of
from odeflow.field.tracing.graph import Call, Use


def reading(rows: Rows, call: Call, stride: int | None, one_clock: bool) -> np.ndarray:
    """One row of the result."""
    t, times, values, neighbours, kind, order, dtype = call.args
    of_times, of_values = (rows.values[use.value].shape for use in (times, values))
    samples = samples_of(of_times, of_values) or 1
    channels = rows.values[call.results[0]].shape[-1]
    terms = max(DEGREES[kind] + 1 - order, 1)
    if of_times[0] >= rows.integers.largest:
        raise too_large()
    entry = np.arange(rows.size(call.results[0]))
    sample = entry // channels % samples
    time = rows.gathered(t, entry // channels % rows.size(t.value), stride)
    piece, offset = _located(rows, call, sample % math.prod(of_times[1:]), time, stride, one_clock)
    first, steps = rows.first_row((sample * terms * channels + entry % channels)[:, None], stride)
    if rows.spread is not None and steps.any():
        raise RowsMix
    times = Use(times.value, times.live and kind != "hold")  # The table of levels does not depend on them.
    table = rows.hoisted.derived(neighbours.value, _table, times, values, kind, order, dtype)
    buffer = rows.tensor(Kind.TABLE, table, 1)
    index = (first + channels * np.arange(terms)[:, None]).ravel()
    operands = [Operand(buffer, index, buffer.active), rows.program.operand(np.tile(piece, terms))]
    pitch = rows.program.wide(samples * terms * channels)
    statement = Piece if (piece == piece[0]).all() else Take
    coefficients = rows.program.add(statement, index.size, operands, pitch, np.tile(steps, terms), False)
    return _horner(rows, coefficients.reshape(terms, -1), offset)


def _located(
    rows: Rows, call: Call, column: np.ndarray, time: np.ndarray, stride: int | None, one_clock: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each entry, from its column of the times: its piece, and the time since that piece's origin."""
    times = call.args[1].value
    program = rows.program
    places = np.stack(rows.first_row(column[:, None], stride))
    (first, steps), inverse = np.unique(places, axis=1, return_inverse=True)
    # A row with a clock of its own lands on no other row's knots.
    is_own = first.tolist() == [0] and steps.tolist() == [1] and column.max() + 1 == rows.rows
    if column.any() and rows.rows > 1 and (rows.spread is not None or not (one_clock or is_own)):
        raise RowsMix
    buffer = rows.tensor(Kind.TABLE, rows.hoisted.derived(times, _placeholder), 1)
    buffer.active = False
    rows.knots[buffer.source] = times
    operands = [Operand(buffer, first, False), program.operand(-np.abs(time[:1]))]
    length = program.wide(rows.values[times].shape[0] + 2)
    piece, elapsed = program.add(Locate, 2 * len(first), operands, length, steps, False, True).reshape(2, -1)
    offset = program.map("since", time[:1].repeat(len(first)), elapsed)
    return piece[inverse.ravel()], offset[inverse.ravel()]


def _horner(rows: Rows, coefficients: np.ndarray, x: np.ndarray) -> np.ndarray:
    total = coefficients[-1]
    one = rows.program.number(1, x.size)
    for term in coefficients[-2::-1]:
        total = rows.program.map("add", term, rows.program.map("mul", x, total), one)
    return total


def _table(neighbours: Tensor, times: Tensor, values: Tensor, *settings: Any) -> Tensor:
    return Spline(times, values, neighbours, *settings).table()


def _placeholder(times: Tensor) -> Tensor:
    """Only the solve knows where it parts the pieces, and puts its knots in this one's place."""
    return times.detach()
