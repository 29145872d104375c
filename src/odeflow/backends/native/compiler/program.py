"""The field for one row, as a list of steps on arrays of scalars.

Every scalar has an integer id, and a tensor is an array of ids, so views, `cat` and `stack` cost nothing.
A negative id is the same scalar with its gradient stopped.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from odeflow.backends.native.compiler.operations import ELEMENTWISE
from odeflow.field.tracing.refusal import Refusal

MAX_CELLS = 1 << 18
"""The most scalars that a field may compute for one of several rows."""

MAX_SYSTEM_CELLS = 1 << 21
"""The same where the whole state is a single row, and a cell is no vector."""

MAX_ENTRIES = 1 << 22
"""The most entries of one matrix or view. The compiler spends some 60 bytes on each."""

MAX_STEPS = 1500
"""The most operations; beyond this the C++ compiler needs minutes."""

_BAKED = (0.0, 1.0, -1.0, 2.0, 0.5, float("inf"), -float("inf"))


class TooLarge(Refusal):
    """Another division of the state into rows may still fit."""


def too_large() -> Refusal:
    return TooLarge("is too large for a kernel", "Leave it to the eager backend, or make it narrower")


class NumberAt(NamedTuple):
    """A number that is read in each solve from the field's input at that place."""

    place: int


class Kind(Enum):
    CELL = auto()  # computed in every evaluation, or t and y
    ROW = auto()  # an input with its own values in each row
    SHARED = auto()  # an input that is the same for all rows, such as a weight
    TABLE = auto()  # an input that is read at positions which the kernel computes
    NUMBER = auto()  # a Python number, passed at run time so that changing it needs no new kernel
    FORCED = auto()  # the sides that are imposed on a switch, or NaN
    NOISE = auto()  # the random numbers that multiply a diffusion
    LITERAL = auto()  # a number in the source


@dataclass(eq=False)
class Buffer:
    """The ids from `start` on. It is `active` if it needs a gradient.

    Attributes:
        source: For an input, its place among the kernel's tensors; for a number, among its numbers; for
            forced sides, the first one's among all.
        is_aside: Whether it reaches the outputs only through a switch or not at all, so that its cotangent
            may be zero.
        stride: For a ROW input, the distance in its tensor from one row to the next.
    """

    kind: Kind
    start: int
    size: int
    active: bool = False
    source: int = 0
    stride: int = 0
    literal: float = 0.0
    is_aside: bool = False

    @property
    def ids(self) -> np.ndarray:
        return np.arange(self.start, self.start + self.size)


@dataclass(eq=False)
class Operand:
    """The entries `index` of one buffer. A gradient flows into them if it is `live`."""

    buffer: Buffer
    index: np.ndarray
    live: bool


@dataclass(eq=False)
class Statement:
    result: Buffer
    operands: list[Operand]

    def pulled(self) -> Collection[Operand]:
        """The operands that get a share of the result's cotangent."""
        return [operand for operand in self.operands if operand.live]


@dataclass(eq=False)
class Map(Statement):
    """result[i] = name(operands[0][i], operands[1][i], ...)"""

    name: str

    def pulled(self) -> dict[Operand, str]:
        """Each with the formula of its share."""
        pulls = zip(self.operands, ELEMENTWISE[self.name].pulls, strict=False)
        return {operand: pull for operand, pull in pulls if operand.live and pull}


@dataclass(eq=False)
class Gather(Statement):
    """result[places[p]] = operands[p], for each piece p."""

    places: list[np.ndarray]


@dataclass(eq=False)
class Reduce(Statement):
    """result[i] = the "sum" or "max" over j of the product of the operands at [i, j]."""

    name: str


class Scan(Statement):
    """result[i, j] = the sum over k ≤ j of the one operand at [i, k]."""


class Dense(Statement):
    """result[m, n] = Σₖ weight[n, k] · x[m, k], with `operands` the shared weight and x."""


@dataclass(eq=False)
class Lookup(Statement):
    """Reads the first operand's buffer, from that operand's index on.

    Attributes:
        pitch: As C++, the distance between its lines.
        steps: How far the index moves with each row, if the buffer is a table.
        is_uniform: Whether all rows get the same result.
    """

    pitch: str
    steps: np.ndarray
    is_uniform: bool


class Take(Lookup):
    """result[i] = buffer[operands[1][i] · pitch + index[i]]"""


@dataclass(eq=False)
class Search(Lookup):
    """result[i] = how many entries of the line index[i] are below operands[1][i], or if `right` equal."""

    right: bool


class Locate(Search):
    """The pieces in which the clock is, on the lines `index` of a signal's knots; then the time in each."""


class Piece(Take):
    """Its entries share one position, which seldom changes. So they are kept from call to call."""


@dataclass(eq=False)
class Put(Statement):
    """From zeros, result[operands[1][i] · pitch + places[i]] += operands[0][i]."""

    places: np.ndarray
    pitch: int


@dataclass(eq=False)
class Scalar(Statement):
    """The last of the float64 values w0, w1..., whose formulas are C++ with `{0}` for the first operand."""

    formulas: list[str]


@dataclass(eq=False)
class Program:
    """Each method that adds a step takes arrays of ids, and returns the flat ids of the result."""

    is_one_system: bool
    buffers: list[Buffer] = field(default_factory=list)
    steps: list[Statement] = field(default_factory=list)
    numbers: list[float | NumberAt] = field(default_factory=list)
    _known: dict[tuple[object, ...], np.ndarray] = field(default_factory=dict)
    _cells: int = 0

    def allocate(self, kind: Kind, size: int, active: bool = False) -> Buffer:
        self._cells += size * (kind in (Kind.CELL, Kind.ROW))
        if (
            self._cells > (MAX_SYSTEM_CELLS if self.is_one_system else MAX_CELLS)
            or len(self.steps) > MAX_STEPS
        ):
            raise too_large()
        start = self.buffers[-1].start + self.buffers[-1].size if self.buffers else 1
        self.buffers.append(Buffer(kind, start, size, active))
        return self.buffers[-1]

    def number(self, value: float, size: int = 1) -> np.ndarray:
        value = float(value)
        if ("number", value) not in self._known:
            buffer = self.allocate(Kind.LITERAL if value in _BAKED else Kind.NUMBER, 1)
            buffer.literal = value
            buffer.source = len(self.numbers)
            self.numbers += [value] * (buffer.kind is Kind.NUMBER)
            self._known["number", value] = buffer.ids
        return self._known["number", value].repeat(size)

    def variable(self, number: float | NumberAt) -> np.ndarray:
        """A number that is no part of the source, whatever its value."""
        if isinstance(number, float) or ("number", number) not in self._known:
            buffer = self.allocate(Kind.NUMBER, 1)
            buffer.source = len(self.numbers)
            self.numbers.append(number)
            if isinstance(number, float):
                return buffer.ids
            self._known["number", number] = buffer.ids
        return self._known["number", number]

    def wide(self, number: float | NumberAt) -> str:
        """The same in float64, as C++."""
        self.numbers.append(number if isinstance(number, NumberAt) else float(number))
        return f"in.wide[{len(self.numbers) - 1}]"

    def forget(self) -> None:
        """No later step is merged with an earlier one."""
        self._known = {key: ids for key, ids in self._known.items() if key[0] == "number"}

    def stored(self, ids: np.ndarray) -> np.ndarray:
        """The same values, in cells of one buffer."""
        (_, first), *others = self.pieces(ids)
        return (
            self._once(self._gather, "gather", ids) if others or first.buffer.kind is not Kind.CELL else ids
        )

    def is_literal(self, ids: np.ndarray, value: float) -> bool:
        return bool((np.abs(ids) == self.number(value)[0]).all())

    def pieces(self, ids: np.ndarray) -> list[tuple[np.ndarray, Operand]]:
        """Flat ids, split by buffer: where each piece stands among them, and what it is."""
        pieces = []
        left = np.arange(ids.size)
        while left.size:
            first = int(ids[left[0]])
            buffer = self.buffers[bisect_right(self.buffers, abs(first), key=lambda b: b.start) - 1]
            index = (ids[left] * np.sign(first) if buffer.active else np.abs(ids[left])) - buffer.start
            inside = (index >= 0) & (index < buffer.size)
            pieces.append((left[inside], Operand(buffer, index[inside], buffer.active and first > 0)))
            left = left[~inside]
        return pieces

    def add(self, kind: type[Statement], size: int, operands: list[Operand], *details: object) -> np.ndarray:
        step = kind(self.allocate(Kind.CELL, size), operands, *details)
        step.result.active = bool(step.pulled())
        self.steps.append(step)
        return step.result.ids

    def _gather(self, _: str, ids: np.ndarray) -> np.ndarray:
        places, operands = zip(*self.pieces(ids), strict=True)
        return self.add(Gather, ids.size, list(operands), list(places))

    def operand(self, ids: np.ndarray, copy: bool = False) -> Operand:
        """`ids` within one buffer; they are copied into a new one if need be."""
        pieces = self.pieces(ids.ravel())
        if copy or len(pieces) > 1:
            pieces = self.pieces(self._once(self._gather, "gather", ids.ravel()))
        operand = pieces[0][1]
        return Operand(operand.buffer, operand.index.reshape(ids.shape), operand.live)

    def map(self, name: str, *ids: np.ndarray) -> np.ndarray:
        if name in ("add", "sub") and self.is_literal(ids[1], 0):
            return ids[0]
        if name == "add" and self.is_literal(ids[0], 0) and self.is_literal(ids[2], 1):
            return ids[1]
        lines = _transposed_lines(ids[0])
        if lines:  # In the order of the cells, the loop runs along vectors, and can be shared.
            result = self._once(self._map, name, *(array.reshape(lines, -1).T.ravel() for array in ids))
            return result.reshape(-1, lines).T.ravel()
        return self._once(self._map, name, *ids)

    def _once(self, add: Callable[..., np.ndarray], name: str, *ids: np.ndarray) -> np.ndarray:
        """Adds a step unless the same one is there already, as when a running cost calls the field again."""
        key = (name, *((array.shape, array.tobytes()) for array in ids))
        if key not in self._known:
            self._known[key] = add(name, *ids)
        return self._known[key]

    def _map(self, name: str, *ids: np.ndarray) -> np.ndarray:
        return self.add(Map, ids[0].size, [self.operand(array) for array in ids], name)

    def reduce(self, name: str, *ids: np.ndarray) -> np.ndarray:
        """From `[results, terms]`."""
        if ids[0].shape[1] == 1:
            return ids[0].ravel() if len(ids) == 1 else self.map("mul", *(array.ravel() for array in ids))
        return self._once(self._reduce, name, *ids)

    def _reduce(self, name: str, *ids: np.ndarray) -> np.ndarray:
        return self.add(Reduce, len(ids[0]), [self._lines(array) for array in ids], name)

    def scan(self, ids: np.ndarray) -> np.ndarray:
        """The running sums along each of `[lines, terms]`."""
        return self.add(Scan, ids.size, [self._lines(ids)])

    def _lines(self, ids: np.ndarray) -> Operand:
        """`[lines, terms]`, laid out so that one inner loop serves every line."""
        operand = self.operand(ids)
        return operand if _separable(operand.index) else self.operand(ids, copy=True)

    def prune_gradients(self, outputs: Iterable[Operand], others: Iterable[Operand]) -> None:
        """Leaves out of the reverse pass what reaches `outputs` only through a comparison or a `detach`.

        Autograd never visits those steps. Their cotangent is zero, but their derivative may be infinite.
        What reaches the `others`, such as the levels of switches, stays in for where those are pulled back.
        """
        needed = {operand.buffer for operand in outputs if operand.live}
        aside = {operand.buffer for operand in others if operand.live}
        for step in reversed(self.steps):
            step.result.is_aside = step.result not in needed
            step.result.active &= step.result in needed or step.result in aside
            for operand in step.operands:
                operand.live &= step.result.active
            (aside if step.result.is_aside else needed).update(operand.buffer for operand in step.pulled())

    def matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """From `[batch, m, k]` and `[batch, k, n]`."""
        batch, m, k = a.shape
        n = b.shape[2]
        # Forward-mode derivatives multiply by zeros wherever a tensor has no tangent.
        if self.is_literal(a, 0) or self.is_literal(b, 0):
            return self.number(0, batch * m * n)
        b = b.transpose(0, 2, 1)
        if (b == b[0]).all() and self._is_weight(b[0]):
            return self._once(self._dense, "dense", b[0], a.reshape(-1, k))
        if (a == a[0]).all() and self._is_weight(a[0]):
            product = self._once(self._dense, "dense", a[0], b.reshape(-1, k))
            return product.reshape(batch, n, m).transpose(0, 2, 1).ravel()
        if batch * m * n * k > MAX_ENTRIES:
            raise too_large()
        a, b = (self._together(array) for array in (a, b))
        terms = np.broadcast_arrays(a[:, :, None], b[:, None])
        return self.reduce("sum", *(array.reshape(-1, k) for array in terms))

    def _together(self, ids: np.ndarray) -> np.ndarray:
        operand = self.operand(ids)
        return (operand.index + operand.buffer.start) * (1 if operand.live else -1)

    def _is_weight(self, ids: np.ndarray) -> bool:
        """Whether a matrix is shared, strided, and large enough for blocking to pay."""
        if min(ids.shape) < 2 or ids.size <= 16:
            return False
        (_, operand), *others = self.pieces(ids.ravel())
        return not others and operand.buffer.kind is Kind.SHARED and is_strided(ids) and is_strided(ids.T)

    def _dense(self, _: str, weight: np.ndarray, ids: np.ndarray) -> np.ndarray:
        x = self.operand(ids)
        if x.buffer.kind is not Kind.CELL or not _separable(x.index):
            x = self.operand(ids, copy=True)
        return self.add(Dense, len(ids) * len(weight), [self.operand(weight), x])


def _transposed_lines(ids: np.ndarray) -> int:
    """If they are the transpose of a contiguous matrix, the length of its rows; else 0."""
    lines = int(abs(ids[1]) - abs(ids[0])) if ids.size > 3 else 0
    if not 1 < lines < ids.size or ids.size % lines:
        return 0
    return lines if (np.diff(np.abs(ids).reshape(lines, -1).T.ravel()) == 1).all() else 0


def _separable(index: np.ndarray) -> bool:
    return bool((index - index[:, :1] == index[0] - index[0, 0]).all())


def is_strided(index: np.ndarray) -> bool:
    return bool((np.diff(index) == index[0, 1] - index[0, 0]).all())
