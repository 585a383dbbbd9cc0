"""The one owner of a server's pause and sleep, which are independent of each other.

Changes take effect one at a time, in the order of their arrival, and go on if their client leaves.
In the modes `abort` and `wait` a change is first *pending*: new requests are refused, while the
open ones end. That may take long, so other changes can pass a pending one, and may call it off.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from aiohttp import web

from manylora.adapters.registry.threads import uninterrupted
from manylora.frontend.frontend import Frontend
from manylora.server.tracking.open_requests import OpenRequests

logger = logging.getLogger("manylora")
#: What a pause or a sleep does with open requests: it ends them, lets them finish, or holds them.
PauseMode = Literal["abort", "wait", "keep"]
_Kind = Literal["pause", "sleep"]
_POLL_SECONDS = 0.01


@dataclass(eq=False)
class _Change:
    kind: _Kind
    mode: PauseMode
    stop_engine: Callable[[], Awaitable[None]]


class Suspension:
    """Pauses the engine or puts it to sleep, and keeps the admission of requests in step."""

    def __init__(self, frontend: Frontend, open_requests: OpenRequests) -> None:
        self._frontend = frontend
        self._open_requests = open_requests
        self._lock = asyncio.Lock()
        self._modes: dict[_Kind, PauseMode] = {}  # of the pause and the sleep that are in effect
        self._pending: list[_Change] = []
        self._is_engine_paused = False

    @property
    def is_paused(self) -> bool:
        return "pause" in self._modes or any(change.kind == "pause" for change in self._pending)

    @property
    def is_asleep(self) -> bool:
        return self._frontend.engine.is_asleep

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        """Return once the engine has sent its last token. Raises a 409 if that is called off."""
        change = _Change("pause", mode, partial(self._finish_pause, mode, clear_cache))
        await uninterrupted(self._suspend(change))

    async def sleep(self, mode: PauseMode, level: int) -> None:
        """Return once the engine has given up its memory. Raises a 409 if that is called off."""
        change = _Change("sleep", mode, partial(self._finish_sleep, level))
        await uninterrupted(self._suspend(change))

    async def resume(self) -> None:
        await uninterrupted(self._resume())

    async def wake(self, weights: bool, pool: bool) -> bool:
        """Take back these parts, and return whether the engine sleeps on for want of the other."""
        return await uninterrupted(self._wake(weights, pool))

    def release_held_requests(self) -> None:
        """For a shutdown, which cannot queue behind a slow change: end a pause in the mode `keep`.

        In a sleep the requests are aborted, since a trainer may be using the GPU's memory by now.
        """
        if self._modes.get("pause") == "keep":
            self._end("pause")
        if self.is_asleep:
            self._abort_open_requests()

    async def _suspend(self, change: _Change) -> None:
        async with self._lock:
            if change.mode == "keep":
                self._call_off(change.kind)
                await self._take_effect(change)
                return
            self._pending.append(change)
            if change.mode == "abort":
                self._abort_open_requests()
            if await self._advance(change):
                return
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            async with self._lock:
                if await self._advance(change):
                    return

    async def _advance(self, change: _Change) -> bool:
        """Let a pending change take effect if nothing generates, and return whether it has."""
        if change not in self._pending:
            raise web.HTTPConflict(
                text=f"a later call has called this {change.kind} off before the open requests "
                "had ended."
            )
        if not any(tracker.is_generating for tracker in self._open_requests.trackers):
            self._pending.remove(change)
            await self._take_effect(change)
            return True
        if change.mode == "wait" and (self.is_asleep or self._holds_engine):
            self._pending.remove(change)
            self._publish()
            raise web.HTTPConflict(
                text="requests stand still, so the mode wait would never end. Let them go on with "
                "/resume or /wake_up, or use another mode."
            )
        self._publish()
        return False

    async def _take_effect(self, change: _Change) -> None:
        self._modes[change.kind] = change.mode
        self._publish()
        await change.stop_engine()

    async def _finish_pause(self, mode: PauseMode, clear_cache: bool) -> None:
        engine = self._frontend.engine
        if clear_cache:
            engine.flush()
        await engine.stats()  # commands are handled in order, so this waits for the engine to stop
        logger.info("Paused in the mode %r, until POST /resume", mode)

    async def _finish_sleep(self, level: int) -> None:
        await self._frontend.engine.sleep(level)
        logger.info("Asleep at level %d, until POST /wake_up", level)

    async def _resume(self) -> None:
        async with self._lock:
            self._end("pause")
            logger.info("Resumed")

    async def _wake(self, weights: bool, pool: bool) -> bool:
        async with self._lock:
            await self._frontend.engine.wake(weights, pool)
            if not self.is_asleep:
                self._end("sleep")
                logger.info("Awake")
            return self.is_asleep

    def _end(self, kind: _Kind) -> None:
        self._modes.pop(kind, None)
        self._call_off(kind)
        self._publish()

    def _call_off(self, kind: _Kind) -> None:
        self._pending = [change for change in self._pending if change.kind != kind]

    def _abort_open_requests(self) -> None:
        for tracker in self._open_requests.trackers:
            tracker.abort(None)

    @property
    def _holds_engine(self) -> bool:
        """Whether a pause stops the engine. A later pause that waits for requests lets it run."""
        waits = any(change.kind == "pause" and change.mode == "wait" for change in self._pending)
        return "pause" in self._modes and not waits

    def _publish(self) -> None:
        """Tell the admission of requests and the engine what follows from the present state."""
        refusing = {kind for kind, mode in self._modes.items() if mode != "keep"}
        refusing.update(change.kind for change in self._pending)
        if "sleep" in refusing:
            self._open_requests.refusal = "asleep, until POST /wake_up"
        elif "pause" in refusing:
            self._open_requests.refusal = "paused, until POST /resume"
        else:
            self._open_requests.refusal = None
        # This runs at each poll of a pending change, so the engine is told only of a difference.
        if self._holds_engine != self._is_engine_paused:
            self._frontend.engine.set_paused(self._holds_engine)
            self._is_engine_paused = self._holds_engine


SUSPENSION = web.AppKey("suspension", Suspension)
