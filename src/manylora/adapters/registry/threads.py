"""Helpers for awaiting blocking or uninterruptible work from the event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_daemon_thread(work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """Run `work` in a new thread.

    This is for work that may stall, as a download does: it then holds up neither a pool's other
    work nor the exit of the process.
    """
    outcome: Future[T] = Future()
    # A running future cannot be cancelled, so the thread can still set it if the waiter has left.
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await `work`. If the caller is cancelled meanwhile, raise that only once `work` has ended.

    This is for work that must not stop halfway, such as a write to the store, and for a thread that
    still needs the caller's lock or files.
    """
    running = asyncio.ensure_future(work)
    cancellation = None
    while not running.done():
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        mark_retrieved(running)
        raise cancellation
    return running.result()


def mark_retrieved(done: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging an exception whose waiters have been told, or have left."""
    if not done.cancelled():
        done.exception()
