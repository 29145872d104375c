"""The kinds of change that a call can make to Python's objects, each with its undoing."""

import pickle
import random
from collections import deque
from operator import is_
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from odeflow.field.tracing.refusal import Line

MISSING: Any = object()

_LARGEST_COPY = 2**14
"""Members of a list or an array. A larger one is data, of which only the length is watched."""


class Place(NamedTuple):
    """An entry of a dict or a list, or an attribute of an object that has no dict for it."""

    owner: Any
    key: Any

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.owner), self.key

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return dict.get(self.owner, self.key, MISSING)
        if isinstance(self.owner, list):
            return self.owner[self.key]
        try:
            return getattr(self.owner, self.key, MISSING)
        except ValueError:  # An empty cell.
            return MISSING

    def set(self, value: Any) -> None:
        if not isinstance(self.owner, dict | list):
            delattr(self.owner, self.key) if value is MISSING else setattr(self.owner, self.key, value)
        elif value is MISSING:
            del self.owner[self.key]
        else:
            self.owner[self.key] = value


class Change(NamedTuple):
    """A place that holds another object than before."""

    place: Place
    old: Any
    new: Any
    line: Line | None

    def undo(self) -> None:
        if self.place.get() is not self.old:
            self.place.set(self.old)


class Rearrangement(NamedTuple):
    """A container whose members are no longer those of the copy `old`, or no longer that many."""

    container: Any
    old: Any
    line: Line | None

    def undo(self) -> None:
        if isinstance(self.old, int):
            del self.container[self.old :]
        elif isinstance(self.container, np.ndarray):
            self.container[...] = self.old
        else:
            self.container.clear()
            (self.container.update if isinstance(self.container, set) else self.container.extend)(self.old)


class Draw(NamedTuple):
    """A random generator of Python's or NumPy's, and its state before."""

    generator: Any
    old: Any
    line: Line | None

    @property
    def has_happened(self) -> bool:
        return pickle.dumps(self.old) != pickle.dumps(state_of(self.generator))

    def undo(self) -> None:
        if isinstance(self.generator, random.Random):
            self.generator.setstate(self.old)
        elif isinstance(self.generator, np.random.RandomState):
            self.generator.set_state(self.old)
        else:
            self.generator.bit_generator.state = self.old


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state()
    return generator.bit_generator.state


Effect: TypeAlias = Change | Rearrangement | Draw


def snapshot(container: Any) -> Any:
    """What `differences` compares it with later."""
    size = container.size if isinstance(container, np.ndarray) else len(container)
    if size > _LARGEST_COPY and isinstance(container, list | np.ndarray):
        return len(container)
    return dict(container) if isinstance(container, dict) else container.copy()


def differences(container: Any, old: Any, line: Line) -> list[Effect]:
    """A dict's entries, and one entry of a list, are places. Any other change is one of the whole."""
    whole: list[Effect] = [Rearrangement(container, old, line)]
    if isinstance(old, int):
        return [] if len(container) == old else whole
    if isinstance(container, dict):
        if len(container) == len(old) and all(map(is_, container.values(), old.values())):
            return []
        places = [Place(container, key) for key in old.keys() | container.keys()]
        pairs = [(place, old.get(place.key, MISSING), place.get()) for place in places]
        return [Change(*triple, line) for triple in pairs if triple[1] is not triple[2]]
    if isinstance(container, np.ndarray):
        return [] if container.tobytes() == old.tobytes() else whole
    if len(container) != len(old) or not isinstance(container, list | deque):
        return [] if len(container) == len(old) and container == old else whole
    if all(map(is_, container, old)):
        return []
    changed = [at for at in range(len(old)) if container[at] is not old[at]]
    if len(changed) > 1 or isinstance(container, deque):
        return whole
    return [Change(Place(container, changed[0]), old[changed[0]], container[changed[0]], line)]
