"""The changes that one caller may make to adapters, under its own names and within its limits.

The caller's `AdapterView` says which names are its own. A tenant may only upload: a source would be
read with the server's paths and credentials. It can neither pin nor share. Of other callers, the
*operator* may change every name, and an ordinary API key only those that belong to no tenant.

A *full name* is the one in the catalog: a tenant's names have `ID/` before them. A *pinned* adapter
stays on the device, and a *shared* name may be used by every tenant.
"""

import math
from collections.abc import Mapping

from manylora.adapters.names.catalog import Catalog, NameUpdate
from manylora.adapters.names.rules import check_name, naming_errors, unknown_name, unknown_version
from manylora.adapters.names.splits import MAX_ARMS
from manylora.adapters.registry.registry import Entry, Registry, Upload
from manylora.adapters.registry.view import AdapterView
from manylora.adapters.storage.records import Arm, NameRecord, Tenant
from manylora.spec.errors import AdapterError, NotAllowedError, RequestError


class AdapterEditor:
    """Its names are the caller's. None for `pinned` or `shared` leaves that as it is."""

    def __init__(self, registry: Registry, view: AdapterView) -> None:
        self._registry = registry
        self._view = view
        self._tenant = view.tenant

    def check_may_read_sources(self) -> None:
        """Refuse a tenant. A route calls this early, before an error can tell which paths exist."""
        if self._tenant is not None:
            raise NotAllowedError(
                "a tenant cannot load from a path, the hub or a bucket. Upload the files with "
                "PUT /v1/adapters/NAME."
            )

    def check_may_load(self, name: str) -> None:
        """Refuse what is known to fail before an upload has been received."""
        full_name = self._full_name(name)
        if self._tenant is not None:
            with naming_errors(name):
                _check_count(self._registry.catalog, self._tenant, full_name)

    async def load(
        self,
        name: str,
        source: str | Upload,
        replace: bool,
        pinned: bool = False,
        shared: bool | None = None,
        fetched: bool = False,
    ) -> Entry:
        """`fetched` marks a name that `--fetch-adapters` adds on demand, and may drop again."""
        if isinstance(source, str):
            self.check_may_read_sources()
        self.check_may_load(name)
        full_name = self._full_name(name, pinned, shared)
        return await self._registry.load(
            full_name, source, replace, pinned, fetched, shared, self._guard
        )

    async def roll_back(
        self, name: str, digest: str, pinned: bool | None, shared: bool | None
    ) -> None:
        """Make a stored version the present one. `digest` may also be given as `NAME@DIGEST`."""
        full_name = self._existing_name(name, pinned, shared)
        version = await self._stored_version(name, digest.removeprefix(f"{name}@"))
        with self._view.hiding_sources():
            await self._registry.versions.roll_back(full_name, version, pinned, shared, self._guard)

    async def share(self, name: str, shared: bool) -> None:
        full_name = self._existing_name(name, shared=shared)
        await self._registry.versions.share(full_name, shared, self._guard)

    async def split(self, name: str, weights: Mapping[str, float], shared: bool | None) -> None:
        """Divide a name's traffic between these model names, in proportion to their weights."""
        full_name = self._full_name(name, shared=shared)
        if not 0 < len(weights) <= MAX_ARMS:
            raise RequestError(f"a split has 1 to {MAX_ARMS} arms, not {len(weights)}.", "split")
        if min(weights.values()) < 0 or not 0 < sum(weights.values()) < math.inf:
            raise RequestError("a split's weights are 0 or more, and not all 0.", "split")
        arms = [await self._arm(full_name, given, weight) for given, weight in weights.items()]
        if len({(arm.name, arm.version) for arm in arms}) < len(arms):
            raise RequestError("the split names one version twice.", "split")
        await self._registry.versions.split(full_name, arms, shared, self._guard)

    async def remove(self, name: str) -> None:
        """Delete a name with all its versions, or with `NAME@DIGEST` one earlier version."""
        target = self._view.find(name)
        if target is None or target.digest is None:
            await self._registry.remove(self._existing_name(name))
            return
        stem, _, digest = name.rpartition("@")
        full_name = self._existing_name(stem)
        version = await self._stored_version(stem, digest)
        await self._registry.versions.remove(full_name, version, self._guard)

    async def _arm(self, split_name: str, given: str, weight: float) -> Arm:
        target = self._view.find(given)
        if target is None:
            raise unknown_name(given)
        catalog = self._registry.catalog
        # Otherwise one owner's split would keep another owner from deleting its adapter.
        if catalog.owner(target.name) != catalog.owner(split_name):
            raise RequestError(f"the arm {given!r} has another owner than the split.", "split")
        if target.digest is not None:
            stem, _, digest = given.rpartition("@")
            return Arm(target.name, await self._stored_version(stem, digest), weight)
        if self._registry.present(target.name) is None:
            raise RequestError(f"the arm {given!r} is a split itself.", "split")
        return Arm(target.name, None, weight)

    async def _stored_version(self, name: str, digest: str) -> str:
        """The id of the stored version of an existing name that has this digest."""
        target = self._view.find_version(name, digest)
        if target is not None and target.version is None:
            # Release 0.1.0 stored versions without a digest. Reading such a version stores one.
            self._view.release(await self._registry.resolve(target.name))
            target = self._view.find_version(name, digest)
        with naming_errors(name):
            if target is None:
                raise unknown_version()
            if target.version is None:
                raise AdapterError(
                    "it comes from --lora or --lora-dir, so its version is not stored. Load it "
                    "with PUT first."
                )
        return target.version

    def _existing_name(
        self, name: str, pinned: bool | None = None, shared: bool | None = None
    ) -> str:
        """The full name of an adapter that the caller sees and may change."""
        target = self._view.find(name)
        if target is None or target.digest is not None:
            raise unknown_name(name)
        if not self._view.owns(target.name):
            raise NotAllowedError(f'adapter "{name}": it is shared; only the admin can change it.')
        self._check_options(pinned, shared)
        return target.name

    def _full_name(self, name: str, pinned: bool | None = None, shared: bool | None = None) -> str:
        """The full name under which the caller may put an adapter."""
        if self._tenant is not None:
            check_name(name, self._registry.reserved)
        self._check_options(pinned, shared)
        full_name = self._view.own_name(name)
        if not self._view.owns(full_name):
            raise unknown_name(name)
        return full_name

    def _check_options(self, pinned: bool | None, shared: bool | None) -> None:
        if self._tenant is not None and (pinned or shared):
            raise NotAllowedError("only the admin can pin or share an adapter.")

    def _guard(self, catalog: Catalog, update: NameUpdate) -> None:
        """Check an update against the catalog as it is when the update is made."""
        name, record = update
        assert record is not None
        owner = catalog.owner(name)
        if record.shared and owner is not None:
            raise NotAllowedError("it is a tenant's, and so cannot be shared.")
        if self._view.is_operator:  # who may change a tenant's names too, even beyond its limits
            return
        if (owner and owner.uid) != (self._tenant and self._tenant.uid):
            raise NotAllowedError("its tenant was deleted or created during this request.")
        if owner is not None:
            _check_count(catalog, owner, name)
            _check_bytes(catalog, owner, name, record)


def _check_count(catalog: Catalog, tenant: Tenant, name: str) -> None:
    limit = tenant.limits.max_adapters
    names = catalog.names_under(tenant.id)
    if limit is not None and name not in names and len(names) >= limit:
        raise NotAllowedError(f"the tenant's max_adapters is {limit}. Delete an adapter first.")


def _check_bytes(catalog: Catalog, tenant: Tenant, name: str, record: NameRecord) -> None:
    limit = tenant.limits.max_bytes
    growth = record.size - catalog.record(name).size
    if limit is None or growth <= 0:  # a tenant above a lowered limit can still roll back or prune
        return
    needed = catalog.bytes_under(tenant.id) + growth
    if needed > limit:
        raise NotAllowedError(
            f"the tenant would store {needed} bytes with its earlier versions, and its max_bytes "
            f"is {limit}. Delete an adapter, or a version with DELETE /v1/adapters/NAME@DIGEST."
        )
