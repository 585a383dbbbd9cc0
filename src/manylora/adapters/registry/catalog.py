"""The names that need no load: those saved in the state directory, and the subfolders."""

import asyncio
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from manylora.adapters.registry.names import Directory, Subfolders
from manylora.adapters.storage.blobs import Blobs
from manylora.adapters.storage.state import Record, State


def check_directories(lora_dirs: Iterable[Directory], state_dir: Directory | None) -> None:
    """Raise at once the `AdapterError` that a `Registry` on these would."""
    Subfolders(lora_dirs)
    if state_dir is not None:
        State(state_dir).close()


class Catalog:
    """Use it from one event loop, and let `save` and `delete` run to their end."""

    def __init__(
        self, lora_dirs: Iterable[Directory], state_dir: Directory | None, reserved: Collection[str]
    ) -> None:
        self.subfolders = Subfolders(lora_dirs, reserved)
        self.saved: dict[str, Record] = {}
        self._state = None if state_dir is None else State(state_dir)
        with ExitStack() as stack:
            if self._state:
                stack.callback(self._state.close)
                self.saved = self._state.records()
            named = filter(None, (record.origin.blob for record in self.saved.values()))
            self.blobs = Blobs(self._state.root if self._state else None, named)
            stack.callback(self.blobs.close)
            self._writer = stack.enter_context(ThreadPoolExecutor(1))
            self._open = stack.pop_all()

    @property
    def durable(self) -> bool:
        return self._state is not None

    async def save(self, name: str, record: Record) -> None:
        assert self._state
        # Taken first: were we closed during the write, the blob would be deleted under its name.
        self.blobs.retain(record.origin.blob)
        try:
            await asyncio.wrap_future(self._writer.submit(self._state.put, name, record))
        except Exception:
            self.blobs.release(record.origin.blob)
            raise
        self._drop(name)
        self.saved[name] = record

    async def delete(self, name: str) -> None:
        if self._state and name in self.saved:
            await asyncio.wrap_future(self._writer.submit(self._state.delete, name))
            self._drop(name)

    def close(self) -> None:
        self._open.close()

    def _drop(self, name: str) -> None:
        if record := self.saved.pop(name, None):
            self.blobs.release(record.origin.blob)
