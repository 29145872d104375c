"""Where the reverse of a field keeps its cotangents.

Each lives only from the first share that it gets until its own step is pulled back, so later ones take its
place, and all stay in a cache. One whose first share covers it needs no zeros beforehand.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from odeflow.backends.native.compiler.cells import Arena
from odeflow.backends.native.compiler.program import (
    Buffer,
    Dense,
    Gather,
    Kind,
    Map,
    Operand,
    Reduce,
    Statement,
    is_strided,
)


class Cotangents:
    """Is told of the steps in the order in which they are pulled back.

    Args:
        offsets: Those of the values. The cotangents of y and t, which the caller clears, keep theirs.
        given: Their buffers.

    Attributes:
        unwritten: The buffers that the present steps are to assign to, and not add to.
    """

    def __init__(self, offsets: dict[Buffer, int], given: Sequence[Buffer]) -> None:
        self._offsets = offsets
        self.arena = Arena()
        self._places = self.arena.places
        self._places.update({buffer: offsets[buffer] for buffer in given})
        self.unwritten: set[Buffer] = set()

    def shift(self, buffer: Buffer) -> int:
        """From where its values are."""
        return self._places[buffer] - self._offsets[buffer]

    def has(self, buffer: Buffer) -> bool:
        return buffer in self._places

    def open(self, operands: Iterable[Operand], may_assign: bool) -> list[str]:
        """Finds room for the shares of these operands. Returns the C++ that clears what needs it."""
        shares = [x for x in operands if x.buffer.kind is Kind.CELL and x.buffer not in self._places]
        counts = Counter(operand.buffer for operand in shares)
        self.unwritten = {x.buffer for x in shares if may_assign and counts[x.buffer] == 1 and _covers(x)}
        for buffer in counts:
            self.arena.place(buffer)
        cleared = [buffer for buffer in counts if buffer not in self.unwritten]
        return [f"for (int i = 0; i < {x.size}; i++) g[{self._places[x]} + i] = V();" for x in cleared]

    def open_group(self, group: list[Statement]) -> list[str]:
        own = {step.result for step in group}
        step = group[0]
        may_assign = isinstance(step, Map | Gather | Reduce) or (
            isinstance(step, Dense) and is_strided(step.operands[1].index)
        )
        # A result that nothing has owed a share to is zero, and only the loop of maps can do without it.
        results = [] if isinstance(step, Map) else [Operand(step.result, np.zeros(0, int), True)]
        operands = [x for step in group for x in step.pulled() if x.buffer not in own]
        return self.open([*results, *operands], may_assign)

    def close(self, group: list[Statement]) -> None:
        for step in group:
            self._places.pop(step.result, None)


def _covers(operand: Operand) -> bool:
    """Whether it holds each entry of its buffer once."""
    size = operand.buffer.size
    return operand.index.size == size and bool(np.bincount(operand.index.ravel(), minlength=size).all())
