"""The steps from an adapter's source to a name that requests can use, and undoing them on failure.

The order is always: stage the weights in the engine, keep the files, pin, save the name, and only
then let requests see it. So a name never points to something that is not all there.

To *stage* weights is to put them into the engine's host cache, and to *pin* them is to keep them on
the device. An `Entry` is one version of a name. Its *backing* is what it can be read again from
after an eviction. The *store* saves names beyond this process, as one *record* each.
"""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from manylora.adapters.names.rules import name_taken
from manylora.adapters.names.store import NameStore, SavedName
from manylora.adapters.registry.entries import Entry
from manylora.adapters.registry.loaded import LoadedNames
from manylora.adapters.registry.loader import LoadSource, ReadAdapter, SourceReader, source_label
from manylora.adapters.registry.references import EntryReferences, PinError
from manylora.adapters.registry.staging import Stager
from manylora.adapters.registry.threads import in_daemon_thread, uninterrupted
from manylora.adapters.storage.state import NameRecord, StoredFiles
from manylora.adapters.storage.uploads import Pushed
from manylora.spec.errors import AdapterError, ManyloraError

logger = logging.getLogger("manylora")


@dataclass
class Installer:
    """The caller holds the name's lock during each call."""

    store: NameStore
    sources: SourceReader
    stager: Stager
    references: EntryReferences
    loaded: LoadedNames

    async def load(
        self,
        name: str,
        source: LoadSource | Pushed,
        pinned: bool,
        save: bool = True,
        replace: bool = True,
        fetched: bool = False,
    ) -> Entry:
        """Make a new version of a name. With `save`, it goes into the store if that is durable.

        `replace` only tells the store whether it may overwrite a saved name. The caller must have
        checked that a loaded name may be replaced.
        `fetched` tells the store that `--fetch-adapters` added the name, so it may be dropped.
        """
        will_save = save and self.store.durable
        record_before = self.store.records.get(name)

        async def commit() -> None:
            record = record_before
            async with self._undone_on_failure(entry):
                kept = await in_daemon_thread(received.keep)
                self.references.set_backing(entry, kept)
                if pinned:
                    await self.references.pin(entry, replacing=self.loaded.entries.get(name))
                if will_save:
                    record = await self._save(entry, kept, replace, fetched)
            self._publish(entry, record)

        async with self.sources.receive(source, will_save) as received:
            label = source_label(source)
            entry = await self.stager.stage(name, received.read, label, pinned, int(time.time()))
            await uninterrupted(commit())
        return entry

    async def restore(self, name: str, saved: SavedName) -> Entry | None:
        """Read a saved name, and give the caller a reference to its entry.

        Returns None if another server has changed the name, which deletes the former files.
        """
        try:
            files, copied_bytes = await self.store.checkout(name)
        except ManyloraError:
            if self.store.records.get(name) != saved:
                return None
            raise
        try:
            read = await self.sources.reader(files, verify=True)
            entry = await self.stager.stage(name, read, saved.source, saved.pinned, saved.created)
        except BaseException:
            self.store.blobs.release(files.blob)
            raise
        self.references.set_backing(entry, files)
        if saved.pinned:
            async with self._undone_on_failure(entry):
                entry = await self._pin_if_it_fits(entry)
        self.references.acquire(entry)
        self._publish(entry, saved, copied_bytes)
        return entry

    async def _save(
        self, entry: Entry, kept: StoredFiles | ReadAdapter, replace: bool, fetched: bool
    ) -> NameRecord | None:
        """Write an entry's name to the store, and return the record that it was given."""
        if not isinstance(kept, StoredFiles):
            # A function cannot be saved, and a restart must not bring back what it replaced.
            await self.store.delete(entry.name, remember=False)
            return None
        record = NameRecord(
            entry.source, kept, entry.pinned, entry.created, entry.digest, entry.rank, entry.kind
        )
        if not await self.store.save(entry.name, record, replace, fetched):
            raise name_taken()
        return record

    async def _pin_if_it_fits(self, entry: Entry) -> Entry:
        """Pin a saved name. A pool that is too full must not put the adapter out of service."""
        try:
            await self.references.pin(entry)
        except PinError as error:
            logger.warning("Adapter %r is served without its pin: %s", entry.name, error)
            return self.references.as_unpinned(entry)
        return entry

    def _publish(self, entry: Entry, record: SavedName | None, copied_bytes: int = 0) -> None:
        """Let requests see an entry, if `record` is still what the store has under its name.

        Only in a cluster can the store have something else: another server has changed the name,
        or the store has taken a copy of this load's files. The next use then reads what it has.
        """
        if self.store.records.get(entry.name) == record:
            self.loaded.put(entry, copied_bytes)
        else:
            self.references.retire(entry)

    @asynccontextmanager
    async def _undone_on_failure(self, entry: Entry) -> AsyncIterator[None]:
        """If the block fails, drop the new entry and leave its name as it was."""
        try:
            yield
        except BaseException:
            self.references.retire(entry)
            former = self.loaded.entries.get(entry.name)
            if former is not None and former.pinned:  # it may have given its pin to the new entry
                with suppress(AdapterError):
                    await self.references.pin(former)
            raise
