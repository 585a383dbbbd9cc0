"""What each name of a cluster points to. The names actor and every replica hold a copy."""

import time
from uuid import uuid4

import msgspec


class Record(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One change to a name. Without a `checksum`, it is a removal."""

    name: str
    id: str  # unique, and the name of its blob
    checksum: str = ""
    source: str = ""
    created: int = 0
    pinned: bool = False
    digest: str = ""
    rank: int = 0
    fetched: bool = False  # by `--fetch-adapters`, so it may be dropped
    #: A removal that is kept, since each replica has this name from its own flags.
    masks: bool = False

    @property
    def live(self) -> bool:
        return bool(self.checksum)


class Changes(msgspec.Struct, frozen=True):
    head: int  # how many changes there have ever been
    records: list[Record]
    whole: bool = False  # these replace all that was known


class Table:
    def __init__(self) -> None:
        self.head = 0
        self.records: dict[str, Record] = {}

    def live(self, name: str) -> Record | None:
        record = self.records.get(name)
        return record if record and record.live else None

    def apply(self, changes: Changes) -> None:
        if changes.whole:
            self.records = {}
        for record in changes.records:
            if record.live or record.masks:
                self.records[record.name] = record
            else:
                self.records.pop(record.name, None)
        self.head = changes.head

    def whole(self) -> Changes:
        return Changes(self.head, list(self.records.values()), whole=True)


def new_id() -> str:
    return f"{int(time.time())}-{uuid4().hex}"


def age(id: str) -> float:
    """In seconds. What `new_id` did not make has none, and so is never swept."""
    made, _, rest = id.partition("-")
    return time.time() - int(made) if made.isdecimal() and len(rest) == 32 else 0
