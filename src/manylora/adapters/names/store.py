"""The interface between a registry and the place where its names are saved.

There are two implementations. `LocalNameStore` belongs to one server and writes to its state
directory. `ClusterNameStore` is shared by all replicas of a cluster, so names also change there
without a call from this server. Routes only ever see the registry, and work the same on both.

The registry maps adapter names to weights. A *blob* is this machine's copy of an adapter's files,
which is deleted with its last reference.
"""

from collections.abc import Callable, Mapping
from typing import Protocol

from manylora.adapters.storage.blobs import BlobStore
from manylora.adapters.storage.state import NameRecord, StoredFiles


class SavedName(Protocol):
    """What a store knows of a name without reading its adapter."""

    @property
    def source(self) -> str: ...

    @property
    def created(self) -> int: ...

    @property
    def pinned(self) -> bool: ...

    @property
    def digest(self) -> str:
        """The hash of the adapter's content. Empty if the store does not keep it."""

    @property
    def rank(self) -> int:
        """0 if the store does not keep it."""

    @property
    def kind(self) -> str:
        """What the adapter is for. It means nothing without a `digest`."""

    @property
    def is_removal(self) -> bool:
        """True for a name that was deleted with `remember`. It then has no adapter."""


class NameStore(Protocol):
    """Use it from one event loop, and do not cancel `save` or `delete`."""

    #: Where this machine keeps uploads, and what `checkout` copies.
    blobs: BlobStore
    #: False if nothing can be saved: the server has neither a state directory nor a cluster.
    durable: bool
    #: How many bytes of copies made by `checkout` this machine should keep.
    cache_size: int

    @property
    def records(self) -> Mapping[str, SavedName]:
        """Every saved name, as of the last `refresh`, `save` or `delete`."""

    async def follow(self, on_change: Callable[[str], None]) -> None:
        """From now on, call `on_change` for each name whose record comes from outside."""

    async def refresh(self) -> None:
        """Take in every change that was acknowledged before this call, or raise `EngineError`."""

    async def save(self, name: str, record: NameRecord, replace: bool, fetched: bool) -> bool:
        """Point a name at these files, durably. False if it is taken and `replace` is not set.

        `fetched` marks a name that `--fetch-adapters` has added, which a store may drop again.
        """

    async def delete(self, name: str, remember: bool) -> bool:
        """Remove a name. False if another server has just done so.

        `remember` says that servers also have this name from their flags. A shared store then
        keeps a record of the removal, so that the other servers drop the name as well.
        """

    async def checkout(self, name: str) -> tuple[StoredFiles, int]:
        """A saved name's files on this machine, and how many bytes were copied to get them here.

        The caller gets one reference to their blob.
        """

    def close(self) -> None: ...
