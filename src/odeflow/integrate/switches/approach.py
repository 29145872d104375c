"""Cuts the attempts that would step over a switch of the field; control/switching.py has the rules.

A comparison need not make the field jump: `where(x > 0, x, 0.1 * x)` only bends it. Such a kink is told from
a jump by forcing the switch at both ends of the attempt, and costs no steps.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.control import switching
from odeflow.control.switching import Crossings
from odeflow.field.names import FIND_PIECE
from odeflow.field.survey import Source
from odeflow.field.switches import Switch
from odeflow.integrate.switches.reading import Reading, by_clock, first_of, flipped, flips, read
from odeflow.integrate.timeline import Interval, Timeline
from odeflow.methods.base import Point
from odeflow.torch_private.transforms import to_host

_HALVINGS = 12
_VANISHING = 0.2
"""At a kink, the effect of forcing the switch falls below this share of its usual size."""

_HARMLESS = 30
_OF_A_KINK = 10
_OF_A_JUMP = -(10**9)
"""A switch is no longer watched once it has so many points. It gets one for a crossing that has no effect, as
between branches whose parameters start equal, and so many for a kink and for a jump."""


class Watch(NamedTuple):
    """What is known of the switches between two steps. `points` has those of each, by its key."""

    crossings: Crossings
    points: Mapping[Any, int]

    def is_harmless(self, switch: Switch) -> bool:
        return self.points.get(switch.key, 0) >= _HARMLESS


class Verdict(NamedTuple):
    """Per clock, a size with which to try again, or 0; and whether the attempt crosses, if it stands."""

    watch: Watch
    shorter: np.ndarray
    crosses: np.ndarray


class Approach:
    """Watches the switches of one solve. Nothing here is differentiated."""

    def __init__(self, timeline: Timeline, rtol: float) -> None:
        self.timeline = timeline
        self.system = timeline.system
        self._rtol = rtol
        self._eps = max(torch.finfo(x).eps for x in (timeline.schedule.time_dtype, self.system.layout.dtype))
        self._end: Reading | None = None

    @torch.no_grad()
    def reading(self, position: np.ndarray, segment: np.ndarray, point: Point) -> Reading:
        """At a point. The method has often just called the field there."""
        (t,) = self.timeline.field_times(position[None], segment)
        if self.system.latest() is point.y and point.slope is not None:
            return Reading(t, point.y, point.slope, self.system.binding.switches.latest)
        return self._end if self._end and self._end.y is point.y else read(self.system, t, point.y)

    @torch.no_grad()
    def judge(
        self, watch: Watch | None, interval: Interval, start: Reading, end: Point, least: np.ndarray
    ) -> Verdict:
        """On an attempt, of which none need be shorter than `least`."""
        watch = watch or Watch(Crossings.none(self.system.clocks), {})
        size = interval.end - interval.start
        crossings = watch.crossings._replace(longest=np.maximum(watch.crossings.longest, size))
        watch = watch._replace(crossings=crossings)
        if (
            start.switches
            and all(map(watch.is_harmless, start.switches))
            and not self.system.binding.survey.branches
        ):
            return Verdict(watch, 0 * size, size < 0)
        self._end = self.reading(interval.end, interval.segment, end)
        allowed = np.maximum(crossings.allowed(interval.start, self._rtol, self._eps), least)
        moving = (size > 0) & self.system.per_clock(to_host(end.y.isfinite().all(1)))
        theta, points = self._first_switch(watch, start, self._end, moving, size <= allowed)
        too_long = (theta <= 1) & (size > allowed)
        is_near = self._is_near(watch, start, self._end, size * too_long) if too_long.any() else too_long
        shorter = np.where(too_long & ~is_near, switching.cut(size, theta, allowed), 0)
        crosses = (theta <= 1) & (shorter == 0)
        self.system.binding.switches.has_crossed |= bool(crosses.any())
        return Verdict(watch._replace(points=points), shorter, crosses)

    @torch.no_grad()
    def after_refusal(self, watch: Watch, start: Reading, size: np.ndarray, scale: Tensor) -> Watch:
        """Counts the attempts, of those sizes, that a jump a few roundings away has made too inexact."""
        nudged = self._nudged(start, size)
        if nudged is None:
            return watch
        passes = size < 0
        for before, after in start.beside(nudged):
            passes = passes | flips(self.system, before.side, after.side, size > 0)[1]
        error = self.system.column(size) * (nudged.slope - start.slope).abs()
        refused = passes & self.system.per_clock(to_host((error > scale).any(1)))
        return watch._replace(crossings=watch.crossings._replace(refused=watch.crossings.refused + refused))

    def _nudged(self, start: Reading, size: np.ndarray) -> Reading | None:
        """With the entries that barely move in steps of those sizes, if any do, a few roundings further."""
        change = self.system.column(size * self.timeline.direction) * start.slope
        reach = switching.STATE_ROUNDINGS * torch.finfo(start.y.dtype).eps * start.y.abs()
        nudge = (change.sign() * reach).where(change.abs() <= reach, 0)
        return read(self.system, start.t, start.y + nudge) if to_host((nudge != 0).any(1)).any() else None

    def _is_near(self, watch: Watch, start: Reading, end: Reading, size: np.ndarray) -> np.ndarray:
        """Per clock, whether the entries that barely move pass every switch that the attempt crosses."""
        nudged = self._nudged(start, size)
        if nudged is None:
            return size < 0
        is_near = size > 0
        sides = {before.key: after.side for before, after in start.beside(nudged)}
        for before, after in start.beside(end):
            if not watch.is_harmless(before):
                unexplained = after.side.where(sides.get(before.key, before.side) == before.side, before.side)
                is_near = is_near & ~flips(self.system, before.side, unexplained, is_near)[1]
        return is_near

    def _first_switch(
        self, watch: Watch, start: Reading, end: Reading, moving: np.ndarray, is_short: np.ndarray
    ) -> tuple[np.ndarray, dict[Any, int]]:
        """Per clock, the fraction of the attempt at which the field first jumps, or inf; and the points."""
        first = np.full(self.system.clocks, np.inf)
        points = dict(watch.points)
        for before, after in start.beside(end):
            if watch.is_harmless(before):
                continue
            changed, clocks = flips(self.system, before.side, after.side, moving)
            if not clocks.any():
                continue
            thetas = by_clock(self.system, _fractions(before, after)).where(changed, 2)
            theta = thetas.amin(1, keepdim=True)
            score = points.get(before.key, 0)
            if score >= 0 and not _is_knot(before):
                picked = first_of(changed & (thetas == theta))
                is_kink, is_jump = self._effect(start, end, (before, after), picked, theta)
                crosses = clocks & is_short & ~is_kink
                is_all_kinks = (is_kink | ~clocks).all()
                score += (
                    _OF_A_JUMP if (crosses & is_jump).any() else _OF_A_KINK * is_all_kinks + crosses.any()
                )
                points[before.key] = int(score)
                clocks = clocks & ~is_kink
            first = np.where(clocks, np.minimum(first, -to_host(-theta[:, 0])), first)
        return first, points

    def _effect(
        self, start: Reading, end: Reading, pair: tuple[Switch, Switch], picked: Tensor, theta: Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        """Per clock, whether the entry picked makes a kink, and whether a jump. It may also do nothing."""
        before, after = pair
        early = read(self.system, start.t, start.y, {before.key: flipped(before.side, after.side, picked)})
        late = read(self.system, end.t, end.y, {after.key: flipped(after.side, before.side, picked)})
        effects = (early.slope - start.slope, end.slope - late.slope)
        of_early, of_late = (x.reshape(self.system.clocks, -1) for x in effects)
        shares = (1 - theta) * of_early, theta * of_late
        norms = to_host(torch.stack([shares[0] + shares[1], *shares]).abs().amax(2))
        # Beyond its switch, a branch may be NaN. That counts as a jump.
        is_kink = norms[0] < _VANISHING * (norms[1] + norms[2])
        return is_kink, ~is_kink & (norms[0] != 0)


def _is_knot(switch: Switch) -> bool:
    """Whether it parts the pieces of a signal in time. Kinks too can make a pulse that a step would miss."""
    return switch.key[1] == FIND_PIECE and switch.source < Source.STATE


def _fractions(before: Switch, after: Switch) -> Tensor:
    """Where each level, on a straight line between the two, leaves its side."""
    level = before.level.detach()
    change = after.level.detach() - level
    theta = torch.full_like(level, 0.5)
    for halving in range(2, _HALVINGS + 2):
        has_left = before.side_of(level + theta * change) != before.side
        theta = theta + (1 - 2 * has_left.to(theta.dtype)) * 2.0**-halving
    return theta


def after_step(watch: Watch, interval: Interval, crossed: np.ndarray) -> Watch:
    """With the step that those clocks have taken across a switch."""
    longest, position, size, refused = watch.crossings
    position = np.where(crossed, interval.end, position)
    size = np.where(crossed, interval.end - interval.start, size)
    return watch._replace(crossings=Crossings(longest, position, size, refused * ~crossed))
