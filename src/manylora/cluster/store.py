"""What outlives a cluster, at an fsspec URL: a log of changes, and the adapters' files.

    names/NUMBER.json       one change. It is created exclusively, which orders all writers
    names/NUMBER.all.json   every name after that change
    blobs/ID/               PEFT's own files, with a / in a name written as %2F

Every call blocks.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote
from uuid import uuid4

import fsspec
import msgspec
from fsspec.implementations.local import LocalFileSystem

from manylora.adapters.storage.blobs import StorageError, checksum, flush
from manylora.cluster.table import Changes, Record

_CHUNK = 8 * 2**20
_ALL = ".all.json"


class Store:
    def __init__(self, url: str) -> None:
        with _doing("open"):
            self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._local = isinstance(self._fs, LocalFileSystem)
        self._names, self._blobs = f"{root.rstrip('/')}/names", f"{root.rstrip('/')}/blobs"

    def read(self, since: int) -> list[Changes]:
        """What brings a table up to date from the change numbered `since`."""
        with _doing("read"):
            if not self._has(since + 1) and self._has(since):  # cheaper than a listing
                return []
            listed, found = self._list(self._names), []
            if (newest := max(_numbers(listed, _ALL), default=0)) > since:
                data = self._fs.cat_file(self._path(since := newest, _ALL))
                found.append(msgspec.json.decode(data, type=Changes))
            last = max(_numbers(listed, ".json"), default=0)
            if paths := [self._path(number) for number in range(since + 1, last + 1)]:
                entries = self._fs.cat(paths)
                records = [msgspec.json.decode(entries[path], type=Record) for path in paths]
                found.append(Changes(last, records))
            return found

    def append(self, number: int, record: Record) -> bool:
        """False if another writer has taken this number."""
        with _doing("write to"):
            return self._create(self._path(number), msgspec.json.encode(record))

    def compact(self, whole: Changes) -> None:
        """The changes since the summary before stay, so a writer that lags finds its own there."""
        with _doing("write to"):
            self._create(self._path(whole.head, _ALL), msgspec.json.encode(whole))
            listed = self._list(self._names)
            keep = max((n for n in _numbers(listed, _ALL) if n < whole.head), default=0)
            for end in (".json", _ALL):
                if old := [self._path(n, end) for n in _numbers(listed, end) if n < keep]:
                    self._fs.rm(old)

    def publish(self, blob: str, folder: Path, names: Iterable[str]) -> str:
        """Copy these files into a new blob, and return its checksum."""
        hashes, home = {}, f"{self._blobs}/{blob}"
        with _doing("write to"):
            if self._local:
                self._fs.makedirs(home)
            for name in names:
                with (folder / name).open("rb") as source:
                    target = self._fs.open(f"{home}/{quote(name, safe='')}", "wb")
                    hashes[name] = _copy(source, target)
            if self._local:
                for path in (*Path(home).iterdir(), Path(home), *Path(home).parents[:2]):
                    flush(path)
        return checksum(hashes)

    def fetch(self, blob: str, folder: Path) -> str:
        """Copy a blob into a new folder, and return its checksum."""
        hashes, home, folder = {}, f"{self._blobs}/{blob}", folder.resolve()
        with _doing("fetch from"):
            folder.mkdir(parents=True)
            for stored in self._list(home):
                path = Path(os.path.normpath(folder / unquote(stored)))
                name = str(path.relative_to(folder))  # which refuses one that leads out
                path.parent.mkdir(exist_ok=True)
                with self._fs.open(f"{home}/{stored}", "rb") as source:
                    hashes[name] = _copy(source, path.open("wb"))
        return checksum(hashes)

    def blobs(self) -> list[str]:
        with _doing("read"):
            return self._list(self._blobs)

    def discard(self, blob: str) -> None:
        """A failure leaves the blob to the next sweep."""
        with suppress(StorageError), _doing("delete from"):
            self._fs.rm(f"{self._blobs}/{blob}", recursive=True)

    def _path(self, number: int, end: str = ".json") -> str:
        return f"{self._names}/{number:012}{end}"

    def _has(self, number: int) -> bool:
        try:
            self._fs.cat_file(self._path(number))  # `exists` takes some failures for a no
        except FileNotFoundError:
            return False
        return True

    def _list(self, folder: str) -> list[str]:
        try:
            paths = self._fs.ls(folder, detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def _create(self, path: str, data: bytes) -> bool:
        try:
            if self._local:
                _create_whole(Path(path), data)
            else:
                self._fs.pipe_file(path, data, mode="create")
        except FileExistsError:
            return False
        return True


@contextmanager
def _doing(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file system has errors of its own
        raise StorageError(f"cannot {action} the cluster's store: {error!r:.500}") from error


def _create_whole(path: Path, data: bytes) -> None:
    """fsspec's local files are neither flushed nor created in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}")
    try:
        draft.write_bytes(data)
        flush(draft)
        os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    for folder in path.parents[:2]:
        flush(folder)


def _numbers(names: Iterable[str], end: str) -> list[int]:
    return [int(stem) for name in names if (stem := name.removesuffix(end)).isdecimal()]


def _copy(source: IO[bytes], target: IO[bytes]) -> str:
    """Close the target, and return the hash of what went into it."""
    digest = hashlib.sha256()
    with target:
        while chunk := source.read(_CHUNK):
            digest.update(chunk)
            target.write(chunk)
    return digest.hexdigest()
