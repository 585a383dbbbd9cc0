"""Lets a thread work through an adapter's tensors without holding up the thread that streams.

Python takes the GIL from a thread only when another has waited for a whole switch interval. Each
small torch or regex call frees it for an instant and so restarts that wait, and a loop of such
calls can keep it for tens of milliseconds.
"""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_TURN, _PAUSE = 400e-6, 50e-6  # seconds


def paced(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, with pauses that are long enough for a waiting thread to wake."""
    since = time.perf_counter()
    for item in items:
        yield item
        if time.perf_counter() - since > _TURN:
            time.sleep(_PAUSE)
            since = time.perf_counter()
