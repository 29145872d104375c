"""The accuracy of a backward solve, on any backend: its tolerances, and how far its state may drift."""

import numpy as np
import torch
from torch import Tensor

from odeflow.backends.protocol import BackwardSolve, Drift, Residuals
from odeflow.control.norm import ErrorNorm
from odeflow.problem.checks import tightest
from odeflow.problem.layout import Layout


class DriftGuard:
    """Compares rebuilt states with those that the forward solve stored.

    Each direction has a global error of many tolerances, the more so over many steps, so that much is
    allowed. Drift grows exponentially, and soon passes any such bound.

    Attributes:
        stored: The packed outputs, `[T, rows, width]`.
        norm: That of the rebuilt state, under the backward solve's tolerances.
    """

    def __init__(self, residuals: Residuals, backward: BackwardSolve, autocast: torch.dtype | None) -> None:
        problem = residuals.problem
        forward = residuals.options
        self.layout = layout = Layout(problem.y0)
        self.stored = layout.pack(residuals.outcome.ys, (len(problem.schedule.times),))
        self.norm = ErrorNorm(layout, backward.options.rtol, backward.options.atol, autocast)
        peak = self.stored.abs().amax(0)
        # An entry that is small both for its row and for its column is so by chance, not by its units.
        typical = 0.3 * peak.amax(1, keepdim=True).minimum(peak.amax(0, keepdim=True))
        self._peak = peak.maximum(typical) + 1e-3 * peak.amax(1, keepdim=True)
        self._largest = float(peak.max())
        self._rounding = backward.rounding * self._largest
        self._allowed = ErrorNorm(layout, backward.drift or forward.rtol, forward.atol, autocast)
        rtol = max(self._allowed.tightest_rtol, self._allowed.eps)
        looser = max(1.0, tightest(backward.options.rtol) / rtol)
        steps = int(residuals.outcome.stats.accepted.max())
        tolerances = max(np.clip((rtol * looser) ** -0.5, 10, 300), 3 * steps)
        self._limit = 1.0 if backward.drift else tolerances * looser

    def adjoint_tolerances(self) -> tuple[float, float]:
        """rtol and atol of a and g. The user's atol is in the state's units, so it is only a guide."""
        atol = float(self.norm.atol.min())
        rtol = float(self.norm.rtol.min()) or min(max(atol / (self._largest or 1), self.norm.eps), 1e-3)
        return rtol, min(max(atol, 1e-3 * rtol), rtol)

    def check(self, rebuilt: Tensor, stored: Tensor, rows: Tensor) -> None:
        """Raises `Drift` if they differ on the rows marked in the column `rows`."""
        gap = (rebuilt - stored).where(rows, 0)
        is_rounding = gap.abs().max() <= self._rounding
        if not (is_rounding or self._allowed(gap, self._peak, self._peak).max() <= self._limit):
            raise Drift("rebuilt a path that drifted from the forward one")


def check_solved(status: np.ndarray) -> None:
    """Raises `Drift` if a clock of a backward solve has failed."""
    if status.any():
        raise Drift("could not solve the state backward in time")
