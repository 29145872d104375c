"""How large a table may be."""

from pathlib import Path

from odeflow.problem.errors import TableError

MAX_BYTES = 10**9
MAX_CELLS = 200_000_000


def check(path: Path, *, cells: int = 0, size: int = 0) -> None:
    """Refuses a file with too many cells, or too great a size in bytes."""
    for amount, limit, unit in ((cells, MAX_CELLS, "cells"), (size, MAX_BYTES, "bytes uncompressed")):
        if amount > limit:
            raise TableError(f"{path} is over the limit of {limit:,} {unit}. Keep fewer rows or columns.")
