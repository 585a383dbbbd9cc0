"""Blocking work, awaited from the event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_own_thread(work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """For work that may stall, as a download does: it holds up neither a pool nor the exit."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)


async def to_the_end(work: Awaitable[T]) -> T:
    """Put off a cancellation until `work` has ended."""
    running, cancelled = asyncio.ensure_future(work), None
    while not running.done():
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        mark_seen(running)
        raise cancelled
    return running.result()


def mark_seen(done: asyncio.Future[Any]) -> None:
    """Whoever wanted this outcome has been told, or has left: asyncio need not log it."""
    if not done.cancelled():
        done.exception()
