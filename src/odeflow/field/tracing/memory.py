"""What is remembered of earlier traces. All of it is bounded, and none of it keeps a model alive."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from odeflow.field.tracing.calls import Point
from odeflow.field.tracing.pure import PureField
from odeflow.field.tracing.recent import Recent

_FREE_TRACES = 128
_TRACES_PER_KERNEL = 8
_SOLVES_PER_TRACE = 8


@dataclass(eq=False)
class Family:
    """Fields of the same code and operations, whose shapes or numbers differ.

    If those never repeat, each solve would wait for a trace, or for the compiler. So a family runs up a debt
    that its warm solves repay, and past a limit it is traced only for what keeps coming back.
    """

    debt: float = 0.0
    sightings: Recent[int] = field(default_factory=lambda: Recent(1024))
    kernels: Recent[bool] = field(default_factory=lambda: Recent(64))

    def can_afford(self, key: Hashable) -> bool:
        seen = self.sightings.put(hash(key), 1 + (self.sightings.get(hash(key)) or 0))
        return self.debt < _FREE_TRACES or seen >= _SOLVES_PER_TRACE

    def note_trace(self) -> None:
        self.debt += 1

    def note_kernel(self, source: Hashable) -> None:
        self.debt += _TRACES_PER_KERNEL * (not self.kernels.get(hash(source)))
        self.kernels.put(hash(source), True)

    def note_solve(self) -> None:
        self.debt = max(self.debt - 1 / _SOLVES_PER_TRACE, 0)


@dataclass(eq=False)
class Site:
    """What is known of the fields whose call at the start of a solve has one signature.

    Attributes:
        values: Those of the latest such call that was seen to repeat itself.
        witnesses: A point on each other path through the field. One without leaves is at y0.
        fields: By the signatures of those paths; or why there is none.
    """

    family: Family
    values: Any = None
    witnesses: list[Point] = field(default_factory=list)
    fields: Recent[PureField | Any] = field(default_factory=lambda: Recent(16))


SITES: Recent[Site] = Recent(512)
FAMILIES: Recent[Family] = Recent(256)
