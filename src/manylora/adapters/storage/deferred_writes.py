"""Pushed adapters that need not outlive the server, and so can go to disk after the reply.

The converted adapter is a private copy already, so it is written as it is.
"""

import asyncio
import hashlib
import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from manylora.adapters.canonical import Adapter, decode, encode
from manylora.adapters.storage.blobs import Blobs, StorageError, writing
from manylora.spec.errors import AdapterError

logger = logging.getLogger("manylora")
_BACKLOG = 2  # adapters that wait for the disk before a push does


class Parking:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._writer = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()

    async def room(self) -> None:
        while len(self._writes) > _BACKLOG:
            await asyncio.shield(asyncio.wrap_future(self._writes.popleft()))

    def park(self, adapter: Adapter) -> "Parked":
        parked = Parked(adapter, self._blobs, self._writer)
        self._writes.append(self._writer.submit(parked.write))
        return parked

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)


class Parked:
    """Call it to get the adapter back."""

    def __init__(self, adapter: Adapter, blobs: Blobs, writer: ThreadPoolExecutor) -> None:
        self._adapter: Adapter | None = adapter  # until it is on disk
        self._invocation = adapter.invocation
        self._blobs = blobs
        self._writer = writer
        self._blob: str | None = None
        self._hashes: list[bytes] = []

    def __call__(self) -> Adapter:
        if (adapter := self._adapter) is not None:
            return adapter
        if (blob := self._blob) is None:
            raise AdapterError("it has been unloaded.")
        folder = self._blobs.path(blob)
        try:
            frames = [np.fromfile(folder / str(n), np.uint8).data for n in range(len(self._hashes))]
        except OSError as error:
            raise AdapterError(f"cannot read {folder}: {error.strerror}.") from error
        if _hash(frames) != self._hashes:
            raise AdapterError(f"its copy in {folder} has changed. Push it again.")
        return replace(decode(frames), invocation=self._invocation)

    def write(self) -> None:
        if (adapter := self._adapter) is None:
            return
        frames = encode(adapter)
        try:
            with self._blobs.draft() as draft, writing():
                for number, frame in enumerate(frames):
                    (draft / str(number)).write_bytes(frame)
                self._hashes = _hash(frames)
                self._blob, _ = self._blobs.keep(draft)
            self._adapter = None
        except StorageError as error:
            logger.error("Adapter %s stays in memory: %s", adapter.digest, error)

    def discard(self) -> None:
        self._adapter = None
        with suppress(RuntimeError):  # closed, and the whole directory goes
            self._writer.submit(lambda: self._blobs.release(self._blob))  # so, after `write`


def _hash(frames: list[memoryview]) -> list[bytes]:
    return [hashlib.sha256(frame).digest() for frame in frames]
