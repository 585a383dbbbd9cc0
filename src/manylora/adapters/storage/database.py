"""The SQLite tables of one server: its adapters' names, its tenants and its usage.

A *split* divides a name's traffic between adapters, which are its *arms*. `tenant_uid` tells a
tenant from an earlier one that had the same id.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from manylora.adapters.storage.blobs import StorageError
from manylora.adapters.storage.records import (
    NameRecord,
    Tenant,
    UsageCounts,
    UsageFilter,
    UsageKey,
    UsageRows,
)

T = TypeVar("T")
_TABLES = (
    "CREATE TABLE names (name TEXT PRIMARY KEY, record TEXT NOT NULL)",
    "CREATE TABLE tenants (id TEXT PRIMARY KEY, record TEXT NOT NULL)",
    """CREATE TABLE usage (
        hour INTEGER, tenant TEXT, tenant_uid TEXT, adapter TEXT, arm TEXT,
        requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER, completion_tokens INTEGER,
        PRIMARY KEY (hour, tenant, tenant_uid, adapter, arm)
    ) WITHOUT ROWID""",
    # Without these, a tenant that reads its own usage or its split's would walk everyone's rows.
    "CREATE INDEX usage_by_tenant ON usage (tenant, hour)",
    "CREATE INDEX usage_by_adapter ON usage (adapter, hour)",
)
_ADD_USAGE = """
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
        requests = requests + excluded.requests,
        prompt_tokens = prompt_tokens + excluded.prompt_tokens,
        cached_tokens = cached_tokens + excluded.cached_tokens,
        completion_tokens = completion_tokens + excluded.completion_tokens
"""


class Database:
    """A change is on disk when its call returns. Every call blocks, and one may run at a time."""

    def __init__(self, path: Path | None, label: str) -> None:
        """Without a `path` it lies in a temporary file. Errors call it by its `label`."""
        self._label = label
        # It is public so that the state directory can check and migrate the database's format.
        self.connection = sqlite3.connect(path or "", isolation_level=None, check_same_thread=False)

    def close(self) -> None:
        self.connection.close()

    def create_tables(self) -> None:
        """Call it once on a new database, or on one of an older format before migrating that."""
        for statement in _TABLES:
            self.connection.execute(statement)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._storage_errors("write to"), self.connection:  # which commits, or rolls back
            self.connection.execute("BEGIN")
            yield

    def names(self) -> dict[str, NameRecord]:
        return self._read_records("names", NameRecord)

    def tenants(self) -> dict[str, Tenant]:
        return self._read_records("tenants", Tenant)

    def put_name(self, name: str, record: NameRecord | None) -> None:
        """Store a name's record, or with None delete it."""
        with self._storage_errors("write to"):
            if record is None:
                self.connection.execute("DELETE FROM names WHERE name = ?", [name])
            else:
                self.connection.execute("REPLACE INTO names VALUES (?, ?)", [name, _json(record)])

    def put_tenant(self, tenant: Tenant) -> None:
        with self._storage_errors("write to"):
            self.connection.execute(
                "REPLACE INTO tenants VALUES (?, ?)", [tenant.id, _json(tenant)]
            )

    def add_usage(self, rows: UsageRows) -> None:
        with self.transaction():
            self.connection.executemany(_ADD_USAGE, (key + counts for key, counts in rows.items()))

    def read_usage(self, wanted: UsageFilter, limit: int) -> UsageRows:
        parameters = msgspec.structs.asdict(wanted) | {"limit": limit}
        conditions = ["hour >= :start", "hour < :end"]
        if wanted.tenant is not None:
            conditions.append("tenant = :tenant")
        if wanted.adapter is not None:
            conditions.append("adapter = :adapter")
        query = f"SELECT * FROM usage WHERE {' AND '.join(conditions)} LIMIT :limit"
        key_length = len(UsageKey._fields)
        with self._storage_errors("read"):
            return {
                UsageKey(*row[:key_length]): UsageCounts(*row[key_length:])
                for row in self.connection.execute(query, parameters)
            }

    def _read_records(self, table: str, kind: type[T]) -> dict[str, T]:
        with self._storage_errors("read"):
            rows = self.connection.execute(f"SELECT * FROM {table}")
            return {key: msgspec.convert(json.loads(text), kind) for key, text in rows}

    @contextmanager
    def _storage_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ValueError, msgspec.ValidationError) as error:
            raise StorageError(f"cannot {action} {self._label}: {error}.") from error


def _json(record: msgspec.Struct) -> str:
    # A path that is not UTF-8 has lone surrogates, which `json` escapes and msgspec refuses.
    return json.dumps(msgspec.to_builtins(record))
