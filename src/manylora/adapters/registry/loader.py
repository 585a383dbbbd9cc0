"""From any source to an adapter, and to files from which the same one can be read again."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from torch import Tensor

from manylora.adapters.canonical import Adapter
from manylora.adapters.registry.threads import in_own_thread, mark_seen, to_the_end
from manylora.adapters.storage import s3
from manylora.adapters.storage.adapter_files import CONFIG, NEW_EMBEDDINGS, TEXT_FILES, WEIGHTS
from manylora.adapters.storage.blobs import Blobs, Hashes, hash_files
from manylora.adapters.storage.deferred_writes import Parking
from manylora.adapters.storage.sources import S3, locate, pin
from manylora.adapters.storage.state import Origin
from manylora.adapters.storage.uploads import Pushed, Upload, write_pushed, write_upload
from manylora.spec.errors import AdapterError

T = TypeVar("T")
Reader = Callable[[], Adapter]
Converter = Callable[[Mapping[str, Any], Mapping[str, Tensor]], Adapter]
LOADS = 8  # that hold their tensors at once, which bounds the memory of a burst
IN_MEMORY, UPLOADED = "<memory>", "<upload>"  # the `source` of entries that have no address


@dataclass(frozen=True)
class Arrival:
    """An adapter whose files are on this machine."""

    read: Reader
    #: Call it after `read`. It gives the caller one reference to the blob, if there is one.
    settle: Callable[[], Origin | Reader]


class Origins:
    def __init__(self, read: Callable[[str], Adapter], convert: Converter, blobs: Blobs) -> None:
        self._read = read
        self._convert = convert
        self._blobs = blobs
        self._parking = Parking(blobs)
        # Not asyncio's pool: a burst of loads would keep prompts from being tokenized.
        self._pool = ThreadPoolExecutor(LOADS)

    def run(self, work: Callable[[], T]) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._pool, work)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._parking.close()

    @asynccontextmanager
    async def receive(
        self, source: str | Upload | Pushed | Reader, saved: bool
    ) -> AsyncIterator[Arrival]:
        """Downloads come before the queue of loads, where they would keep others waiting."""
        if callable(source):
            yield Arrival(source, lambda: source)
        elif isinstance(source, Pushed) and not saved:
            await self._parking.room()
            converted = cache(partial(self._from_tensors, source))
            yield Arrival(converted, lambda: self._parking.park(converted()))
        elif isinstance(source, str) and not source.startswith(S3):
            yield self._by_reference(await in_own_thread(pin, source), saved)
        else:
            with self._blobs.draft() as draft:
                if isinstance(source, Pushed):
                    async with self._spilling(source, draft) as arrival:
                        yield arrival
                    return
                if isinstance(source, Upload):
                    await to_the_end(in_own_thread(write_upload, source, draft))
                else:  # if cancelled, it ends at its next chunk, which finds the draft gone
                    await in_own_thread(s3.download, source, draft)
                shown = source if isinstance(source, str) else "upload"
                yield Arrival(partial(self._read_draft, draft, shown), partial(self._keep, draft))

    async def reader(self, origin: Origin | Reader, verify: bool = False) -> Reader:
        """With `verify`, reading fails unless the files are byte for byte the recorded ones."""
        if callable(origin):
            return origin
        if origin.location is None:
            location = str(self._blobs.path(origin.blob or ""))
        elif not os.path.isabs(location := origin.location):
            await in_own_thread(pin, location)  # the hub's cache may have been emptied
        if verify:
            return partial(self._read_verified, location, origin.files)
        return partial(self._read, location)

    def _by_reference(self, location: str, saved: bool) -> Arrival:
        hashes: dict[str, str | None] = {}

        def read_and_hash() -> Adapter:
            files = locate(location)
            unused = WEIGHTS[WEIGHTS.index(files.weights.name) + 1 :]
            names = {CONFIG, *WEIGHTS, NEW_EMBEDDINGS, *TEXT_FILES}.difference(unused)
            with _unchanged(files.config.parent, sorted(names)):
                adapter = self._read(location)
                hashes.update(hash_files(files.config.parent, names))
            return adapter

        read = read_and_hash if saved else partial(self._read, location)
        return Arrival(read, partial(Origin, location, None, hashes))

    def _read_verified(self, location: str, recorded: Hashes) -> Adapter:
        with _unchanged(folder := locate(location).config.parent, list(recorded)):
            found = hash_files(folder, recorded)
            if changed := [name for name in recorded if found[name] != recorded[name]]:
                raise AdapterError(
                    f"{changed[0]} in {location} has changed since it was loaded. "
                    "Restore it, or load it again to serve the new weights."
                )
            return self._read(location)

    @asynccontextmanager
    async def _spilling(self, pushed: Pushed, draft: Path) -> AsyncIterator[Arrival]:
        """The files are written while the adapter is converted and staged."""
        with ThreadPoolExecutor(1) as writer:
            spill = writer.submit(write_pushed, pushed, draft)

            def settle() -> Origin:
                spill.result()
                return self._keep(draft)

            try:
                yield Arrival(partial(self._from_tensors, pushed), settle)
            finally:  # the caller may change the tensors as soon as we return
                (written := asyncio.wrap_future(spill)).add_done_callback(mark_seen)
                await to_the_end(asyncio.wait([written]))

    def _from_tensors(self, pushed: Pushed) -> Adapter:
        # Through JSON, so that it is what the files will give.
        return self._convert(msgspec.json.decode(pushed.config), pushed.tensors)

    def _read_draft(self, draft: Path, shown: str) -> Adapter:
        try:
            return self._read(str(draft))
        except AdapterError as error:
            raise type(error)(str(error).replace(str(draft), shown)) from error

    def _keep(self, draft: Path) -> Origin:
        return Origin(None, *self._blobs.keep(draft))


def describe(source: str | Upload | Pushed | Reader) -> str:
    if isinstance(source, str):
        return source
    return UPLOADED if isinstance(source, Upload) else IN_MEMORY


@contextmanager
def _unchanged(folder: Path, names: list[str]) -> Iterator[None]:
    """What is hashed must be what is read."""

    def versions() -> list[tuple[int, int, int]]:
        found = [(folder / name).stat() for name in names if (folder / name).is_file()]
        return [(each.st_ino, each.st_ctime_ns, each.st_size) for each in found]

    try:
        before = versions()
        yield
        if versions() != before:
            raise AdapterError(f"{folder} changed while it was read. Try again once it is whole.")
    except OSError as error:
        raise AdapterError(f"cannot read {folder}: {error}") from error
