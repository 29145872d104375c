"""How large a table may be."""

from pathlib import Path

from odeflow.problem.errors import TableError

MAX_BYTES = 10**9
MAX_CELLS = 200_000_000


def check_bytes(path: Path, size: int) -> None:
    _check(path, size, MAX_BYTES, "bytes uncompressed")


def check_cells(path: Path, cells: int) -> None:
    _check(path, cells, MAX_CELLS, "cells")


def _check(path: Path, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise TableError(f"{path} is over the limit of {limit:,} {unit}. Keep fewer rows or columns.")
