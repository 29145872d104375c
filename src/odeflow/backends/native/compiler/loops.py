"""Arrays of indices as nests of C++ loops."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Nest(NamedTuple):
    """`for` clauses, outermost first, and per array the expression that gives its entries in order.

    `extents` are those of the counters, innermost first.
    """

    header: str
    indices: list[str]
    extents: list[int]


class Loops:
    """Finds the strides in arrays of indices. An array without any becomes a table in the source."""

    def __init__(self) -> None:
        self._tables: dict[tuple[int, ...], str] = {}

    def tables(self) -> list[str]:
        return [f"TABLE int {name}[] = {{{', '.join(map(str, row))}}};" for row, name in self._tables.items()]

    def nest(self, arrays: Sequence[np.ndarray], counter: str = "i") -> Nest:
        """One nest that walks all of these flat arrays, which are of one length."""
        rest = np.stack(arrays)
        header = ""
        extents: list[int] = []
        terms: list[list[str]] = [[] for _ in arrays]
        while rest.shape[1] > 1:
            name = f"{counter}{len(extents)}"
            extent = _run_length(rest)
            runs = rest[:, :extent] - rest[:, :1]
            for run, parts in zip(runs, terms, strict=True):
                if (run != run[1] * np.arange(extent)).any():
                    table = self._tables.setdefault(tuple(run.tolist()), f"TABLE_{len(self._tables)}")
                    parts.append(f"{table}[{name}]")
                elif run[1]:
                    parts.append(name if run[1] == 1 else f"{run[1]} * {name}")
            header = f"for (int {name} = 0; {name} < {extent}; {name}++) {header}"
            extents.append(extent)
            rest = rest[:, ::extent]
        indices = [" + ".join([str(first), *parts]) for first, parts in zip(rest[:, 0], terms, strict=True)]
        return Nest(header, indices, extents)


def _run_length(arrays: np.ndarray) -> int:
    """The longest inner loop along which every array has one stride; or the whole length if there is none."""
    length = arrays.shape[1]
    steps = np.diff(arrays)
    breaks = np.flatnonzero((steps != steps[:, :1]).any(0)) + 1
    extent = int(np.gcd.reduce([length, *breaks]))
    return extent if extent > 1 else length
