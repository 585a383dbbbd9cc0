"""The state directory (`--state-dir`), which keeps names, tenants and usage across restarts.

    adapters.sqlite   one row for each name and each tenant, and the usage by hour
    blobs/, drafts/   the files of uploaded adapters; see `blobs.py`
    lock              held by the server that uses the directory

Every later release must open what this one writes. `migrations.py` brings older formats up to date.
"""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from manylora.adapters.storage.blobs import BLOBS, DRAFTS, StorageError, flush
from manylora.adapters.storage.database import Database
from manylora.adapters.storage.migrations import FORMAT, migrate

Directory = str | os.PathLike[str]
DATABASE = "adapters.sqlite"
_APPLICATION_ID = 0x4D4C5241  # "MLRA", which marks an SQLite file as ours


class StateDirectory:
    """Locks the directory, and opens its `database` in the present format.

    Making one blocks on the disk, but does not wait for the lock: a directory in use is refused.
    """

    def __init__(self, directory: Directory) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(directory)))
        with self._storage_errors(), ExitStack() as stack:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((self.root / "lock").open("ab"))
            try:
                # The kernel releases this lock when the process ends, even after a crash.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(
                    f"another server uses the state directory {self.root}. Give each its own."
                ) from None
            self.database = Database(self.root / DATABASE, f"the state directory {self.root}")
            stack.callback(self.database.close)
            self._check_or_create()
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def _check_or_create(self) -> None:
        """Refuse a database that this release must not use, and give any other today's tables."""
        execute = self.database.connection.execute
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
        if version == FORMAT:
            return
        # All in one transaction, so a kill leaves either the former database or the new one.
        with self.database.transaction():
            self.database.create_tables()
            if not is_new:
                migrate(self.database, self.root)
            execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            execute(f"PRAGMA user_version = {FORMAT}")
        flush(self.root)
        flush(self.root.parent)

    def _has_adapter_files(self) -> bool:
        return any(self.root.glob(f"{BLOBS}/*")) or any(self.root.glob(f"{DRAFTS}/*"))

    @contextmanager
    def _storage_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise StorageError(f"cannot open the state directory {self.root}: {reason}.") from error
