"""How a name's record changes: which versions it keeps, and what its splits forbid.

These functions only look at the catalog and return the new record. A *split* is a name that divides
its traffic between *arms*, each of which is a name or one version of a name. A name's
*present* version is the one that it serves. A *digest* is the hash of a version's content.
"""

from msgspec.structs import replace

from manylora.adapters.names.catalog import Catalog
from manylora.adapters.storage.records import Arm, NameRecord, Split, Version
from manylora.spec.errors import ConflictError

_MAX_DIGESTS = 16  # of one version; there is one for each dtype and base model that has served it


def with_present_version(
    catalog: Catalog, name: str, version: Version, keep: int, pinned: bool, shared: bool | None
) -> NameRecord:
    """The record after a load or a rollback, which also end the name's own split.

    Besides `version` it has the last `keep` others of which the server has copies, and all that
    other splits use. With `shared` None, the name stays as shared as it was.
    """
    former = catalog.stored(name) or NameRecord()
    shared = former.shared if shared is None else shared
    in_splits = _versions_in_other_splits(catalog, name)
    earlier = []
    kept_copies = 0
    for other in former.versions:
        if other.id == version.id:
            continue
        has_same_content = not set(other.digests).isdisjoint(version.digests)
        is_kept_copy = other.files.blob is not None and kept_copies < keep and not has_same_content
        kept_copies += is_kept_copy
        if is_kept_copy or other.id in in_splits:
            earlier.append(other)
        elif has_same_content:  # the new version answers to its digests from now on
            version = with_digests(version, *other.digests, *version.digests)
    version = replace(version, shared=shared or version.shared)
    return NameRecord((version, *earlier), pinned=pinned, shared=shared)


def with_digests(version: Version, *digests: str) -> Version:
    """The version with these as its latest digests. Clients may still name it by earlier ones."""
    latest_first = dict.fromkeys(reversed((*version.digests, *digests)))
    return replace(version, digests=tuple(reversed(latest_first))[-_MAX_DIGESTS:])


def with_changed_version(record: NameRecord, changed: Version) -> NameRecord:
    versions = tuple(changed if each.id == changed.id else each for each in record.versions)
    return replace(record, versions=versions)


def with_sharing(record: NameRecord, shared: bool) -> NameRecord:
    """The record after a name is shared with all tenants, or is no longer shared.

    Tenants get the present version. Earlier ones that they never had stay hidden from them.
    """
    if shared and record.present is not None:
        record = with_changed_version(record, replace(record.present, shared=True))
    return replace(record, shared=shared)


def without_version(catalog: Catalog, name: str, version: Version) -> NameRecord:
    record = catalog.records[name]
    if version == record.present:
        raise ConflictError("this is its present version. Roll back first, or delete the name.")
    for split, versions in catalog.splits_using(name).items():
        if version.id in versions:
            raise _in_use(split)
    return replace(record, versions=tuple(each for each in record.versions if each != version))


def as_in_split(catalog: Catalog, split: Split, arm: Arm) -> Arm:
    """Point an arm at the version that the split uses already, if both have the same content.

    Uploading the same content again makes a version with a new id. A split assigns users to arms
    and counts usage by that id, so taking the new one would move users and reset the arm's counts.
    """
    record = catalog.record(arm.name)
    wanted = record.version(arm.version or "")
    in_split = {other.version for other in split.arms if other.name == arm.name}
    for version in record.versions:
        if wanted and version.id in in_split and set(version.digests) & set(wanted.digests):
            return replace(arm, version=version.id)
    return arm


def check_no_split_uses(catalog: Catalog, name: str) -> None:
    """Refuse to take a name away from under another name's split."""
    for split in catalog.splits_using(name):
        if split != name:
            raise _in_use(split)


def _versions_in_other_splits(catalog: Catalog, name: str) -> set[str | None]:
    using = catalog.splits_using(name)
    using.pop(name, None)
    return set().union(*using.values())


def _in_use(split: str) -> ConflictError:
    return ConflictError(f'the split "{split}" uses it. Change or delete that first.')
