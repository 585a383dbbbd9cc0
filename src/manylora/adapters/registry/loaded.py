"""The adapters that this server has read, and their eviction from a cluster's disk cache.

An `Entry` is one version of a name. Its weights are kept until its last reference is released.
"""

from collections import OrderedDict
from collections.abc import Container
from typing import NamedTuple

from manylora.adapters.registry.entries import Entry
from manylora.adapters.registry.references import EntryReferences


class EntryKey(NamedTuple):
    name: str
    version: str | None = None  # the id of a stored version, or None for the name's present one


class LoadedNames:
    """Holds one reference to each name's present entry, and to each version that was asked for.

    In a cluster, reading an adapter copies its files to this machine. When the copies exceed
    `cache_size` bytes, the least recently used entries are dropped. They stay stored, and are read
    again at their next use.
    """

    def __init__(self, references: EntryReferences, cache_size: int) -> None:
        self.entries: dict[str, Entry] = {}  # the present ones, by name
        self._versions: dict[str, dict[str, Entry]] = {}  # the others, by name and id
        self._references = references
        self._free_bytes = cache_size
        self._copied_bytes: OrderedDict[EntryKey, int] = OrderedDict()  # least recently used first

    def get(self, key: EntryKey) -> Entry | None:
        if key.version is None:
            return self.entries.get(key.name)
        return self._versions.get(key.name, {}).get(key.version)

    def put(self, key: EntryKey, entry: Entry, copied_bytes: int = 0) -> None:
        """Hold an entry in place of the key's former one. It takes over the caller's reference."""
        self.drop(key)
        if key.version is None:
            self.entries[key.name] = entry
        else:
            self._versions.setdefault(key.name, {})[key.version] = entry
        if copied_bytes:
            self._copied_bytes[key] = copied_bytes
            self._free_bytes -= copied_bytes
            self._evict()

    def acquire(self, key: EntryKey) -> Entry | None:
        """The key's entry with a new reference, if it is here."""
        entry = self.get(key)
        if entry is not None:
            self._references.acquire(entry)
            if key in self._copied_bytes:
                self._copied_bytes.move_to_end(key)
        return entry

    def drop(self, key: EntryKey) -> None:
        """Forget a key's entry, if it has one. Requests that hold the entry go on."""
        entry = self.get(key)
        if entry is None:
            return
        if key.version is None:
            del self.entries[key.name]
        else:
            del self._versions[key.name][key.version]
            if not self._versions[key.name]:
                del self._versions[key.name]
        self._free_bytes += self._copied_bytes.pop(key, 0)
        self._references.retire(entry)

    def drop_versions(self, name: str, but: Container[str]) -> None:
        """Forget the versions of a name that were asked for by id, except those with these ids.

        When a name is changed or removed, callers pass the ids that the store still has for it.
        """
        for version in list(self._versions.get(name, ())):
            if version not in but:
                self.drop(EntryKey(name, version))

    def _evict(self) -> None:
        while self._free_bytes < 0:
            oldest = next(filter(self._is_evictable, self._copied_bytes), None)
            if oldest is None:
                return
            self.drop(oldest)

    def _is_evictable(self, key: EntryKey) -> bool:
        entry = self.get(key)
        assert entry is not None
        in_use = self._references.count(entry) > 1
        return not entry.pinned and not in_use
