"""Keeps one child's adapters in line with the cluster's names, as requests need them.

Nothing is pushed to replicas. Each asks the names actor what has changed after a request has come
and before it is relayed, so no request misses a change that was acknowledged before it was sent.
"""

import asyncio
import logging
import shutil
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from manylora.adapters.storage.blobs import StorageError
from manylora.cluster.calls import ADAPTERS
from manylora.cluster.child import Child
from manylora.cluster.names import Authority
from manylora.cluster.store import Store
from manylora.cluster.table import Record, Table
from manylora.spec.errors import AdapterError, EngineError, ManyloraError

logger = logging.getLogger("ray.serve")
_FETCHES = 8  # at once


class _Copy:
    """A blob on this machine's disk, until nothing refers to it."""

    def __init__(self, record: Record, folder: Path) -> None:
        self.record, self.folder, self.size = record, folder, 0
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)


class _Name:
    """It lives while the name is in use."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        #: For each request, the former versions that the child may yet read for its sake.
        self.users: dict[object, list[_Copy]] = {}


class Mirror:
    def __init__(self, child: Child, names: Authority, store: Store, cache_size: int) -> None:
        self.table = Table()
        self._child, self._names, self._store, self._room = child, names, store, cache_size
        self._copies: OrderedDict[str, _Copy] = OrderedDict()  # the child's; least recent first
        self._masked: dict[str, Record] = {}  # the removals that the child has been told
        self._stale: set[str] = set()  # to be aligned even if no request asks
        self._active: weakref.WeakValueDictionary[str, _Name] = weakref.WeakValueDictionary()
        self._fetches = asyncio.Semaphore(_FETCHES)
        self._asking = asyncio.Lock()
        self._next: asyncio.Task[None] | None = None

    def holds(self, name: str) -> Record | None:
        """The version that the child has from the cluster."""
        copy = self._copies.get(name)
        return copy.record if copy else None

    async def refresh(self) -> None:
        """Callers share a question, but only one that is still to be sent."""
        self._next = self._next or asyncio.create_task(self._refresh())
        await asyncio.shield(self._next)

    def is_aligned(self, name: str) -> bool:
        return self.table.records.get(name) == (self.holds(name) or self._masked.get(name))

    @contextmanager
    def using(self, names: Iterable[str]) -> Iterator[None]:
        """Meanwhile these are not evicted, and the files of their former versions stay."""
        user, used = object(), [self._name(name) for name in set(names)]
        for each in used:
            each.users[user] = []
        try:
            yield
        finally:
            for each in used:
                del each.users[user]

    async def align(self, name: str) -> None:
        """Give the child a name's present version if it is in use or pinned, and else none."""
        if name in self._copies:
            self._copies.move_to_end(name)
        if not self.is_aligned(name) or self._name(name).turn.locked():
            await asyncio.shield(self._align(name))  # half done, the child's state is unknown

    async def settle(self, pins: bool = True) -> None:
        """Refresh, drop what is outdated, and load what is pinned."""
        await self.refresh()
        for name in [each for each in self._stale if pins or not self.table.live(each)]:
            try:
                await self.align(name)
            except ManyloraError as error:  # its next request tries again, and hears of it
                logger.error("%s", error)
                self._stale.discard(name)
            record = self.table.live(name)
            if self.is_aligned(name) or (record and not record.pinned and not self.holds(name)):
                self._stale.discard(name)

    async def _refresh(self) -> None:
        async with self._asking:
            self._next = None
            changes = await self._names.changes(self.table.head)
            self.table.apply(changes)
            if changes.whole:
                self._stale.update(self._copies)
            for record in changes.records:
                if record.pinned or record.masks or record.name in self._copies:
                    self._stale.add(record.name)

    def _name(self, name: str) -> _Name:
        return self._active.setdefault(name, _Name())

    async def _align(self, name: str) -> None:
        active = self._name(name)
        async with active.turn:
            record = self.table.records.get(name)
            if self.is_aligned(name):
                return
            if record and record.live and (active.users or record.pinned):
                await self._load(record)
                if not self.is_aligned(name):  # it has changed again meanwhile
                    self._stale.add(name)
            else:
                await self._drop(name)
                if record and record.masks:
                    self._masked[name] = record
        await self._evict()

    async def _load(self, record: Record) -> None:
        name = record.name
        async with self._fetches:
            copy = _Copy(record, self._child.folder / "copies" / uuid4().hex)
            try:
                await asyncio.to_thread(self._fetch, copy)
            except ManyloraError:
                await self.refresh()  # a replacement deletes the blob before it
                if (newer := self.table.live(name)) == record:
                    raise
            else:
                return await self._put(copy)
        await (self._load(newer) if newer else self._drop(name))

    def _fetch(self, copy: _Copy) -> None:
        try:
            checksum = self._store.fetch(copy.record.id, copy.folder)
        except StorageError as error:
            raise EngineError(f'adapter "{copy.record.name}": {error}') from error
        if checksum != copy.record.checksum:
            raise AdapterError(
                f'adapter "{copy.record.name}": its files in the cluster\'s store have changed '
                "since it was loaded. Load it again."
            )
        copy.size = sum(file.stat().st_size for file in copy.folder.rglob("*"))

    async def _put(self, copy: _Copy) -> None:
        name, body = copy.record.name, {"source": str(copy.folder)}
        reply = await self._child.order(
            "PUT", ADAPTERS + name, body | {"pinned": copy.record.pinned}
        )
        if reply.status == 400 and copy.record.pinned:  # a full pool must not put it out of service
            logger.warning("Trying without its pin: %s", reply.json()["message"])
            reply = await self._child.order("PUT", ADAPTERS + name, body)
        if reply.status != 200:
            raise (AdapterError if reply.status < 500 else EngineError)(reply.json()["message"])
        self._retire(name)
        self._copies[name] = copy
        self._room -= copy.size

    async def _drop(self, name: str) -> None:
        reply = await self._child.order("DELETE", ADAPTERS + name)
        if reply.status not in (200, 404):
            raise EngineError(reply.json()["message"])
        self._retire(name)

    def _retire(self, name: str) -> None:
        self._masked.pop(name, None)
        if copy := self._copies.pop(name, None):
            self._room += copy.size
            for kept in self._name(name).users.values():
                kept.append(copy)

    async def _evict(self) -> None:
        while self._room < 0:
            idle = (name for name, copy in self._copies.items() if self._is_idle(copy))
            if (name := next(idle, None)) is None:
                return
            active = self._name(name)
            async with active.turn:
                await self._drop(name)

    def _is_idle(self, copy: _Copy) -> bool:
        active = self._active.get(copy.record.name)
        return not (copy.record.pinned or (active and (active.users or active.turn.locked())))
