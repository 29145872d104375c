"""How large an error is, against the tolerances."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from odeflow.problem.checks import tightest
from odeflow.problem.layout import Layout


def smallest_atol(dtype: torch.dtype) -> float:
    """It keeps an entry that stays at zero from giving 0/0 when atol is zero."""
    return torch.finfo(dtype).tiny ** 0.5


class ErrorNorm:
    """Per row, the root mean square of error / (atol + rtol·max(|y0|, |y1|)), in the worst leaf.

    Rows and leaves are never averaged together, so that none hides behind the others. Nor does an entry of
    a wide row: the norm is at least the largest over `entry_allowance`.

    Args:
        autocast: The type to which autocast lowers the field, if any. Rounding inside a half-precision
            field looks like error, and no step size reduces it, so the tolerances make room for it.

    Attributes:
        row_allowance: How many tolerances one row may reach, while the mean over all rows is within one.
    """

    row_allowance: float | None = 1.0
    entry_allowance = 10.0

    def __init__(
        self,
        layout: Layout,
        rtol: float | Sequence[Tensor],
        atol: float | Sequence[Tensor],
        autocast: torch.dtype | None = None,
    ) -> None:
        self.layout = layout
        self.eps = max(torch.finfo(dtype).eps for dtype in [*layout.dtypes, autocast or layout.dtype])
        self.is_noisy = self.eps > torch.finfo(torch.float32).eps
        floor = self.eps / 8 if self.is_noisy else 0.0
        self.rtol = spread(layout, rtol).clamp_min(floor)
        self.tightest_rtol = max(tightest(rtol), floor)
        self.atol = spread(layout, atol).clamp_min(smallest_atol(layout.dtype))
        self._row_widths = [
            max(1, width * layout.rows // max(1, shape[0])) if shape else width
            for shape, width in zip(layout.shapes, layout.widths, strict=True)
        ]

    def scale(self, y0: Tensor, y1: Tensor) -> Tensor:
        """The error that each entry is allowed over a step from `y0` to `y1`."""
        return torch.addcmul(self.atol, self.rtol, torch.maximum(y0.abs(), y1.abs()))

    def size(self, scaled: Tensor) -> Tensor:
        """`[..., rows]` from `[..., rows, width]`, already divided by `scale`."""
        mean = self._root_mean_square(scaled)
        if max(self._row_widths) <= self.entry_allowance**2:
            return mean
        return mean.maximum(scaled.abs().amax(-1) / self.entry_allowance)

    def _root_mean_square(self, scaled: Tensor) -> Tensor:
        if self._row_widths == [self.layout.width]:
            return torch.linalg.vector_norm(scaled, dim=-1) * self.layout.width**-0.5
        # The compiler of PyTorch 2.11 keeps a reduced dimension of size one, if its index is negative.
        sizes = [
            torch.linalg.vector_norm(block.unflatten(-1, (-1, width)), dim=block.ndim) * width**-0.5
            for block, width in zip(scaled.split(self.layout.widths, -1), self._row_widths, strict=True)
        ]
        return torch.cat(sizes, -1).amax(-1)

    def __call__(self, error: Tensor, y0: Tensor, y1: Tensor) -> Tensor:
        """Each row's ratio of error to tolerance: at most 1 is good enough."""
        if self.is_noisy:
            error = (error.abs() - self.eps / 2 * (y1 - y0).abs().amax(1, keepdim=True)).clamp_min(0)
        return self.size(error / self.scale(y0, y1))

    def worst_row(self, ratios: np.ndarray) -> int:
        """The row to blame, given the ratios that were measured last."""
        return int(ratios.argmax())


def spread(layout: Layout, tolerance: float | Sequence[Tensor]) -> Tensor:
    """A tolerance as a tensor that broadcasts against the packed state."""
    if isinstance(tolerance, float):
        return torch.full((), tolerance, dtype=layout.dtype, device=layout.device)
    leaves = [
        torch.complex(leaf, leaf).expand(shape) if dtype.is_complex else leaf.expand(shape)
        for leaf, shape, dtype in zip(tolerance, layout.shapes, layout.dtypes, strict=True)
    ]
    return layout.pack(leaves)
