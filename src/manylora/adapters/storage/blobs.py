"""The server's copies of adapters' files, such as uploads and downloads from S3.

A *blob* is a folder with one adapter's files. It is written as a *draft*, becomes a blob in one
rename, and is deleted when its last reference is released. Each stored version holds a reference,
and so does each loaded one that may have to be read again.
"""

import hashlib
import os
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from manylora.spec.errors import AdapterError

BLOBS = "blobs"
DRAFTS = "drafts"
#: Each file's SHA-256 by its name, or None for a file that is not there.
Hashes = Mapping[str, str | None]


class StorageError(AdapterError):
    """The server's storage has failed. Nothing is wrong with the adapter."""


@contextmanager
def writing() -> Iterator[None]:
    """Turn a failure of the disk into a `StorageError`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot write to the server's disk: {error.strerror or error}. Nothing has changed."
        ) from error


def list_files(folder: Path) -> list[str]:
    """The paths of all files below a folder, relative to it."""
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def folder_size(folder: Path) -> int:
    """The bytes of all files below a folder."""
    return sum((folder / name).stat().st_size for name in list_files(folder))


def hash_files(folder: Path, names: Iterable[str]) -> Hashes:
    """Hash these files of a folder, to name a blob or to tell later whether they have changed."""
    return {name: _hash_file(folder / name) for name in sorted(names)}


def _hash_file(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksum(hashes: Hashes) -> str:
    """One hash for a set of files: that of what `sha256sum` would print for them."""
    listing = "".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes))
    return hashlib.sha256(listing.encode()).hexdigest()


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class BlobStore:
    """The blobs on this machine, with their reference counts. Any thread may call it.

    With a `root` it is durable: blobs are flushed, and a blob's id is its `checksum`, so equal
    uploads share one. `referenced` then has a blob's id once for each stored version that
    has it. Any other blob or draft is left from a crash, and is deleted.

    Without a `root`, blobs are neither hashed nor flushed. They lie in a temporary folder, which
    is made at the first use, inside `temporary_parent` if that is given.
    """

    def __init__(
        self,
        root: Path | None = None,
        referenced: Iterable[str] = (),
        temporary_parent: Path | None = None,
    ) -> None:
        self._root = root
        self._temporary_parent = temporary_parent
        self._durable = root is not None
        self._closed = False
        self._references = Counter(referenced)
        # The event loop takes this lock too, so nothing slow may happen while it is held.
        self._references_lock = threading.Lock()
        # Held while a blob's folder is made or deleted.
        self._folders_lock = threading.Lock()
        self._deleter = ThreadPoolExecutor(1)
        if root is not None:
            self._sweep(root)

    def path(self, blob: str) -> Path:
        assert self._root
        return self._root / BLOBS / blob

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder, which is deleted at the end unless `keep` has made it a blob."""
        if self._closed:
            raise StorageError("the server is closing.")
        with writing():
            if self._root is None:
                made = tempfile.mkdtemp(prefix="manylora-adapters-", dir=self._temporary_parent)
                self._root = Path(made)
            folder = self._root / DRAFTS / uuid4().hex
            folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            self._delete_later(folder)

    def keep(self, draft: Path) -> tuple[str, Hashes]:
        """Turn a draft into a blob with one reference. Returns its id and hashes. It blocks."""
        with writing():
            if self._durable:
                hashes = hash_files(draft, list_files(draft))
                blob = checksum(hashes)
            else:
                hashes = {}
                blob = draft.name
            self.retain(blob)
            try:
                self._move(draft, self.path(blob), hashes)
            except BaseException:
                self.release(blob)
                raise
        return blob, hashes

    def retain(self, blob: str | None) -> None:
        """Add a reference. None stands for files that are not in a blob, and is ignored."""
        if blob is None:
            return
        with self._references_lock:
            self._references[blob] += 1

    def release(self, blob: str | None) -> None:
        """Drop a reference. With the last one, the blob is deleted in the background."""
        if blob is None:
            return
        with self._references_lock:
            self._references[blob] -= 1
            if not self._references[blob]:
                del self._references[blob]
                self._delete_later(self.path(blob))

    def close(self) -> None:
        self._closed = True
        self._deleter.shutdown()
        if self._root is not None and not self._durable:
            shutil.rmtree(self._root, ignore_errors=True)

    def _sweep(self, root: Path) -> None:
        """Make the two folders, and delete what has no reference in them."""
        with writing():
            for part in (BLOBS, DRAFTS):
                (root / part).mkdir(exist_ok=True)
            flush(root)
            for path in [*(root / BLOBS).iterdir(), *(root / DRAFTS).iterdir()]:
                if path.name not in self._references:
                    self._delete_later(path)

    def _move(self, draft: Path, target: Path, hashes: Hashes) -> None:
        """Give a draft a blob's name. The contents reach the disk first, so a blob is whole."""
        if self._durable:
            for path in [*draft.rglob("*"), draft]:
                flush(path)
        with self._folders_lock:
            target.parent.mkdir(exist_ok=True)
            if target.exists():
                _repair(target, draft, hashes)
            else:
                draft.rename(target)
        if self._durable:
            flush(target)
            flush(target.parent)

    def _delete_later(self, folder: Path) -> None:
        # After `close` the executor refuses work. The next start then deletes the folder.
        with suppress(RuntimeError):
            self._deleter.submit(self._delete, folder)

    def _delete(self, folder: Path) -> None:
        if folder.parent.name == DRAFTS:
            shutil.rmtree(folder, ignore_errors=True)
            return
        with self._folders_lock:
            # The same files may have been uploaded again since the last reference went.
            if folder.name not in self._references:
                shutil.rmtree(folder, ignore_errors=True)


def _repair(blob: Path, draft: Path, hashes: Hashes) -> None:
    """Replace a blob's damaged files with those of a draft that has the same checksum."""
    for name, found in hash_files(blob, hashes).items():
        if found != hashes[name]:
            (blob / name).parent.mkdir(exist_ok=True)
            (draft / name).replace(blob / name)
