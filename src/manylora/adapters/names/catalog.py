"""A store's names and tenants in memory, with the indexes that keep a request's lookups quick.

A *tenant* is a customer, who owns the names that start with its id and a slash. All other names
belong to the *operator*, who runs the server. A *split* is a name that divides its traffic between
*arms*, each of which points at an adapter's name.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from manylora.adapters.storage.records import NameRecord, Tenant


class NameUpdate(NamedTuple):
    name: str
    record: NameRecord | None  # None deletes the name


#: One step from one state of a catalog to the next. A `Tenant` replaces the one with its id.
Update = NameUpdate | Tenant


class Catalog:
    def __init__(self) -> None:
        self.records: dict[str, NameRecord] = {}
        self.tenants: dict[str, Tenant] = {}  # by id, with those that were deleted
        self.shared: dict[str, None] = {}  # the names that every tenant may use
        self.splits: dict[str, None] = {}  # the names that divide their traffic
        self._by_prefix: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def apply(self, update: Update) -> None:
        if isinstance(update, Tenant):
            self.tenants[update.id] = update
            return
        name, record = update
        if record is None:
            self.records.pop(name, None)
        else:
            self.records[name] = record
        stored = self.stored(name)
        _set_member(self.shared, name, stored is not None and stored.shared)
        _set_member(self.splits, name, stored is not None and stored.split is not None)
        prefix, slash, _ = name.partition("/")
        if slash:
            _set_member(self._by_prefix[prefix], name, stored is not None)
            if not self._by_prefix[prefix]:
                del self._by_prefix[prefix]

    def record(self, name: str) -> NameRecord:
        """The record of a name, which is empty if the name has none."""
        return self.records.get(name, NameRecord())

    def stored(self, name: str) -> NameRecord | None:
        """The record of a name that has an adapter or a split.

        A record with neither only marks a deletion, in a cluster whose servers get the name from
        their flags.
        """
        record = self.records.get(name)
        if record is None or record.is_removal:
            return None
        return record

    def tenant(self, id: str) -> Tenant | None:
        tenant = self.tenants.get(id)
        if tenant is None or tenant.deleted:
            return None
        return tenant

    def owner(self, name: str) -> Tenant | None:
        """The tenant to whom a name belongs, or None if it is the operator's."""
        prefix, slash, _ = name.partition("/")
        return self.tenant(prefix) if slash else None

    def names_under(self, prefix: str) -> Collection[str]:
        """The stored names that start with this prefix and a slash."""
        return self._by_prefix.get(prefix, ())

    def bytes_under(self, prefix: str) -> int:
        """The size of the server's copies of all versions of those names.

        With a tenant's id as the prefix, this is what counts towards the tenant's `max_bytes`.
        """
        return sum(self.records[name].size for name in self.names_under(prefix))

    def splits_using(self, name: str) -> dict[str, set[str | None]]:
        """Each split that has arms on this name, and those arms' versions.

        None stands for the present version. A name or version that another split uses cannot be
        deleted.
        """
        found: dict[str, set[str | None]] = {}
        for split_name in self.splits:
            split = self.records[split_name].split
            assert split is not None
            versions = {arm.version for arm in split.arms if arm.name == name}
            if versions:
                found[split_name] = versions
        return found


def _set_member(members: dict[str, None], name: str, is_member: bool) -> None:
    if is_member:
        members[name] = None
    else:
        members.pop(name, None)
