"""The changes to a stored name that bring no new files: rollbacks, splits, sharing and pruning.

A *split* divides a name's traffic between *arms*, each of which is a name or one version of a name.
A *shared* name may be used by every tenant, and a *pinned* one stays on the device.
"""

import time
from collections.abc import Callable, Sequence
from uuid import uuid4

from msgspec.structs import replace

from manylora.adapters.names import history
from manylora.adapters.names.catalog import Catalog, NameUpdate
from manylora.adapters.names.locks import NameLocks
from manylora.adapters.names.rules import unknown_version
from manylora.adapters.registry.entries import Entry
from manylora.adapters.registry.installer import Guard, Installer, LoadOptions
from manylora.adapters.registry.loaded import EntryKey
from manylora.adapters.registry.threads import uninterrupted
from manylora.adapters.storage.records import Arm, NameRecord, Split, Version
from manylora.spec.errors import AdapterError


class Versions:
    """Each call changes one name in one step, or not at all. A `Guard` can refuse the change."""

    def __init__(self, installer: Installer, locks: NameLocks) -> None:
        self._installer = installer
        self._store = installer.store
        self._locks = locks

    async def roll_back(
        self, name: str, version_id: str, pinned: bool | None, shared: bool | None, guard: Guard
    ) -> Entry:
        """Make a stored version the present one. None leaves `pinned` or `shared` as it is."""
        async with self._locks.changing(name):
            record, version = _find(self._store.catalog, name, version_id)
            pinned = record.pinned if pinned is None else pinned
            options = LoadOptions(pinned=pinned, shared=shared, guard=guard)
            return await self._installer.roll_back(name, version, options)

    async def remove(self, name: str, version_id: str, guard: Guard) -> None:
        """Delete one of a name's earlier versions."""

        def without_it(catalog: Catalog) -> NameRecord:
            _, version = _find(catalog, name, version_id)
            return history.without_version(catalog, name, version)

        await self._change(name, without_it, guard)

    async def share(self, name: str, shared: bool, guard: Guard) -> None:
        def with_sharing(catalog: Catalog) -> NameRecord:
            record = catalog.stored(name)
            if record is None:
                raise AdapterError("only a stored name can be shared. Give its source too.")
            return history.with_sharing(record, shared)

        await self._change(name, with_sharing, guard)

    async def split(
        self, name: str, arms: Sequence[Arm], shared: bool | None, guard: Guard
    ) -> None:
        """Send a name's traffic to these arms. The name's own stored versions stay."""

        def with_split(catalog: Catalog) -> NameRecord:
            record = catalog.stored(name) or NameRecord()
            for arm in arms:
                if arm.version is not None:
                    _find(catalog, arm.name, arm.version)  # another server may have dropped it
            if not record.versions:
                # If the name has an adapter from the launch flags, the split takes its place.
                history.check_no_split_uses(catalog, name)
                if any(arm.name == name for arm in arms):
                    raise AdapterError("it has no stored version, and so cannot be its own arm.")
            split = record.split or Split((), int(time.time()), uuid4().hex)
            kept_arms = tuple(history.as_in_split(catalog, split, arm) for arm in arms)
            if len({(arm.name, arm.version) for arm in kept_arms}) < len(arms):
                raise AdapterError("two arms of the split have the same content.")
            record = replace(record, split=replace(split, arms=kept_arms))
            return record if shared is None else history.with_sharing(record, shared)

        await self._change(name, with_split, guard)

    async def _change(
        self, name: str, new_record: Callable[[Catalog], NameRecord], guard: Guard
    ) -> None:
        """Store a name's new record, and unload the versions that the record no longer has."""

        def decide(catalog: Catalog) -> NameUpdate:
            update = NameUpdate(name, new_record(catalog))
            guard(catalog, update)
            return update

        async def commit() -> None:
            await self._store.update(decide)
            record = self._store.catalog.record(name)
            self._installer.loaded.drop_versions(name, but=record.version_ids)
            if not record.versions:
                self._installer.loaded.drop(EntryKey(name))

        async with self._locks.changing(name):
            await uninterrupted(commit())


def _find(catalog: Catalog, name: str, version_id: str) -> tuple[NameRecord, Version]:
    record = catalog.record(name)
    version = record.version(version_id)
    if version is None:
        raise unknown_version()
    return record, version
