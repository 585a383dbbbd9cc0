"""What each name of a cluster points to, as a table that is built from a log of changes.

The coordinator and every server hold a copy of the table. `NameChange` and `ChangeBatch` are also
the JSON in the cluster's storage, so every later release must read their fields.
"""

import time
from uuid import uuid4

import msgspec


class NameChange(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A load, or without a `checksum` a removal."""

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

    @property
    def is_removal(self) -> bool:
        return not self.checksum


class ChangeBatch(msgspec.Struct, frozen=True):
    """Consecutive changes, or with `whole` a snapshot of the table."""

    head: int  # the number of the last change that it covers; the first change ever is 1
    records: list[NameChange]
    whole: bool = False


class NameTable:
    def __init__(self) -> None:
        self.head = 0  # the number of the last change that has been applied
        self.records: dict[str, NameChange] = {}  # each name's last change

    def loaded(self, name: str) -> NameChange | None:
        """The load that a name points to, or None if it has no adapter."""
        change = self.records.get(name)
        if change is None or change.is_removal:
            return None
        return change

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
        return ChangeBatch(self.head, list(self.records.values()), whole=True)


def new_id() -> str:
    """A unique id that starts with the time, from which `age_seconds` tells a blob's age."""
    return f"{int(time.time())}-{uuid4().hex}"


def age_seconds(id: str) -> float:
    """How old an id is. One that `new_id` did not make has the age 0, and so is never swept."""
    made, _, rest = id.partition("-")
    if made.isdecimal() and len(rest) == 32:
        return time.time() - int(made)
    return 0
