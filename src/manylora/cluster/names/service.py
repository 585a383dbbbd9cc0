"""A replica's side of `wire.py`: it reaches the coordinator and the storage for its server.

The *coordinator* numbers all changes to the cluster's adapter names, and writes them to a *log* in
the shared storage. A *blob* is the folder in that storage with one load's files. The server is not
a Ray worker, so it asks its replica over a Unix socket.
"""

import asyncio
import logging
import os
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from manylora.adapters.registry.threads import in_daemon_thread, mark_retrieved
from manylora.adapters.storage.blobs import StorageError
from manylora.cluster.names import wire
from manylora.cluster.names.coordinator import CoordinatorHandle
from manylora.cluster.names.storage import SharedStorage
from manylora.cluster.names.table import ChangeBatch
from manylora.spec.errors import AdapterError, EngineError, ManyloraError

logger = logging.getLogger("ray.serve")
_COORDINATOR_SECONDS = 1  # that requests wait for the coordinator, before the log is read instead
_STORAGE_SECONDS = 5  # that they then wait for the log
_MAX_CONCURRENT_FETCHES = 8
_BACKLOG = 2048  # connections, one for each load or first use in a burst


class NameService:
    def __init__(self, coordinator: CoordinatorHandle, storage: SharedStorage) -> None:
        self._coordinator = coordinator
        self._storage = storage
        self._fetches = asyncio.Semaphore(_MAX_CONCURRENT_FETCHES)
        self._overdue: asyncio.Task[ChangeBatch] | None = None  # a question that took too long

    async def listen(self, folder: Path) -> asyncio.Server:
        return await asyncio.start_unix_server(
            self._serve, str(folder / wire.SOCKET), backlog=_BACKLOG
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            call = msgspec.msgpack.decode(await reader.read(), type=wire.NameCall)
            try:
                writer.write(wire.encode_result(await self._answer(call)))
            except ManyloraError as error:
                writer.write(wire.encode_error(error))

    async def _answer(self, call: wire.NameCall) -> Any:
        match call:
            case wire.GetChanges():
                return await self._changes(call.since)
            case wire.CommitChange():
                return await self._coordinator.commit(call.change, call.head)
            case wire.PublishBlob():
                return await asyncio.to_thread(self._publish, call)
            case wire.FetchBlob():
                folder = Path(os.fsdecode(call.folder))
                async with self._fetches:
                    return await asyncio.to_thread(self._storage.fetch, call.blob, folder)
            case wire.DiscardBlob():
                return await asyncio.to_thread(self._storage.discard, call.blob)
            case wire.WriteUsage():
                return await in_daemon_thread(
                    self._storage.write_usage, call.server, call.hour, call.rows
                )
            case wire.ReadUsage():
                rows = await in_daemon_thread(self._storage.read_usage, call.wanted, call.limit)
                return list(rows.items())
            case wire.ExchangeRates():
                return await self._coordinator.exchange_rates(call.server, call.report)

    async def _changes(self, since: int) -> list[ChangeBatch]:
        """Ask the coordinator, or read its log in the storage while it is being restarted.

        Both give every acknowledged change, since a change is acknowledged after it is written.
        """
        batch = await self._ask_coordinator(since)
        if batch is not None:
            return [batch]
        try:
            async with asyncio.timeout(_STORAGE_SECONDS):
                return await in_daemon_thread(self._storage.read, since)
        except (StorageError, TimeoutError) as error:
            raise EngineError(
                f"neither the cluster's names actor nor its store answers: {error!r:.500}"
            ) from error

    async def _ask_coordinator(self, since: int) -> ChangeBatch | None:
        """None if it does not answer in time, or has not yet answered the last question."""
        if self._overdue is not None and not self._overdue.done():
            return None
        question = asyncio.create_task(self._coordinator.changes(since))
        question.add_done_callback(mark_retrieved)
        try:
            return await asyncio.wait_for(asyncio.shield(question), _COORDINATOR_SECONDS)
        except (TimeoutError, ManyloraError):
            logger.warning("The names actor does not answer, so names are read from the store")
            self._overdue = question
            return None

    def _publish(self, call: wire.PublishBlob) -> str:
        """Copy a load's files into a new blob, and return the blob's checksum.

        The call has a `checksum` if others could have changed the files since the server read them.
        """
        try:
            copied = self._storage.publish(call.blob, Path(os.fsdecode(call.folder)), call.names)
            if call.checksum is not None and copied != call.checksum:
                raise AdapterError("its files changed while they were read. Try again.")
        except AdapterError:
            self._storage.discard(call.blob)
            raise
        return copied
