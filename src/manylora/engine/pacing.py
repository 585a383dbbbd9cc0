"""Keeps the threads that pack arriving adapters from delaying the launch of a step.

They share the GIL with the engine's loop, and two things would hold the loop up:

- Python takes the GIL from a thread only when another has waited for a whole switch interval. Each
  small torch call frees it for an instant and so restarts that wait. A run of such calls can
  therefore keep the GIL for tens of milliseconds.
- A launch is itself a run of small torch calls, and the loop would have to win the GIL back after
  each of them.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_TURN_SECONDS = 400e-6  # how long a thread works between two pauses
_SLEEPING_TURN_SECONDS = 4e-3  # the same while the loop has no step to launch
_PAUSE_SECONDS = 50e-6  # long enough for a thread that waits for the GIL to wake
_LONGEST_PAUSE_SECONDS = 3e-3  # so a loop that is always launching cannot stop the work


class Pacer:
    """Shared by one loop, which marks its launches, and any number of threads, which pause."""

    def __init__(self) -> None:
        self._between_launches = threading.Event()
        self._between_launches.set()
        self._this_thread = threading.local()
        self._is_sleeping = False

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Make pauses last until this block ends."""
        self._between_launches.clear()
        try:
            yield
        finally:
            self._between_launches.set()

    @contextmanager
    def sleeping(self) -> Iterator[None]:
        """Make pauses rare until this block ends. The loop only has to be able to wake."""
        self._is_sleeping = True
        try:
            yield
        finally:
            self._is_sleeping = False

    def pause(self) -> None:
        """Give way to the loop if this thread has had its turn. Call it often; it is cheap."""
        turn = _SLEEPING_TURN_SECONDS if self._is_sleeping else _TURN_SECONDS
        if time.perf_counter() < getattr(self._this_thread, "turn_start", -math.inf) + turn:
            return
        time.sleep(_PAUSE_SECONDS)
        self._between_launches.wait(_LONGEST_PAUSE_SECONDS)
        self._this_thread.turn_start = time.perf_counter()
