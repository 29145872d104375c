"""Events: where in a step they fire, what they do to the state, and the gradient of their time.

All events that are due at one moment fire, in the order listed, and before a jump at that time. Each has a
step of its own, with no time between them, so that each keeps the gradient of its own root.

The kernels' events.h follows these rules, and is given the constants of this package by name.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.integrate.events.conditions import Conditions
from odeflow.integrate.events.crossings import Bracket, Sampler, bisect, scan
from odeflow.integrate.events.sides import Sides
from odeflow.integrate.options import Options
from odeflow.integrate.timeline import Timeline
from odeflow.linalg.newton import exact_to_order
from odeflow.methods.base import Point
from odeflow.problem.checks import tightest

EARLIEST = 1e-3
LATEST = 0.8
"""The fractions of a step between which a root calls for a shorter one."""

AMPLIFIED = 1000
"""About how many times the type's epsilon the rounding can be, early in a step that is far too long."""

ROUGHLY = 2.0**-12
OVERSHOOT = 1.01
NEAR = 0.01
"""The share of its peak below which a condition may be at zero, and is worth a closer look."""

NARROWEST = 0.1
"""No window of the scan is split below this share of the span, times the root of the type's epsilon."""

WIDEST_ROUNDING = 1e-4
"""The share of its reach up to which a condition's step through zero counts as rounding."""


class Hits(NamedTuple):
    """Per clock, the event that fired in a step, if any, and where.

    Attributes:
        rooted: Whether its condition is zero there. An action listed before it may have moved that.
    """

    fired: np.ndarray
    event: np.ndarray
    theta: np.ndarray
    position: np.ndarray
    rooted: np.ndarray
    terminal: np.ndarray
    piled_up: np.ndarray


class Search(NamedTuple):
    """What was found in a step.

    Attributes:
        sides: Where the clocks then stand.
        shorter: Per clock, a size with which to try the step again; 0 if it stands.
    """

    sides: Sides
    hits: Hits | None
    shorter: np.ndarray


class EventLocator:
    """A problem's events. A clock stops on the near side of a root, so its state never crosses."""

    def __init__(self, timeline: Timeline, options: Options, derivatives: int) -> None:
        self.timeline = timeline
        self.system = timeline.system
        self.derivatives = derivatives
        self.events = timeline.schedule.events
        self._directions = np.array([[event.direction] for event in self.events])
        self._terminal = np.array([event.action is None for event in self.events])
        self._eps = torch.finfo(self.system.layout.dtype).eps
        self._changes_state = bool(timeline.schedule.jump_deltas) or not self._terminal.all()
        self._shortens = options.is_adaptive and AMPLIFIED * self._eps > tightest(options.rtol)

    def restart(self, sides: Sides | None, fresh: np.ndarray, conditions: Conditions) -> Sides:
        """The sides at the start of a step, where the `fresh` clocks have just passed a discontinuity."""
        if sides is not None and not fresh.any():
            return sides
        sides = sides or Sides.unknown(len(self.events), len(fresh))
        start = np.zeros(len(fresh))
        (value,) = conditions.sample(start[None])
        heading = np.zeros_like(value)
        if (sides.at_zero(value) & fresh).any():
            heading = np.sign(np.nan_to_num(conditions.tangents(start).rate)) * self.timeline.direction
        return sides.restarted(fresh, value, heading)

    def locate(
        self, sides: Sides, conditions: Conditions, accepted: np.ndarray, may_shorten: np.ndarray
    ) -> Search:
        """The next event of each clock that has `accepted` its step."""
        searching = accepted & ~sides.due.any(0)
        bracket, found, shorter = self._first_root(conditions, sides, searching, may_shorten & self._shortens)
        sides = sides.moved_to(bracket)
        crossed = found & bracket.fires(bracket.after, self._directions)
        # A condition that steps through zero has a wide bracket, but that is no rounding.
        rounding = np.where(
            crossed, np.fmin(np.abs(bracket.after - bracket.before), WIDEST_ROUNDING * sides.reach), 0
        )
        at_a_break = found | (searching & conditions.interval.lands & (shorter == 0))
        imminent, noise = self._imminent(conditions, sides, bracket.low, rounding, at_a_break)
        position = conditions.positions(bracket.low)
        sides, stalled = sides.falling_due(crossed | imminent, position, rounding, noise)
        fired = accepted & sides.due.any(0)
        if not fired.any():
            return Search(sides, None, shorter)
        # A clock stops only when every action that is due has run.
        event = (sides.due * (2 - self._terminal[:, None])).argmax(0)
        firing = fired & (np.arange(len(self.events))[:, None] == event)
        rooted = searching | (firing & sides.at_zero(sides.value + sides.offset)).any(0)
        piled_up = stalled.any(0) & ~(sides.due & self._terminal[:, None]).any(0)
        terminal = fired & self._terminal[event]
        hits = Hits(fired, event, bracket.low * fired, position, rooted, terminal, piled_up)
        return Search(sides._replace(due=sides.due & ~firing), hits, shorter)

    def _first_root(
        self, conditions: Conditions, sides: Sides, searching: np.ndarray, may_shorten: np.ndarray
    ) -> tuple[Bracket, np.ndarray, np.ndarray]:
        """A closed bracket, or else the step's end; which clocks found a root; and `Search.shorter`.

        An action carries the interpolant's error on, and its rounding is far larger early in a long step
        than at its end. Where that can pass the tolerance, such a step is tried again, to end just past the
        root.
        """
        size = conditions.interval.end - conditions.interval.start
        whole = sides.bracket()
        sample = _offset(conditions.sample, sides.offset)
        span = self.timeline.span(conditions.interval.start)
        narrowest = NARROWEST * self._eps**0.5 * span / np.maximum(size, 1e-100)
        bracket, found = scan(sample, whole, searching & (size > 0), self._directions, narrowest, self._eps)
        bracket = bisect(sample, bracket, found, self._directions, ROUGHLY)
        acts = (bracket.fires(bracket.after, self._directions) & ~self._terminal[:, None]).any(0)
        early = found & may_shorten & acts & (bracket.low > EARLIEST) & (bracket.high < LATEST)
        shorter = early * OVERSHOOT * bracket.high * size
        bracket = Bracket(*(np.where(early, old, new) for old, new in zip(whole, bracket, strict=True)))
        found = found & ~early
        return bisect(sample, bracket, found, self._directions, max(self._eps / 64, 2e-16)), found, shorter

    def _imminent(
        self,
        conditions: Conditions,
        sides: Sides,
        theta: np.ndarray,
        rounding: np.ndarray,
        at_a_break: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The conditions that only rounding holds back from crossing at an event or a stop; and their noise.

        They count as due. Otherwise rounding would decide whether an action or a jump takes their root away.

        Args:
            rounding: The step by which each condition that has crossed did so.
        """
        distance = np.abs(sides.value)
        near = at_a_break & (distance <= NEAR * sides.peak) & ~sides.at_zero(sides.value)
        if not self._changes_state or not (near.any() or rounding.any()):
            return near & False, np.zeros_like(distance)
        rate, noise = conditions.tangents(theta)
        speed = np.nan_to_num(np.abs(rate), posinf=0)
        longest = self._eps**0.5 * self.timeline.span(conditions.interval.start)
        # A condition that rounds coarsely, as one with a large offset does, blurs the moment itself.
        moment = np.minimum(2 * rounding / np.where(speed > 0, speed, np.inf), longest).max(0)
        noise = noise + speed * moment
        # One that only creeps toward zero, as toward an asymptote, is not about to cross.
        approach = -sides.side * rate * self.timeline.direction
        imminent = distance <= np.minimum(noise, approach * longest)
        return near & imminent & (sides.side * self._directions <= 0), noise

    def apply(
        self, hits: Hits, conditions: Conditions, end: Point, variation: Tensor | None
    ) -> tuple[Point, Tensor | None]:
        """The point and the variation after the step, with the clocks that fired taken to their events."""
        system = self.system
        of_step = conditions.path.variation
        moved = of_step and self._time_variation(hits, conditions, of_step.t)
        ((t, y),) = conditions.points(hits.theta[None], moved)
        after = end.y
        for index, event in enumerate(self.events):
            fired = hits.fired & (hits.event == index)
            if fired.any():
                new = event.action and system.call(event.action, t, y)
                new = system.layout.flat(new, "An action's output") if event.action else y
                after = new.where(system.column(fired), after)
        if moved is not None and variation is not None:
            variation = moved.where(system.tensor(hits.fired), variation)
        return end._replace(y=after), variation

    def _time_variation(self, hits: Hits, conditions: Conditions, of_start: Tensor) -> Tensor:
        """Zeros that carry the gradient of the event times, by the implicit function theorem.

        Each Newton correction of g(t, y(t)) = 0 leaves the root in place, and makes one more order of its
        derivatives exact. An event without a root of its own moves with the one before it.
        """
        system = self.system
        clock = self.timeline.clocks
        rate = conditions.tangents(hits.theta).rate[hits.event, clock]
        rooted = hits.fired & hits.rooted & ((rate != 0) | (hits.theta > 0))
        rate = system.tensor(np.where(rooted, rate, 1.0))
        rooted = system.tensor(rooted)
        moved = torch.zeros_like(rate)
        for _ in range(self.derivatives):
            values = conditions.at(*conditions.points(hits.theta[None], moved)[0])
            value = values[system.tensor(hits.event), system.tensor(clock)]
            moved = moved - _zero_like(value, rate).where(rooted, 0)
        return exact_to_order(moved, self.derivatives, "The time of an event").where(rooted, of_start)


def _offset(sample: Sampler, offset: np.ndarray) -> Sampler:
    return lambda theta: sample(theta) - offset


def _zero_like(value: Tensor, rate: Tensor) -> Tensor:
    """Zeros with the gradient of value / rate. A root that is only touched has no finite one."""
    return (value - value.detach()) / rate.where(rate != 0, torch.finfo(rate.dtype).tiny)
