"""The adapters as one caller sees them. Every route looks names up and changes them here.

    the operator   sees every name in full
    an API key     sees the names that belong to no tenant
    a tenant       sees its own names without their prefix `ID/`, and the shared ones

A *tenant* is a customer with its own keys and adapters. The *operator* has the admin key, or is any
caller of a server that has never had a tenant. A *shared* name is one that every tenant may use.
Whatever a caller does not see is treated exactly as a name that does not exist.

A *model name* is an adapter's name, or `NAME@DIGEST` for one of its versions. A *digest* is the
hash of an adapter's content. A *split* is a name that divides its traffic between *arms*.
"""

import dataclasses
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

from manylora.adapters.merging import Method
from manylora.adapters.names.rules import UnknownNameError, unknown_name
from manylora.adapters.names.splits import choose_arm
from manylora.adapters.registry.entries import SPLIT, Entry, Unread
from manylora.adapters.registry.loader import UPLOADED
from manylora.adapters.registry.registry import Registry
from manylora.adapters.registry.staging import logged_and_hidden
from manylora.adapters.storage.records import NameRecord, Tenant, Version, arm_key
from manylora.spec.errors import AdapterError, NotAllowedError

_DIGEST = re.compile(r"[0-9a-f]{12,64}")  # whole, or its start
_HIDDEN_SOURCE = "<server>"  # stands for a path or an address that only the operator may know


class Target(NamedTuple):
    """What a model name stands for."""

    name: str  # in full
    version: str | None = None  # the id of the stored version that it asks for
    digest: str | None = None  # as it was asked for, also if that version is not stored


class AdapterView:
    """The server makes one for each request. By default it is the operator's."""

    def __init__(
        self, registry: Registry, tenant: Tenant | None = None, is_operator: bool = True
    ) -> None:
        self.tenant = tenant
        self.is_operator = is_operator and tenant is None
        #: The end user for whom the caller asks. A split gives each user the same arm every time.
        self.user: str | None = None
        #: The key of the arm that `resolve` has chosen for each split, by the caller's name for it.
        #: The usage ledger reads it, to count each arm's traffic separately.
        self.arms: dict[str, str] = {}
        self._registry = registry
        self._catalog = registry.catalog
        self._merges: list[str] = []  # the temporary names of this caller's merged adapters

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.find(name) is not None

    def find(self, name: str) -> Target | None:
        """What a model name stands for. An adapter with exactly this name wins over a version."""
        full_name = self._find_name(name)
        if full_name is not None:
            return Target(full_name)
        stem, _, digest = name.rpartition("@")
        return self.find_version(stem, digest)

    def find_version(self, name: str, digest: str) -> Target | None:
        """What `NAME@DIGEST` stands for, where `digest` may be just the start of one.

        If no stored version has that digest, the name's present adapter still may: it need not be
        stored, or read yet. The target then has no `version`, and `resolve` compares the digests.
        """
        full_name = self._find_name(name) if _DIGEST.fullmatch(digest) else None
        if full_name is None:
            return None
        for version in self.versions(full_name):
            if any(each.startswith(digest) for each in version.digests):
                return Target(full_name, version.id, digest)
        present = self._registry.present(full_name)
        if isinstance(present, Entry):
            may_have_it = present.digest.startswith(digest)
        else:  # `resolve` reads it, and then knows
            stored = self.record(full_name).present
            may_have_it = present is not None and not (stored and stored.digests)
        return Target(full_name, None, digest) if may_have_it else None

    def versions(self, full_name: str) -> list[Version]:
        """The stored versions that the caller may run, of a name that it sees."""
        versions = self.record(full_name).versions
        return [version for version in versions if version.shared or self.owns(full_name)]

    def owns(self, full_name: str) -> bool:
        """Whether a name is in the caller's own namespace, whether or not it has an adapter.

        A tenant may run a shared name without owning it, but cannot change it or see its traffic.
        """
        if self.is_operator:
            return True
        if self.tenant is None:
            return self._catalog.owner(full_name) is None
        return full_name.startswith(f"{self.tenant.id}/")

    def own_name(self, name: str) -> str:
        """The full name of what the caller would load under this name."""
        return name if self.tenant is None else f"{self.tenant.id}/{name}"

    def counted_name(self, name: str) -> str:
        """The full name under which a request for this model name is counted."""
        target = self.find(name)
        return self.own_name(name) if target is None else target.name

    def full_name(self, listed_name: str) -> str:
        """The full name of one that `listing` has given. It looks at no folder, and so is quick."""
        own = self.own_name(listed_name)
        is_shared = listed_name in self._catalog.shared and self._catalog.stored(own) is None
        return listed_name if is_shared else own

    def record(self, full_name: str) -> NameRecord:
        """What is stored under a name. The record is empty for an adapter from launch flags."""
        return self._catalog.record(full_name)

    def short_name(self, full_name: str) -> str:
        """What the caller calls a name."""
        return full_name.removeprefix(f"{self.tenant.id}/") if self.tenant else full_name

    def shown_source(self, source: str) -> str:
        """An adapter's source as the caller may see it. Tenants get no path or address."""
        return source if self.tenant is None or source in (UPLOADED, SPLIT) else _HIDDEN_SOURCE

    def get(self, name: str) -> Entry | Unread | None:
        """What a model name stands for, as the caller may see it. It is only for showing."""
        target = self.find(name)
        if target is None:
            return None
        adapter: Entry | Unread | None
        if target.version is not None:
            adapter = self._describe_version(target)
        elif target.digest is not None:
            adapter = self._registry.present(target.name)
        else:
            adapter = self._registry.get(target.name)
        return adapter and self.shown(adapter, name)

    def shown(self, adapter: Entry | Unread, name: str) -> Entry | Unread:
        """A copy of an adapter's description, under the caller's name for it."""
        return dataclasses.replace(adapter, name=name, source=self.shown_source(adapter.source))

    async def listing(self) -> list[Entry | Unread]:
        """Every name that the caller sees, as `get` gives it."""
        if self.tenant is None:
            listing = await self._registry.listing()
            if self.is_operator or not self._catalog.tenants:
                return listing
            return [adapter for adapter in listing if self.owns(adapter.name)]
        own = map(self.short_name, self._registry.tenants.names_of(self.tenant.id))
        adapters = map(self.get, dict.fromkeys([*own, *self._catalog.shared]))
        return [adapter for adapter in adapters if adapter is not None]

    async def resolve(self, name: str) -> Entry:
        """The version that answers for a model name, which stays usable until `release`."""
        if name in self._merges:
            return await self._registry.resolve(name)
        target = self.find(name)
        if target is None:
            raise unknown_name(name)
        split = self.record(target.name).split
        if split is not None and target.digest is None:
            arm = choose_arm(target.name, split, self.user)
            self.arms[name] = arm_key(split, arm)
            with self.hiding_sources():
                return await self._registry.resolve(arm.name, arm.version)
        with self.hiding_sources():
            entry = await self._registry.resolve(target.name, target.version)
        if target.version is None and not entry.digest.startswith(target.digest or ""):
            self.release(entry)
            raise unknown_name(name)
        return entry

    @contextmanager
    def hiding_sources(self) -> Iterator[None]:
        """Keep from a tenant why stored files cannot be read, since that says where they are."""
        try:
            yield
        except AdapterError as error:
            if self.tenant is None or isinstance(error, UnknownNameError | NotAllowedError):
                raise
            raise type(error)(logged_and_hidden(str(error))) from error

    def release(self, entry: Entry) -> None:
        self._registry.release(entry)

    @asynccontextmanager
    async def merged(self, names: list[str], method: Method) -> AsyncIterator[str]:
        """Merge these adapters, and yield a name that only this view's `resolve` knows."""
        async with self._registry.merged(names, method, self.resolve) as merged:
            self._merges.append(merged)
            try:
                yield merged
            finally:
                self._merges.remove(merged)

    def _find_name(self, name: str) -> str | None:
        """The full name of the adapter that the caller sees under this one."""
        if not name or name in self._registry.reserved:
            return None  # without a lookup, so the base model is served while a store is down
        own = self.own_name(name)
        if self.owns(own) and own in self._registry:
            return own
        if self.tenant is not None and name in self._catalog.shared:
            return name
        return None

    def _describe_version(self, target: Target) -> Entry | Unread:
        present = self._registry.present(target.name)
        if isinstance(present, Entry) and present.version == target.version:
            return present
        [version] = [each for each in self.versions(target.name) if each.id == target.version]
        described = version.digests[-1], version.rank, version.kind
        return Unread(target.name, version.source, version.created, False, *described)
