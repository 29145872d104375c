"""Checkpoints for a pass whose length is not known ahead."""

import math
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Tape(Generic[Item]):
    """Holds at most `budget` of a sequence's items, and gives all of them back in reverse.

    This is the dynamic checkpointing of Wang, Moin and Iaccarino (2009). As in Griewank's binomial schedule,
    no item is recomputed more than r times while the length is at most about C(budget + r, r). Each
    checkpoint has a level, and one is dispensable once a later one has a higher level.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.length = 0
        self._held: list[tuple[int, float, Item]] = []

    def append(self, item: Item) -> None:
        """Offers the next item of the sequence."""
        self._offer(self.length, item)
        self.length += 1

    def _offer(self, index: int, item: Item) -> None:
        level = 0.0 if index else math.inf
        if len(self._held) >= self.budget:
            dispensable = self._dispensable()
            dropped = self._held.pop(dispensable or -1)
            level = 0.0 if dispensable else dropped[1] + 1
        self._held.append((index, level, item))

    def _dispensable(self) -> int | None:
        highest = 0.0
        for position in range(len(self._held) - 1, 0, -1):
            level = self._held[position][1]
            if level < highest:
                return position
            highest = level
        return None

    def backward(self, successor: Callable[[Item], Item]) -> Iterator[Item]:
        """The items, last to first, with `successor` to recompute those that are not held.

        The first item stays on the tape, so that it can be reversed again.
        """
        for wanted in reversed(range(self.length)):
            index, _, item = self._held[-1]
            for index in range(index + 1, wanted + 1):  # noqa: B020
                item = successor(item)
                self._offer(index, item)
            if wanted:
                self._held.pop()
            yield item
