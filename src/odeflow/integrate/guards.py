"""Checks made between steps, for what error control cannot see."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from odeflow.control import chatter, stiffness
from odeflow.control import rest as dormancy
from odeflow.control.first_step import first_step
from odeflow.control.norm import ErrorNorm
from odeflow.integrate.state import Clocks
from odeflow.integrate.timeline import Timeline
from odeflow.linalg.linearization import Blocks
from odeflow.methods.base import Point
from odeflow.problem.status import Status
from odeflow.torch_private.transforms import to_host


class Guards:
    """Probes of the field around the current point of an adaptive solve. None is differentiated.

    Attributes:
        stiff_steps: A clock that would need more steps than this fails if it is stiff.
        chatter_steps: Likewise, if it chatters.
    """

    def __init__(self, timeline: Timeline, norm: ErrorNorm) -> None:
        self.timeline, self.norm = timeline, norm
        self.system, self.problem = timeline.system, timeline.system.problem
        self.stiff_steps = self.chatter_steps = self.problem.max_steps / 10

    def _field_at(self, clocks: Clocks, ahead: np.ndarray | float = 0.0) -> Callable[[Tensor], Tensor]:
        (t,) = self.timeline.field_times((clocks.position + ahead)[None], clocks.segment)
        return lambda y: self.system(t, y)

    @torch.no_grad()
    def with_first_step(self, clocks: Clocks, point: Point) -> Clocks:
        """The clocks with a size for their first step."""
        y, slope, order = point.y, point.slope, self.problem.method.error_order
        assert slope is not None and order is not None

        def euler(size: np.ndarray) -> Tensor:
            return self._field_at(clocks, size)(
                y + self.system.column(size * self.timeline.direction) * slope
            )

        return clocks._replace(
            size=first_step(self.system, self.norm, y, slope, euler, self.timeline.span, order)
        )

    @torch.no_grad()
    def stop_if_stalled(self, clocks: Clocks, point: Point) -> Clocks:
        """Now and then, fails the clocks that stiffness or chatter would keep going for too long."""
        if clocks.attempts % stiffness.CHECK_EVERY:
            return clocks
        pace = (clocks.position - clocks.checked) / stiffness.CHECK_EVERY
        clocks = clocks._replace(checked=clocks.position)
        size = np.minimum(clocks.size, self.problem.controller.max_step)
        remaining = np.minimum(self.timeline.end - clocks.position, self.timeline.span)
        slow = clocks.running & (remaining > np.minimum(size, pace) * self.stiff_steps)
        # Chatter looks like stiffness, so it is ruled out first, also where it may yet end by itself.
        chatters = slow & self._chatters(clocks, point, np.maximum(size, pace)) if slow.any() else slow
        if (stuck := chatters & (remaining > pace * self.chatter_steps)).any():
            clocks = clocks.fail(stuck, Status.CHATTER)
        return self._stop_if_stiff(clocks, point, slow & ~chatters, size)

    def _chatters(self, clocks: Clocks, point: Point, size: np.ndarray) -> np.ndarray:
        assert point.slope is not None
        if self.problem.mass is not None:  # The field is then no velocity.
            return np.zeros(len(size), bool)
        direction = self.system.column(self.timeline.direction)

        def velocity(ahead: np.ndarray, y: Tensor) -> Tensor:
            return direction * self._field_at(clocks, ahead)(y)

        scale = self.norm.scale(point.y, point.y)
        return chatter.chatters(
            chatter.Probe(self.system, velocity, point.y, direction * point.slope, scale), size
        )

    def _stop_if_stiff(self, clocks: Clocks, point: Point, suspect: np.ndarray, size: np.ndarray) -> Clocks:
        if self.problem.method.is_implicit or not suspect.any():
            return clocks
        radii = stiffness.spectral_radius(self._field_at(clocks), self.norm, point.y)
        stiff = suspect & stiffness.is_stiff(
            size,
            self.system.per_clock(radii),
            self.problem.method.stability_limit,
            self.timeline.end - clocks.position,
            self.stiff_steps,
        )
        return (
            clocks.fail(stiff, Status.STIFF)._replace(culprit=int(radii.argmax())) if stiff.any() else clocks
        )

    @torch.no_grad()
    def watch_dormant(
        self, clocks: Clocks, point: Point, dormant: Tensor | None
    ) -> tuple[Tensor | None, np.ndarray | None]:
        """The entries that are still dormant, and the longest step that their sensitivity allows."""
        assert point.slope is not None
        system, timeline, rtol = self.system, self.timeline, self.norm.tightest_rtol
        fresh = system.column(clocks.fresh)
        dormant = (fresh if dormant is None else dormant | fresh) & system.column(clocks.running)
        dormant = dormant & dormancy.dormant_entries(
            self.norm, point.y, point.slope, system.column(timeline.span), rtol
        )
        if self.problem.mass is not None:
            # An algebraic equation always reads zero, and its variable only follows the others.
            moving = (dormant & ~Blocks(system).algebraic()).reshape(system.clocks, -1)
            dormant = dormant & moving.any(1, keepdim=True)
        some, awake = system.per_clock(to_host(torch.stack([dormant.any(1), ~dormant.all(1)])))
        if not some.any():
            return None, None
        last_stop = np.where(
            clocks.segment > 0, timeline.stops[clocks.segment - 1, timeline.clocks], timeline.start
        )
        elapsed = clocks.position - last_stop if self.problem.method.is_implicit else None
        for rate in stiffness.growth_rates(self._field_at(clocks), self.norm, point.y, point.slope, dormant):
            longest = dormancy.longest_step(system.per_clock(rate), rtol, self.problem.method.order, elapsed)
            if (longest >= clocks.size).all():
                break  # No need for a better estimate of a bound that does not bind.
        return dormant, np.where(awake, longest, np.minimum(longest, timeline.span / dormancy.STEPS_AT_REST))
