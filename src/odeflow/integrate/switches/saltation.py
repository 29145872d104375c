"""The gradient's jump at a switch of the field.

Where a level g passes its threshold, the field changes by Δf. If the inputs move g by δg, the switch comes
earlier by δg / g′, with g′ the level's rate on the way in, and so

    δy⁺ = δy⁻ + Δf · δg / g′.

If the far side leads back, the state slides along the switch, and differentiating it raises.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.field.survey import Source
from odeflow.field.switches import Switch
from odeflow.field.system import System
from odeflow.integrate.switches.approach import Watch
from odeflow.integrate.switches.reading import Reading, by_clock, first_of, flipped, flips, read
from odeflow.integrate.timeline import Timeline
from odeflow.linalg.jacobian import recording
from odeflow.linalg.newton import only_to_order
from odeflow.problem.devices import moved
from odeflow.problem.errors import SLIDING
from odeflow.torch_private.transforms import to_host

_SECOND_ORDER = (
    "The field jumps at a comparison, and only first derivatives are exact across that. "
    "Take finite differences of the gradient, or write the switch as an Event."
)
_SINGULAR = (
    "The field jumps at a comparison, whose time has no gradient under a singular mass matrix. "
    "Give the time in stops, or write the switch as an Event."
)


class Saltations(NamedTuple):
    """Those of one step, which ends at `position` with the state `end`."""

    timeline: Timeline
    watch: Watch | None
    derivatives: int
    position: np.ndarray
    end: Tensor

    def term(self, t: Tensor, y: Tensor, segment: np.ndarray, clocks: np.ndarray, least: Source) -> Tensor:
        """Zeros shaped like the state, which carry δy⁺ - δy⁻ on those clocks.

        Args:
            t: The time, and `y` the state, just before the switches.
            segment: That in which the step's end lies beyond them.
            least: Only switches that depend on so much count.
        """
        system = self.timeline.system
        (later,) = self.timeline.field_times(self.position[None], segment)
        with torch.no_grad():
            beyond = read(system, later, self.end.detach())
        flipping = _Flipping(system, t, y, beyond)
        total = flipping.total(clocks, lambda x: x.source >= least and not self._is_harmless(x))
        if system.problem.terms.mass is not None:
            return only_to_order(total, 0, _SINGULAR)
        if flipping.slides:
            return only_to_order(total, 0, SLIDING)
        return only_to_order(total, 1, _SECOND_ORDER) if self.derivatives > 1 else total

    def _is_harmless(self, switch: Switch) -> bool:
        return self.watch is not None and self.watch.is_harmless(switch)


class _Flipping:
    """Adds up the switches that change sides at one point, an entry of each clock at a time.

    Args:
        t: The time and `y` the state, with their graphs.
        beyond: The field just past the switches.
    """

    def __init__(self, system: System, t: Tensor, y: Tensor, beyond: Reading) -> None:
        self.system = system
        self.t = t
        self.y = y
        self.beyond = beyond
        self.forced: dict[Any, Tensor] = {}
        self.slides = False
        self.now = self._read()
        self.incoming = self._by_clock(self.now.slope)

    def total(self, clocks: np.ndarray, is_wanted: Callable[[Switch], bool]) -> Tensor:
        total = torch.zeros_like(self.incoming)
        done: set[Any] = set()
        while True:
            # A switch may lead to another path, and so to other switches.
            pairs = [pair for pair in self.now.beside(self.beyond) if pair[0].key not in done]
            if not pairs:
                return total.reshape(self.y.shape)
            before, after = pairs[0]
            done.add(before.key)
            if is_wanted(before) and flips(self.system, before.side, after.side, clocks)[1].any():
                total = total + self._of_switch(before, after, clocks)

    @torch.no_grad()
    def _read(self) -> Reading:
        return read(self.system, self.t.detach(), self.y.detach(), self.forced)

    def _by_clock(self, values: Tensor) -> Tensor:
        return values.detach().reshape(self.system.clocks, -1)

    def _distance(self, t: Tensor, y: Tensor, after: Switch, forced: Mapping[Any, Tensor]) -> Tensor:
        switch = next(x for x in read(self.system, t, y, forced).switches if x.key == after.key)
        return by_clock(self.system, switch.distance(after.side)).to(self.y)

    def _of_switch(self, before: Switch, after: Switch, clocks: np.ndarray) -> Tensor:
        earlier = dict(self.forced)
        distance = self._distance(self.t, self.y, after, earlier)

        def nudged(nudges: Tensor) -> Tensor:
            """Per clock: that of t, then those of y."""
            of_t = moved(nudges[:, 0], self.t.device, self.t.dtype).reshape(self.t.shape)
            y = self.y.detach() + nudges[:, 1:].reshape(self.y.shape)
            return self._distance(self.t.detach() + of_t, y, after, earlier)

        total = torch.zeros_like(self.incoming)
        side = before.side
        nudges = self.incoming.new_zeros(len(total), 1 + total.shape[1])
        with recording(nudged, [nudges], connected=False) as recorded:
            while True:
                changed, left = flips(self.system, side, after.side, clocks)
                if not left.any():
                    return total
                picked = first_of(changed)
                side = self.forced[before.key] = flipped(side, after.side, picked)
                (gradient,) = recorded.pull(picked.to(distance)[None])
                shift = (distance - distance.detach()).where(picked, 0).sum(1, keepdim=True)
                total = total + self._response(gradient) * shift

    def _response(self, gradient: Tensor) -> Tensor:
        """δy⁺ - δy⁻ per unit of δg, for the entry that was forced last, whose g has that `gradient`."""
        slope = self.now.slope
        self.now = self._read()
        # A branch may be NaN before its switch.
        jump = self._by_clock(
            self.now.slope.where(self.now.slope.isfinite(), self.beyond.slope) - slope
        ).nan_to_num(0)
        rate = gradient[:, :1] + (gradient[:, 1:] * self.incoming).sum(1, keepdim=True)
        change = (gradient[:, 1:] * jump).sum(1, keepdim=True)
        self.slides |= bool(to_host((rate * (rate + change) < 0).any()))
        return (jump / rate).where(rate.abs() > 0, 0)
