"""What a server stores about adapters' names, tenants and usage.

These structs are the JSON in the state directory and in a cluster's storage, so every later release
must read their fields.

A *digest* is the hash of an adapter's content in the serving dtype. It changes with `--dtype`, so a
stored version is identified by an id of its own, and lists the digests that it has had.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec

from manylora.adapters.storage.blobs import Hashes

_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**53)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


@dataclass(frozen=True)
class StoredFiles:
    """Where an adapter's files are. Exactly one of `location` and `blob` is set."""

    location: str | None  # a real path or `org/name@commit`, if the files stay where they were
    blob: str | None  # the id of the server's own copy, if it has made one
    hashes: Hashes  # as they were at the load; empty if nothing will compare them
    size: int = 0  # bytes of the copy
    checksum: str = ""  # of a copy in a cluster's storage


class Version(msgspec.Struct, frozen=True, omit_defaults=True):
    """The files that one load gave a name."""

    id: str
    source: str  # as the caller gave it
    created: int  # Unix time
    files: StoredFiles
    digests: tuple[str, ...] = ()  # every one that was given out for it, the latest last
    # The next two let a server of a cluster describe the adapter without reading its files.
    rank: int = 0  # the LoRA rank, or 0 if it is not known
    kind: str = "generate"  # or the task of its head, such as "embed" or "classify"
    shared: bool = False  # whether tenants could use the name while this was its present version


class Arm(msgspec.Struct, frozen=True):
    """One of the adapters between which a split divides its traffic."""

    name: str
    version: str | None  # the id of one of that name's versions, or None for its present one
    weight: float


class Split(msgspec.Struct, frozen=True):
    arms: tuple[Arm, ...]
    created: int  # Unix time; changing the arms or their weights keeps it
    id: str = ""  # likewise; it keeps its counts apart from those of an earlier split of its name


class NameRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is stored under one name. With a `split`, requests for the name go to its arms."""

    versions: tuple[Version, ...] = ()  # the present one first, and then from new to old
    split: Split | None = None
    pinned: bool = False  # the present version stays on the device
    shared: bool = False  # every tenant may use the name
    fetched: bool = False  # added by `--fetch-adapters`, so a cluster may drop it again

    @property
    def present(self) -> Version | None:
        return self.versions[0] if self.versions else None

    @property
    def is_removal(self) -> bool:
        """A cluster keeps such a record for a deleted name that its servers have from flags."""
        return not self.versions and self.split is None

    @property
    def version_ids(self) -> set[str]:
        return {version.id for version in self.versions}

    @property
    def blobs(self) -> list[str]:
        return [version.files.blob for version in self.versions if version.files.blob]

    @property
    def size(self) -> int:
        """The bytes of all versions' copies, which count towards a tenant's `max_bytes`."""
        return sum(version.files.size for version in self.versions)

    def version(self, id: str) -> Version | None:
        return next((version for version in self.versions if version.id == id), None)


class TenantLimits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """None is no limit."""

    requests_per_minute: _Positive | None = None
    tokens_per_minute: _Positive | None = None
    max_concurrent: _Positive | None = None
    max_adapters: _Count | None = None
    max_bytes: _Count | None = None


class TenantKey(msgspec.Struct, frozen=True):
    id: str
    sha256: str  # of the key, which is not stored
    created: int  # Unix time


class Tenant(msgspec.Struct, frozen=True, omit_defaults=True):
    """A customer. It owns the names that start with its `id` and a slash."""

    id: str
    #: Random and never shown. A later tenant with the same `id` has another, and so inherits no
    #: cached prefix, stored response or usage.
    uid: str
    created: int  # Unix time
    limits: TenantLimits = TenantLimits()
    weight: float = 1.0  # its share of a busy engine, relative to other tenants'
    keys: tuple[TenantKey, ...] = ()
    #: The record stays, since a server that has ever had a tenant must go on asking for keys.
    deleted: bool = False


class UsageKey(NamedTuple):
    """What one row of usage is about. An empty string stands for none."""

    hour: int  # Unix time of its start
    tenant: str
    tenant_uid: str
    adapter: str  # its full name, or those of a mix with commas between them
    arm: str  # for a split: the arm that answered, as `arm_key` writes it


class UsageCounts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def plus(self, other: "UsageCounts") -> "UsageCounts":
        return UsageCounts(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


UsageRow = tuple[UsageKey, UsageCounts]
UsageRows = dict[UsageKey, UsageCounts]


class UsageFilter(msgspec.Struct, frozen=True):
    """The rows from the hour `start` up to but without the hour `end`. None matches anything."""

    start: int
    end: int
    tenant: str | None = None
    adapter: str | None = None

    def matches(self, key: UsageKey) -> bool:
        if not self.start <= key.hour < self.end:
            return False
        return self.tenant in (None, key.tenant) and self.adapter in (None, key.adapter)


def arm_key(split: Split, arm: Arm) -> str:
    """What an arm's usage is counted under. It omits the weight, so counts survive a new one."""
    return f"{arm.name},{arm.version or ''},{split.id}"


def add_usage_row(rows: UsageRows, key: UsageKey, counts: UsageCounts) -> None:
    earlier = rows.get(key)
    rows[key] = counts if earlier is None else earlier.plus(counts)
