"""Gets adapters' weights to the engine: at a load, and again after the engine has evicted them.

An `Entry` is one version of a name, and its *digest* is the hash of its adapter's content. Its
*backing* is what it can be read again from: files, a function, or the `Recipe` of a merge.
"""

import asyncio
import logging
from functools import partial

from manylora.adapters.canonical import Adapter
from manylora.adapters.merging import Recipe
from manylora.adapters.names.catalog import Catalog
from manylora.adapters.registry.entries import Entry
from manylora.adapters.registry.interning import TextFileInterner
from manylora.adapters.registry.loader import (
    IN_MEMORY,
    MAX_CONCURRENT_READS,
    ReadAdapter,
    SourceReader,
)
from manylora.adapters.registry.merge_cache import MergeCache
from manylora.adapters.registry.references import EntryReferences
from manylora.adapters.registry.threads import uninterrupted
from manylora.spec.errors import AdapterError, AdapterNotFoundError

logger = logging.getLogger("manylora")


class Stager:
    """To *stage* an adapter is to put its weights into the engine's host cache."""

    def __init__(
        self, sources: SourceReader, references: EntryReferences, catalog: Catalog
    ) -> None:
        self._catalog = catalog
        self._sources = sources
        self._references = references
        self._text_files = TextFileInterner()
        self._reads = asyncio.Semaphore(MAX_CONCURRENT_READS)
        stage_merge = partial(self.stage, source=IN_MEMORY, pinned=False, created=0)
        self.merges = MergeCache(references, self.read_again, stage_merge)

    async def stage(
        self,
        name: str,
        read: ReadAdapter,
        source: str,
        pinned: bool,
        created: int,
        version: str = "",
    ) -> Entry:
        """Read and stage an adapter. The caller has the one reference to the new entry.

        `source` (a label), `created` (Unix time) and `version` (its id in the store) are recorded
        in the entry. So is `pinned`, but it is the caller that pins the weights on the device.
        """

        def read_with_entry() -> tuple[Adapter, Entry]:
            adapter = read()
            entry = Entry(
                name=name,
                source=source,
                digest=adapter.digest,
                rank=adapter.rank,
                created=created,
                pinned=pinned,
                version=version,
                has_extras=adapter.has_extras,
                vocab=adapter.vocab,
                invocation=adapter.invocation,
                # Its tokenizer and template files are shared with adapters that have the same.
                text=self._text_files.intern(adapter.text),
                task_head=adapter.task_head,
            )
            return adapter, entry

        async with self._reads:
            # A thread cannot be cancelled, so a cancelled load keeps its slot until its read ends.
            adapter, entry = await uninterrupted(self._sources.run(read_with_entry))
            await self._references.stage(entry, adapter)
            return entry

    async def read_again(self, digest: str) -> Adapter:
        """Read an adapter from the first of its entries that still gives the very same weights."""
        failures = []
        for entry, backing in self._references.backings(digest).items():
            try:
                if isinstance(backing, Recipe):
                    read = await self.merges.reader(backing)
                else:
                    read = await self._sources.reader(backing)
                adapter = await self._sources.run(read)
            except AdapterError as error:
                failures.append(f'adapter "{entry.name}": cannot read it again: {error}')
                continue
            if not self._references.backings(digest):
                # The last entry went during the read, and the engine was told to forget the
                # digest. Handing over the weights now would leak them.
                break
            if adapter.digest == digest:
                return adapter
            failures.append(
                f'adapter "{entry.name}": {entry.source} has changed since it was loaded. '
                "Restore it, or load it again to serve the new weights."
            )
        if failures and self._catalog.tenants:
            # All requests for these weights get the error, whoever's name and files it is about.
            raise AdapterError(logged_and_hidden(failures[0]))
        if failures:
            raise AdapterError(failures[0])
        raise AdapterNotFoundError(f"the adapter with the digest {digest} is no longer loaded.")


def logged_and_hidden(cause: str) -> str:
    """Log a cause that names the server's files, and return a message that a tenant may see."""
    logger.error("%s", cause)
    return "the adapter cannot be loaded from its stored files. The server's log says why."
