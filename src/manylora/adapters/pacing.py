"""Lets a thread work through an adapter's tensors without holding up the thread that streams.

Python takes the GIL from a thread only when another has waited for a whole switch interval. Each
small torch or regex call frees it for an instant and so restarts that wait, and a loop of such
calls can keep it for tens of milliseconds.

A thread that makes many such calls itself has to win the GIL back after each. It asks for the right
of way instead, so that the others sit out the whole run of calls.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_TURN, _PAUSE, _LONGEST_PAUSE = 400e-6, 50e-6, 3e-3  # seconds
_way_is_clear = threading.Event()
_way_is_clear.set()


@contextmanager
def right_of_way() -> Iterator[None]:
    """Lengthen the pauses of all paced work meanwhile. It is for one thread of a process."""
    _way_is_clear.clear()
    try:
        yield
    finally:
        _way_is_clear.set()


def paced(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, with pauses that are long enough for a waiting thread to wake."""
    since = time.perf_counter()
    for item in items:
        yield item
        if time.perf_counter() - since > _TURN:
            time.sleep(_PAUSE)
            _way_is_clear.wait(_LONGEST_PAUSE)
            since = time.perf_counter()
