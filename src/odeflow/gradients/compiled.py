"""The adjoint's backward sweep as one call of a native kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from odeflow.backends.native import NativeRun
from odeflow.backends.native.runtime.backward import Accuracy, solve_backward
from odeflow.field.binding import Binding
from odeflow.gradients.knots import Knots
from odeflow.gradients.sweep import Drift, Settings, Sweep
from odeflow.problem.errors import BackendError
from odeflow.problem.problem import Outcome


class NativeSweep(Sweep):
    """Leaves to `Sweep` what the kernel lacks: gradients of times, the dense path, and other methods."""

    def __init__(
        self, run: NativeRun, binding: Binding, outcome: Outcome, knots: Knots, settings: Settings
    ) -> None:
        super().__init__(run, binding, outcome, knots, settings)
        self.run = run

    def gradients(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        settings, ys = self.settings, self.outcome.ys
        given = [torch.zeros_like(leaf) if x is None else x for leaf, x in zip(ys, cotangents, strict=True)]
        scale = float(torch.stack([cotangent.abs().max() for cotangent in given]).max()) or 1.0
        compiles = getattr(settings.method, "tableau", None) and not (self.is_timed or settings.interpolated)
        if not compiles or not math.isfinite(scale):
            return super().gradients(cotangents)
        problem = replace(self.run.problem, method=settings.method, step_size=settings.step_size)
        problem = replace(problem, rtol=settings.rtol, atol=settings.atol)
        rtols, atols = self._tolerances(0)
        accuracy = Accuracy(float(rtols[1]), float(atols[1]), settings.seminorm)
        try:
            backward = solve_backward(self.run, problem, ys, [x / scale for x in given], accuracy)
        except BackendError:
            return super().gradients(cotangents)
        status, accepted, rejected = backward.report
        if status.any():
            raise Drift("could not solve the state backward in time")
        rebuilt = self.system.layout.pack(backward.rebuilt, (self.count,))
        # Nothing has been rebuilt yet at the last time.
        moved = self.system.tensor(problem.times != problem.times[-1])
        self.guard.check(rebuilt, self.stored, moved[..., None])
        stats = self.outcome.stats
        stats.backward_nfe, stats.backward_accepted, stats.backward_rejected = (
            backward.nfe,
            accepted,
            rejected,
        )
        return [None if gradient is None else gradient * scale for gradient in backward.gradients]
