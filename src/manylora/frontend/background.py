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
    """It refers to nothing of its owner's, so that dropping the owner can close it."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._loop = uvloop.new_event_loop()
        self._closing = asyncio.Event()
        # A daemon, because Python waits for other threads before it runs its exit handlers.
        self._thread = threading.Thread(target=self._serve, name="manylora", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T], tick: Callable[[], None] | None = None) -> T:
        """Wait for `work`, and call `tick` now and then. Ctrl-C cancels the work."""
        try:
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:
            work.close()
            raise EngineError(_CLOSED) from None
        try:
            while not futures.wait([future], _TICK_SECONDS).done:
                # It may have closed just before the work came, and a fork has no such thread.
                if not self._thread.is_alive():
                    break
                if tick:
                    tick()
            if not future.done() or future.cancelled():
                raise EngineError(_CLOSED)
            return future.result()
        finally:
            with suppress(RuntimeError):
                future.cancel()
            del future  # or an error's traceback would keep the caller alive, in a cycle

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        """Start tidying up without waiting, as the garbage collector must. Closed is tidy."""
        try:
            asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:
            work.close()

    def close(self) -> None:
        with suppress(RuntimeError):  # closed already
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the collector runs in any thread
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
