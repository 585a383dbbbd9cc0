"""What each name of a cluster points to, as a table that is built from a log of changes.

The coordinator and every server hold a copy of the table. `NameChange` and `ChangeBatch` are also
the JSON in the cluster's storage, so every later release must read their fields.
"""

import time
from uuid import uuid4

import msgspec

from manylora.adapters.names.catalog import NameUpdate, Update
from manylora.adapters.storage.records import NameRecord, StoredFiles, Tenant, Version


class NameChange(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A name's new `record`, the removal of a name, or a tenant's new state.

    Release 0.1.0 has no `record`. Its loads have the fields from `checksum` to `fetched`, which are
    still written so that its replicas can serve new loads during an upgrade.
    """

    name: str
    id: str  # from `new_id`; for a load, also the name of its *blob*, the stored folder of files
    checksum: str = ""  # of the blob
    source: str = ""  # as the caller gave it
    created: int = 0  # Unix time
    pinned: bool = False
    digest: str = ""  # the hash of the adapter's content, as the engine knows it
    rank: int = 0
    kind: str = "generate"
    fetched: bool = False  # added by `--fetch-adapters`, so it may be dropped again
    #: A removal that stays in the table, because each server has this name from its flags.
    masks: bool = False

    record: NameRecord | None = None
    tenant: Tenant | None = None  # its `name` is then a comma and the id, as no adapter's can be

    @classmethod
    def of(cls, update: Update, id: str) -> "NameChange":
        """Make the log's entry for an update.

        Only a load, whose present version has the blob `id`, fills in the fields of release 0.1.0.
        That release takes any other change for a removal, since it has no `checksum`.
        """
        if isinstance(update, Tenant):
            return cls(f",{update.id}", id, masks=True, tenant=update)
        name, record = update
        if record is None or record.is_removal:
            return cls(name, id, masks=record is not None)
        version = record.present
        if version is None or version.files.blob != id:
            return cls(name, id, masks=True, record=record)
        return cls(
            name=name,
            id=id,
            checksum=version.files.checksum,
            source=version.source,
            created=version.created,
            pinned=record.pinned,
            digest=version.digests[-1],
            rank=version.rank,
            kind=version.kind,
            fetched=record.fetched,
            record=record,
        )

    def to_update(self) -> Update:
        if self.tenant is not None:
            return self.tenant
        if self.record is not None:
            return NameUpdate(self.name, self.record)
        if self.is_removal:
            return NameUpdate(self.name, NameRecord() if self.masks else None)
        files = StoredFiles(None, self.id, {}, checksum=self.checksum)
        digests = (self.digest,) if self.digest else ()
        version = Version(self.id, self.source, self.created, files, digests, self.rank, self.kind)
        record = NameRecord((version,), pinned=self.pinned, fetched=self.fetched)
        return NameUpdate(self.name, record)

    @property
    def is_removal(self) -> bool:
        return not self.checksum and self.record is None and self.tenant is None

    @property
    def blobs(self) -> set[str]:
        """Those that must stay in the storage while this is its name's last change."""
        if self.record is not None:
            return set(self.record.blobs)
        return {self.id} if self.checksum else set()


class ChangeBatch(msgspec.Struct, frozen=True):
    """Consecutive changes, or with `whole` a snapshot of the table."""

    head: int  # the number of the last change that it covers; the first change ever is 1
    records: list[NameChange]
    whole: bool = False


class NameTable:
    def __init__(self) -> None:
        self.head = 0  # the number of the last change that has been applied
        self.records: dict[str, NameChange] = {}  # each name's last change

    def blobs(self, name: str) -> set[str]:
        """The blobs that a name uses now. The coordinator deletes those that a change drops."""
        return self.records[name].blobs if name in self.records else set()

    def apply(self, batch: ChangeBatch) -> None:
        if batch.whole:
            self.records = {}
        for change in batch.records:
            if change.is_removal and not change.masks:
                self.records.pop(change.name, None)
            else:
                self.records[change.name] = change
        self.head = batch.head

    def snapshot(self) -> ChangeBatch:
        """The whole table, to compact the stored log or to update a server that is far behind."""
        return ChangeBatch(self.head, list(self.records.values()), whole=True)


def new_id() -> str:
    """A unique id that starts with the time, from which `age_seconds` tells a blob's age."""
    return f"{int(time.time())}-{uuid4().hex}"


def age_seconds(id: str) -> float:
    """How old an id is. The coordinator deletes old blobs that no name uses.

    An id that `new_id` did not make has the age 0, so that this sweep spares it.
    """
    made, _, rest = id.partition("-")
    if made.isdecimal() and len(rest) == 32:
        return time.time() - int(made)
    return 0
