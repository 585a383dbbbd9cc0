"""Which digest each name points to, and where to read each digest again."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Protocol
from weakref import WeakValueDictionary

from manylora.adapters.canonical import Adapter
from manylora.adapters.sources import pin
from manylora.spec.errors import AdapterError, AdapterNotFoundError

MAX_NAME_CHARS = 256
IN_MEMORY = "<memory>"  # the `source` of an entry that a callable made
_LOADS = 8  # that hold their tensors at once, which bounds the memory of a burst

Reader = Callable[[], Adapter]


class Store(Protocol):
    """Where the weights go: an engine."""

    async def stage(self, adapter: Adapter) -> None: ...

    def forget(self, digest: str) -> None: ...


@dataclass(frozen=True, eq=False)
class Entry:
    """One version of a name. Each load makes a new one."""

    name: str
    source: str
    digest: str
    rank: int
    created: int  # Unix time


@dataclass
class _Hold:
    read: Reader
    users: int = 1  # its load and then its name, and each request


class Registry:
    """Use it from one event loop. It keeps no tensors.

    `read` turns a source into an adapter, in a thread. `reserved` are the base model's names.
    """

    def __init__(
        self, store: Store, read: Callable[[str], Adapter], reserved: Collection[str]
    ) -> None:
        self._store = store
        self._read = read
        self._reserved = frozenset(reserved)
        self._names: dict[str, Entry] = {}
        self._holds: dict[str, dict[Entry, _Hold]] = {}  # by digest
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by name
        self._loads = asyncio.Semaphore(_LOADS)
        self._abandoned: set[asyncio.Task[None]] = set()

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def entries(self) -> list[Entry]:
        return list(self._names.values())

    async def load(self, name: str, source: str | Reader, replace: bool = False) -> Entry:
        """Point a name at an adapter, once the store has it. Until then nothing changes.

        Loads of one name take effect in the order of their calls. A callable source is called in
        a thread, now and at each `fetch`.
        """
        self._check_name(name)
        async with self._turns.setdefault(name, asyncio.Lock()):
            if name in self._names and not replace:
                raise AdapterError(
                    f'adapter "{name}": this name has already been loaded. '
                    "Unload it first, or ask to replace it."
                )
            try:
                entry = await self._admit(name, source)
            except AdapterError as error:
                raise type(error)(f'adapter "{name}": {error}') from error
            old, self._names[name] = self._names.get(name), entry
            if old is not None:
                self.release(old)
            return entry

    def unload(self, name: str) -> None:
        """Drop a name at once. Requests that hold its entry go on."""
        entry = self._find(name)
        del self._names[name]
        self.release(entry)

    def acquire(self, name: str) -> Entry:
        """Keep a name's present version fetchable, until one `release` of the result."""
        entry = self._find(name)
        self._holds[entry.digest][entry].users += 1
        return entry

    def release(self, entry: Entry) -> None:
        holds = self._holds[entry.digest]
        holds[entry].users -= 1
        if not holds[entry].users:
            del holds[entry]
        if not holds:
            del self._holds[entry.digest]
            self._store.forget(entry.digest)

    async def fetch(self, digest: str) -> Adapter:
        """Read an adapter again, from any source that still has the very same weights."""
        failures = []
        for entry, hold in list(self._holds.get(digest, {}).items()):
            try:
                adapter = await asyncio.to_thread(hold.read)
            except AdapterError as error:
                failures.append(f'adapter "{entry.name}": cannot read it again: {error}')
                continue
            if digest not in self._holds:  # staging it now would undo the `forget`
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

    async def _admit(self, name: str, source: str | Reader) -> Entry:
        """Read and stage an adapter. The caller owns the one hold on the result."""
        if isinstance(source, str):
            # This downloads, so it comes before the queue, where it would keep others waiting.
            read: Reader = partial(self._read, await asyncio.to_thread(pin, source))
        else:
            read, source = source, IN_MEMORY
        async with self._loads:
            adapter = await asyncio.to_thread(read)
            entry = Entry(name, source, adapter.digest, adapter.rank, int(time.time()))
            # Held from before it is staged, or unloading a twin would forget it meanwhile.
            self._holds.setdefault(entry.digest, {})[entry] = _Hold(read)
            staging = asyncio.create_task(self._store.stage(adapter))
            try:
                await asyncio.shield(staging)
            except BaseException:
                self._abandon(entry, staging)
                raise
            return entry

    def _abandon(self, entry: Entry, staging: asyncio.Task[None]) -> None:
        """Release once staging has ended: a `forget` that overtook the weights would leak them."""
        if not staging.done():
            self._abandoned.add(staging)
            staging.add_done_callback(partial(self._abandon, entry))
            return
        self._abandoned.discard(staging)
        if not staging.cancelled():
            staging.exception()  # seen: whoever wanted this adapter has been told, or has left
        self.release(entry)

    def _find(self, name: str) -> Entry:
        if name not in self._names:
            raise AdapterNotFoundError(f'adapter "{_shown(name)}": no adapter has this name.')
        return self._names[name]

    def _check_name(self, name: str) -> None:
        if not 0 < len(name) <= MAX_NAME_CHARS:
            problem = f"a name has 1 to {MAX_NAME_CHARS} characters, not {len(name)}."
        elif "," in name or not name.isprintable() or name != name.strip():
            problem = "a name holds no comma or control character, and no space at either end."
        elif name in self._reserved:
            problem = "this is the base model's name. Choose another."
        else:
            return
        raise AdapterError(f'adapter "{_shown(name)}": {problem}')


def _shown(name: str) -> str:
    """A name that may be anything, made fit for a message."""
    return repr(name[:MAX_NAME_CHARS])[1:-1]
