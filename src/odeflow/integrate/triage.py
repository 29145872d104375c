"""Puts the failed rows on which the field is not finite into quarantine."""

import numpy as np
import torch
from torch import Tensor

from odeflow.field.quarantine import Axis, Quarantine, axes_of_size, find_cure
from odeflow.integrate.state import Clocks
from odeflow.integrate.timeline import Timeline
from odeflow.torch_private.transforms import to_host


@torch.no_grad()
def quarantine_failed(timeline: Timeline, clocks: Clocks, y: Tensor, donor: int) -> None:
    """Examines the clocks that have just failed. `y` already holds the `donor`'s state in their rows."""
    system = timeline.system
    binding = timeline.system.binding
    failed = clocks.status > 0
    before = binding.state.snapshot(always=True)

    def slopes() -> Tensor:
        """The same call each time, which leaves no trace on the field."""
        (t,) = timeline.field_times(clocks.position[None], clocks.segment)
        slope = system(t, y)
        binding.state.restore(before)
        return slope

    def broken(slope: Tensor) -> np.ndarray:
        return failed & to_host(~slope.isfinite().all(1))

    reference = slopes()
    quarantine = binding.quarantine or Quarantine(system.clocks)
    rows = broken(reference) & ~quarantine.admitted
    if not rows.any():
        return
    quarantine.failed = failed
    binding.quarantine = quarantine
    quarantine.admit(rows, donor, timeline.inside(clocks.position, clocks.segment)[donor])
    known = quarantine.axes
    running = system.column(clocks.running)

    def tried(axes: list[Axis]) -> Tensor:
        quarantine.axes = known + axes
        return slopes()

    def is_harmless(axis: Axis) -> bool:
        return not to_host((~tried([axis]).isclose(reference, 0, 0, equal_nan=True) & running).any())

    suspects = axes_of_size(binding.tensors_read(slopes), system.clocks)
    cure = find_cure(suspects, is_harmless, lambda axes: not (broken(tried(axes)) & rows).any())
    quarantine.axes = known + (cure or [])
    quarantine.incurable |= cure is None
