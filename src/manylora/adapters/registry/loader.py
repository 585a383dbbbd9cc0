"""Reads an adapter from any source, and keeps files from which the same one can be read again.

The registry holds no tensors, so when the engine has evicted an adapter it is read once more.

    a folder or a hub id   stays where it is, under its real path or its commit
    an upload or s3://     is copied into a blob (see `blobs.py`)
    pushed tensors         are written into a blob: during the load if the name is to be saved,
                           and otherwise after it
    a function             is called again

A *blob* is the server's own copy of an adapter's files, and a *draft* is the folder in which one is
being written. *Pushed* tensors come from a trainer in this process. A *saved* name is one that
outlives the process, in the state directory or in a cluster.
"""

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
from manylora.adapters.registry.threads import in_daemon_thread, mark_retrieved, uninterrupted
from manylora.adapters.storage import s3
from manylora.adapters.storage.adapter_files import CONFIG, OPTIONAL_FILES, WEIGHTS, head_files
from manylora.adapters.storage.blobs import BlobStore, Hashes, folder_size, hash_files
from manylora.adapters.storage.deferred_writes import DeferredWriter
from manylora.adapters.storage.records import StoredFiles
from manylora.adapters.storage.sources import S3, locate, pin
from manylora.adapters.storage.uploads import Pushed, Upload, write_pushed, write_upload
from manylora.spec.errors import AdapterError

T = TypeVar("T")
#: A blocking function that makes an adapter.
ReadAdapter = Callable[[], Adapter]
#: Makes an adapter from PEFT's config and state dict.
ConvertAdapter = Callable[[Mapping[str, Any], Mapping[str, Tensor]], Adapter]
MAX_CONCURRENT_READS = 8  # each holds its tensors, so this bounds the memory of a burst
# The `source` of entries that have no address.
IN_MEMORY = "<memory>"
UPLOADED = "<upload>"


@dataclass(frozen=True)
class AlreadyRead:
    """A folder or a hub id given at launch, whose adapter was read while the engine started.

    Its files were not hashed, so the caller must not load it under a name that is to be saved.
    """

    source: str
    location: str  # what `pin` made of the source before that read
    adapter: Adapter


#: A folder, a hub id or an `s3://` prefix; uploaded files; or a function, which is never saved.
LoadSource = str | AlreadyRead | Upload | ReadAdapter


@dataclass(frozen=True)
class ReceivedSource:
    """A source that has reached this machine. Both functions block."""

    read: ReadAdapter
    #: Call it after `read`, to keep what the adapter can be read again from. If that is a blob,
    #: the caller gets one reference to it.
    keep: Callable[[], StoredFiles | ReadAdapter]


class SourceReader:
    """`read` makes an adapter from a folder or a hub id, and `convert` from tensors."""

    def __init__(
        self, read: Callable[[str], Adapter], convert: ConvertAdapter, blobs: BlobStore
    ) -> None:
        self._read = read
        self._convert = convert
        self._blobs = blobs
        self._deferred = DeferredWriter(blobs)
        # In asyncio's default pool, a burst of loads would keep prompts from being tokenized.
        self._pool = ThreadPoolExecutor(MAX_CONCURRENT_READS)

    def run(self, work: Callable[[], T]) -> Awaitable[T]:
        """Run a blocking read in the pool."""
        return asyncio.get_running_loop().run_in_executor(self._pool, work)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._deferred.close()

    @asynccontextmanager
    async def receive(
        self, source: LoadSource | Pushed, will_save: bool
    ) -> AsyncIterator[ReceivedSource]:
        """Bring a source's files to this machine. Those that were not kept go at the end.

        Downloads happen here and not in the pool, where a slow one would hold up other loads.
        """
        if callable(source):
            yield ReceivedSource(read=source, keep=lambda: source)
        elif isinstance(source, AlreadyRead):
            assert not will_save, "its files were not hashed"
            files = StoredFiles(source.location, None, {})
            yield ReceivedSource(read=lambda: source.adapter, keep=lambda: files)
        elif isinstance(source, Pushed) and will_save:
            with self._blobs.draft() as draft:
                async with self._written_meanwhile(source, draft) as received:
                    yield received
        elif isinstance(source, Pushed):
            await self._deferred.wait_for_backlog()
            convert_once = cache(partial(self._convert_pushed, source))
            yield ReceivedSource(convert_once, lambda: self._deferred.write_later(convert_once()))
        elif isinstance(source, Upload):
            with self._blobs.draft() as draft:
                await uninterrupted(in_daemon_thread(write_upload, source, draft))
                yield self._from_draft(draft, "upload")
        elif source.startswith(S3):
            with self._blobs.draft() as draft:
                # A cancelled download ends at its next chunk, which finds the draft deleted.
                await in_daemon_thread(s3.download, source, draft)
                yield self._from_draft(draft, source)
        else:
            location = await in_daemon_thread(pin, source)  # a real path, or org/name@commit
            yield self._in_place(location, will_save)

    async def reader(self, kept: StoredFiles | ReadAdapter, verify: bool = False) -> ReadAdapter:
        """A function that reads an adapter again from what `ReceivedSource.keep` returned.

        With `verify`, it fails unless the files are byte for byte the recorded ones. That is for
        staging a stored version of a saved name, whose files may have changed since its load.
        """
        if callable(kept):
            return kept
        hashes = kept.hashes
        if kept.location is None:
            assert kept.blob
            location = str(self._blobs.path(kept.blob))
        else:
            location = kept.location
            is_hub_id = not os.path.isabs(location)
            if is_hub_id:
                # Download it again, in case the hub's cache has been emptied.
                await in_daemon_thread(pin, location)
                # A commit cannot gain a file. One that was absent at the load and is here now was
                # only missing from the cache, and has always belonged to the adapter.
                hashes = {name: digest for name, digest in hashes.items() if digest is not None}
        if verify:
            return partial(self._read_verified, location, hashes)
        return partial(self._read, location)

    def _in_place(self, location: str, will_save: bool) -> ReceivedSource:
        """Read files where they lie. For a saved name, hash them to notice a later change."""
        hashes: dict[str, str | None] = {}

        def read_and_hash() -> Adapter:
            files = locate(location)
            folder = files.config.parent
            # Files that are absent are recorded too, since adding one would change the adapter.
            # That is not so for weights in a format that comes after the one that was found.
            ignored = WEIGHTS[WEIGHTS.index(files.weights.name) + 1 :]
            names = {CONFIG, *WEIGHTS, *OPTIONAL_FILES, *head_files(folder)}.difference(ignored)
            with _refusing_changes(folder, sorted(names)):
                adapter = self._read(location)
                hashes.update(hash_files(folder, names))
            return adapter

        read = read_and_hash if will_save else partial(self._read, location)
        return ReceivedSource(read, keep=lambda: StoredFiles(location, None, hashes))

    def _read_verified(self, location: str, recorded: Hashes) -> Adapter:
        folder = locate(location).config.parent
        with _refusing_changes(folder, list(recorded)):
            found = hash_files(folder, recorded)
            for name in recorded:
                if found[name] != recorded[name]:
                    raise AdapterError(
                        f"{name} in {location} has changed since it was loaded. "
                        "Restore it, or load it again to serve the new weights."
                    )
            return self._read(location)

    @asynccontextmanager
    async def _written_meanwhile(
        self, pushed: Pushed, draft: Path
    ) -> AsyncIterator[ReceivedSource]:
        """Write pushed tensors to a draft while the adapter is converted and staged."""
        with ThreadPoolExecutor(1) as writer:
            write = writer.submit(write_pushed, pushed, draft)

            def keep() -> StoredFiles:
                write.result()
                return self._keep_draft(draft)

            try:
                yield ReceivedSource(partial(self._convert_pushed, pushed), keep)
            finally:
                # The write has to end first: the trainer may change the tensors once we return.
                written = asyncio.wrap_future(write)
                written.add_done_callback(mark_retrieved)
                await uninterrupted(asyncio.wait([written]))

    def _convert_pushed(self, pushed: Pushed) -> Adapter:
        # The config goes through JSON, so that reading the files later gives the same adapter.
        return self._convert(msgspec.json.decode(pushed.config), pushed.tensors)

    def _from_draft(self, draft: Path, label: str) -> ReceivedSource:
        """Read a draft. Errors show `label` in place of its path, which callers do not know."""

        def read() -> Adapter:
            try:
                return self._read(str(draft))
            except AdapterError as error:
                raise type(error)(str(error).replace(str(draft), label)) from error

        return ReceivedSource(read, partial(self._keep_draft, draft))

    def _keep_draft(self, draft: Path) -> StoredFiles:
        size = folder_size(draft)
        blob, hashes = self._blobs.keep(draft)
        return StoredFiles(None, blob, hashes, size)


def source_label(source: LoadSource | Pushed) -> str:
    """What listings show as an entry's `source`."""
    if isinstance(source, str):
        return source
    if isinstance(source, AlreadyRead):
        return source.source
    return UPLOADED if isinstance(source, Upload) else IN_MEMORY


@contextmanager
def _refusing_changes(folder: Path, names: list[str]) -> Iterator[None]:
    """Fail if one of these files changes meanwhile, so that what is hashed is what is read."""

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
