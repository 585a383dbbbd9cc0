"""What outlives a cluster, at the fsspec URL that the config calls `store`.

    names/NUMBER.json       one change. It is created exclusively, which orders all writers
    names/NUMBER.all.json   a snapshot of every name after that change
    blobs/ID/               one load's files as PEFT wrote them, with a / in a name as %2F
    usage/HOUR/SERVER.json  all that one run of one server has counted in that hour

A *change* concerns one adapter's name or one tenant. A `ChangeBatch` is a run of changes, or a
snapshot. Every later release must open what this one writes.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote
from uuid import uuid4

import fsspec
import msgspec
from fsspec.implementations.local import LocalFileSystem

from manylora.adapters.storage.blobs import StorageError, checksum, flush
from manylora.adapters.storage.records import UsageFilter, UsageRow, UsageRows, add_usage_row
from manylora.cluster.names.table import ChangeBatch, NameChange

_CHUNK = 8 * 2**20
_CHANGE = ".json"
_SNAPSHOT = ".all.json"


class SharedStorage:
    """Every call blocks, and raises `StorageError` if the storage fails."""

    def __init__(self, url: str) -> None:
        with _storage_errors("open"):
            self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._is_folder = isinstance(self._fs, LocalFileSystem)
        self._names = f"{root.rstrip('/')}/names"
        self._blobs = f"{root.rstrip('/')}/blobs"
        self._usage = f"{root.rstrip('/')}/usage"

    # The log of changes

    def read(self, since: int) -> list[ChangeBatch]:
        """The batches that update a `NameTable` whose last change has the number `since`."""
        with _storage_errors("read"):
            # Two reads are cheaper than a listing. The second shows that the next change is
            # missing because it has not been made, and not because `compact` has deleted it.
            if not self._has_change(since + 1) and self._has_change(since):
                return []
            listed = self._list(self._names)
            batches = []
            newest_snapshot = max(_numbers(listed, _SNAPSHOT), default=0)
            if newest_snapshot > since:
                data = self._fs.cat_file(self._path(newest_snapshot, _SNAPSHOT))
                batches.append(msgspec.json.decode(data, type=ChangeBatch))
                since = newest_snapshot
            last = max(_numbers(listed, _CHANGE), default=0)
            paths = [self._path(number, _CHANGE) for number in range(since + 1, last + 1)]
            if paths:
                contents = self._fs.cat(paths)
                changes = [msgspec.json.decode(contents[path], type=NameChange) for path in paths]
                batches.append(ChangeBatch(last, changes))
            return batches

    def append(self, number: int, change: NameChange) -> bool:
        """Write a change under this number. False if another writer has taken the number."""
        with _storage_errors("write to"):
            return self._create(self._path(number, _CHANGE), msgspec.json.encode(change))

    def compact(self, snapshot: ChangeBatch) -> None:
        """Write a snapshot, and delete what precedes the snapshot before it.

        The changes between the two stay, so that a writer which lags still finds its number taken.
        """
        with _storage_errors("write to"):
            self._create(self._path(snapshot.head, _SNAPSHOT), msgspec.json.encode(snapshot))
            listed = self._list(self._names)
            earlier = [number for number in _numbers(listed, _SNAPSHOT) if number < snapshot.head]
            first_kept = max(earlier, default=0)
            for suffix in (_CHANGE, _SNAPSHOT):
                old = [number for number in _numbers(listed, suffix) if number < first_kept]
                if old:
                    self._fs.rm([self._path(number, suffix) for number in old])

    # Blobs

    def publish(self, blob: str, folder: Path, names: Iterable[str]) -> str:
        """Copy these files of a folder into a new blob, and return its checksum."""
        target_folder = f"{self._blobs}/{blob}"
        hashes = {}
        with _storage_errors("write to"):
            if self._is_folder:
                self._fs.makedirs(target_folder)
            for name in names:
                with (folder / name).open("rb") as source:
                    target = self._fs.open(f"{target_folder}/{quote(name, safe='')}", "wb")
                    hashes[name] = _copy_and_close(source, target)
            if self._is_folder:
                written = Path(target_folder)
                for path in (*written.iterdir(), written, *written.parents[:2]):
                    flush(path)
        return checksum(hashes)

    def fetch(self, blob: str, folder: Path) -> str:
        """Copy a blob into an empty folder, and return its checksum."""
        source_folder = f"{self._blobs}/{blob}"
        folder = folder.resolve()
        hashes = {}
        with _storage_errors("fetch from"):
            folder.mkdir(parents=True, exist_ok=True)
            for stored_name in self._list(source_folder):
                path = Path(os.path.normpath(folder / unquote(stored_name)))
                name = str(path.relative_to(folder))  # raises if the name leads out of the folder
                path.parent.mkdir(exist_ok=True)
                with self._fs.open(f"{source_folder}/{stored_name}", "rb") as source:
                    hashes[name] = _copy_and_close(source, path.open("wb"))
        return checksum(hashes)

    def blobs(self) -> list[str]:
        """The ids of all blobs. The coordinator's sweep deletes the old ones that no name uses."""
        with _storage_errors("read"):
            return self._list(self._blobs)

    def discard(self, blob: str) -> None:
        """Delete a blob. A failure is ignored, since the coordinator's sweep tries again."""
        with suppress(StorageError), _storage_errors("delete from"):
            self._fs.rm(f"{self._blobs}/{blob}", recursive=True)

    # Usage

    def write_usage(self, server: str, hour: int, rows: list[UsageRow]) -> None:
        """Replace a server's counts for an hour in one step, so that repeating it is harmless."""
        path = f"{self._usage}/{hour}/{server}.json"
        data = msgspec.json.encode(rows)
        with _storage_errors("write to"):
            if self._is_folder:
                _write_local(Path(path), data, put_in_place=os.replace)
            else:
                self._fs.pipe_file(path, data)

    def read_usage(self, wanted: UsageFilter, limit: int) -> UsageRows:
        """The sums over all servers. It stops after the hour in which they reach `limit` rows."""
        sums: UsageRows = {}
        with _storage_errors("read"):
            for hour in _numbers(self._list(self._usage), ""):
                if not wanted.start <= hour < wanted.end or len(sums) >= limit:
                    continue
                folder = f"{self._usage}/{hour}"
                paths = [
                    f"{folder}/{name}" for name in self._list(folder) if name.endswith(".json")
                ]
                for data in self._fs.cat(paths).values() if paths else ():
                    for key, counts in msgspec.json.decode(data, type=list[UsageRow]):
                        if wanted.matches(key):
                            add_usage_row(sums, key, counts)
        return sums

    def _path(self, number: int, suffix: str) -> str:
        return f"{self._names}/{number:012}{suffix}"

    def _has_change(self, number: int) -> bool:
        try:
            # fsspec's `exists` would report some failures of the storage as "no".
            self._fs.cat_file(self._path(number, _CHANGE))
        except FileNotFoundError:
            return False
        return True

    def _list(self, folder: str) -> list[str]:
        """The sorted names in a folder, which need not exist."""
        try:
            paths = self._fs.ls(folder, detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def _create(self, path: str, data: bytes) -> bool:
        """Write a new file in one step. False if it exists already."""
        try:
            if self._is_folder:
                # Unlike a rename, a link fails if the path exists.
                _write_local(Path(path), data, put_in_place=os.link)
            else:
                self._fs.pipe_file(path, data, mode="create")
        except FileExistsError:
            return False
        return True


@contextmanager
def _storage_errors(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of fsspec's file systems raises different classes
        raise StorageError(f"cannot {action} the cluster's store: {error!r:.500}") from error


def _write_local(path: Path, data: bytes, put_in_place: Callable[[Path, Path], None]) -> None:
    """Write a file atomically and durably. fsspec's local file system does neither."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}")
    try:
        draft.write_bytes(data)
        flush(draft)
        put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    for folder in path.parents[:2]:
        flush(folder)


def _numbers(names: Iterable[str], suffix: str) -> list[int]:
    """The numbers of the files that are called NUMBER + `suffix`."""
    stems = (name.removesuffix(suffix) for name in names)
    return [int(stem) for stem in stems if stem.isdecimal()]


def _copy_and_close(source: IO[bytes], target: IO[bytes]) -> str:
    """Copy a file, close the target, and return the SHA-256 of what went into it."""
    digest = hashlib.sha256()
    with target:
        while chunk := source.read(_CHUNK):
            digest.update(chunk)
            target.write(chunk)
    return digest.hexdigest()
