"""The names whose adapters this server has read, and their eviction from a cluster's disk cache.

An `Entry` is one version of a name. Its weights are kept until its last reference is released.
"""

from collections import OrderedDict

from manylora.adapters.registry.entries import Entry
from manylora.adapters.registry.references import EntryReferences


class LoadedNames:
    """Each name's present entry. A name holds one reference to it.

    In a cluster, reading a name copies its files to this machine. When the copies exceed
    `cache_size` bytes, the least recently used of those names are dropped. They stay saved, and
    are read again at their next use.
    """

    def __init__(self, references: EntryReferences, cache_size: int) -> None:
        self.entries: dict[str, Entry] = {}
        self._references = references
        self._free_bytes = cache_size
        self._copied_bytes: OrderedDict[str, int] = OrderedDict()  # least recently used first

    def put(self, entry: Entry, copied_bytes: int = 0) -> None:
        """Make an entry its name's present one. This takes over the caller's reference."""
        name = entry.name
        former = self.entries.get(name)
        self.entries[name] = entry
        if former is not None:
            self._retire(former)
        if copied_bytes:
            self._copied_bytes[name] = copied_bytes
            self._free_bytes -= copied_bytes
            self._evict()

    def acquire(self, name: str) -> Entry:
        entry = self.entries[name]
        self._references.acquire(entry)
        if name in self._copied_bytes:
            self._copied_bytes.move_to_end(name)
        return entry

    def drop(self, name: str) -> None:
        """Forget a name's entry, if it has one. Requests that hold the entry go on."""
        entry = self.entries.pop(name, None)
        if entry is not None:
            self._retire(entry)

    def _retire(self, entry: Entry) -> None:
        self._free_bytes += self._copied_bytes.pop(entry.name, 0)
        self._references.retire(entry)

    def _evict(self) -> None:
        while self._free_bytes < 0:
            oldest = next(filter(self._is_evictable, self._copied_bytes), None)
            if oldest is None:
                return
            self.drop(oldest)

    def _is_evictable(self, name: str) -> bool:
        entry = self.entries[name]
        in_use = self._references.count(entry) > 1
        return not entry.pinned and not in_use
