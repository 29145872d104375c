"""A function's instructions, with the differences between Python's versions taken out where that is easy."""

import dis
import sys
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from odeflow.field.tracing.proof.values import demand

_NEWEST = (3, 13)
"""A later Python may give a known instruction another meaning."""

_SYNONYMS = {
    "NOP": "RESUME PRECALL EXTENDED_ARG COPY_FREE_VARS",
    "LOAD_FAST": "LOAD_FAST_CHECK LOAD_CLOSURE",
    "PUSH_NULL": "RETURN_GENERATOR",
    "JUMP": "JUMP_FORWARD JUMP_BACKWARD",
    **{
        f"POP_JUMP_IF_{test}": f"POP_JUMP_FORWARD_IF_{test} POP_JUMP_BACKWARD_IF_{test}"
        for test in ("TRUE", "FALSE", "NONE", "NOT_NONE")
    },
    "LIST_TO_TUPLE": "INTRINSIC_LIST_TO_TUPLE",
    "UNARY_POSITIVE": "INTRINSIC_UNARY_POSITIVE",
}
_NAMES = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
_COUNTING = ["COPY", "LOAD_ATTR", "LOAD_CONST", "BINARY_OP", "SWAP", "STORE_ATTR"]


class Step(NamedTuple):
    """An instruction.

    Attributes:
        value: What its argument stands for. For a jump, that is the place of another step.
    """

    name: str
    argument: int = 0
    value: Any = None


def steps_of(code: CodeType) -> list[Step]:
    demand(sys.version_info[:2] <= _NEWEST)
    demand({*code.co_freevars}.isdisjoint(code.co_varnames + code.co_cellvars))
    return _decoded(code, id(code))


@lru_cache(maxsize=1024)
def _decoded(code: CodeType, _identity: int) -> list[Step]:
    """Equal code objects may hold constants that are not the same objects, hence the identity."""
    instructions = list(dis.get_instructions(code))
    places = {instruction.offset: at for at, instruction in enumerate(instructions)}
    steps = [_step(instruction, code, places) for instruction in instructions]
    _join_counts(steps, instructions)
    # Whether an operation raises may depend on values, and a handler would turn that into another path.
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        if steps[places[entry.target]].name == "PUSH_EXC_INFO":
            for offset in places.keys() & range(entry.start, entry.end):
                steps[places[offset]] = Step("TRY")
    return steps


def _step(instruction: dis.Instruction, code: CodeType, places: dict[int, int]) -> Step:
    name = instruction.argrepr if instruction.opname == "CALL_INTRINSIC_1" else instruction.opname
    name = _NAMES.get(name, name)
    argument = instruction.arg or 0
    if instruction.opcode in dis.hasjrel:
        return Step(name, argument, places[instruction.argval])
    if name == "KW_NAMES":
        return Step(name, argument, code.co_consts[argument])
    if name == "LOAD_ATTR" and sys.version_info >= (3, 12) and argument & 1:
        name = "LOAD_METHOD"
    return Step(name, argument, instruction.argrepr if name == "BINARY_OP" else instruction.argval)


def _join_counts(steps: list[Step], instructions: list[dis.Instruction]) -> None:
    """Makes one step of each `thing.name += constant`."""
    size = len(_COUNTING)
    for at in range(len(steps) - size):
        if [step.name for step in steps[at : at + size]] != _COUNTING:
            continue
        copy, load, constant, add, swap, store = steps[at : at + size]
        is_entered = any(instruction.is_jump_target for instruction in instructions[at + 1 : at + size])
        if (copy.argument, add.value, swap.argument, load.value) == (
            1,
            "+=",
            2,
            store.value,
        ) and not is_entered:
            steps[at : at + size] = [
                Step("COUNT", 0, (load.value, constant.value)),
                *[Step("NOP")] * (size - 1),
            ]
