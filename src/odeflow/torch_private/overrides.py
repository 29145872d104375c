"""Changes to settings that the whole process shares."""

import threading
from collections.abc import Callable
from typing import TypeAlias

Undo: TypeAlias = Callable[[], None]


class Override:
    """A context that holds a change for as long as any thread is inside it.

    Saving and restoring per thread would leave the change in force whenever two threads overlap.

    Args:
        change: Makes the change, and returns a function that undoes it.
    """

    def __init__(self, change: Callable[[], Undo]) -> None:
        self._change = change
        self._lock = threading.Lock()
        self._depth = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._undo = self._change()
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._undo()
