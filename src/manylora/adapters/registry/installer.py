"""The steps from an adapter's source to a name that requests can use, and undoing them on failure.

The order is always: stage the weights in the engine, keep the files, pin, store the name, and only
then let requests see it. So a name never points to something that is not all there.

To *stage* weights is to put them into the engine's host cache, and to *pin* them is to keep them on
the device. An `Entry` is one version of a name. Its *backing* is what it can be read again from
after an eviction. The *store* has one *record* for each name, with its stored versions.
The *present* version is the one that the name serves. A *digest* is the hash of its content.
"""

import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from uuid import uuid4

from msgspec.structs import replace

from manylora.adapters.names import history
from manylora.adapters.names.catalog import Catalog, NameUpdate
from manylora.adapters.names.rules import name_taken, unknown_version
from manylora.adapters.names.store import NameStore
from manylora.adapters.registry.entries import Entry
from manylora.adapters.registry.loaded import EntryKey, LoadedNames
from manylora.adapters.registry.loader import LoadSource, SourceReader, source_label
from manylora.adapters.registry.references import EntryReferences, PinError
from manylora.adapters.registry.staging import Stager
from manylora.adapters.registry.threads import in_daemon_thread, uninterrupted
from manylora.adapters.storage.records import StoredFiles, Version
from manylora.adapters.storage.uploads import Pushed
from manylora.spec.errors import AdapterError, ManyloraError

logger = logging.getLogger("manylora")
#: Raises if a caller may not make this update. Nothing else changes between it and the update.
Guard = Callable[[Catalog, NameUpdate], None]


def allow_all(catalog: Catalog, update: NameUpdate) -> None:
    """The default guard, which refuses nothing. `editor.py` has the one for API callers."""


@dataclass(frozen=True)
class LoadOptions:
    replace: bool = True  # whether the name may be in use
    pinned: bool = False
    shared: bool | None = None  # with every tenant; None leaves that as it is
    # Whether `--fetch-adapters` loads the name because a request asked for it. The record says so,
    # since a cluster drops the oldest such name when it has too many.
    fetched: bool = False
    guard: Guard = allow_all


@dataclass
class Installer:
    """The caller holds the name's lock during each call, except to `restore` a version by id."""

    store: NameStore
    sources: SourceReader
    stager: Stager
    references: EntryReferences
    loaded: LoadedNames
    keep_versions: int

    async def load(
        self, name: str, source: LoadSource | Pushed, options: LoadOptions, save: bool = True
    ) -> Entry:
        """Make a new version of a name. With `save`, it goes into the store.

        Names given at launch or found in `--lora-dir` are not saved. `options.replace` only
        concerns the store. The caller must have checked that a loaded name may be replaced.
        """
        record_before = self.store.catalog.records.get(name)

        async def commit() -> None:
            async with self._undone_on_failure(entry):
                kept = await in_daemon_thread(received.keep)
                self.references.set_backing(entry, kept)
                if options.pinned:
                    await self.references.pin(entry, replacing=self.loaded.entries.get(name))
                if not save:
                    is_current = self.store.catalog.records.get(name) == record_before
                elif isinstance(kept, StoredFiles):
                    stored_files = await self._save(entry, kept, options)
                    # A cluster's store makes its own copy, which the next use then reads.
                    is_current = stored_files == kept and self._is_present(entry)
                else:
                    # This source has no files to store, only a function that makes the adapter. The
                    # name's record goes, or a restart would serve the adapter that was replaced.
                    await self.store.update(lambda catalog: _deletion(catalog, name))
                    is_current = name not in self.store.catalog.records
            self._publish(EntryKey(name), entry, is_current)

        async with self.sources.receive(source, save and self.store.durable) as received:
            label = source_label(source)
            version_id = uuid4().hex if save else ""
            entry = await self.stager.stage(
                name, received.read, label, options.pinned, int(time.time()), version_id
            )
            await uninterrupted(commit())
        return entry

    async def restore(self, key: EntryKey, version: Version, pinned: bool) -> Entry | None:
        """Read a stored version, and give the caller a reference to its entry.

        This runs when a stored version is needed but not loaded, as after a restart. `key.version`
        is None for the name's present version, and otherwise the id that was asked for.

        Returns None if the version has been dropped meanwhile, which deletes its files.
        """
        try:
            entry, copied_bytes = await self._read_version(key.name, version, pinned)
        except ManyloraError:
            if self._stored_version(key.name, version.id) is None:
                return None
            raise
        async with self._undone_on_failure(entry):
            await uninterrupted(self._record_digest(entry))
            if pinned:
                entry = await self._pin_if_it_fits(entry)
        self.references.acquire(entry)
        if key.version is None:
            is_current = self._is_present(entry)
        else:
            is_current = self._stored_version(key.name, version.id) is not None
        self._publish(key, entry, is_current, copied_bytes)
        return entry

    async def roll_back(self, name: str, version: Version, options: LoadOptions) -> Entry:
        """Make a stored version the present one, once it has been read and found whole."""

        def decide(catalog: Catalog) -> NameUpdate:
            stored = self._stored_version(name, version.id)
            if stored is None:
                raise unknown_version()
            return self._as_present(catalog, entry, stored, options)

        async def commit() -> None:
            async with self._undone_on_failure(entry):
                if options.pinned:
                    await self.references.pin(entry, replacing=self.loaded.entries.get(name))
                await self.store.update(decide)
            self._publish(EntryKey(name), entry, self._is_present(entry), copied_bytes)

        entry, copied_bytes = await self._read_version(name, version, options.pinned)
        await uninterrupted(commit())
        return entry

    async def _read_version(self, name: str, version: Version, pinned: bool) -> tuple[Entry, int]:
        """Stage a stored version. Returns its entry, and the bytes copied to this machine.

        Only a cluster's store copies files. `LoadedNames` counts them against its disk cache.
        """
        files, copied_bytes = await self.store.checkout(version.files)
        try:
            read = await self.sources.reader(files, verify=True)
            entry = await self.stager.stage(
                name, read, version.source, pinned, version.created, version.id
            )
        except BaseException:
            self.store.blobs.release(files.blob)
            raise
        self.references.set_backing(entry, files)
        # A store that is not durable has no hashes of files, but its digests hold while it lasts.
        if not self.store.durable and entry.digest not in version.digests:
            self.references.retire(entry)
            raise AdapterError(f"{version.source} has changed since it was loaded. Restore it.")
        return entry, copied_bytes

    async def _save(self, entry: Entry, kept: StoredFiles, options: LoadOptions) -> StoredFiles:
        """Store an entry as its name's present version, and return the files that it was given."""
        files = await self.store.checkin(kept)
        version = Version(entry.version, entry.source, entry.created, files)

        def decide(catalog: Catalog) -> NameUpdate:
            if not options.replace and catalog.stored(entry.name):
                raise name_taken()
            return self._as_present(catalog, entry, version, options)

        await self.store.update(decide, checked_in=files)
        return files

    def _as_present(
        self, catalog: Catalog, entry: Entry, version: Version, options: LoadOptions
    ) -> NameUpdate:
        """The update that makes a version, which has been read as `entry`, the present one."""
        record = history.with_present_version(
            catalog,
            entry.name,
            _described_by(entry, version),
            self.keep_versions,
            options.pinned,
            options.shared,
        )
        update = NameUpdate(entry.name, replace(record, fetched=options.fetched))
        options.guard(catalog, update)
        return update

    async def _record_digest(self, entry: Entry) -> None:
        """Store the digest that a version has under this dtype, before a reply gives it out."""

        def decide(catalog: Catalog) -> NameUpdate | None:
            version = self._stored_version(entry.name, entry.version)
            if version is None or version.digests[-1:] == (entry.digest,):
                return None
            record = catalog.records[entry.name]
            changed = _described_by(entry, version)
            return NameUpdate(entry.name, history.with_changed_version(record, changed))

        if decide(self.store.catalog) is None:
            return
        try:
            await self.store.update(decide)
        except ManyloraError as error:  # a full disk must not put stored adapters out of service
            logger.error(
                "Adapter %r is served, but its digest is not stored: %s", entry.name, error
            )

    async def _pin_if_it_fits(self, entry: Entry) -> Entry:
        """Pin a stored name. A pool that is too full must not put the adapter out of service."""
        try:
            await self.references.pin(entry)
        except PinError as error:
            logger.warning("Adapter %r is served without its pin: %s", entry.name, error)
            return self.references.as_unpinned(entry)
        return entry

    def _stored_version(self, name: str, id: str) -> Version | None:
        return self.store.catalog.record(name).version(id)

    def _is_present(self, entry: Entry) -> bool:
        present = self.store.catalog.record(entry.name).present
        return present is not None and present.id == entry.version

    def _publish(
        self, key: EntryKey, entry: Entry, is_current: bool, copied_bytes: int = 0
    ) -> None:
        """Let requests see an entry, unless the store has something else under its key by now.

        Versions that the store has dropped are dropped here too.
        """
        if is_current:
            self.loaded.put(key, entry, copied_bytes)
        else:
            self.references.retire(entry)
        record = self.store.catalog.record(key.name)
        self.loaded.drop_versions(key.name, but=record.version_ids)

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


def _described_by(entry: Entry, version: Version) -> Version:
    """A version with what reading it has shown."""
    return history.with_digests(replace(version, rank=entry.rank, kind=entry.kind), entry.digest)


def _deletion(catalog: Catalog, name: str) -> NameUpdate | None:
    """The update that deletes a name's record. Raises if another name splits its traffic to it."""
    if name not in catalog.records:
        return None
    history.check_no_split_uses(catalog, name)
    return NameUpdate(name, None)
