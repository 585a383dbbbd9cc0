"""The state directory (`--state-dir`), which keeps loaded names across restarts.

    adapters.sqlite   one row for each name
    blobs/, drafts/   the files of uploaded adapters; see `blobs.py`
    lock              held by the server that uses the directory

Every later release must open what this one writes.
"""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import msgspec

from manylora.adapters.storage.blobs import BLOBS, DRAFTS, Hashes, StorageError, flush

Directory = str | os.PathLike[str]
FORMAT = 1
DATABASE = "adapters.sqlite"
_APPLICATION_ID = 0x4D4C5241  # "MLRA", which marks an SQLite file as ours
_SCHEMA = f"""
BEGIN;
CREATE TABLE adapters (
    name TEXT PRIMARY KEY,
    source BLOB NOT NULL,
    location BLOB,
    blob TEXT,
    files TEXT NOT NULL,
    pinned INTEGER NOT NULL,
    created INTEGER NOT NULL,
    CHECK ((location IS NULL) != (blob IS NULL))
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass(frozen=True)
class StoredFiles:
    """Where an adapter's files are. Exactly one of `location` and `blob` is set."""

    location: str | None  # a real path or `org/name@commit`, if the files stay where they were
    blob: str | None  # the blob's id, if the server has copied them
    hashes: Hashes  # as they were at the load; empty if nothing will compare them


@dataclass(frozen=True)
class NameRecord:
    """What is saved about a name."""

    source: str  # as the caller gave it
    files: StoredFiles
    pinned: bool
    created: int  # Unix time
    # The state directory does not keep these three: the content's hash depends on the dtype.
    digest: str = ""
    rank: int = 0
    kind: str = "generate"
    is_removal: ClassVar[bool] = False  # only a cluster keeps records of deleted names


class StateDirectory:
    """The database of names. A change is on disk when its call returns.

    Every call blocks, and only one may run at a time.
    """

    def __init__(self, directory: Directory) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(directory)))
        with self._storage_errors("open"), ExitStack() as stack:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((self.root / "lock").open("ab"))
            try:
                # The kernel releases this lock when the process ends, even after a crash.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(
                    f"another server uses the state directory {self.root}. Give each its own."
                ) from None
            self._database = sqlite3.connect(
                self.root / DATABASE, isolation_level=None, check_same_thread=False
            )
            stack.callback(self._database.close)
            self._check_or_create()
            self._resources = stack.pop_all()

    def records(self) -> dict[str, NameRecord]:
        query = "SELECT name, source, location, blob, files, pinned, created FROM adapters"
        records = {}
        with self._storage_errors("read"):
            rows = self._database.execute(query).fetchall()
            for name, source, location, blob, hashes, pinned, created in rows:
                if location is not None:
                    location = os.fsdecode(location)
                files = StoredFiles(location, blob, msgspec.json.decode(hashes))
                records[name] = NameRecord(os.fsdecode(source), files, bool(pinned), created)
        return records

    def put(self, name: str, record: NameRecord) -> None:
        files = record.files
        # Paths are stored as bytes because they need not be UTF-8.
        source = os.fsencode(record.source)
        location = None if files.location is None else os.fsencode(files.location)
        hashes = msgspec.json.encode(files.hashes).decode()
        row = (name, source, location, files.blob, hashes, record.pinned, record.created)
        with self._storage_errors("write to"):
            self._database.execute("REPLACE INTO adapters VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def delete(self, name: str) -> None:
        with self._storage_errors("write to"):
            self._database.execute("DELETE FROM adapters WHERE name = ?", [name])

    def close(self) -> None:
        self._resources.close()

    def _check_or_create(self) -> None:
        """Refuse a database that this release must not use, and give a new one its table."""
        execute = self._database.execute
        [application_id] = execute("PRAGMA application_id").fetchone()
        [version] = execute("PRAGMA user_version").fetchone()
        is_new = not execute("SELECT 1 FROM sqlite_master").fetchall()
        if not is_new and application_id != _APPLICATION_ID:
            raise StorageError(f"{self.root / DATABASE} is not manylora's. Give another directory.")
        if version > FORMAT:
            raise StorageError(
                f"the state directory {self.root} has format {version}, and this release reads "
                f"format {FORMAT}. Upgrade manylora, or give another directory."
            )
        if is_new and self._has_adapter_files():
            # An empty database names none of these files, so going on would delete them all.
            raise StorageError(
                f"{self.root} has files in {BLOBS}/ or {DRAFTS}/, but no database of their names. "
                f"Restore {DATABASE}, or give another directory."
            )
        # A journal that keeps its space lets a name be deleted from a full disk.
        execute("PRAGMA journal_mode = PERSIST")
        execute("PRAGMA synchronous = FULL")
        if is_new:
            self._database.executescript(_SCHEMA)
            flush(self.root)
            flush(self.root.parent)

    def _has_adapter_files(self) -> bool:
        return any(self.root.glob(f"{BLOBS}/*")) or any(self.root.glob(f"{DRAFTS}/*"))

    @contextmanager
    def _storage_errors(self, action: str) -> Iterator[None]:
        """Turn a failure of the disk or the database into a `StorageError` about `action`."""
        try:
            yield
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise StorageError(
                f"cannot {action} the state directory {self.root}: {reason}."
            ) from error
