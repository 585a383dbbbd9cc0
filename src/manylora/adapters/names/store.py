"""The interface between a registry and the place where its names, tenants and usage are stored.

There are two implementations. `LocalNameStore` belongs to one server and writes to its state
directory. `ClusterNameStore` is shared by all replicas of a cluster, so names also change there
without a call from this server. Routes only ever see the registry, and work the same on both.

The registry maps adapter names to weights. A *blob* is this machine's copy of an adapter's files,
which is deleted with its last reference.
"""

from collections.abc import Callable
from typing import Protocol

from manylora.adapters.names.catalog import Catalog, Update
from manylora.adapters.storage.blobs import BlobStore
from manylora.adapters.storage.records import StoredFiles, UsageFilter, UsageRows

#: Looks at the catalog and returns the update to make, or None for none. It may also refuse, by
#: raising. It can be called several times, and so must change nothing itself.
Decide = Callable[[Catalog], Update | None]


class NameStore(Protocol):
    """Use it from one event loop, and do not cancel `update` or `add_usage`."""

    #: Everything that is stored, as of the last `refresh` or `update`.
    catalog: Catalog
    #: Where this machine keeps uploads, and what `checkout` copies.
    blobs: BlobStore
    #: False if all is lost at exit: the server has neither a state directory nor a cluster.
    durable: bool
    #: Whether other servers use it too. They all have the same dtype, and so the same digests.
    is_shared: bool
    #: How many bytes of copies made by `checkout` this machine should keep.
    cache_size: int

    async def follow(self, on_change: Callable[[str], None]) -> None:
        """From now on, call `on_change` for each name whose record comes from outside.

        That is any new record that arrives from a cluster's shared store. The registry then drops
        the outdated weights that it has read under the name.
        """

    async def refresh(self) -> None:
        """Take in every change that was acknowledged before this call, or raise `EngineError`."""

    async def checkin(self, files: StoredFiles) -> StoredFiles:
        """Put an adapter's local files where every server can get them, copying them if need be.

        The result is what a stored version records. Pass it to `update` as `checked_in` too.
        """

    async def checkout(self, files: StoredFiles) -> tuple[StoredFiles, int]:
        """A stored version's files on this machine, and how many bytes were copied to get them.

        The caller gets one reference to their blob.
        """

    async def update(self, decide: Decide, checked_in: StoredFiles | None = None) -> None:
        """Make an update durably, with no other one between the decision and its effect.

        If `decide` raises, nothing changes, and what `checkin` has copied is deleted.
        """

    async def add_usage(self, rows: UsageRows) -> None:
        """Add to the stored counts. After an error it is safe to retry: no row counts twice."""

    async def read_usage(self, wanted: UsageFilter, limit: int) -> UsageRows:
        """The rows that match. If there are more than `limit`, at least that many of them."""

    async def exchange_rates(self, report: bytes) -> dict[str, bytes]:
        """Publish what tenants have spent here, and return the other servers' reports, by server.

        That is how a tenant's rate limits hold across all servers of a cluster.
        """

    def close(self) -> None: ...
