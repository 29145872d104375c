"""A cache of bounded size."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """A mapping that forgets what has not been asked for the longest."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, _Value] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def get(self, key: Hashable) -> _Value | None:
        with self._lock:
            found = self._entries.get(key)
            if found is not None:
                self._entries.move_to_end(key)
            return found

    def obtain(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        found = self.get(key)
        return self.put(key, make()) if found is None else found

    def put(self, key: Hashable, value: _Value) -> _Value:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        return value
