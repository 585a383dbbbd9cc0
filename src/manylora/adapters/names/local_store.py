"""The `NameStore` of a single server: its state directory, or nothing.

A name store saves which files each adapter name points to, as one *record* for each name. A *blob*
is the server's own copy of an adapter's files, which is deleted with its last reference.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from manylora.adapters.storage.blobs import BlobStore
from manylora.adapters.storage.state import Directory, NameRecord, StateDirectory, StoredFiles


class LocalNameStore:
    """Holds all records in memory, and writes each change to the database before it counts.

    Each record holds a reference to its blob. `NameStore` documents the methods.
    """

    cache_size = 0  # the files are on this machine already, so `checkout` copies nothing

    def __init__(self, state_dir: Directory | None) -> None:
        self.durable = state_dir is not None
        self.records: dict[str, NameRecord] = {}
        with ExitStack() as stack:
            if state_dir is None:
                self.blobs = BlobStore()
            else:
                self._state = StateDirectory(state_dir)
                stack.callback(self._state.close)
                self.records = self._state.records()
                blobs = [each.files.blob for each in self.records.values() if each.files.blob]
                self.blobs = BlobStore(self._state.root, blobs)
            stack.callback(self.blobs.close)
            self._writer = stack.enter_context(ThreadPoolExecutor(1))
            self._resources = stack.pop_all()

    async def follow(self, on_change: Callable[[str], None]) -> None:
        """Nothing comes from outside: the directory's lock keeps other servers out."""

    async def refresh(self) -> None:
        """The records are always current, since only this server changes them."""

    async def save(self, name: str, record: NameRecord, replace: bool, fetched: bool) -> bool:
        """`fetched` is ignored, since this store never drops a name by itself."""
        if name in self.records and not replace:
            return False
        # The reference comes first. If the server closed during the write, a blob without one
        # would be deleted although the database names it.
        self.blobs.retain(record.files.blob)
        try:
            await asyncio.wrap_future(self._writer.submit(self._state.put, name, record))
        except Exception:
            self.blobs.release(record.files.blob)
            raise
        self._forget(name)
        self.records[name] = record
        return True

    async def delete(self, name: str, remember: bool) -> bool:
        """Always True, and `remember` is ignored, since no other server shares these names."""
        if name in self.records:
            await asyncio.wrap_future(self._writer.submit(self._state.delete, name))
            self._forget(name)
        return True

    async def checkout(self, name: str) -> tuple[StoredFiles, int]:
        files = self.records[name].files
        self.blobs.retain(files.blob)
        return files, 0  # no bytes were copied

    def close(self) -> None:
        self._resources.close()

    def _forget(self, name: str) -> None:
        record = self.records.pop(name, None)
        if record is not None:
            self.blobs.release(record.files.blob)
