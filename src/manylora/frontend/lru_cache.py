"""A cache of the most recently used values, which threads may share."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class LRUCache(Generic[T]):
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._values: OrderedDict[str, T] = OrderedDict()  # the least recently used comes first
        self._values_lock = threading.Lock()
        # Creating a value may take seconds. It has its own lock, so that look-ups do not wait.
        self._create_lock = threading.Lock()

    def find(self, key: str) -> T | None:
        """Return the key's value, if it has one, and count that as a use."""
        with self._values_lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: str, value: T) -> T:
        """Store a value and return it. If the cache is full, the least recently used one goes."""
        with self._values_lock:
            self._values[key] = value
            if len(self._values) > self._max_size:
                self._values.popitem(last=False)
        return value

    def find_or_create(self, key: str, create: Callable[[], T]) -> T:
        """Return the key's value. Threads that miss on the same key call `create` only once."""
        value = self.find(key)
        if value is not None:
            return value
        with self._create_lock:
            value = self.find(key)  # another thread may have created it while this one waited
            if value is not None:
                return value
            return self.put(key, create())
