"""Reference counts for entries, and the engine's copies and pins that depend on them.

An `Entry` is one version of a name. The name holds a reference to it, and so does each request
that runs on it, so a replaced version lives until its last request ends. Entries with equal
weights have one *digest*, the hash of their content, and share one copy in the engine. A *blob* is
the server's own copy of an adapter's files, which has a reference count too.
"""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, replace
from typing import Any, Protocol

from manylora.adapters.canonical import Adapter
from manylora.adapters.merging import Recipe
from manylora.adapters.registry.entries import Entry
from manylora.adapters.registry.loader import ReadAdapter
from manylora.adapters.registry.threads import mark_retrieved
from manylora.adapters.storage.blobs import BlobStore
from manylora.adapters.storage.deferred_writes import DeferredCopy
from manylora.adapters.storage.records import StoredFiles
from manylora.spec.errors import AdapterError

#: From what an entry's adapter can be made again after the engine has evicted it.
Backing = StoredFiles | ReadAdapter | Recipe


class PinError(AdapterError):
    """The engine's pool is too full for this pin."""


class AdapterEngine(Protocol):
    """What a registry needs of the engine."""

    async def stage(self, adapter: Adapter) -> None:
        """Put an adapter's weights into the host cache."""

    def forget(self, digest: str) -> None:
        """Drop the weights and their pin."""

    async def pin(self, digest: str, pinned: bool) -> None:
        """Keep the weights on the device, or stop doing so."""


@dataclass
class _EntryState:
    backing: Backing | None = None  # None until the load has put the files in their place
    references: int = 1  # the first belongs to the load, which hands it on to the name
    wants_pin: bool = False


class EntryReferences:
    """Releases a blob with its entry's last reference, and weights with their last entry."""

    def __init__(self, engine: AdapterEngine, blobs: BlobStore) -> None:
        self._engine = engine
        self._blobs = blobs
        self._by_digest: dict[str, dict[Entry, _EntryState]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def backings(self, digest: str) -> dict[Entry, Backing]:
        """Each entry with this digest that can be read again, and from what."""
        states = self._by_digest.get(digest, {})
        return {entry: state.backing for entry, state in states.items() if state.backing}

    def count(self, entry: Entry) -> int:
        """The entry's references. More than the name's one means it is in use, so not evictable."""
        return self._state(entry).references

    async def stage(self, entry: Entry, adapter: Adapter) -> None:
        """Send a new entry's weights to the engine. On success the caller has one reference."""
        # The entry counts from before the weights are sent. Otherwise, unloading another name
        # with the same digest meanwhile would make the engine forget them.
        self._by_digest.setdefault(entry.digest, {})[entry] = _EntryState()
        staging = self._spawn(self._engine.stage(adapter))
        try:
            await asyncio.shield(staging)
        except BaseException:
            if staging.done():
                self.release(entry)
            else:
                # A `forget` that reached the engine before the weights would leak them.
                staging.add_done_callback(lambda _: self.release(entry))
            raise

    def set_backing(self, entry: Entry, backing: Backing) -> None:
        """Say from what an entry is read again. This takes over a reference to its blob."""
        self._state(entry).backing = backing

    def acquire(self, entry: Entry) -> None:
        self._state(entry).references += 1

    def release(self, entry: Entry) -> None:
        states = self._by_digest[entry.digest]
        states[entry].references -= 1
        if states[entry].references:
            return
        backing = states.pop(entry).backing
        if isinstance(backing, StoredFiles):
            self._blobs.release(backing.blob)
        elif isinstance(backing, DeferredCopy):  # a `ReadAdapter` that may own a blob
            backing.discard()
        if not states:
            del self._by_digest[entry.digest]
            self._engine.forget(entry.digest)

    def retire(self, entry: Entry) -> None:
        """Release the name's reference and the pin, as the entry has lost its name or gets none."""
        state = self._state(entry)
        if state.wants_pin:
            state.wants_pin = False
            self._spawn(self._unpin_if_unwanted(entry.digest))
        self.release(entry)

    async def pin(self, entry: Entry, replacing: Entry | None = None) -> None:
        """Pin an entry. If the pool is too full, the version that it replaces gives up its pin."""
        state = self._state(entry)
        state.wants_pin = True
        try:
            try:
                await self._engine.pin(entry.digest, True)
            except AdapterError:
                # `replacing` may have lost its last reference during the wait, and its state too.
                if replacing is None or replacing not in self.backings(replacing.digest):
                    raise
                self._state(replacing).wants_pin = False
                await self._unpin_if_unwanted(replacing.digest)
                await self._engine.pin(entry.digest, True)
        except AdapterError as error:
            state.wants_pin = False
            raise PinError(str(error)) from error

    def as_unpinned(self, entry: Entry) -> Entry:
        """Exchange an entry that only the caller holds for a copy that says it is not pinned.

        A stored name whose pin does not fit the pool is served with this copy.
        """
        states = self._by_digest[entry.digest]
        unpinned = replace(entry, pinned=False)
        states[unpinned] = states.pop(entry)
        return unpinned

    async def _unpin_if_unwanted(self, digest: str) -> None:
        states = self._by_digest.get(digest)
        if states is None:  # the engine has forgotten the digest, and its pin with it
            return
        if not any(state.wants_pin for state in states.values()):
            await self._engine.pin(digest, False)

    def _state(self, entry: Entry) -> _EntryState:
        return self._by_digest[entry.digest][entry]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task, and keep it from the garbage collector until it ends."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(mark_retrieved)
        return task
