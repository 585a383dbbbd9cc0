"""The names in a state directory. Every later release must open what this one writes."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from manylora.adapters.registry.names import Directory
from manylora.adapters.storage.blobs import BLOBS, DRAFTS, Hashes, StorageError, flush

FORMAT = 1
DATABASE = "adapters.sqlite"
_APPLICATION = 0x4D4C5241  # "MLRA"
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
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass(frozen=True)
class Origin:
    """Where an adapter's files are, and what they were when it was loaded."""

    location: str | None  # a real path or `org/name@commit`, or else
    blob: str | None
    files: Hashes  # empty if it is not to be saved


@dataclass(frozen=True)
class Record:
    source: str  # as it was given
    origin: Origin
    pinned: bool
    created: int  # Unix time


class State:
    """Every call blocks, and only one may run at a time. A change is on disk when it returns."""

    def __init__(self, directory: Directory) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(directory)))
        with self._doing("open"), ExitStack() as stack:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((self.root / "lock").open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it ends with the process
            except BlockingIOError:
                raise StorageError(
                    f"another server uses the state directory {self.root}. Give each its own."
                ) from None
            self._database = sqlite3.connect(
                self.root / DATABASE, isolation_level=None, check_same_thread=False
            )
            stack.callback(self._database.close)
            self._prepare()
            self._open = stack.pop_all()

    def records(self) -> dict[str, Record]:
        query = "SELECT name, source, location, blob, files, pinned, created FROM adapters"
        with self._doing("read"):
            rows = self._database.execute(query).fetchall()
            return {
                name: Record(
                    os.fsdecode(source),
                    Origin(location and os.fsdecode(location), blob, msgspec.json.decode(files)),
                    bool(pinned),
                    created,
                )
                for name, source, location, blob, files, pinned, created in rows
            }

    def put(self, name: str, record: Record) -> None:
        origin = record.origin
        # Paths are bytes because they need not be UTF-8.
        paths = os.fsencode(record.source), origin.location and os.fsencode(origin.location)
        files = msgspec.json.encode(origin.files).decode()
        row = name, *paths, origin.blob, files, record.pinned, record.created
        with self._doing("write to"):
            self._database.execute("REPLACE INTO adapters VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def delete(self, name: str) -> None:
        with self._doing("write to"):
            self._database.execute("DELETE FROM adapters WHERE name = ?", [name])

    def close(self) -> None:
        self._open.close()

    def _prepare(self) -> None:
        run = self._database.execute
        [application], [version] = run("PRAGMA application_id"), run("PRAGMA user_version")
        new = not run("SELECT 1 FROM sqlite_master").fetchall()
        if not new and application != (_APPLICATION,):
            raise StorageError(f"{self.root / DATABASE} is not manylora's. Give another directory.")
        if version[0] > FORMAT:
            raise StorageError(
                f"the state directory {self.root} has format {version[0]}, and this release reads "
                f"format {FORMAT}. Upgrade manylora, or give another directory."
            )
        if new and any(any(self.root.glob(f"{part}/*")) for part in (BLOBS, DRAFTS)):
            raise StorageError(  # nothing would name them, so they would be deleted
                f"{self.root} has files in {BLOBS}/ or {DRAFTS}/, but no database of their names. "
                f"Restore {DATABASE}, or give another directory."
            )
        # A journal that keeps its space lets a name be deleted from a full disk.
        run("PRAGMA journal_mode = PERSIST")
        run("PRAGMA synchronous = FULL")
        if new:
            self._database.executescript(_SCHEMA)
            flush(self.root)
            flush(self.root.parent)

    @contextmanager
    def _doing(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise StorageError(
                f"cannot {action} the state directory {self.root}: {reason}."
            ) from error
