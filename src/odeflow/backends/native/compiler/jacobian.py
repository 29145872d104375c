"""A branch's Jacobian as more steps of its program, by forward mode along every entry of y and along t.

A tangent is an array of ids with a first dimension of those directions. No id is 0, which therefore marks an
entry that is zero whatever the state, and costs nothing.
"""

import numpy as np

from odeflow.backends.native.compiler.derivatives import derivative
from odeflow.backends.native.compiler.lowered import Branch
from odeflow.backends.native.compiler.operations import ELEMENTWISE
from odeflow.backends.native.compiler.program import (
    MAX_ENTRIES,
    Buffer,
    Dense,
    Gather,
    Map,
    Operand,
    Program,
    Reduce,
    Scan,
    Search,
    Statement,
    TooLarge,
)
from odeflow.field.tracing.refusal import Refusal

MOST_UNKNOWNS = 64
MOST_SYSTEM_UNKNOWNS = 256
"""Of one of several rows, and of a single system."""

_FEW_DIRECTIONS = 16
"""With no more, a single number has a step for each. Those share one loop, and stay in registers."""


def linearized(program: Program, branch: Branch, y: Buffer, t: Buffer) -> Branch:
    """The branch whose outputs are the entries of `[y.size, y.size + 1]` that may not be zero."""
    if y.size > (MOST_SYSTEM_UNKNOWNS if program.is_one_system else MOST_UNKNOWNS):
        raise _too_large()
    first = len(program.steps)
    tangents = _Tangents(program, y, t)
    for step in branch.steps:
        tangents.push(step)
    entries = tangents.of_pieces(branch.outputs, y.size).T.ravel()
    places = np.flatnonzero(entries)
    pieces = [(places[where], operand) for where, operand in program.pieces(entries[places])]
    return Branch(branch.condition, _needed([*branch.steps, *program.steps[first:]], pieces), pieces)


def _too_large() -> TooLarge:
    return TooLarge("has too large a Jacobian for a kernel", "Put independent systems in the first dimension")


def _needed(steps: list[Statement], outputs: list[tuple[np.ndarray, Operand]]) -> list[Statement]:
    buffers = {operand.buffer for _, operand in outputs}
    for step in reversed(steps):
        if step.result in buffers:
            buffers.update(operand.buffer for operand in step.operands)
    return [step for step in steps if step.result in buffers]


def _ids(operand: Operand) -> np.ndarray:
    return (operand.index + operand.buffer.start) * (1 if operand.live else -1)


class _Tangents:
    def __init__(self, program: Program, y: Buffer, t: Buffer) -> None:
        self.program = program
        self.directions = y.size + 1
        seeds = np.eye(self.directions, dtype=int) * program.number(1)
        self._known = {y: seeds[:, :-1], t: seeds[:, -1:]}

    def push(self, step: Statement) -> None:
        """Finds the tangent of a step's result."""
        if isinstance(step, Search) or not any(x.buffer in self._known for x in step.operands):
            return
        if (
            self.directions * max(x.index.size for x in step.operands if x.buffer in self._known)
            > MAX_ENTRIES
        ):
            raise _too_large()
        tangent = self._through(step).reshape(self.directions, -1)
        if tangent.any():
            self._known[step.result] = tangent

    def _of(self, operand: Operand) -> np.ndarray:
        known = self._known.get(operand.buffer)
        # A detached value does not move with y. One of t alone does with t, as `math.sin(t)` must.
        if known is None or (not operand.live and known[:-1].any()):
            return np.zeros((self.directions, *operand.index.shape), int)
        return known[:, operand.index] if operand.live else -np.abs(known[:, operand.index])

    def of_pieces(self, pieces: list[tuple[np.ndarray, Operand]], size: int) -> np.ndarray:
        tangent = np.zeros((self.directions, size), int)
        for places, operand in pieces:
            tangent[:, places] = self._of(operand)
        return tangent

    def _through(self, step: Statement) -> np.ndarray:
        if isinstance(step, Map):
            return self._map(step)
        if isinstance(step, Gather):
            return self.of_pieces(list(zip(step.places, step.operands, strict=True)), step.result.size)
        if isinstance(step, Reduce):
            return self._reduce(step)
        if isinstance(step, Dense | Scan):
            return self._linear(step)
        if any(self._of(operand).any() for operand in step.operands):
            cause = "computes in float64 or moves entries by a computed index, which has no compiled Jacobian"
            raise Refusal(cause, "Use torch's functions on t, and fixed indices")
        return np.zeros((self.directions, step.result.size), int)

    def _map(self, step: Map) -> np.ndarray:
        arguments = list(map(_ids, step.operands))
        total = np.zeros((self.directions, step.result.size), int)
        for operand, pull in zip(step.operands, ELEMENTWISE[step.name].pulls, strict=False):
            tangent = self._of(operand)
            if pull and tangent.any():
                factor = derivative(self.program, pull, arguments, step.result.ids)
                total = self._sum(total, self._product(np.broadcast_to(factor, tangent.shape), tangent))
        return total

    def _product(self, factor: np.ndarray, tangent: np.ndarray) -> np.ndarray:
        one = self.program.number(1)
        product = np.where(np.abs(tangent) == one, factor, tangent)
        is_real = (tangent != 0) & (np.abs(tangent) != one) & (np.abs(factor) != one)
        product[is_real] = self._entrywise("mul", is_real, factor, tangent)
        return product

    def _sum(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        total = np.where(a != 0, a, b)
        both = (a != 0) & (b != 0)
        total[both] = self._entrywise("add", both, a, b, np.full(a.shape, self.program.number(1)[0]))
        return total

    def _entrywise(self, name: str, where: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        chosen = np.stack([array[where] for array in arrays])
        if not where.any():
            return chosen[0]
        if where.size > _FEW_DIRECTIONS:
            return self.program.map(name, *chosen)
        return np.concatenate([self.program.map(name, *column[:, None]) for column in chosen.T])

    def _filled(self, tangent: np.ndarray) -> np.ndarray:
        return np.where(tangent == 0, self.program.number(0), tangent)

    def _reduce(self, step: Reduce) -> np.ndarray:
        values = list(map(_ids, step.operands))
        weights = [[self._share_of_maximum(step)]] if step.name == "max" else [values[1:], values[:1]]
        total = np.zeros((self.directions, step.result.size), int)
        for operand, others in zip(step.operands, weights, strict=False):
            tangent = self._of(operand)
            moves = tangent.any(2)
            if moves.any():
                factors = [np.broadcast_to(other, tangent.shape)[moves] for other in others]
                term = np.zeros_like(total)
                term[moves] = self.program.reduce("sum", self._filled(tangent[moves]), *factors)
                total = self._sum(total, term)
        return total

    def _share_of_maximum(self, step: Reduce) -> np.ndarray:
        """Ties share alike."""
        terms = _ids(step.operands[0])
        is_largest = self.program.map("eq", terms.ravel(), step.result.ids.repeat(terms.shape[1]))
        ties = self.program.reduce("sum", is_largest.reshape(terms.shape))
        return self.program.map("div", is_largest, ties.repeat(terms.shape[1])).reshape(terms.shape)

    def _linear(self, step: Dense | Scan) -> np.ndarray:
        """The step itself, on each vector of the tangent that is not zero."""
        tangent = self._of(step.operands[-1])
        moves = tangent.any(2)
        result = np.zeros((*moves.shape, step.result.size // moves.shape[1]), int)
        if not moves.any():
            return result
        vectors = self._filled(tangent[moves])
        if isinstance(step, Scan):
            ids = self.program.scan(vectors)
        else:
            ids = self.program.matmul(vectors[None], _ids(step.operands[0]).T[None])
        result[moves] = ids.reshape(len(vectors), -1)
        return result
