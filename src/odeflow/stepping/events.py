"""Events: where in a step they fire, what they do to the state, and the gradient of their time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeflow.core.ambient import autograd_on
from odeflow.core.errors import InputError
from odeflow.core.hybrid import Event
from odeflow.core.torch_private.transforms import is_batched, to_host
from odeflow.methods.base import Point
from odeflow.stepping.crossings import Bracket, bisect, scan
from odeflow.stepping.piece import Piece
from odeflow.stepping.state import Clocks, Plan
from odeflow.stepping.timeline import Timeline

_MARGIN = 16
"""How many times its rounding a condition, or the time, must move between two firings."""


class Sides(NamedTuple):
    """What is known of the conditions between steps, `[events, clocks]`.

    Attributes:
        value: The latest value, less `offset`.
        side: The side of zero that it is on, or is leaving toward; 0 if unknown.
        peak: The farthest from zero that it has been since it last fired, and `reach` ever.
        offset: Where it restarted, if that was zero up to `blur`.
        blur: Its change over the bracket in which it last fired.
        last: The position at which it did.
    """

    value: np.ndarray
    side: np.ndarray
    peak: np.ndarray
    offset: np.ndarray
    blur: np.ndarray
    reach: np.ndarray
    last: np.ndarray


class Hits(NamedTuple):
    """Per clock, the event that fired in a step, if any, and where."""

    fired: np.ndarray
    event: np.ndarray
    theta: np.ndarray
    position: np.ndarray
    terminal: np.ndarray
    piled_up: np.ndarray


class Events:
    """A problem's events. A clock stops on the near side of a root, so its state never crosses."""

    def __init__(self, timeline: Timeline, derivatives: int) -> None:
        self.timeline, self.system, self.derivatives = timeline, timeline.system, derivatives
        self.events: Sequence[Event] = self.system.problem.events
        self._directions = np.array([[event.direction] for event in self.events])
        self._terminal = np.array([event.action is None for event in self.events])
        self._eps = torch.finfo(self.system.layout.dtype).eps

    def _points(
        self, plan: Plan, piece: Piece, theta: np.ndarray, shift: Tensor | None = None
    ) -> list[tuple[Tensor, Tensor]]:
        """The time and state at each row of fractions `[n, clocks]`."""
        layout, clock = self.system.layout, np.tile(self.timeline.clocks, len(theta))
        times = self.timeline.field_times(plan.start + theta * np.abs(piece.h), plan.segment, shift)
        ys = piece.at(clock, (theta * piece.h).ravel(), shift).reshape(len(theta), layout.rows, layout.width)
        return list(zip(times, ys, strict=True))

    def _conditions(self, t: Tensor, y: Tensor) -> Tensor:
        values = [
            torch.as_tensor(self.system.call(event.condition, t, y)).reshape(-1) for event in self.events
        ]
        for value in values:
            if len(value) not in (1, self.system.clocks) or not value.is_floating_point():
                raise InputError(
                    f"An event's condition gave {len(value)} values of {value.dtype} for "
                    f"{self.system.clocks} clock(s). Return one real number per clock; per_sample=True gives "
                    "each row its own clock."
                )
            if is_batched(value):
                raise InputError(
                    "Events cannot run under vmap. Put the members in a batch, with per_sample=True."
                )
        return torch.stack([value.to(y.dtype).expand(self.system.clocks) for value in values])

    def _rates(self, plan: Plan, piece: Piece, theta: np.ndarray) -> np.ndarray:
        """The conditions' derivatives in time along the path, `[events, clocks]`."""
        with autograd_on():
            still = self.system.tensor(np.zeros(len(theta)))
            values, pullback, *_ = torch.func.vjp(
                lambda shift: self._conditions(*self._points(plan, piece, theta[None], shift)[0]), still
            )
            picks = torch.eye(len(values)).to(values)[..., None].expand(-1, *values.shape)
            return to_host(torch.stack([pullback(pick)[0] for pick in picks])).astype(float)

    def locate(
        self, clocks: Clocks, plan: Plan, piece: Piece, sides: Sides | None
    ) -> tuple[Sides, Hits | None]:
        """The first event of each clock that moves in `plan`, and the sides where the clocks then stand."""
        _ = piece.polynomial  # Built here, with its graph, before the search turns autograd off.
        size, zero = plan.end - plan.start, np.zeros(len(plan.start))

        @torch.no_grad()
        def sample(theta: np.ndarray) -> np.ndarray:
            values = torch.stack([self._conditions(t, y) for t, y in self._points(plan, piece, theta)])
            return to_host(values).astype(float)

        if sides is None or clocks.fresh.any():
            sides = self._restart(sides, clocks.fresh, sample(zero[None])[0], plan, piece)
        offset = sides.offset
        narrowest = 0.1 * self._eps**0.5 * self.timeline.span / np.maximum(size, 1e-100)
        bracket = Bracket(
            zero, zero + 1, sides.value, sides.value, sides.side, np.fmax(sides.peak, np.abs(sides.value))
        )
        bracket, found = scan(
            lambda x: sample(x) - offset, bracket, size > 0, self._directions, narrowest, self._eps
        )
        if not found.any():
            return sides._replace(value=bracket.before, side=bracket.side, peak=bracket.peak), None
        bracket = bisect(
            lambda x: sample(x) - offset, bracket, found, self._directions, max(self._eps / 64, 2e-16)
        )
        return self._hits(sides, plan, bracket, found)

    def _restart(
        self, sides: Sides | None, fresh: np.ndarray, value: np.ndarray, plan: Plan, piece: Piece
    ) -> Sides:
        """The sides after a discontinuity. A condition that starts at zero takes the side it heads for."""
        if sides is None:
            nothing = np.zeros_like(value)
            sides = Sides(nothing, nothing, nothing, nothing, nothing, nothing, nothing - np.inf)
        at_zero, side = np.abs(value) <= sides.blur, np.sign(value)
        if (at_zero & fresh).any():
            heading = (
                np.sign(np.nan_to_num(self._rates(plan, piece, 0 * plan.start))) * self.timeline.direction
            )
            side = np.where(at_zero, np.where(heading == 0, sides.side, heading), side)
        offset = np.where(at_zero, value, 0)
        return sides._replace(
            value=np.where(fresh, value - offset, sides.value),
            side=np.where(fresh, side, sides.side),
            offset=np.where(fresh, offset, sides.offset),
        )

    def _hits(self, sides: Sides, plan: Plan, bracket: Bracket, found: np.ndarray) -> tuple[Sides, Hits]:
        event = bracket.fires(bracket.after, self._directions).argmax(0)
        fired = found & (np.arange(len(self.events))[:, None] == event)
        position = np.minimum(plan.start + bracket.low * (plan.end - plan.start), plan.end)
        reach = np.maximum(sides.reach, bracket.peak)
        # A condition that steps through zero has a wide bracket, but that is no rounding.
        rounding = np.minimum(np.abs(bracket.after - bracket.before), 1e-4 * reach)
        # Firing again without having left zero, or with no time gone by, would never end.
        stalled = (bracket.peak <= _MARGIN * rounding) & (sides.last > -np.inf)
        stalled |= position - sides.last <= _MARGIN * np.spacing(np.abs(position))
        hits = Hits(
            found,
            event,
            bracket.low * found,
            position,
            found & self._terminal[event],
            (fired & stalled).any(0),
        )
        return Sides(
            value=bracket.before,
            side=bracket.side,
            peak=np.where(fired, 0, bracket.peak),
            offset=sides.offset,
            blur=np.where(fired, 2 * (rounding + np.abs(sides.offset)), sides.blur),
            reach=reach,
            last=np.where(fired, position, sides.last),
        ), hits

    def apply(
        self, hits: Hits, plan: Plan, piece: Piece, end: Point, shift: Tensor | None
    ) -> tuple[Point, Tensor | None]:
        """The point and the shift after the step, with the clocks that fired taken to their events."""
        system, moved = self.system, None if shift is None else self._time_shift(hits, plan, piece)
        ((t, y),) = self._points(plan, piece, hits.theta[None], moved)
        after = end.y
        for index, event in enumerate(self.events):
            if (fired := hits.fired & (hits.event == index)).any():
                new = (
                    system.layout.flat(system.call(event.action, t, y), "An action's output")
                    if event.action
                    else y
                )
                after = new.where(system.column(fired), after)
        if moved is not None and shift is not None:
            shift = moved.where(system.tensor(hits.fired), shift)
        return end._replace(y=after), shift

    def _time_shift(self, hits: Hits, plan: Plan, piece: Piece) -> Tensor:
        """Zeros that carry the gradient of the event times, by the implicit function theorem.

        Each Newton correction of g(t, y(t)) = 0 leaves the root in place, and makes one more order of its
        derivatives exact.
        """
        system, clock = self.system, self.timeline.clocks
        rate = self._rates(plan, piece, hits.theta)[hits.event, clock]
        rate, fired = system.tensor(np.where(hits.fired, rate, 1.0)), system.tensor(hits.fired)
        moved = torch.zeros_like(rate)
        for _ in range(self.derivatives):
            values = self._conditions(*self._points(plan, piece, hits.theta[None], moved)[0])
            value = values[system.tensor(hits.event), system.tensor(clock)]
            moved = moved - _zero_like(value, rate).where(fired, 0)
        return moved


def _zero_like(value: Tensor, rate: Tensor) -> Tensor:
    """Zeros with the gradient of value / rate. A root that is only touched has no finite one."""
    return (value - value.detach()) / rate.where(rate != 0, torch.finfo(rate.dtype).tiny)
