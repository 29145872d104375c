"""Where a field's values lie: in the cells that its reverse reads, or among temporaries that are reused."""

from collections.abc import Collection

from odeflow.backends.native.compiler.program import Buffer, Dense, Gather, Map, Reduce, Scan, Statement


class Arena:
    """Gives each buffer the first gap that is large enough, for as long as it is among the `places`."""

    def __init__(self) -> None:
        self.places: dict[Buffer, int] = {}
        self.size = 0

    def place(self, buffer: Buffer) -> int:
        # Long arrays start on a cache line, for the vectors that run along a single row.
        alignment = 16 if buffer.size >= 16 else 1
        start = 0
        for other, place in sorted(self.places.items(), key=lambda item: item[1]):
            if start + buffer.size <= place:
                break
            start = -(-(place + other.size) // alignment) * alignment
        self.places[buffer] = start
        self.size = max(self.size, start + buffer.size)
        return start


def read_in_reverse(groups: list[list[Statement]], stored: Collection[Buffer]) -> set[Buffer]:
    """The buffers whose values the reverse of these groups uses. Those not `stored` are computed again."""
    needed: set[Buffer] = set()
    for group in groups[::-1]:
        for step in group[::-1]:
            needed |= _read_by(step)
            if step.result in needed and step.result not in stored:
                needed.update(operand.buffer for operand in step.operands)
    return needed


def _read_by(step: Statement) -> set[Buffer]:
    buffers = [operand.buffer for operand in step.operands]
    if isinstance(step, Map):
        formulas = "".join(step.pulled().values())
        named = {f"{{{place}}}": buffer for place, buffer in enumerate(buffers)} | {"{r}": step.result}
        return {buffer for name, buffer in named.items() if name in formulas}
    is_linear = isinstance(step, Gather | Scan) or (
        isinstance(step, Reduce) and step.name == "sum" and len(buffers) == 1
    )
    if is_linear or not step.result.active:
        return set()
    if isinstance(step, Dense):
        return {buffers[1]} if step.operands[0].live else set()
    return {*buffers, step.result}


def temporaries(
    groups: list[list[Statement]], passing: Collection[Buffer], outputs: Collection[Buffer]
) -> tuple[dict[Buffer, int], int]:
    """The places of the `passing` buffers, each of which is given up after its last use; and their extent."""
    last_use = {x.buffer: at for at, group in enumerate(groups) for step in group for x in step.operands}
    arena = Arena()
    places: dict[Buffer, int] = {}
    for at, group in enumerate(groups):
        places |= {step.result: arena.place(step.result) for step in group if step.result in passing}
        arena.places = {
            x: place for x, place in arena.places.items() if x in outputs or last_use.get(x, 0) > at
        }
    return places, arena.size
