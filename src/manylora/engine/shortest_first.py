"""A thread pool in which cheap work overtakes the expensive work that still waits."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count
from queue import PriorityQueue
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(order=True)
class _Task:
    cost: float
    number: int  # keeps tasks of equal cost in the order of their arrival
    work: Callable[[], Any] | None = field(compare=False)  # None tells a thread to end
    future: Future[Any] = field(compare=False, default_factory=Future)


class ShortestFirstPool:
    """Runs the waiting task of the lowest cost next. The threads start with the first task."""

    def __init__(self, size: int, name: str, stack_bytes: int = 0) -> None:
        """A `stack_bytes` of 0 gives the threads the system's default stack."""
        self._size = size
        self._name = name
        self._stack_bytes = stack_bytes
        self._queue: PriorityQueue[_Task] = PriorityQueue()
        self._numbers = count()
        self._started = False

    def submit(
        self, cost: float, work: Callable[[], T], after: Future[Any] | None = None
    ) -> Future[T]:
        """Queue `work`, at once or when `after` is done. Call it from one thread only."""
        if not self._started:
            self._started = True
            for _ in range(self._size):
                start_thread(self._serve, self._name, self._stack_bytes)
        task = _Task(cost, next(self._numbers), work)
        if after is None or after.done():
            self._queue.put(task)
        else:
            # A future keeps its callbacks for life, so the callback must let go of the task.
            waiting = [task]
            after.add_done_callback(lambda _: self._queue.put(waiting.pop()))
        return task.future

    def close(self) -> None:
        """End the threads once the queued tasks have run, without waiting for that."""
        for _ in range(self._size):
            self._queue.put(_Task(math.inf, next(self._numbers), None))

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Wait for a task and run it. Returns whether the thread is to go on."""
        task = self._queue.get()
        if task.work is None:
            return False
        if task.future.set_running_or_notify_cancel():
            try:
                task.future.set_result(task.work())
            except BaseException as error:  # a panic in Rust code is no `Exception`
                task.future.set_exception(error)
        return True


def start_thread(work: Callable[[], object], name: str, stack_bytes: int) -> threading.Thread:
    """Start a daemon thread with a stack of this size, which Python sets only process-wide."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    previous = threading.stack_size(stack_bytes)
    try:
        thread.start()
    finally:
        threading.stack_size(previous)
    return thread
