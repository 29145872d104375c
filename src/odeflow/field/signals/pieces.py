"""A signal as a polynomial on each piece. Every channel goes through its own observed values.

Tensors are `[rows or pieces, samples, channels]`, where the last two may be 1 to stand for all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DEGREES = {"hold": 0, "linear": 1, "cubic": 3}


def neighbours_of(observed: Tensor) -> Tensor:
    """`[3, K + 1, samples, channels]`: per piece, the observed rows before last, last and next.

    Where there is none, the nearest stands in. Outside the observed times, all three are the same.
    """
    count = len(observed)
    row = torch.arange(count, device=observed.device).view(-1, 1, 1)
    none = torch.full_like(observed[:1], -1, dtype=torch.int64)
    last = torch.cat([none, row.where(observed, -1).cummax(0).values])
    following = torch.cat([row.where(observed, count).flip(0).cummin(0).values.flip(0), none + count + 1])
    low = last.where(last >= 0, following)
    high = following.where(following < count, last)
    before = last.gather(0, low)
    return torch.stack([before.where((before >= 0) & (low < high), low), low, high])


class Spline(NamedTuple):
    """A signal, or with `order` 1 its derivative, as it is to be computed in `dtype`."""

    times: Tensor
    values: Tensor
    neighbours: Tensor
    kind: str
    order: int
    dtype: torch.dtype

    @property
    def samples(self) -> int | None:
        """How many there are, unless one signal serves all."""
        return samples_of(self.times.shape, self.values.shape)

    @property
    def working_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def origins(self, piece: Tensor) -> Tensor:
        """For pieces `[n, 1 or samples]`, the knots about which their polynomials are written."""
        times = self.times.detach().reshape(len(self.times), -1)
        width = max(times.shape[1], piece.shape[1])
        return times.expand(-1, width).gather(0, (piece - 1).clamp_min(0).expand(-1, width)).nan_to_num(0)

    def coefficients(self, piece: Tensor) -> list[Tensor]:
        """Those of the pieces `[n, 1 or samples]`, from the constant on."""
        width = max(self.neighbours.shape[2], piece.shape[1])
        index = piece[None, :, :, None].expand(3, -1, width, self.neighbours.shape[3])
        rows = self.neighbours.expand(-1, -1, width, -1).gather(1, index)
        return self._coefficients(rows, self.origins(piece))

    def table(self) -> Tensor:
        """`[K + 1, samples, terms, channels]`: the coefficients of every piece."""
        piece = torch.arange(len(self.times) + 1, device=self.times.device)[:, None]
        return torch.stack(self._coefficients(self.neighbours, self.origins(piece)), 2)

    def _coefficients(self, rows: Tensor, origins: Tensor) -> list[Tensor]:
        values = by_sample(self.values).expand(-1, self.samples or 1, -1)
        if self.kind == "hold":
            level = _gathered(values, rows[1:2])[0].to(self.working_dtype)
            return [level * 0 if self.order else level]
        rows = rows[1:] if self.kind == "linear" else rows
        times = _gathered(self.times.reshape(len(values), -1, 1), rows)
        times = times.to(torch.promote_types(times.dtype, self.working_dtype))
        values = _gathered(values, rows).to(self.working_dtype)
        is_open = rows[1:] > rows[:-1]
        spans = (times[1:] - times[:-1]).to(values.dtype).where(is_open, 1)
        slopes = (values[1:] - values[:-1]) / spans
        terms = [values[-2], slopes[-1]]
        if self.kind == "cubic":
            terms[1:] = _hermite(slopes[0].where(is_open[0], slopes[1]), slopes[1], spans[1])
        terms = _derivative(terms) if self.order else terms
        return _shifted(terms, (origins[..., None] - times[-2]).to(values.dtype))


def by_sample(values: Tensor) -> Tensor:
    """A signal's values with three dimensions."""
    return values if values.ndim == 3 else values.reshape(len(values), 1, -1)


def samples_of(of_times: tuple[int, ...], of_values: tuple[int, ...]) -> int | None:
    """How many samples a signal of those shapes has, unless one signal serves all."""
    return max([*of_times[1:], *of_values[1:-1]], default=None)


def _gathered(table: Tensor, rows: Tensor) -> Tensor:
    """From `[K, samples, channels]`, the rows `[m, n, samples, channels]`."""
    shape = max(table.shape[1], rows.shape[2]), max(table.shape[2], rows.shape[3])
    index = rows.flatten(0, 1).expand(-1, *shape)
    return table.expand(-1, *shape).gather(0, index).unflatten(0, rows.shape[:2])


def _hermite(first_slope: Tensor, mean_slope: Tensor, span: Tensor) -> list[Tensor]:
    """The terms after the constant, for a cubic that ends with its mean slope."""
    bend = (mean_slope - first_slope) / span
    return [first_slope, 2 * bend, -bend / span]


def _derivative(terms: list[Tensor]) -> list[Tensor]:
    return [power * term for power, term in enumerate(terms) if power]


def _shifted(terms: list[Tensor], lag: Tensor) -> list[Tensor]:
    """The terms of p(x + lag), by repeated synthetic division."""
    terms = list(terms)
    for lowest in range(len(terms) - 1):
        for power in reversed(range(lowest, len(terms) - 1)):
            terms[power] = terms[power] + lag * terms[power + 1]
    return terms


def horner(terms: list[Tensor], x: Tensor) -> Tensor:
    total = terms[-1]
    for term in terms[-2::-1]:
        total = term + x * total
    return total
