"""The `NameStore` of a server that runs in a cluster's replica.

Nothing is pushed to servers. Each asks what has changed after a request has arrived and before its
handler runs, so no request misses a change that was acknowledged before it was sent. This module
runs in the server's process and does not need Ray.

A `NameStore` saves which files each adapter name points to. The *replica* is the Ray actor that
started this server, and reaches the cluster's shared storage for it. A *blob* is a folder with one
adapter's files, there or on this machine, and a *draft* is a blob that is still being written.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from manylora.adapters.registry.threads import mark_retrieved
from manylora.adapters.storage.blobs import BlobStore, StorageError, checksum, list_files
from manylora.adapters.storage.sources import locate
from manylora.adapters.storage.state import NameRecord, StoredFiles
from manylora.cluster.names import wire
from manylora.cluster.names.table import ChangeBatch, NameChange, NameTable, new_id
from manylora.server.relayed import REPLICA_VARIABLE
from manylora.spec.errors import AdapterError, EngineError, ManyloraError

logger = logging.getLogger("manylora")
_POLL_SECONDS = 1


class ClusterNameStore:
    """Keeps a copy of the cluster's table of names. `NameStore` documents the methods."""

    durable = True

    def __init__(self, settings: wire.ReplicaSettings) -> None:
        self.cache_size = settings.cache_size
        self._folder = Path(settings.folder)
        self.blobs = BlobStore(temporary_parent=self._folder)
        self._table = NameTable()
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

    @property
    def records(self) -> Mapping[str, NameChange]:
        return self._table.records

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

    async def save(self, name: str, record: NameRecord, replace: bool, fetched: bool) -> bool:
        """Copy the very files that were read, so the source may change afterwards."""
        publish = await asyncio.to_thread(self._files_to_publish, record.files)
        change = NameChange(
            name=name,
            id=publish.blob,
            checksum=await wire.call_replica(self._folder, publish, str),
            source=record.source.encode(errors="backslashreplace").decode(),
            created=record.created,
            pinned=record.pinned,
            digest=record.digest,
            rank=record.rank,
            kind=record.kind,
            fetched=fetched,
        )
        return await self._commit(change, exists=None if replace else False)

    async def delete(self, name: str, remember: bool) -> bool:
        removal = NameChange(name, new_id(), masks=remember)
        # A name that comes from the flags need not be in the table.
        return await self._commit(removal, exists=None if remember else True)

    async def checkout(self, name: str) -> tuple[StoredFiles, int]:
        load = self._table.records[name]
        with self.blobs.draft() as draft:
            try:
                await self._fetch(load, draft)
            except ManyloraError:
                await self.refresh()  # so that the caller sees if the name has changed meanwhile
                raise
            return await asyncio.to_thread(self._keep, draft)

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
            question = wire.GetChanges(self._table.head)
            for batch in await wire.call_replica(self._folder, question, list[ChangeBatch]):
                self._apply(batch)

    def _apply(self, batch: ChangeBatch) -> None:
        before = self._table.records  # a snapshot replaces this dict, and leaves it as it was
        self._table.apply(batch)
        if batch.whole:
            after = self._table.records
            changed = [name for name in before | after if before.get(name) != after.get(name)]
        else:
            changed = list(dict.fromkeys(change.name for change in batch.records))
        for name in changed:
            self._on_change(name)

    async def _commit(self, change: NameChange, exists: bool | None) -> bool:
        """Make a change. False if `exists` is set, and the name's present state contradicts it."""
        commit = wire.CommitChange(change, exists)
        accepted: bool = await wire.call_replica(self._folder, commit, bool)
        # The outcome stands even if this fails, and the next request refreshes again.
        with suppress(EngineError):
            await self.refresh()
        return accepted

    def _files_to_publish(self, files: StoredFiles) -> wire.PublishBlob:
        """Describe the copy of a load's files to the shared storage, under a new blob id.

        Files with a `location` are not this server's own and may have changed since they were
        read, so their copy must match the hashes that were taken then.
        """
        if files.location is None:
            assert files.blob
            folder = self.blobs.path(files.blob)
            return wire.PublishBlob(new_id(), bytes(folder), list_files(folder), checksum=None)
        folder = locate(files.location).config.parent
        present = {name: value for name, value in files.hashes.items() if value is not None}
        return wire.PublishBlob(new_id(), bytes(folder), list(present), checksum(present))

    async def _fetch(self, load: NameChange, folder: Path) -> None:
        fetch = wire.FetchBlob(load.id, bytes(folder))
        try:
            found = await wire.call_replica(self._folder, fetch, str)
        except StorageError as error:  # a request that only reads gets a 503, not a write's 507
            raise EngineError(f'adapter "{load.name}": {error}') from error
        if found != load.checksum:
            raise AdapterError(
                "its files in the cluster's store have changed since it was loaded. Load it again."
            )

    def _keep(self, draft: Path) -> tuple[StoredFiles, int]:
        """Make a blob of fetched files. Their checksum was right, so they need no hashes."""
        size = sum((draft / name).stat().st_size for name in list_files(draft))
        blob, _ = self.blobs.keep(draft)
        return StoredFiles(None, blob, hashes={}), size
