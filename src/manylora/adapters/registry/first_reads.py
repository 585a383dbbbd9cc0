"""Lets all requests that need an unread name share one read of its adapter.

A name is *unread* if the server knows it but has not yet read its files. Reading gives an `Entry`,
one version of the name, which stays usable for as long as someone holds a reference to it.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from manylora.adapters.registry.entries import Entry
from manylora.adapters.registry.loaded import EntryKey
from manylora.adapters.registry.references import EntryReferences
from manylora.adapters.registry.threads import mark_retrieved


@dataclass(eq=False)
class _FirstRead:
    task: asyncio.Task[Entry | None]
    holders: int = 1  # the task while it runs, and each request that waits for it


class FirstReads:
    """The reads that are under way, by name and version.

    `read` returns the entry with one reference for this class, or None if there was nothing to
    read. Requests get that very entry even if the name has been replaced meanwhile. Otherwise a
    name that is replaced faster than it can be read would never be served.
    """

    def __init__(
        self,
        read: Callable[[EntryKey], Coroutine[Any, Any, Entry | None]],
        references: EntryReferences,
    ) -> None:
        self._read = read
        self._references = references
        self._joinable: dict[EntryKey, _FirstRead] = {}
        self.tasks: set[asyncio.Task[Entry | None]] = set()  # all that run, joinable or not

    def start(self, key: EntryKey) -> asyncio.Task[Entry | None]:
        """Read a name in the background, unless that is happening already."""
        return self._find_or_start(key).task

    async def acquire(self, key: EntryKey) -> Entry | None:
        """Wait for a name's read, and take a reference to the entry if there is one."""
        read = self._find_or_start(key)
        read.holders += 1
        try:
            # One request that leaves must not cancel the read for the others.
            entry = await asyncio.shield(read.task)
            if entry is not None:
                self._references.acquire(entry)
            return entry
        finally:
            self._let_go(read)

    def outdate(self, key: EntryKey) -> None:
        """Keep later requests from joining the present read, because the name has changed."""
        self._joinable.pop(key, None)

    def cancel(self) -> None:
        """Cancel every read that is under way, when the registry closes."""
        for task in self.tasks:
            task.cancel()

    def _find_or_start(self, key: EntryKey) -> _FirstRead:
        read = self._joinable.get(key)
        if read is not None and not read.task.done():
            return read
        started = _FirstRead(asyncio.create_task(self._read(key)))
        self._joinable[key] = started
        self.tasks.add(started.task)
        started.task.add_done_callback(lambda _: self._finish(key, started))
        return started

    def _finish(self, key: EntryKey, read: _FirstRead) -> None:
        mark_retrieved(read.task)
        self.tasks.remove(read.task)
        if self._joinable.get(key) is read:
            del self._joinable[key]
        self._let_go(read)

    def _let_go(self, read: _FirstRead) -> None:
        """With the last holder, release the reference that came with the read's result."""
        read.holders -= 1
        if read.holders or read.task.cancelled() or read.task.exception():
            return
        entry = read.task.result()
        if entry is not None:
            self._references.release(entry)
