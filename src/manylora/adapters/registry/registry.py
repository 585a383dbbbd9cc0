"""Which version of an adapter each name points to. Every route resolves and changes names here.

A name is looked up in three places, in this order:

1. the *loaded* names, whose adapters this server has read and given to the engine;
2. the *saved* names in the `NameStore`: the state directory, or all names of a cluster;
3. the subfolders of `--lora-dir`.

Saved names and subfolders are read at their first use. An `Entry` is one version of a name, without
its tensors. The engine knows the weights only by their *digest*, a hash of their content. A
*pinned* adapter stays on the device.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from manylora.adapters.canonical import Adapter
from manylora.adapters.merging import Method
from manylora.adapters.names.local_store import LocalNameStore
from manylora.adapters.names.rules import check_name, name_taken, naming_errors, unknown_name
from manylora.adapters.names.store import NameStore, SavedName
from manylora.adapters.names.subfolders import Subfolders
from manylora.adapters.registry.entries import Entry, Unread
from manylora.adapters.registry.first_reads import FirstReads
from manylora.adapters.registry.installer import Installer
from manylora.adapters.registry.loaded import LoadedNames
from manylora.adapters.registry.loader import ConvertAdapter, LoadSource, SourceReader
from manylora.adapters.registry.references import AdapterEngine, EntryReferences
from manylora.adapters.registry.staging import Stager
from manylora.adapters.registry.threads import in_daemon_thread, uninterrupted
from manylora.adapters.storage.state import Directory, StateDirectory
from manylora.adapters.storage.uploads import Upload, check_pushed
from manylora.spec.errors import EngineError

__all__ = ["Entry", "Registry", "Unread", "Upload", "check_directories"]
logger = logging.getLogger("manylora")


def check_directories(lora_dirs: Iterable[Directory], state_dir: Directory | None) -> None:
    """Raise at once the `AdapterError` that making a `Registry` on these directories would."""
    Subfolders(lora_dirs)
    if state_dir is not None:
        StateDirectory(state_dir).close()


class Registry:
    """Make and use it in one event loop, and `close` it. It keeps no tensors.

    `read` and `convert` make an adapter, in a thread. `reserved` are the base model's names.
    Names are saved in `name_store` if one is given, and otherwise in `state_dir`, if any.
    This server's changes to one name take effect in the order of their calls.
    """

    def __init__(
        self,
        engine: AdapterEngine,
        read: Callable[[str], Adapter],
        convert: ConvertAdapter,
        reserved: Collection[str],
        lora_dirs: Iterable[Directory] = (),
        state_dir: Directory | None = None,
        name_store: NameStore | None = None,
    ) -> None:
        self._reserved = frozenset(reserved)
        self._subfolders = Subfolders(lora_dirs, self._reserved)
        self._store: NameStore = name_store or LocalNameStore(state_dir)
        self._sources = SourceReader(read, convert, self._store.blobs)
        self._references = EntryReferences(engine, self._store.blobs)
        self._stager = Stager(self._sources, self._references)
        self._loaded = LoadedNames(self._references, self._store.cache_size)
        self._installer = Installer(
            self._store, self._sources, self._stager, self._references, self._loaded
        )
        self._first_reads = FirstReads(self._read_first, self._references)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by name
        self._launch_names: set[str] = set()
        self._refresh_failure: str | None = None
        #: Called with each name that a cluster's store has lost, whichever server removed it.
        self.on_removed: Callable[[str], object] = lambda name: None
        for name in self._store.records:
            self._read_if_pinned(name)

    async def start(self) -> None:
        """Begin to follow other servers' changes, and read what they have pinned so far."""
        # The state directory's pinned adapters, which `__init__` began to read, are not waited for.
        before = set(self._first_reads.tasks)
        await self._store.follow(self._on_change)
        await asyncio.gather(*(self._first_reads.tasks - before), return_exceptions=True)

    def close(self) -> None:
        self._first_reads.cancel()
        self._sources.close()
        self._store.close()

    async def refresh(self) -> None:
        """Take in all changes that other servers have acknowledged. Call it for each request.

        A failure is raised only when a name is looked up, so the base model stays in service.
        """
        try:
            await self._store.refresh()
            self._refresh_failure = None
        except EngineError as error:
            self._refresh_failure = str(error)

    # Looking names up

    def __contains__(self, name: object) -> bool:
        """Whether `resolve` knows this name, read or not."""
        return isinstance(name, str) and self.get(name) is not None

    def get(self, name: str) -> Entry | Unread | None:
        self._check_refreshed()
        if name in self._loaded.entries:
            return self._loaded.entries[name]
        saved = self._saved(name)
        if saved is not None:
            return _unread(name, saved)
        folder = self._subfolders.find(name)
        return Unread(name, folder) if folder else None

    def entries(self) -> list[Entry]:
        """The names that have been read."""
        return list(self._loaded.entries.values())

    async def listing(self) -> list[Entry | Unread]:
        """Every name. It is gathered in a thread, since there may be 100,000."""
        self._check_refreshed()
        found: dict[str, Entry | Unread] = dict(self._loaded.entries)
        records = dict(self._store.records)

        def add_unread() -> list[Entry | Unread]:
            for name, saved in records.items():
                if not saved.is_removal:
                    found.setdefault(name, _unread(name, saved))
            for name, folder in self._subfolders.scan().items():
                found.setdefault(name, Unread(name, folder))
            return list(found.values())

        return await in_daemon_thread(add_unread)

    # Using adapters

    async def resolve(self, name: str) -> Entry:
        """`acquire`, after reading the name's adapter if this is its first use."""
        merged = self._stager.merges.entries.get(name)
        if merged is not None:
            self._references.acquire(merged)
            return merged
        while isinstance(self.get(name), Unread):
            entry = await self._first_reads.acquire(name)
            if entry is not None:
                return entry
        return self.acquire(name)

    def acquire(self, name: str) -> Entry:
        """Keep a loaded name's present version usable, until one `release` of the result."""
        if name not in self._loaded.entries:
            raise unknown_name(name)
        return self._loaded.acquire(name)

    def release(self, entry: Entry) -> None:
        self._references.release(entry)

    @asynccontextmanager
    async def merged(self, names: Iterable[str], method: Method) -> AsyncIterator[str]:
        """Merge these names' present versions, and yield a name that only `resolve` knows."""
        with ExitStack() as stack:
            members = []
            for name in names:
                member = await self.resolve(name)
                stack.callback(self.release, member)
                members.append(member)
            async with self._stager.merges.use(members, method) as merged:
                yield merged

    async def fetch(self, digest: str) -> Adapter:
        """Read an acquired adapter again, for an engine that has evicted it."""
        return await self._stager.read_again(digest)

    # Changing names

    async def load(
        self,
        name: str,
        source: LoadSource,
        replace: bool = False,
        pinned: bool = False,
        fetched: bool = False,
    ) -> Entry:
        """Point a name at an adapter once the engine and the store have it, or change nothing.

        `fetched` marks a name that `--fetch-adapters` adds, and that may be dropped again.
        """
        async with self._changing(name):
            if not replace and (name in self._loaded.entries or self._saved(name)):
                raise name_taken()
            return await self._installer.load(
                name, source, pinned, replace=replace, fetched=fetched
            )

    async def preload(self, name: str, source: LoadSource, pinned: bool = False) -> None:
        """Load a name given at launch. It is not saved, and what the store says of it wins."""
        self._launch_names.add(name)
        async with self._changing(name):
            record = self._store.records.get(name)
            if record is None:
                await self._installer.load(name, source, pinned, save=False)
            elif record.is_removal:
                logger.warning("Adapter %r stays unloaded, as it was deleted while serving", name)
            else:
                logger.warning("Adapter %r stays %r, as saved while serving", name, record.source)

    async def push(
        self,
        name: str,
        config: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        pinned: bool = False,
    ) -> Entry:
        """Create or replace from a state dict, which is not read once this call has ended."""
        async with self._changing(name):
            pushed = check_pushed(config, tensors)
            return await self._installer.load(name, pushed, pinned)

    def scratch(self) -> AbstractContextManager[Path]:
        """A temporary folder for the weights of an `Upload`."""
        return self._store.blobs.draft()

    def unload(self, name: str) -> None:
        """Drop what was read, at once. Saved names and subfolders are read again when used."""
        if name not in self._loaded.entries:
            raise unknown_name(name)
        self._loaded.drop(name)

    async def remove(self, name: str) -> None:
        """Drop a name, from the store too. Requests that hold its entry go on."""

        async def delete() -> None:
            from_flags = name in self._launch_names or self._subfolders.find(name) is not None
            with naming_errors(name):
                existed = await self._store.delete(name, remember=from_flags)
            if not existed:
                raise unknown_name(name)
            self._loaded.drop(name)

        async with self._lock(name):
            if name not in self:
                raise unknown_name(name)
            await uninterrupted(delete())

    # Reading a name at its first use

    async def _read_first(self, name: str) -> Entry | None:
        """Read a saved name or a subfolder, and acquire the entry. None means: look again."""
        async with self._changing(name):
            if name in self._loaded.entries:
                return None
            saved = self._saved(name)
            if saved is not None:
                return await self._installer.restore(name, saved)
            folder = self._subfolders.find(name)
            if folder is not None:
                await self._installer.load(name, folder, pinned=False, save=False)
            return None

    def _read_if_pinned(self, name: str) -> None:
        """Read a pinned name without a request: a pin is there to spare the first one the wait."""
        saved = self._saved(name)
        if saved is not None and saved.pinned:
            self._first_reads.start(name).add_done_callback(_log_failure)

    def _on_change(self, name: str) -> None:
        """The store has a new record from outside, so what was read under this name is outdated."""
        self._loaded.drop(name)
        self._first_reads.outdate(name)
        if self._saved(name) is None:
            self.on_removed(name)
        self._read_if_pinned(name)

    def _saved(self, name: str) -> SavedName | None:
        record = self._store.records.get(name)
        if record is None or record.is_removal:
            return None
        return record

    def _check_refreshed(self) -> None:
        if self._refresh_failure is not None:
            raise EngineError(self._refresh_failure)

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    @asynccontextmanager
    async def _changing(self, name: str) -> AsyncIterator[None]:
        """Check a name, wait for earlier changes to it, and mention it in errors."""
        check_name(name, self._reserved)
        async with self._lock(name):
            with naming_errors(name):
                yield


def _unread(name: str, saved: SavedName) -> Unread:
    # A store that keeps no digest or rank gives "" and 0, where `Unread` has None for unknown.
    if not saved.digest:
        return Unread(name, saved.source, saved.created, saved.pinned)
    return Unread(
        name, saved.source, saved.created, saved.pinned, saved.digest, saved.rank, saved.kind
    )


def _log_failure(read: asyncio.Task[Entry | None]) -> None:
    if not read.cancelled() and read.exception():
        logger.error("Cannot restore a pinned adapter: %s", read.exception())
