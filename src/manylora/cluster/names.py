"""The one actor that says what each name points to. All that it knows is in the store."""

import asyncio
import logging
import time
from collections import deque
from itertools import islice
from typing import Protocol

from manylora.adapters.storage.blobs import StorageError
from manylora.cluster.store import Store
from manylora.cluster.table import Changes, Record, Table, age, new_id
from manylora.server.model_names import MAX_FETCHED

logger = logging.getLogger("ray.serve")  # which Ray files by replica
SUMMARY_EVERY = 1000  # changes
COMMIT_SECONDS = 3600  # a blob is named within this time, or never
_FOLLOW_SECONDS = 1


class Authority(Protocol):
    """`Names`, here or behind a handle."""

    async def changes(self, since: int) -> Changes: ...

    async def commit(self, record: Record, exists: bool | None) -> bool: ...


class Names:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._table = Table()
        self._recent: deque[Record] = deque(maxlen=10 * SUMMARY_EVERY)
        self._turn = asyncio.Lock()

    async def changes(self, since: int) -> Changes:
        """Everything that has been acknowledged after the change numbered `since`."""
        if since > self._table.head:
            await self.follow()
        behind = self._table.head - since
        if not 0 <= behind <= len(self._recent):
            return self._table.whole()
        return Changes(self._table.head, list(islice(reversed(self._recent), behind))[::-1])

    async def commit(self, record: Record, exists: bool | None) -> bool:
        """Make a change durable, unless `exists` is given and is not true of its name."""
        return await asyncio.shield(self._commit(record, exists))

    async def follow(self) -> None:
        """While Ray upgrades a service, an older actor writes to the same store."""
        async with self._turn:
            await self._follow()

    async def sweep(self) -> None:
        """Delete what a crash or a failed deletion has left."""
        old = [b for b in await asyncio.to_thread(self._store.blobs) if age(b) > 2 * COMMIT_SECONDS]
        await self.follow()
        if self._table.head:  # or the names may have been lost, and the blobs are all that is left
            for blob in set(old).difference(each.id for each in self._table.records.values()):
                await asyncio.to_thread(self._store.discard, blob)

    async def maintain(self) -> None:
        swept = 0.0
        while True:
            try:
                await self.follow()
                if time.time() - swept > COMMIT_SECONDS:
                    swept = time.time()
                    await self.sweep()
            except StorageError as error:
                logger.error("%s", error)
            await asyncio.sleep(_FOLLOW_SECONDS)

    async def _follow(self) -> None:
        for changes in await asyncio.to_thread(self._store.read, self._table.head):
            self._apply(changes)

    def _apply(self, changes: Changes) -> None:
        self._table.apply(changes)
        if changes.whole:
            self._recent.clear()
        else:
            self._recent += changes.records

    async def _commit(self, record: Record, exists: bool | None) -> bool:
        async with self._turn:
            await self._follow()
            while True:
                old = self._table.live(record.name)
                if age(record.id) > COMMIT_SECONDS:
                    raise StorageError("copying the adapter to the store took over an hour.")
                if refused := exists not in (None, old is not None):
                    break
                if oldest := record.fetched and self._surplus():
                    if await self._append(Record(oldest.name, new_id())):
                        await asyncio.to_thread(self._store.discard, oldest.id)
                elif await self._append(record):
                    break
        if unnamed := record if refused else old:
            await asyncio.to_thread(self._store.discard, unnamed.id)
        return not refused

    def _surplus(self) -> Record | None:
        """The fetched name that has to give way to another."""
        fetched = [record for record in self._table.records.values() if record.fetched]
        return fetched[0] if len(fetched) >= MAX_FETCHED else None

    async def _append(self, record: Record) -> bool:
        number = self._table.head + 1
        try:
            written = await asyncio.to_thread(self._store.append, number, record)
        except StorageError:  # the write may have arrived, and only its answer been lost
            await self._follow()
            if record not in self._recent:
                raise
            return True
        if not written:
            await self._follow()
            return record in self._recent
        self._apply(Changes(number, [record]))
        if number % SUMMARY_EVERY == 0:
            try:
                await asyncio.to_thread(self._store.compact, self._table.whole())
            except StorageError as error:  # the change itself is safe
                logger.error("%s", error)
        return True
