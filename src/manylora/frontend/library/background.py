"""A `Frontend` on an event loop in its own thread, for callers that block."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

from manylora.frontend.frontend import Frontend
from manylora.spec.errors import EngineError

T = TypeVar("T")
_CLOSED = "the engine was closed."
_TICK_SECONDS = 0.25


class Background:
    """The thread and its event loop, on which other threads run coroutines.

    It holds no reference to the `LLM` that owns it, so that a finalizer can close it when that
    `LLM` is collected.
    """

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._loop = uvloop.new_event_loop()
        self._closing = asyncio.Event()
        # A daemon, because Python waits for other threads before it runs its exit handlers.
        self._thread = threading.Thread(target=self._serve, name="manylora", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T], tick: Callable[[], None] | None = None) -> T:
        """Run `work` and return its result, calling `tick` now and then. Ctrl-C cancels it.

        `tick` runs on the caller's thread. `LLM` updates its progress display with it.
        """
        try:
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:
            work.close()
            raise EngineError(_CLOSED) from None
        try:
            while not futures.wait([future], _TICK_SECONDS).done:
                # The loop may have closed just before the work came, and in a forked process the
                # thread does not exist.
                if not self._thread.is_alive():
                    break
                if tick:
                    tick()
            if not future.done() or future.cancelled():
                raise EngineError(_CLOSED)
            return future.result()
        finally:
            with suppress(RuntimeError):  # the loop is closed
                future.cancel()
            del future  # or it would form a cycle with its error's traceback, and keep the caller

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        """Start clean-up `work`, and do not wait for it.

        The garbage collector may call this on the loop's own thread, where waiting would deadlock.
        If the loop is closed, nothing is left to clean up, and the work is dropped.
        """
        try:
            asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:
            work.close()

    def close(self) -> None:
        """Cancel all work, close the frontend and end the thread. It may be called again."""
        with suppress(RuntimeError):  # closed already
            self._loop.call_soon_threadsafe(self._closing.set)
        # The garbage collector can call this on the loop's thread, which cannot join itself.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        # `asyncio.run` would wait for its worker threads, and so for a download to end.
        try:
            self._loop.run_until_complete(self._wait_and_close())
        finally:
            self._loop.close()

    async def _wait_and_close(self) -> None:
        await self._closing.wait()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
        await self._frontend.close()
