"""The versions that a name or a request holds, and what the engine keeps for their sake."""

import asyncio
import hashlib
import threading
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

from manylora.adapters.canonical import Adapter
from manylora.adapters.merging import Recipe
from manylora.adapters.registry.loader import Reader
from manylora.adapters.registry.threads import mark_seen
from manylora.adapters.storage.blobs import Blobs
from manylora.adapters.storage.deferred_writes import Parked
from manylora.adapters.storage.state import Origin
from manylora.spec.errors import AdapterError


class PinError(AdapterError):
    """The pool has no room for this pin."""


class Store(Protocol):
    """Where the weights go: an engine."""

    async def stage(self, adapter: Adapter) -> None: ...

    def forget(self, digest: str) -> None: ...

    async def pin(self, digest: str, pinned: bool) -> None: ...


@dataclass(frozen=True, eq=False)
class Entry:
    """One version of a name. Each load makes a new one. The last four are its `Adapter`'s."""

    name: str
    source: str
    digest: str
    rank: int
    created: int  # Unix time
    pinned: bool = False
    special: bool = False
    vocab: int | None = None
    invocation: tuple[int, ...] = ()
    text: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # one object if equal


@dataclass(frozen=True, slots=True)
class Unread:
    """A saved name or a subfolder, before its first use."""

    name: str
    source: str
    created: int = 0  # Unix time, if it is known
    pinned: bool = False


@dataclass
class _File:
    content: bytes  # which cannot be referred to weakly


class _Text(dict[str, bytes]):
    files: list[_File]


class Texts:
    """One copy of each tokenizer file, for as long as an entry has it. Any thread may call."""

    def __init__(self) -> None:
        self._files: WeakValueDictionary[bytes, _File] = WeakValueDictionary()
        self._texts: WeakValueDictionary[object, _Text] = WeakValueDictionary()
        self._lock = threading.Lock()

    def share(self, text: Mapping[str, bytes]) -> Mapping[str, bytes]:
        hashes = {name: hashlib.sha256(text[name]).digest() for name in sorted(text)}
        with self._lock:
            files = {name: self._files.setdefault(hashes[name], _File(text[name])) for name in text}
            shared = _Text({name: file.content for name, file in files.items()})
            shared.files = list(files.values())
            return self._texts.setdefault(tuple(hashes.items()), shared)


@dataclass
class _Hold:
    origin: Origin | Reader | Recipe | None = None  # None until its files are in their place
    users: int = 1  # its load and then its name, and each request
    pinning: bool = False


class Holds:
    """Counts each entry's users. With the last one go its blob and the engine's copy."""

    def __init__(self, store: Store, blobs: Blobs) -> None:
        self._store = store
        self._blobs = blobs
        self._holds: dict[str, dict[Entry, _Hold]] = {}  # by digest
        self._tasks: set[asyncio.Task[None]] = set()

    def origins(self, digest: str) -> dict[Entry, Origin | Reader | Recipe]:
        holds = self._holds.get(digest, {})
        return {entry: hold.origin for entry, hold in holds.items() if hold.origin}

    async def admit(self, entry: Entry, adapter: Adapter) -> None:
        """Stage an adapter. If that succeeds, the caller is the entry's one user."""
        # Held from before it is staged, or unloading a twin would forget it meanwhile.
        self._holds.setdefault(entry.digest, {})[entry] = _Hold()
        staging = self._spawn(self._store.stage(adapter))
        try:
            await asyncio.shield(staging)
        except BaseException:
            if staging.done():
                self.release(entry)
            else:  # a `forget` that overtook the weights would leak them
                staging.add_done_callback(partial(self._abandon, entry))
            raise

    def settle(self, entry: Entry, origin: Origin | Reader | Recipe) -> None:
        """Say where an entry's files have come to lie, and hand over a reference to its blob."""
        self._holds[entry.digest][entry].origin = origin

    def acquire(self, entry: Entry) -> None:
        self._holds[entry.digest][entry].users += 1

    def release(self, entry: Entry) -> None:
        holds = self._holds[entry.digest]
        holds[entry].users -= 1
        if not holds[entry].users:
            origin = holds.pop(entry).origin
            if isinstance(origin, Origin):
                self._blobs.release(origin.blob)
            elif isinstance(origin, Parked):
                origin.discard()
        if not holds:
            del self._holds[entry.digest]
            self._store.forget(entry.digest)

    def retire(self, entry: Entry) -> None:
        """Release an entry that has lost its name, or never got it. Its pin goes too."""
        hold = self._holds[entry.digest][entry]
        if hold.pinning:
            hold.pinning = False
            self._spawn(self._unpin(entry.digest))
        self.release(entry)

    async def pin(self, entry: Entry, replacing: Entry | None = None) -> None:
        """If the pool has room for one of the two only, the older version gives up its pin."""
        hold = self._holds[entry.digest][entry]
        hold.pinning = True
        try:
            try:
                await self._store.pin(entry.digest, True)
            except AdapterError:
                if replacing is None or replacing not in self.origins(replacing.digest):
                    raise
                self._holds[replacing.digest][replacing].pinning = False
                await self._unpin(replacing.digest)
                await self._store.pin(entry.digest, True)
        except AdapterError as error:
            hold.pinning = False
            raise PinError(str(error)) from error

    async def _unpin(self, digest: str) -> None:
        holds = self._holds.get(digest, {}).values()
        if holds and not any(hold.pinning for hold in holds):  # without any, it is forgotten
            await self._store.pin(digest, False)

    def _abandon(self, entry: Entry, _: object) -> None:
        self.release(entry)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(mark_seen)
        return task
