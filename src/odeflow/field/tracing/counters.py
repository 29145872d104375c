"""Brings a field's counters and kept values to where its real calls would have left them."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from odeflow.field.tracing.calls import Observation, is_number
from odeflow.field.tracing.changes import Change, Place
from odeflow.field.tracing.frames import Script
from odeflow.field.tracing.refusal import Line, Refusal, user_line

_REFLECTION = ("getattr", "setattr", "vars", "__dict__")


def _reads_a_counter(line: Line | None) -> Refusal:
    return Refusal(
        "reads a number that its own calls change",
        "Only add to a counter, and look at it after the solve; use max_steps to limit the work",
        line,
    )


class _Count:
    """Stands in a place that holds a number, and allows nothing but adding to it."""

    def __init__(self, place: Place, added: float, misuses: list[Refusal]) -> None:
        self.place = place
        self.added = added
        self.misuses = misuses

    def __add__(self, step: Any) -> "_Count":
        is_number = type(step) in (int, float)
        return _Count(self.place, self.added + step, self.misuses) if is_number else self._misuse()

    def __sub__(self, step: Any) -> "_Count":
        return self + -step

    def _misuse(self, *_: Any) -> NoReturn:
        self.misuses.append(_reads_a_counter(user_line()))
        raise self.misuses[0]

    __radd__ = __add__
    __eq__ = __bool__ = __hash__ = __repr__ = __index__ = __float__ = __getattr__ = _misuse
    __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __mul__ = __rmul__ = __rsub__ = _misuse


def _plainly_counts(change: Change, scripts: list[Script]) -> bool:
    """Whether no code that ran can see the number, other than to add to it."""
    name = change.place.key
    naming = [script for script in scripts if not script.names.isdisjoint((name, *_REFLECTION))]
    is_integer = type(change.old) is type(change.new) is int
    return (
        is_integer
        and bool(naming)
        and all(name in x.counts and x.names.isdisjoint(_REFLECTION) for x in naming)
    )


def uncount_setup(earlier: list[Observation], steady: Observation) -> None:
    """A call that has made a counter, as `counts[name] += 1` may, has counted itself. That is taken back."""
    changes = [change for call in earlier for change in call.changes if isinstance(change, Change)]
    made = {change.place.identity for change in changes if not is_number(change.old)}
    for change in steady.changes if made else ():
        if isinstance(change, Change) and change.place.identity in made and type(change.new) in (int, float):
            change.place.set(change.old - (change.new - change.old))


class Counters:
    """What each call of a field adds to numbers and tensors of its own.

    Attributes:
        needs_a_call: Whether its effects in Python are more than plain counts, so that `learn` must run.
    """

    def __init__(self, observation: Observation) -> None:
        self._changes = [change for change in observation.changes if isinstance(change, Change)]
        self._tensors: list[tuple[Tensor, float, Line | None]] = observation.probe.counts
        self._numbers: list[tuple[Place, float]] = []
        for tensor, _, line in self._tensors:
            if observation.probe.reads({id(tensor)}):
                raise _reads_a_counter(line)
        self.needs_a_call = False
        if self._changes:
            self._sort_changes(observation.scripts)

    def _sort_changes(self, scripts: list[Script]) -> None:
        self.needs_a_call = not all(_plainly_counts(change, scripts) for change in self._changes)
        if not self.needs_a_call:
            self._numbers = [(change.place, change.new - change.old) for change in self._changes]

    def learn(self, call: Callable[[], None]) -> None:
        """Makes a real call, which leaves the field's latest values, and shows which numbers only count."""
        numbers = [change for change in self._changes if type(change.place.get()) in (int, float)]
        starts = [change.place.get() for change in numbers]
        misuses: list[Refusal] = []
        for change in numbers:
            change.place.set(_Count(change.place, 0, misuses))
        try:
            self.uncounted(call)
        except Exception as error:
            misuses.append(_reads_a_counter(self._changes[0].line))
            raise misuses[0] from error
        finally:
            for change, start in zip(numbers, starts, strict=True):
                self._take(change, start, misuses)
        if misuses:
            raise misuses[0]

    def _take(self, change: Change, start: float, misuses: list[Refusal]) -> None:
        count = change.place.get()
        if type(count) is _Count:
            change.place.set(start)
            self._numbers.append((change.place, count.added))
            misuses += [_reads_a_counter(change.line)] * (count.place is not change.place)

    def uncounted(self, call: Callable[[], None]) -> None:
        """Makes a real call that no counter shows."""
        numbers = [(place, place.get()) for place, _ in self._numbers]
        tensors = [(tensor, tensor.clone()) for tensor, _, _ in self._tensors]
        try:
            call()
        finally:
            for place, number in numbers:
                place.set(number)
            for tensor, value in tensors:
                tensor.copy_(value)

    def add(self, calls: int) -> None:
        """Counts so many calls."""
        for place, step in self._numbers:
            place.set(place.get() + calls * step)
        for tensor, step, _ in self._tensors:
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().add_(calls * step)
