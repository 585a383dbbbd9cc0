"""Creates, changes and deletes tenants and their keys, and finds the tenant of a key.

A tenant owns the adapter names that start with its id and a slash. A key is `mlt_ID_SECRET`, so it
says whose it is. Its secret is random, and only the key's SHA-256 is stored.
"""

import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from manylora.adapters.names.catalog import Catalog, NameUpdate
from manylora.adapters.names.store import NameStore
from manylora.adapters.registry.threads import uninterrupted
from manylora.adapters.storage.records import Tenant, TenantKey, TenantLimits
from manylora.spec.errors import AdapterNotFoundError, ConflictError, ManyloraError, RequestError

MAX_TENANTS = 100_000  # with those that were deleted
MAX_KEYS = 100  # of one tenant
# The repeat is lazy, or in a key it would run through the secret and then backtrack over all of it.
_ID = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}?"
_KEY = re.compile(rf"mlt_({_ID})_[0-9a-f]{{48}}")


class UnknownTenantError(ManyloraError):
    """There is no such tenant, or it has no such key."""


def tenant_id_in(key: str) -> str | None:
    """The tenant that a key claims to be of, or None if it is not a tenant's kind of key."""
    match = _KEY.fullmatch(key)
    return match[1] if match else None


class Tenants:
    def __init__(
        self,
        store: NameStore,
        launch_names: Callable[[], Iterable[str]],
        remove_name: Callable[[str], Awaitable[None]],
    ) -> None:
        """`launch_names` gives the loaded adapter names from `--lora`, which need not be stored.

        `remove_name` deletes one adapter, and is called for each when its tenant is removed.
        """
        self._store = store
        self._launch_names = launch_names
        self._remove_name = remove_name

    def authenticate(self, key: str) -> Tenant | None:
        """The tenant that has this key."""
        tenant = self._store.catalog.tenant(tenant_id_in(key) or "")
        if tenant is None:
            return None
        given = _sha256(key)
        for stored in tenant.keys:
            if hmac.compare_digest(given, stored.sha256):
                return tenant
        return None

    def get(self, id: str) -> Tenant:
        tenant = self._store.catalog.tenant(id)
        if tenant is None:
            raise UnknownTenantError(f"no tenant has the id {id!r:.100}.")
        return tenant

    def listing(self) -> list[Tenant]:
        return [tenant for tenant in self._store.catalog.tenants.values() if not tenant.deleted]

    async def put(self, id: str, limits: TenantLimits | None, weight: float | None) -> Tenant:
        """Create or change a tenant. None leaves a setting as it is.

        `weight` is the tenant's share of a busy engine, relative to other tenants' weights.
        """
        if not re.fullmatch(_ID, id):
            raise RequestError(
                f"a tenant's id is 1 to 64 ASCII letters, digits, '_', '.' and '-', and starts "
                f"with a letter or a digit. {id!r:.100} is not."
            )

        def decide(catalog: Catalog) -> Tenant:
            tenant = catalog.tenant(id) or self._new_tenant(catalog, id)
            return replace(tenant, limits=limits or tenant.limits, weight=weight or tenant.weight)

        await uninterrupted(self._store.update(decide))
        return self.get(id)

    async def add_key(self, id: str) -> tuple[TenantKey, str]:
        """Returns what is stored of the new key, and the key itself."""
        key = f"mlt_{id}_{secrets.token_hex(24)}"
        stored = TenantKey(f"key_{secrets.token_hex(8)}", _sha256(key), int(time.time()))

        def decide(catalog: Catalog) -> Tenant:
            tenant = self.get(id)
            if len(tenant.keys) >= MAX_KEYS:
                raise ConflictError(f"a tenant has at most {MAX_KEYS} keys. Delete one first.")
            return replace(tenant, keys=(*tenant.keys, stored))

        await uninterrupted(self._store.update(decide))
        return stored, key

    async def remove_key(self, id: str, key_id: str) -> None:
        def decide(catalog: Catalog) -> Tenant:
            tenant = self.get(id)
            others = tuple(key for key in tenant.keys if key.id != key_id)
            if others == tenant.keys:
                raise UnknownTenantError(f"the tenant {id!r} has no key {key_id!r:.100}.")
            return replace(tenant, keys=others)

        await uninterrupted(self._store.update(decide))

    async def remove(self, id: str) -> list[str]:
        """Delete a tenant's keys and adapters, and then the tenant. Returns the adapters' names.

        After a crash in between, the tenant is still there, and the call can be repeated.
        """
        removed: list[str] = []

        def if_empty(catalog: Catalog) -> Tenant | None:
            tenant = self.get(id)
            if self.names_of(id):  # an upload that was under way has added one
                return None
            return Tenant(id, tenant.uid, tenant.created, deleted=True)

        async def delete() -> None:
            await self._store.update(lambda catalog: replace(self.get(id), keys=()))
            while self._store.catalog.tenant(id):
                await self._remove_names(id, removed)
                await self._store.update(if_empty)

        await uninterrupted(delete())
        return removed

    async def _remove_names(self, id: str, removed: list[str]) -> None:
        catalog = self._store.catalog
        names = self.names_of(id)

        def without_split(catalog: Catalog, name: str) -> NameUpdate | None:
            record = catalog.stored(name)
            if record is None or record.split is None:
                return None
            return NameUpdate(name, replace(record, split=None) if record.versions else None)

        # A split divides a name's traffic between other names or versions, and keeps those from
        # being deleted. So splits go first.
        for name in filter(catalog.splits.__contains__, names):
            await self._store.update(partial(without_split, name=name))
        for name in names:
            with suppress(AdapterNotFoundError):
                await self._remove_name(name)
        removed += names

    def _new_tenant(self, catalog: Catalog, id: str) -> Tenant:
        taken = self.names_of(id)
        if taken:
            raise ConflictError(
                f'the tenant would own the adapter "{taken[0]}", whose name starts with "{id}/". '
                "Delete all such adapters, or choose another id."
            )
        if id not in catalog.tenants and len(catalog.tenants) >= MAX_TENANTS:
            raise ConflictError(f"a server has at most {MAX_TENANTS} tenants, with deleted ones.")
        return Tenant(id, secrets.token_hex(16), int(time.time()))

    def names_of(self, id: str) -> list[str]:
        """The full names that a tenant with this id owns."""
        launched = [name for name in self._launch_names() if name.startswith(f"{id}/")]
        return list(dict.fromkeys([*self._store.catalog.names_under(id), *launched]))


def _sha256(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
