"""Finds the narrow bumps in functions of t that are otherwise quiet, and that a step could pass unawares."""

import numpy as np

_BUSY = 30.0
"""A function is busy where it bends so many times as much as it usually does."""

_NEGLIGIBLE = 1e-4
"""Unless that is below this share of the most that it bends."""

_JOINED = 1 / 128
_WIDEST = 1 / 4
"""Busy stretches closer than the first share of the span are one. One above the second is no bump."""

_PIECES = 24
_MOST_STOPS = 2000
"""Each bump is cut into so many pieces, if that makes no more stops than this."""


def bump_stops(values: np.ndarray, is_known: np.ndarray) -> list[np.ndarray]:
    """From `[times, clocks, functions]` on an even grid: for each clock, fractional indices into that grid.

    They resolve a bump even where it has no effect yet, as behind a weight of zero.

    Args:
        is_known: `[times, clocks]`, a mask of the times beside a jump.
    """
    stops = []
    for extents in _extents(values, is_known):
        pieces = min(max(_MOST_STOPS // max(len(extents), 1), 2), _PIECES)
        stops.append(np.unique([np.linspace(first, last, pieces + 1) for first, last in extents]))
    return stops


def _extents(values: np.ndarray, is_known: np.ndarray) -> list[set[tuple[int, int]]]:
    eps = np.finfo(values.dtype).eps
    values = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
    bends = np.diff(values, 2, axis=0) * ~is_known[1:-1, :, None]
    sizes = np.abs(bends)
    floor = np.maximum(_NEGLIGIBLE * sizes.max(0), 16 * eps * np.abs(values).max(0))
    is_busy = sizes > _BUSY * np.median(sizes[::8], 0) + floor
    extents: list[set[tuple[int, int]]] = [set() for _ in range(values.shape[1])]
    for clock, function in np.argwhere(is_busy.any(0)):
        busy = np.flatnonzero(is_busy[:, clock, function])
        for run in np.split(busy, np.flatnonzero(np.diff(busy) > _JOINED * len(values)) + 1):
            bend = bends[run, clock, function]
            # A kink bends one way only.
            if bend.min() < 0 < bend.max() and run[-1] - run[0] < _WIDEST * len(values):
                extents[clock].add((run[0], run[-1] + 2))
    return extents
