"""A bounded cache for threads."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class LRUCache(Generic[T]):
    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[str, T] = OrderedDict()
        self._books, self._making = threading.Lock(), threading.Lock()

    def find(self, key: str) -> T | None:
        with self._books:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: str, value: T) -> T:
        with self._books:
            self._values[key] = value
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        return value

    def get(self, key: str, make: Callable[[], T]) -> T:
        """Values are made one at a time, so those who want the same one make it once."""
        if (value := self.find(key)) is not None:
            return value
        with self._making:
            return self.put(key, make()) if (value := self.find(key)) is None else value
