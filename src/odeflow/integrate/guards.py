"""Checks made between steps, for what error control cannot see."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from odeflow.control import chatter, stiffness
from odeflow.control.first_step import first_step
from odeflow.control.norm import ErrorNorm
from odeflow.integrate.options import Options
from odeflow.integrate.state import Clocks
from odeflow.integrate.timeline import Timeline
from odeflow.methods.base import Point
from odeflow.problem.errors import InputError, Status, warn


def warn_of_stiffness() -> None:
    warn(
        "The problem is stiff, so an explicit method needs very many steps. "
        'Use odeflow.solve with method="rodas5" or "kvaerno5".'
    )


class Guards:
    """Probes of the field around the current point of an adaptive solve. None is differentiated."""

    def __init__(self, timeline: Timeline, options: Options, norm: ErrorNorm) -> None:
        self.timeline = timeline
        self.options = options
        self.norm = norm
        self.system = timeline.system

    def check_repeatable(self) -> None:
        """Refuses a field that error control cannot follow."""
        if not self.system.binding.draws:
            return
        message = (
            "The field draws new random numbers at every call, as dropout does, and error control cannot "
            "follow that. Give a step_size, or draw the numbers once, before the solve."
        )
        if self.options.patience is None:
            raise InputError(message)
        warn(message)

    def _field_at(self, clocks: Clocks, ahead: np.ndarray | float = 0.0) -> Callable[[Tensor], Tensor]:
        (t,) = self.timeline.field_times((clocks.position + ahead)[None], clocks.segment)
        return lambda y: self.system(t, y)

    @torch.no_grad()
    def with_first_step(self, clocks: Clocks, point: Point) -> Clocks:
        """The clocks with a size for their first step."""
        y, slope, _ = point
        order = self.options.method.error_order
        assert slope is not None and order is not None

        def euler(size: np.ndarray) -> Tensor:
            h = self.system.column(size * self.timeline.direction)
            return self._field_at(clocks, size)(y + h * slope)

        span = self.timeline.span(clocks.position)
        return clocks._replace(size=first_step(self.system, self.norm, y, slope, euler, span, order))

    @torch.no_grad()
    def stop_if_stalled(self, clocks: Clocks, point: Point) -> Clocks:
        """Now and then, fails the clocks that stiffness or chatter would keep going for too long."""
        if clocks.attempts % stiffness.CHECK_EVERY:
            return clocks
        mean_size = (clocks.position - clocks.checked) / stiffness.CHECK_EVERY
        clocks = clocks._replace(checked=clocks.position)
        size = np.minimum(clocks.size, self.options.controller.max_step)
        remaining = np.minimum(self.timeline.end - clocks.position, self.timeline.span(clocks.position))
        slow = clocks.running & (remaining > np.minimum(size, mean_size) * self.options.stiff_steps)
        # Chatter looks like stiffness, so it is ruled out first, also where it may yet end by itself.
        step = np.clip(size, mean_size, chatter.MOST_OF_MEAN * mean_size)
        chatters = slow & self._chatters(clocks, point, step) if slow.any() else slow
        clocks = clocks.fail(chatters & (remaining > mean_size * self.options.chatter_steps), Status.CHATTER)
        return self._stop_if_stiff(clocks, point, slow & ~chatters, size)

    def _chatters(self, clocks: Clocks, point: Point, size: np.ndarray) -> np.ndarray:
        assert point.slope is not None
        if self.system.problem.terms.mass is not None:  # The field is then no velocity.
            return np.zeros(len(size), bool)
        direction = self.system.column(self.timeline.direction)

        def velocity(ahead: np.ndarray, y: Tensor) -> Tensor:
            return direction * self._field_at(clocks, ahead)(y)

        scale = self.norm.scale(point.y, point.y)
        probe = chatter.Probe(self.system, velocity, point.y, direction * point.slope, scale)
        return chatter.chatters(probe, size)

    def _stop_if_stiff(self, clocks: Clocks, point: Point, suspect: np.ndarray, size: np.ndarray) -> Clocks:
        method = self.options.method
        if method.is_stiff or not suspect.any():
            return clocks
        radii = stiffness.growth_rate(self._field_at(clocks), self.norm, point.y)
        at_the_limit = size * self.system.per_clock(radii) > stiffness.NEAR_THE_LIMIT * method.stability_limit
        stiff = (
            suspect & at_the_limit & (self.timeline.end - clocks.position > size * self.options.stiff_steps)
        )
        if stiff.any():
            wider = stiffness.growth_rate(self._field_at(clocks), self.norm, point.y, stiffness.WIDER)
            stiff = stiff & (self.system.per_clock(wider) > stiffness.STEADY * self.system.per_clock(radii))
        if not stiff.any():
            return clocks
        if self.options.patience is None:
            return clocks.fail(stiff, Status.STIFF)._replace(culprit=int(radii.argmax()))
        warn_of_stiffness()
        return clocks
