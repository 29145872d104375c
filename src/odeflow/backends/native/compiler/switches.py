"""A switch of the field as kernels/switches.h needs it: with its level, and a side that can be forced."""

from typing import NamedTuple

import numpy as np

from odeflow.backends.native.compiler.program import Kind, Operand
from odeflow.backends.native.compiler.rows import Rows
from odeflow.field.names import COMPARISONS, REMAINDERS, SEARCHES
from odeflow.field.tracing.graph import Call
from odeflow.field.tracing.refusal import Refusal


class Switch(NamedTuple):
    """The cells of its entries in a row, and the ids that stand for it in the field."""

    level: Operand
    side: Operand
    reads_y: bool
    result: np.ndarray


def watched(rows: Rows, index: int, stride: int | None, natural: np.ndarray, reads_y: bool) -> np.ndarray:
    """The ids of a switch's result, given those that it has by itself. It is added to `rows.switches`."""
    program = rows.program
    key = natural.tobytes()  # Each path through the field has its own copy of a guard.
    if key in rows.switches:
        return rows.switches[key].result
    call = rows.values[index].call
    assert call is not None
    arguments = [rows.broadcast(argument, index, stride) for argument in _operands(rows, call)]
    one = program.number(1, natural.size)
    level = arguments[0]
    side = natural
    if call.name in COMPARISONS:
        level = program.map("sub", *arguments, one)
    elif call.name in REMAINDERS:
        level = program.map("div", *arguments)
        side = program.map(
            "round", program.map("div", program.map("sub", arguments[0], natural, one), arguments[1])
        )
    slots = program.allocate(Kind.FORCED, natural.size)
    slots.source = sum(switch.side.index.size for switch in rows.switches.values())
    level = program.map("level", level, slots.ids)
    forced = program.map("forced", side, slots.ids)
    result = forced
    if call.name in REMAINDERS:
        result = program.map("continued", natural, side, forced, arguments[1])
    rows.switches[key] = Switch(program.operand(level), program.operand(forced), reads_y, result)
    return result


def _operands(rows: Rows, call: Call) -> list[object]:
    """Those of which the level is made."""
    if call.name not in SEARCHES:
        return list(call.args[: 1 + (call.name in COMPARISONS or call.name in REMAINDERS)])
    table, values = call.args[1::-1] if call.name == "bucketize" else call.args[:2]
    if rows.values[table.value].is_active or rows.values[table.value].varies:
        raise Refusal("jumps at the entries of a learned table", "Compare with them, as in (t > table).sum()")
    return [values]
