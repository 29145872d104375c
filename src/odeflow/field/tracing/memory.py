"""What is remembered of earlier traces. All of it is bounded, and none of it keeps a model alive."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from odeflow.field.tracing.calls import Point
from odeflow.field.tracing.pure import PureField
from odeflow.field.tracing.recent import Recent

# What each costs, in the time that the eager backend takes for one evaluation of a small field.
_TRACE = 40
_KERNEL = 4000
_CREDIT = 16 * _KERNEL

_SIGHTINGS = 8


@dataclass(eq=False)
class Family:
    """Fields of the same code and operations, whose shapes or numbers differ.

    If those never repeat, each solve would wait for a trace, or for the compiler. So a family runs up a debt
    that the evaluations in its kernels repay, and past a limit it is traced only for what keeps coming back.
    """

    debt: float = 0.0
    sightings: Recent[int] = field(default_factory=lambda: Recent(1024))
    kernels: Recent[bool] = field(default_factory=lambda: Recent(64))

    def can_afford(self, key: Hashable) -> bool:
        seen = self.sightings.put(hash(key), 1 + (self.sightings.get(hash(key)) or 0))
        return self.debt < _CREDIT or seen >= _SIGHTINGS

    def note_trace(self) -> None:
        self.debt += _TRACE

    def note_kernel(self, source: Hashable) -> None:
        self.debt += _KERNEL * (not self.kernels.get(hash(source)))
        self.kernels.put(hash(source), True)

    def note_solve(self, evaluations: int) -> None:
        self.debt = max(self.debt - evaluations, 0)


@dataclass(eq=False)
class Site:
    """What is known of the fields whose call at the start of a solve has one signature.

    Attributes:
        values: Those of the latest such call that was seen to repeat itself.
        witnesses: A point on each other path through the field. One without leaves is at y0.
        fields: By the signatures of those paths; or why there is none.
        reads_values: Whether the signature may depend on the values in tensors, and not only on their forms.
    """

    family: Family
    values: Any = None
    witnesses: list[Point] = field(default_factory=list)
    fields: Recent[PureField | Any] = field(default_factory=lambda: Recent(16))
    reads_values: bool = False


SITES: Recent[Site] = Recent(512)
FAMILIES: Recent[Family] = Recent(256)
