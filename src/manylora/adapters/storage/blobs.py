"""Adapters that have no folder of their own, kept on disk for as long as something needs them."""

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

BLOBS, DRAFTS = "blobs", "drafts"
#: Each file's SHA-256 by its name, or None for a file that is not there.
Hashes = Mapping[str, str | None]


class StorageError(AdapterError):
    """The server's own disk has failed, and not the adapter."""


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot write to the server's disk: {error.strerror or error}. Nothing has changed."
        ) from error


def hash_files(folder: Path, names: Iterable[str]) -> Hashes:
    def one(path: Path) -> str | None:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return {name: one(folder / name) for name in sorted(names)}


def checksum(hashes: Hashes) -> str:
    """Names a blob, by what `sha256sum` would print for its files."""
    listing = "".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes))
    return hashlib.sha256(listing.encode()).hexdigest()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Blobs:
    """A blob is a folder of PEFT's files. It starts as a draft, and goes with its last reference.

    Without a `root` they lie in a temporary directory, and are neither hashed nor flushed.
    """

    def __init__(self, root: Path | None = None, named: Iterable[str] = ()) -> None:
        """`named` has one reference for each saved name. Any other blob is left from a crash."""
        self._root, self._durable, self._closed = root, root is not None, False
        self._references = Counter(named)
        self._counting = threading.Lock()  # the event loop takes it, so it is never held for long
        self._moving = threading.Lock()
        self._sweeper = ThreadPoolExecutor(1)
        if root is not None:
            with writing():
                for part in (BLOBS, DRAFTS):
                    (root / part).mkdir(exist_ok=True)
                flush(root)
                for path in [*(root / BLOBS).iterdir(), *(root / DRAFTS).iterdir()]:
                    if path.name not in self._references:
                        self.discard(path)

    def path(self, blob: str) -> Path:
        assert self._root
        return self._root / BLOBS / blob

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder, which is deleted unless `keep` has taken it."""
        if self._closed:
            raise StorageError("the server is closing.")
        with writing():
            self._root = self._root or Path(tempfile.mkdtemp(prefix="manylora-adapters-"))
            (folder := self._root / DRAFTS / uuid4().hex).mkdir(parents=True)
        try:
            yield folder
        finally:
            self.discard(folder)

    def keep(self, draft: Path) -> tuple[str, Hashes]:
        """Turn a draft into a blob with one reference. It blocks."""
        with writing():
            names = (str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file())
            hashes = hash_files(draft, names) if self._durable else {}
            blob = checksum(hashes) if self._durable else draft.name
            self.retain(blob)
            try:
                self._move(draft, self.path(blob), hashes)
            except BaseException:
                self.release(blob)
                raise
        return blob, hashes

    def retain(self, blob: str | None) -> None:
        if blob is not None:
            with self._counting:
                self._references[blob] += 1

    def release(self, blob: str | None) -> None:
        if blob is not None:
            with self._counting:
                self._references[blob] -= 1
                if not self._references[blob]:
                    del self._references[blob]
                    self.discard(self.path(blob))

    def discard(self, folder: Path) -> None:
        with suppress(RuntimeError):  # closed, and the next start sweeps
            self._sweeper.submit(self._delete, folder)

    def close(self) -> None:
        self._closed = True
        self._sweeper.shutdown()
        if self._root is not None and not self._durable:
            shutil.rmtree(self._root, ignore_errors=True)

    def _move(self, draft: Path, target: Path, hashes: Hashes) -> None:
        """Contents reach the disk before their name does, so a blob that exists is whole."""
        if self._durable:
            for path in [*draft.rglob("*"), draft]:
                flush(path)
        with self._moving:
            target.parent.mkdir(exist_ok=True)
            if not target.exists():
                draft.rename(target)
            else:  # the same files again, which mend any that were damaged
                for name, found in hash_files(target, hashes).items():
                    if found != hashes[name]:
                        (target / name).parent.mkdir(exist_ok=True)
                        (draft / name).replace(target / name)
        if self._durable:
            flush(target)
            flush(target.parent)

    def _delete(self, folder: Path) -> None:
        if folder.parent.name == DRAFTS:
            shutil.rmtree(folder, ignore_errors=True)
            return
        with self._moving:
            if folder.name not in self._references:  # the same files may have come back
                shutil.rmtree(folder, ignore_errors=True)
