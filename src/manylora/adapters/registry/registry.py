"""Which version of an adapter each name points to."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import (
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from manylora.adapters.canonical import Adapter
from manylora.adapters.merging import Method, Recipe
from manylora.adapters.registry.catalog import Catalog, check_directories
from manylora.adapters.registry.entries import Entry, Holds, PinError, Store, Texts, Unread
from manylora.adapters.registry.loader import IN_MEMORY, LOADS, Converter, Origins, Reader, describe
from manylora.adapters.registry.merge_cache import Merges
from manylora.adapters.registry.names import Directory, check_name, shown
from manylora.adapters.registry.threads import in_own_thread, mark_seen, to_the_end
from manylora.adapters.storage.state import Origin, Record
from manylora.adapters.storage.uploads import Pushed, Upload, check_pushed
from manylora.spec.errors import AdapterError, AdapterNotFoundError

__all__ = ["Entry", "Registry", "Unread", "Upload", "check_directories"]
logger = logging.getLogger("manylora")
#: A folder, a hub id or an `s3://` prefix; files; or a function, which is never saved.
Source = str | Upload | Reader


class Registry:
    """Make and use it in one event loop, and `close` it. It keeps no tensors.

    `read` and `convert` make an adapter, in a thread. `reserved` are the base model's names.
    Changes to one name take effect in the order of their calls.
    """

    def __init__(
        self,
        store: Store,
        read: Callable[[str], Adapter],
        convert: Converter,
        reserved: Collection[str],
        lora_dirs: Iterable[Directory] = (),
        state_dir: Directory | None = None,
    ) -> None:
        self._reserved = frozenset(reserved)
        self._catalog = Catalog(lora_dirs, state_dir, self._reserved)
        self._origins = Origins(read, convert, self._catalog.blobs)
        self._holds = Holds(store, self._catalog.blobs)
        self._texts = Texts()
        admit = partial(self._admit, source=IN_MEMORY, pinned=False, created=0)
        self._merges = Merges(self._holds, self.fetch, admit)
        self._names: dict[str, Entry] = {}  # those that have been read
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by name
        self._loads = asyncio.Semaphore(LOADS)
        self._readings: dict[str, asyncio.Task[None]] = {}
        for name, record in self._catalog.saved.items():
            if record.pinned:  # a pin is there to spare the first request the wait
                self._reading(name).add_done_callback(_log_failure)

    def close(self) -> None:
        for reading in self._readings.values():
            reading.cancel()
        self._origins.close()
        self._catalog.close()

    def __contains__(self, name: object) -> bool:
        """Whether `resolve` knows this name, read or not."""
        return isinstance(name, str) and self.get(name) is not None

    def get(self, name: str) -> Entry | Unread | None:
        if name in self._names:
            return self._names[name]
        if record := self._catalog.saved.get(name):
            return Unread(name, record.source, record.created, record.pinned)
        folder = self._catalog.subfolders.find(name)
        return Unread(name, folder) if folder else None

    def entries(self) -> list[Entry]:
        """The names that have been read."""
        return list(self._names.values())

    async def listing(self) -> list[Entry | Unread]:
        """Every name."""
        folders = await in_own_thread(self._catalog.subfolders.scan)
        known = {
            name: each for name in self._names | self._catalog.saved if (each := self.get(name))
        }
        return [
            *known.values(),
            *(Unread(*each) for each in folders.items() if each[0] not in known),
        ]

    async def load(
        self, name: str, source: Source, replace: bool = False, pinned: bool = False
    ) -> Entry:
        """Point a name at an adapter, once the store and the disk have it, or change nothing."""
        async with self._turn(name):
            if not replace and (name in self._names or name in self._catalog.saved):
                raise AdapterError(
                    "this name has already been loaded. Unload it first, or set load_inplace on "
                    "/v1/load_lora_adapter."
                )
            return await self._load(name, source, pinned, save=self._catalog.durable)

    async def preload(self, name: str, source: Source, pinned: bool = False) -> None:
        """Load a name given at launch. It is not saved, and gives way to a saved one."""
        async with self._turn(name):
            if record := self._catalog.saved.get(name):
                logger.warning("Adapter %r stays %r, as saved while serving", name, record.source)
            else:
                await self._load(name, source, pinned, save=False)

    async def push(
        self,
        name: str,
        config: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        pinned: bool = False,
    ) -> Entry:
        """Create or replace from a state dict, which is not read once this call has ended."""
        async with self._turn(name):
            pushed = check_pushed(config, tensors)
            return await self._load(name, pushed, pinned, save=self._catalog.durable)

    def scratch(self) -> AbstractContextManager[Path]:
        """A folder for the weights of an `Upload`."""
        return self._catalog.blobs.draft()

    def unload(self, name: str) -> None:
        """Drop what was read, at once. Saved names and subfolders are read again when used."""
        self._holds.retire(self._find(name))
        del self._names[name]

    async def remove(self, name: str) -> None:
        """Drop a name, from the state directory too. Requests that hold its entry go on."""

        async def drop() -> None:
            await self._catalog.delete(name)
            if name in self._names:
                self.unload(name)

        async with self._turns.setdefault(name, asyncio.Lock()):
            if name not in self:
                raise _unknown(name)
            with _about(name):
                await to_the_end(drop())

    def acquire(self, name: str) -> Entry:
        """Keep a read name's present version fetchable, until one `release` of the result."""
        self._holds.acquire(entry := self._find(name))
        return entry

    async def resolve(self, name: str) -> Entry:
        """`acquire`, after reading the name if this is its first use."""
        if merged := self._merges.entries.get(name):
            self._holds.acquire(merged)
            return merged
        while name not in self._names:
            if name not in self:
                raise _unknown(name)
            await asyncio.shield(self._reading(name))  # others may wait for it too
        return self.acquire(name)

    def release(self, entry: Entry) -> None:
        self._holds.release(entry)

    @asynccontextmanager
    async def merged(self, names: Iterable[str], method: Method) -> AsyncIterator[str]:
        """A name for the merge of these names' present versions, which only `resolve` knows."""
        with ExitStack() as stack:
            members = []
            for name in names:
                members.append(await self.resolve(name))
                stack.callback(self.release, members[-1])
            async with self._merges.hold(members, method) as merged:
                yield merged

    async def fetch(self, digest: str) -> Adapter:
        """Read an adapter again, from any source that still has the very same weights."""
        failures = []
        for entry, origin in self._holds.origins(digest).items():
            try:
                if isinstance(origin, Recipe):
                    read = await self._merges.reader(origin)
                else:
                    read = await self._origins.reader(origin)
                adapter = await self._origins.run(read)
            except AdapterError as error:
                failures.append(f'adapter "{entry.name}": cannot read it again: {error}')
                continue
            if not self._holds.origins(digest):  # staging it now would undo the `forget`
                break
            if adapter.digest == digest:
                return adapter
            failures.append(
                f'adapter "{entry.name}": {entry.source} has changed since it was loaded. '
                "Restore it, or load it again to serve the new weights."
            )
        if failures:
            raise AdapterError(failures[0])
        raise AdapterNotFoundError(f"the adapter with the digest {digest} is no longer loaded.")

    @asynccontextmanager
    async def _turn(self, name: str) -> AsyncIterator[None]:
        check_name(name, self._reserved)
        async with self._turns.setdefault(name, asyncio.Lock()):
            with _about(name):
                yield

    def _reading(self, name: str) -> asyncio.Task[None]:
        if name not in self._readings:
            self._readings[name] = asyncio.create_task(self._read_first(name))
            self._readings[name].add_done_callback(mark_seen)
        return self._readings[name]

    async def _read_first(self, name: str) -> None:
        try:
            async with self._turn(name):
                if name in self._names:
                    return
                if record := self._catalog.saved.get(name):
                    try:
                        await self._restore(name, record, record.pinned)
                    except PinError as error:  # a smaller pool must not put it out of service
                        logger.warning("Adapter %r is served without its pin: %s", name, error)
                        await self._restore(name, record, pinned=False)
                elif folder := self._catalog.subfolders.find(name):
                    await self._load(name, folder, pinned=False, save=False)
        finally:
            del self._readings[name]

    async def _restore(self, name: str, record: Record, pinned: bool) -> None:
        read = await self._origins.reader(record.origin, verify=True)
        entry = await self._admit(name, read, record.source, pinned, record.created)
        self._catalog.blobs.retain(record.origin.blob)
        await to_the_end(self._commit(entry, lambda: record.origin, save=False))

    async def _load(self, name: str, source: Source | Pushed, pinned: bool, save: bool) -> Entry:
        async with self._origins.receive(source, save) as arrival:
            entry = await self._admit(
                name, arrival.read, describe(source), pinned, int(time.time())
            )
            await to_the_end(self._commit(entry, arrival.settle, save))
            return entry

    async def _admit(
        self, name: str, read: Reader, source: str, pinned: bool, created: int
    ) -> Entry:
        """Read and stage an adapter. The caller is the result's one user."""

        def read_entry() -> tuple[Adapter, Entry]:
            made = read()
            traits = made.special, made.vocab, made.invocation, self._texts.share(made.text)
            return made, Entry(name, source, made.digest, made.rank, created, pinned, *traits)

        async with self._loads:
            adapter, entry = await to_the_end(self._origins.run(read_entry))
            await self._holds.admit(entry, adapter)
            return entry

    async def _commit(
        self, entry: Entry, settle: Callable[[], Origin | Reader], save: bool
    ) -> None:
        """Files, then the pin, then the database, and only then the name that requests see."""
        try:
            self._holds.settle(entry, origin := await in_own_thread(settle))
            if entry.pinned:
                await self._holds.pin(entry, replacing=self._names.get(entry.name))
            if save and isinstance(origin, Origin):
                record = Record(entry.source, origin, entry.pinned, entry.created)
                await self._catalog.save(entry.name, record)
            elif save:  # or a restart would bring back the version before this one
                await self._catalog.delete(entry.name)
        except BaseException:
            self._holds.retire(entry)
            if (old := self._names.get(entry.name)) and old.pinned:  # it may have given way
                with suppress(AdapterError):
                    await self._holds.pin(old)
            raise
        old, self._names[entry.name] = self._names.get(entry.name), entry
        if old is not None:
            self._holds.retire(old)

    def _find(self, name: str) -> Entry:
        if name not in self._names:
            raise _unknown(name)
        return self._names[name]


def _unknown(name: str) -> AdapterNotFoundError:
    return AdapterNotFoundError(f'adapter "{shown(name)}": no adapter has this name.')


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except AdapterError as error:
        raise type(error)(f'adapter "{name}": {error}') from error


def _log_failure(reading: asyncio.Task[None]) -> None:
    if not reading.cancelled() and (error := reading.exception()):
        logger.error("Cannot restore a pinned adapter: %s", error)
