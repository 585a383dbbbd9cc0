"""The `NameStore` of a server that runs in a cluster's replica.

Nothing is pushed to servers. Each asks what has changed after a request has arrived and before its
handler runs, so no request misses a change that was acknowledged before it was sent. This module
runs in the server's process and does not need Ray.

A `NameStore` saves which files each adapter name points to. The *replica* is the Ray actor that
started this server, and reaches the cluster's shared storage for it. A *blob* is a folder with one
adapter's files, there or on this machine, and a *draft* is a blob that is still being written.
The *coordinator* is the actor that puts all replicas' changes to the names in one order.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from manylora.adapters.names.catalog import Catalog, NameUpdate, Update
from manylora.adapters.names.store import Decide
from manylora.adapters.registry.threads import mark_retrieved
from manylora.adapters.storage.blobs import (
    BlobStore,
    StorageError,
    checksum,
    folder_size,
    list_files,
)
from manylora.adapters.storage.records import (
    StoredFiles,
    Tenant,
    UsageFilter,
    UsageRow,
    UsageRows,
    add_usage_row,
)
from manylora.adapters.storage.sources import locate
from manylora.cluster.names import wire
from manylora.cluster.names.table import ChangeBatch, NameChange, new_id
from manylora.server.relayed import REPLICA_VARIABLE
from manylora.spec.errors import AdapterError, EngineError, ManyloraError

logger = logging.getLogger("manylora")
_POLL_SECONDS = 1


class ClusterNameStore:
    """Keeps a copy of the cluster's table of names. `NameStore` documents the methods."""

    durable = True
    is_shared = True

    def __init__(self, settings: wire.ReplicaSettings) -> None:
        self.cache_size = settings.cache_size
        self._folder = Path(settings.folder)
        self.blobs = BlobStore(temporary_parent=self._folder)
        self.catalog = Catalog()
        self._head = 0  # the number of the last change that the catalog has
        self._updating = asyncio.Lock()
        self._server = new_id()  # tells this run's usage and rates from all others'
        self._usage: dict[int, UsageRows] = {}  # this run's totals of the last hours
        # How often each hour's totals have been dropped from `_usage`. The count is in the name of
        # the hour's file, so totals that start again from zero do not overwrite the earlier ones.
        self._hour_runs: Counter[int] = Counter()
        self._on_change: Callable[[str], None] = lambda name: None
        self._polling: asyncio.Task[None] | None = None
        self._asking = asyncio.Lock()  # held while a question for changes is under way
        self._next_question: asyncio.Task[None] | None = None  # has not been sent yet

    @classmethod
    def from_environment(cls) -> Self | None:
        """The store of the replica that has started this process, or None if none has."""
        settings = os.environ.get(REPLICA_VARIABLE)
        if settings is None:
            return None
        return cls(msgspec.json.decode(settings, type=wire.ReplicaSettings))

    async def follow(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        await self.refresh()
        self._polling = asyncio.create_task(self._poll())

    async def refresh(self) -> None:
        # Callers share a question, but only one that is still to be sent. The answer to one that
        # is under way could lack a change that was acknowledged since.
        if self._next_question is None:
            self._next_question = asyncio.create_task(self._ask_for_changes())
            self._next_question.add_done_callback(mark_retrieved)
        await asyncio.shield(self._next_question)

    async def checkin(self, files: StoredFiles) -> StoredFiles:
        """Copy the very files that were read, so the source may change afterwards."""
        publish, size = await asyncio.to_thread(self._files_to_publish, files)
        found = await wire.call_replica(self._folder, publish, str)
        return StoredFiles(None, publish.blob, hashes={}, size=size, checksum=found)

    async def checkout(self, files: StoredFiles) -> tuple[StoredFiles, int]:
        with self.blobs.draft() as draft:
            try:
                await self._fetch(files, draft)
            except ManyloraError:
                await self.refresh()  # so that the caller sees if the name has changed meanwhile
                raise
            return await asyncio.to_thread(self._keep, draft)

    async def update(self, decide: Decide, checked_in: StoredFiles | None = None) -> None:
        """The coordinator takes a change only if no other has come since the decision."""
        new_blob = checked_in.blob if checked_in else None
        async with self._updating:
            accepted = False
            while not accepted:
                try:
                    await self.refresh()
                    update = decide(self.catalog)
                except ManyloraError:
                    if new_blob is not None:
                        await wire.call_replica(self._folder, wire.DiscardBlob(new_blob), None)
                    raise
                if update is None:
                    return
                change = NameChange.of(_with_printable_sources(update), new_blob or new_id())
                commit = wire.CommitChange(change, self._head)
                accepted = await wire.call_replica(self._folder, commit, bool)
        # The outcome stands even if this fails, and the next request refreshes again.
        with suppress(EngineError):
            await self.refresh()

    async def add_usage(self, rows: UsageRows) -> None:
        """Write this server's new totals. They count here only once all have been written."""
        totals = {key.hour: dict(self._usage.get(key.hour, {})) for key in rows}
        for key, counts in rows.items():
            add_usage_row(totals[key.hour], key, counts)
        for hour, of_hour in totals.items():
            write = wire.WriteUsage(
                f"{self._server}-{self._hour_runs[hour]}", hour, [*of_hour.items()]
            )
            await wire.call_replica(self._folder, write, None)
        self._usage |= totals
        for hour in sorted(self._usage)[:-2]:
            del self._usage[hour]
            self._hour_runs[hour] += 1  # if the clock is set back, that hour gets another file

    async def read_usage(self, wanted: UsageFilter, limit: int) -> UsageRows:
        read = wire.ReadUsage(wanted, limit)
        return dict(await wire.call_replica(self._folder, read, list[UsageRow]))

    async def exchange_rates(self, report: bytes) -> dict[str, bytes]:
        """Trade reports of what tenants have spent, so rate limits hold across all servers."""
        exchange = wire.ExchangeRates(self._server, report)
        return await wire.call_replica(self._folder, exchange, dict[str, bytes])

    def close(self) -> None:
        if self._polling is not None:
            self._polling.cancel()
        self.blobs.close()

    async def _poll(self) -> None:
        """Follow pins and removals even while no request comes."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self.refresh()
            except EngineError as error:
                logger.error("%s", error)

    async def _ask_for_changes(self) -> None:
        async with self._asking:
            self._next_question = None
            question = wire.GetChanges(self._head)
            for batch in await wire.call_replica(self._folder, question, list[ChangeBatch]):
                self._apply(batch)

    def _apply(self, batch: ChangeBatch) -> None:
        updates = [change.to_update() for change in batch.records]
        if batch.whole:  # a snapshot, which leaves out the names that have been deleted
            kept = {change.name for change in batch.records}
            updates += [NameUpdate(name, None) for name in self.catalog.records.keys() - kept]
        changed: dict[str, None] = {}
        for update in updates:
            if isinstance(update, NameUpdate) and self._differs(update):
                changed[update.name] = None
            self.catalog.apply(update)
        self._head = batch.head
        for name in changed:
            self._on_change(name)

    def _differs(self, update: NameUpdate) -> bool:
        return self.catalog.records.get(update.name) != update.record

    def _files_to_publish(self, files: StoredFiles) -> tuple[wire.PublishBlob, int]:
        """Describe the copy of a load's files to the shared storage, and return its size too.

        Files with a `location` are not this server's own and may have changed since they were
        read, so their copy must match the hashes that were taken then.
        """
        if files.location is None:
            assert files.blob
            folder = self.blobs.path(files.blob)
            return wire.PublishBlob(new_id(), bytes(folder), list_files(folder), None), files.size
        folder = locate(files.location).config.parent
        present = {name: value for name, value in files.hashes.items() if value is not None}
        size = sum((folder / name).stat().st_size for name in present if (folder / name).exists())
        return wire.PublishBlob(new_id(), bytes(folder), list(present), checksum(present)), size

    async def _fetch(self, files: StoredFiles, folder: Path) -> None:
        assert files.blob
        try:
            found = await wire.call_replica(
                self._folder, wire.FetchBlob(files.blob, bytes(folder)), str
            )
        except StorageError as error:  # a request that only reads gets a 503, not a write's 507
            raise EngineError(str(error)) from error
        if found != files.checksum:
            raise AdapterError(
                "its files in the cluster's store have changed since it was loaded. Load it again."
            )

    def _keep(self, draft: Path) -> tuple[StoredFiles, int]:
        """Make a blob of fetched files. Their checksum was right, so they need no hashes."""
        size = folder_size(draft)
        blob, _ = self.blobs.keep(draft)
        return StoredFiles(None, blob, hashes={}), size


def _with_printable_sources(update: Update) -> Update:
    """JSON cannot hold a path that is not UTF-8. Here a source is only shown, and never read."""
    if isinstance(update, Tenant) or update.record is None:
        return update
    versions = tuple(
        replace(version, source=version.source.encode(errors="backslashreplace").decode())
        for version in update.record.versions
    )
    return NameUpdate(update.name, replace(update.record, versions=versions))
