"""A batch of irregular series, each at its own times."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from odeflow.problem.errors import InputError


@dataclass(frozen=True, eq=False)
class SeriesBatch:
    """`B` series of `V` variables, padded to `T` rows.

    Attributes:
        times: `(T, B)`, never falling down a column; pad a column by repeating its last time.
        values: `(T, B, V)`, NaN where a variable was not observed, and in the padding.
        covariates: `(B, C)`, what is known of each series in advance.
        dose_times: `(K, B)`, at or after time 0, padded with NaN.
        doses: `(K, B)`, the amounts, padded with 0.
        censored: `(T, B, V)`: −1 where the true value is somewhere below the one given, 1 where it is above,
            and 0 where it was measured.
    """

    times: Tensor
    values: Tensor
    covariates: Tensor | None = None
    dose_times: Tensor | None = None
    doses: Tensor | None = None
    censored: Tensor | None = None

    def __post_init__(self) -> None:
        if self.values.ndim != 3 or self.times.shape != self.values.shape[:2] or not self.times.numel():
            raise InputError(
                f"times has shape {tuple(self.times.shape)} and values {tuple(self.values.shape)}. "
                "Give them shapes (T, B) and (T, B, V), with at least one row and one series."
            )
        if not (self.times.isfinite().all() and (self.times.diff(dim=0) >= 0).all()):
            raise InputError("times falls or is not finite. Sort each column, and pad it with its last time.")
        if self.values.isinf().any():
            raise InputError("values holds an infinity. Mark what was not observed with NaN.")
        marks = self.censored
        if marks is not None and not (marks.shape == self.values.shape and (marks == marks.sign()).all()):
            raise InputError(
                f"censored must hold -1, 0 or 1, in the shape {tuple(self.values.shape)} of values."
            )
        size = self.times.shape[1]
        covariates = self.covariates
        if covariates is not None and not (covariates.shape[:-1] == (size,) and covariates.isfinite().all()):
            raise InputError(f"covariates must be finite and of shape ({size}, C). Fill in missing ones.")
        _check_doses(self.dose_times, self.doses, size)

    @property
    def observed(self) -> Tensor:
        return ~self.values.isnan()

    @property
    def exact(self) -> Tensor:
        """The values that were observed and are not censored."""
        return self.observed if self.censored is None else self.observed & (self.censored == 0)

    def with_rows_at(self, times: Tensor) -> tuple["SeriesBatch", Tensor]:
        """Adds empty rows at `times`, `(Q,)` or `(Q, B)` in any order. Also returns their places `(Q, B)`."""
        size = self.times.shape[1]
        if times.ndim == 0 or times.shape[1:] not in ((), (size,)):
            raise InputError(f"times has shape {tuple(times.shape)}. Give it shape (Q,) or (Q, {size}).")
        times = times.reshape(len(times), -1).expand(-1, size)
        merged, order = torch.cat([self.times, times.to(self.times)]).sort(dim=0, stable=True)

        def widened(cells: Tensor, fill: float) -> Tensor:
            empty = cells.new_full((len(times), *cells.shape[1:]), fill)
            return torch.cat([cells, empty]).take_along_dim(order[..., None], dim=0)

        censored = None if self.censored is None else widened(self.censored, 0)
        series = replace(self, times=merged, values=widened(self.values, torch.nan), censored=censored)
        return series, order.argsort(dim=0)[len(self.times) :]

    def dose_so_far(self) -> Tensor:
        """The total dose given up to each row, `(T, B)`."""
        if self.dose_times is None or self.doses is None:
            return torch.zeros_like(self.values[..., 0])
        times, order = self.dose_times.nan_to_num(torch.inf).to(self.times).sort(dim=0)
        totals = torch.cat([self.doses.new_zeros(1, times.shape[1]), self.doses.gather(0, order).cumsum(0)])
        given = torch.searchsorted(times.T.contiguous(), self.times.T.contiguous(), right=True)
        return totals.gather(0, given.T)


def _check_doses(times: Tensor | None, doses: Tensor | None, size: int) -> None:
    if times is None and doses is None:
        return
    if times is None or doses is None or times.shape != doses.shape or times.shape[1:] != (size,):
        raise InputError(f"Give dose_times and doses together, both of shape (K, {size}).")
    if (times < 0).any() or not doses.isfinite().all():
        raise InputError("A dose is before time 0 or not finite. Shift the times, and pad doses with 0.")
