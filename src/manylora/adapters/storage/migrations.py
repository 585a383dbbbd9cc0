"""Brings the database of an earlier release's state directory to the present format.

Format 1 (release 0.1.0) has one table, `adapters`, with one version for each name. The files in
`blobs/` are the same in both formats, so only the database changes.
"""

import os
from pathlib import Path

import msgspec

from manylora.adapters.storage.blobs import BLOBS, folder_size
from manylora.adapters.storage.database import Database
from manylora.adapters.storage.records import NameRecord, StoredFiles, Version

FORMAT = 2


def migrate(database: Database, root: Path) -> None:
    """Move format 1's rows into the present tables. The caller has begun a transaction."""
    execute = database.connection.execute
    query = "SELECT name, source, location, blob, files, pinned, created FROM adapters"
    for name, source, location, blob, hashes, pinned, created in execute(query).fetchall():
        files = StoredFiles(
            location=None if location is None else os.fsdecode(location),
            blob=blob,
            hashes=msgspec.json.decode(hashes),
            size=folder_size(root / BLOBS / blob) if blob else 0,
        )
        # Format 1 kept no digest. The version gets one when it is first read.
        version = Version("format-1", os.fsdecode(source), created, files)
        database.put_name(name, NameRecord((version,), pinned=bool(pinned)))
    execute("DROP TABLE adapters")
