"""Checks made between steps, for what error control cannot see."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from odeflow.control import chatter, rest, stiffness
from odeflow.control.first_step import first_step
from odeflow.control.norm import ErrorNorm
from odeflow.integrate.options import Options
from odeflow.integrate.state import Clocks
from odeflow.integrate.timeline import Timeline
from odeflow.linalg.linearization import Blocks
from odeflow.methods.base import Point
from odeflow.problem.errors import InputError, Status, warn
from odeflow.torch_private.transforms import to_host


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
        chatters = slow & self._chatters(clocks, point, np.maximum(size, mean_size)) if slow.any() else slow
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
        *_, radii = stiffness.growth_rates(self._field_at(clocks), self.norm, point.y)
        at_the_limit = size * self.system.per_clock(radii) > stiffness.NEAR_THE_LIMIT * method.stability_limit
        stiff = (
            suspect & at_the_limit & (self.timeline.end - clocks.position > size * self.options.stiff_steps)
        )
        if not stiff.any():
            return clocks
        if self.options.patience is None:
            return clocks.fail(stiff, Status.STIFF)._replace(culprit=int(radii.argmax()))
        warn_of_stiffness()
        return clocks

    @torch.no_grad()
    def watch_resting(
        self, clocks: Clocks, point: Point, resting: Tensor | None
    ) -> tuple[Tensor | None, np.ndarray | float]:
        """The entries that are still at rest, and the longest step that their sensitivity allows."""
        span = self.timeline.span(clocks.position)
        resting = self._still_resting(clocks, point, resting, span)
        some, awake = self.system.per_clock(to_host(torch.stack([resting.any(1), ~resting.all(1)])))
        if not some.any():
            return None, np.inf
        reach = rest.reach(self.norm.tightest_rtol, self.options.method.order)
        elapsed = clocks.position - self.timeline.starts[clocks.segment, self.timeline.clocks]
        for rate in stiffness.growth_rates(self._field_at(clocks), self.norm, point.y, point.slope, resting):
            longest = reach / np.maximum(self.system.per_clock(rate), 1e-300)
            if self.options.method.is_stiff:  # It damps fast modes once they are resolved, so steps may grow.
                longest = np.maximum(longest, reach / 4 * elapsed)
            if (longest >= clocks.size).all():
                break  # No need for a better estimate of a bound that does not bind.
        return resting, np.where(awake, longest, np.minimum(longest, span / rest.FEWEST_STEPS))

    def _still_resting(self, clocks: Clocks, point: Point, before: Tensor | None, span: np.ndarray) -> Tensor:
        assert point.slope is not None
        column = self.system.column
        resting = column(clocks.fresh) if before is None else before | column(clocks.fresh)
        unseen = self.norm.scale(point.y, point.y) / rest.visibility(self.norm.tightest_rtol)
        resting = resting & column(clocks.running) & (point.slope.abs() * column(span) <= unseen)
        if self.system.problem.terms.mass is None:
            return resting
        # An algebraic equation always reads zero, and its variable only follows the others.
        moving = (resting & ~Blocks(self.system).algebraic()).reshape(self.system.clocks, -1)
        return resting & moving.any(1, keepdim=True)
