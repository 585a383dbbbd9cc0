"""Puts all changes to a cluster's names in one order, and tells replicas of them from memory.

A cluster has one coordinator, in the Ray deployment `names`. All that it knows is also in the
shared storage, so it can be restarted at any time. While Ray upgrades a service, an old and a new
coordinator write to the same storage, and each follows the other's changes.

A *change* concerns one adapter's name or one tenant. Changes are numbered, and the table's *head*
is the last number. A *blob* is the folder in the storage that has one load's files.
"""

import asyncio
import logging
import time
from collections import deque
from itertools import islice
from typing import Protocol

from manylora.adapters.storage.blobs import StorageError
from manylora.cluster.names.storage import SharedStorage
from manylora.cluster.names.table import ChangeBatch, NameChange, NameTable, age_seconds, new_id
from manylora.server.model_names import MAX_FETCHED

logger = logging.getLogger("ray.serve")  # Ray writes this logger to each replica's log file
SNAPSHOT_EVERY = 1000  # changes
#: A load must be committed within this time of its blob's creation. So a blob that is much older
#: and has no name will never get one, and can be deleted.
COMMIT_SECONDS = 3600
_FOLLOW_SECONDS = 1
_REPORT_SECONDS = 5  # after which the rates of a server that has gone silent no longer count


class CoordinatorHandle(Protocol):
    """What a replica calls: a `NameCoordinator`, directly or through Ray."""

    async def changes(self, since: int) -> ChangeBatch: ...

    async def commit(self, change: NameChange, head: int | None) -> bool: ...

    async def exchange_rates(self, server: str, report: bytes) -> dict[str, bytes]: ...


class NameCoordinator:
    def __init__(self, storage: SharedStorage) -> None:
        self._storage = storage
        self._table = NameTable()
        self._recent: deque[NameChange] = deque(maxlen=10 * SNAPSHOT_EVERY)  # ends at the head
        self._lock = asyncio.Lock()  # held while the table may change
        self._rate_reports: dict[str, tuple[float, bytes]] = {}  # by server, with their times

    async def changes(self, since: int) -> ChangeBatch:
        """Everything that has been acknowledged after the change numbered `since`.

        If those changes are not all in memory, the result is a snapshot of the whole table.
        """
        if since > self._table.head:  # the caller has heard of changes that we have not
            await self.follow()
        missed = self._table.head - since
        if not 0 <= missed <= len(self._recent):
            return self._table.snapshot()
        newest_first = list(islice(reversed(self._recent), missed))
        return ChangeBatch(self._table.head, newest_first[::-1])

    async def commit(self, change: NameChange, head: int | None) -> bool:
        """Make a change durable, and delete the blobs that its name no longer has.

        `head` is that of the table on which the caller has based the change, if it matters. If
        there has been a change since, this one is not made, and the result is False.
        """
        return await asyncio.shield(self._commit(change, head))

    async def exchange_rates(self, server: str, report: bytes) -> dict[str, bytes]:
        """Take a server's report of what tenants have spent, and return the other servers'.

        Servers call it every second, so that a tenant's rate limits hold for the whole cluster.
        """
        now = time.monotonic()
        self._rate_reports[server] = now, report
        for other, (received, _) in list(self._rate_reports.items()):
            if now - received > _REPORT_SECONDS:
                del self._rate_reports[other]
        return {other: text for other, (_, text) in self._rate_reports.items() if other != server}

    async def follow(self) -> None:
        """Read what is new in the storage: everything at the start, or another writer's changes."""
        async with self._lock:
            await self._read_new_changes()

    async def sweep(self) -> None:
        """Delete the old blobs without a name, which a crash or a failed deletion has left."""
        blobs = await asyncio.to_thread(self._storage.blobs)
        old = {blob for blob in blobs if age_seconds(blob) > 2 * COMMIT_SECONDS}
        await self.follow()
        if self._table.head == 0:  # the log may have been lost, and the blobs are all that is left
            return
        named = {blob for change in self._table.records.values() for blob in change.blobs}
        for blob in old - named:
            await asyncio.to_thread(self._storage.discard, blob)

    async def maintain(self) -> None:
        """Follow every second and sweep every hour, until cancelled."""
        last_sweep = 0.0
        while True:
            try:
                await self.follow()
                if time.time() - last_sweep > COMMIT_SECONDS:
                    last_sweep = time.time()
                    await self.sweep()
            except StorageError as error:
                logger.error("%s", error)
            await asyncio.sleep(_FOLLOW_SECONDS)

    async def _commit(self, change: NameChange, head: int | None) -> bool:
        async with self._lock:
            await self._read_new_changes()
            # Another writer may take a number first. Its change is then in the table, and
            # everything is checked again.
            while True:
                if age_seconds(change.id) > COMMIT_SECONDS:
                    raise StorageError("copying the adapter to the store took over an hour.")
                if head not in (None, self._table.head):
                    return False
                former_blobs = self._table.blobs(change.name)
                surplus = self._surplus_fetched() if change.fetched else None
                if surplus is not None:
                    await self._remove(surplus)
                elif await self._append(change):
                    break
        for blob in former_blobs - change.blobs:
            await asyncio.to_thread(self._storage.discard, blob)
        return True

    def _surplus_fetched(self) -> NameChange | None:
        """The oldest name from `--fetch-adapters`, if one has to go before another is added."""
        fetched = [change for change in self._table.records.values() if change.fetched]
        return fetched[0] if len(fetched) >= MAX_FETCHED else None

    async def _remove(self, load: NameChange) -> None:
        """Try once to remove a load's name and blobs."""
        if await self._append(NameChange(load.name, new_id())):
            for blob in load.blobs:
                await asyncio.to_thread(self._storage.discard, blob)

    async def _append(self, change: NameChange) -> bool:
        """Write the next change. False if another writer was first."""
        number = self._table.head + 1
        try:
            written = await asyncio.to_thread(self._storage.append, number, change)
        except StorageError:
            # The write may have arrived, and only its answer been lost.
            await self._read_new_changes()
            if change not in self._recent:
                raise
            return True
        if not written:
            # The number may be taken by this very change, if the storage's client has retried.
            await self._read_new_changes()
            return change in self._recent
        self._apply(ChangeBatch(number, [change]))
        if number % SNAPSHOT_EVERY == 0:
            try:
                await asyncio.to_thread(self._storage.compact, self._table.snapshot())
            except StorageError as error:  # the change itself is safe
                logger.error("%s", error)
        return True

    async def _read_new_changes(self) -> None:
        for batch in await asyncio.to_thread(self._storage.read, self._table.head):
            self._apply(batch)

    def _apply(self, batch: ChangeBatch) -> None:
        self._table.apply(batch)
        if batch.whole:
            self._recent.clear()
        else:
            self._recent += batch.records
