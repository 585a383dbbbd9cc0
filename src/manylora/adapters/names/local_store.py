"""The `NameStore` of a single server: its state directory, or temporary files.

A name store keeps one *record* for each adapter name, with its versions. A *blob* is the server's
own copy of an adapter's files, which is deleted with its last reference.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

from manylora.adapters.names.catalog import Catalog, NameUpdate
from manylora.adapters.names.store import Decide
from manylora.adapters.storage.blobs import BlobStore
from manylora.adapters.storage.database import Database
from manylora.adapters.storage.records import (
    NameRecord,
    StoredFiles,
    Tenant,
    UsageFilter,
    UsageRows,
)
from manylora.adapters.storage.state import Directory, StateDirectory

T = TypeVar("T")


class LocalNameStore:
    """Holds all records in memory, and writes each change to the database before it counts.

    Each stored version holds a reference to its blob. `NameStore` documents the methods.
    """

    is_shared = False
    cache_size = 0  # the files are on this machine already, so `checkout` copies nothing

    def __init__(self, state_dir: Directory | None) -> None:
        self.durable = state_dir is not None
        self.catalog = Catalog()
        self._updating = asyncio.Lock()
        with ExitStack() as stack:
            if state_dir is None:
                self._database = Database(None, "the server's temporary database")
                stack.callback(self._database.close)
                self._database.create_tables()
                self.blobs = BlobStore()
            else:
                state = StateDirectory(state_dir)
                stack.callback(state.close)
                self._database = state.database
                self._read_catalog()
                blobs = [blob for record in self.catalog.records.values() for blob in record.blobs]
                self.blobs = BlobStore(state.root, blobs)
            stack.callback(self.blobs.close)
            self._thread = stack.enter_context(ThreadPoolExecutor(1))
            self._resources = stack.pop_all()

    async def follow(self, on_change: Callable[[str], None]) -> None:
        """Nothing comes from outside: the directory's lock keeps other servers out."""

    async def refresh(self) -> None:
        """The catalog is always current, since only this server changes it."""

    async def checkin(self, files: StoredFiles) -> StoredFiles:
        return files

    async def checkout(self, files: StoredFiles) -> tuple[StoredFiles, int]:
        self.blobs.retain(files.blob)
        return files, 0  # no bytes were copied

    async def update(self, decide: Decide, checked_in: StoredFiles | None = None) -> None:
        """`checked_in` is unused, as `checkin` made no copy that a refusal would have to delete."""
        async with self._updating:
            update = decide(self.catalog)
            if isinstance(update, Tenant):
                await self._in_thread(self._database.put_tenant, update)
                self.catalog.apply(update)
            elif update is not None:
                await self._update_name(update)

    async def add_usage(self, rows: UsageRows) -> None:
        await self._in_thread(self._database.add_usage, rows)

    async def read_usage(self, wanted: UsageFilter, limit: int) -> UsageRows:
        return await self._in_thread(self._database.read_usage, wanted, limit)

    async def exchange_rates(self, report: bytes) -> dict[str, bytes]:
        return {}  # there are no other servers

    def close(self) -> None:
        self._resources.close()

    def _read_catalog(self) -> None:
        for name, record in self._database.names().items():
            self.catalog.apply(NameUpdate(name, record))
        for tenant in self._database.tenants().values():
            self.catalog.apply(tenant)

    async def _update_name(self, update: NameUpdate) -> None:
        former = self.catalog.record(update.name)
        record = update.record or NameRecord()
        # The references come first. If the server closed during the write, a blob without one
        # would be deleted although the database names it.
        for blob in record.blobs:
            self.blobs.retain(blob)
        try:
            await self._in_thread(self._database.put_name, update.name, update.record)
        except Exception:
            self._release(record)
            raise
        self.catalog.apply(update)
        self._release(former)

    def _release(self, record: NameRecord) -> None:
        for blob in record.blobs:
            self.blobs.release(blob)

    async def _in_thread(self, call: Callable[..., T], *arguments: Any) -> T:
        """Run a database call on the store's one thread: calls block, and must not overlap."""
        return await asyncio.wrap_future(self._thread.submit(call, *arguments))
