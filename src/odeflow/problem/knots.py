"""The times of signals, on the host. A *knot* is one of them, and piece p of a signal follows p knots."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from odeflow.problem.columns import SortedColumns
from odeflow.problem.errors import InputError
from odeflow.torch_private.transforms import address, is_batched, to_host

STEPS_PER_KNOT = 100
"""What each knot adds to `max_steps`."""

_PADDING = "pad a short column at its end, with NaN"


def _place_of(times: Tensor, mask: np.ndarray) -> tuple[str, str]:
    """For a message, the first sample that `mask` marks, if each has its own times, and its first entry."""
    column, row = np.argwhere(mask.T)[0]
    return (f" in sample {column}", f"times[{row}, {column}]") if times.ndim == 2 else ("", f"times[{row}]")


def checked_knots(times: Tensor) -> np.ndarray:
    """`[K, columns]` in float64. A column's padding, of NaN or of its last time, becomes infinity."""
    if is_batched(times):
        raise InputError("A Signal's times cannot be mapped over by vmap. Give them a column per sample.")
    knots = to_host(times).astype(np.float64).reshape(len(times), -1)
    rises = np.isfinite(knots)
    rises[1:] &= knots[1:] > knots[:-1]
    if rises.all():
        return knots
    is_past = np.logical_or.accumulate(~rises)
    latest = np.fmax.accumulate(np.where(is_past, np.nan, knots))
    is_padding = np.logical_and.accumulate((np.isnan(knots) | (knots == latest))[::-1])[::-1]
    is_padding[0] = False
    if (is_past & ~is_padding).any():
        raise _disorder(times, knots, latest, ~rises & (is_past & ~is_padding).any(0))
    return np.where(is_past, np.inf, knots)


def _disorder(times: Tensor, knots: np.ndarray, latest: np.ndarray, mask: np.ndarray) -> InputError:
    sample, entry = _place_of(times, mask)
    time = knots.T[mask.T][0]
    before = latest.T[mask.T][0]
    if not np.isfinite(time):
        return InputError(f"A Signal's time is {time}{sample}, at {entry}. Give finite times; {_PADDING}.")
    if time == before:
        return repeated_time(times, mask)
    return InputError(
        f"A Signal's times are not sorted{sample}: {entry} = {time:.9g} follows {before:.9g}. "
        f"Sort the times with their values; {_PADDING}."
    )


def repeated_time(times: Tensor, mask: np.ndarray) -> InputError:
    sample, entry = _place_of(times, mask)
    time = to_host(times).reshape(mask.shape).T[mask.T][0]
    rounding = ", or use float64 if only rounding has made them equal" * (times.dtype == torch.float32)
    return InputError(
        f"A Signal's time is repeated{sample}: {entry} = {time:.9g}. "
        f'Merge the two rows{rounding}. For a step, use kind="hold"; {_PADDING}.'
    )


def identity(times: Tensor) -> tuple[int, bool]:
    """What tells apart equal times that have separate gradients. A tensor shares it with its stand-ins."""
    return address(times), times.requires_grad


@dataclass(eq=False)
class Knots:
    """Those of one tensor of times.

    Attributes:
        given: As `checked_knots` has them.
        bounds: Where the pieces part. They differ only where a tie has been broken.
        tables: The polynomials that have been computed on them.
    """

    times: Tensor
    given: np.ndarray
    bounds: np.ndarray
    tables: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, times: Tensor) -> "Knots":
        given = checked_knots(times)
        return cls(times, given, given)

    @cached_property
    def _sorted(self) -> SortedColumns:
        return SortedColumns(self.bounds)

    def locate(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For times `[n, 1 or columns]`, their pieces, and how long after a piece's origin each lies."""
        columns = np.arange(self.given.shape[1])
        times = times + np.zeros(len(columns))
        piece = self._sorted.count_up_to(times)
        return piece, times - self.given[np.maximum(piece - 1, 0), columns]


@dataclass(eq=False)
class Signals:
    """What a solve knows of the signals that it lands on.

    Attributes:
        count: How many of its stops are knots. They come first.
        own: On one clock, `[N, rows]`: the knots that belong to single rows, which lead among the stops.
        places: For each of those stops, where it is in the flattened `own`.
        learned_entries: How many of the signals' numbers need a gradient.
    """

    knots: Sequence[Knots]
    count: int
    own: np.ndarray
    places: np.ndarray
    learned_entries: int
    _by_tensor: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    _exact: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    @cached_property
    def eps(self) -> float:
        """That of the coarsest times."""
        return max(torch.finfo(knots.times.dtype).eps for knots in self.knots)

    def find(self, times: Tensor, may_be_copy: bool = True) -> Knots | None:
        """Those of that tensor, or of the one for which it stands in."""
        found = self._by_tensor.get(times)
        if found is None:
            given = checked_knots(times)
            equal = [knots for knots in self.knots if np.array_equal(knots.given, given)]
            same = [knots for knots in equal if identity(knots.times) == identity(times)]
            if not (same or (equal and may_be_copy)):
                return None
            found = self._by_tensor[times] = (same or equal)[0]
        return found

    def note_exact(self, t: Tensor, times: np.ndarray | None) -> Tensor:
        """Notes the float64 times for which a `t` stands. Its own type may blur a long signal."""
        self._exact[t] = times
        return t

    def exact(self, t: Tensor) -> np.ndarray | None:
        return self._exact.get(t)
