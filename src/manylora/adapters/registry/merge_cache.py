"""Adapters merged from several others (LoRAX's `merged_adapters`), made once and shared.

A merge's *members* are the adapters that go into it. An `Entry` is one loaded version of an
adapter, and its *digest* is the hash of its content.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakValueDictionary

from manylora.adapters.canonical import Adapter
from manylora.adapters.merging import Method, Recipe, merge
from manylora.adapters.registry.entries import Entry
from manylora.adapters.registry.loader import ReadAdapter
from manylora.adapters.registry.references import EntryReferences
from manylora.spec.errors import AdapterError

MAX_IDLE = 32  # merges that are kept although no request uses them
_MAX_CONCURRENT = 2  # merges being made, each of which has all its members in memory


class MergeCache:
    """The merges that requests use now, and the `MAX_IDLE` that were used last.

    A cached merge holds no reference to its members. They are needed only to make it again after
    the engine has evicted it, which only a request can cause, and that request holds them.

    `fetch` reads an adapter by its digest. `stage` makes an entry and gives the engine its weights.
    """

    def __init__(
        self,
        references: EntryReferences,
        fetch: Callable[[str], Awaitable[Adapter]],
        stage: Callable[[str, ReadAdapter], Awaitable[Entry]],
    ) -> None:
        self.entries: dict[str, Entry] = {}  # by name, least recently used first
        self._references = references
        self._fetch = fetch
        self._stage = stage
        self._users: Counter[str] = Counter()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by name
        self._making = asyncio.Semaphore(_MAX_CONCURRENT)

    @asynccontextmanager
    async def use(self, members: Sequence[Entry], method: Method) -> AsyncIterator[str]:
        """Make or find a merge, and yield its name. The caller holds the members meanwhile."""
        _check_members(members)
        recipe = Recipe(tuple(member.digest for member in members), method)
        name = f"<merge {recipe.key}>"
        self._users[name] += 1
        try:
            async with self._locks.setdefault(name, asyncio.Lock()):
                if name not in self.entries:
                    await self._make(name, recipe)
            self.entries[name] = self.entries.pop(name)  # now the most recently used
            yield name
        finally:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
            self._evict_idle()

    async def reader(self, recipe: Recipe) -> ReadAdapter:
        """Read the members, and return a blocking function that merges them.

        `Stager.read_again` calls this too, when the engine needs an evicted merge again.
        """
        members = [await self._fetch(digest) for digest in recipe.digests]
        return partial(merge, recipe, members)

    async def _make(self, name: str, recipe: Recipe) -> None:
        async with self._making:
            try:
                entry = await self._stage(name, await self.reader(recipe))
            except AdapterError as error:
                raise AdapterError(f"cannot merge these adapters: {error}") from error
        self._references.set_backing(entry, recipe)  # to make it again from, after an eviction
        self.entries[name] = entry

    def _evict_idle(self) -> None:
        idle = [name for name in self.entries if name not in self._users]
        for name in idle[:-MAX_IDLE]:
            self._references.release(self.entries.pop(name))


def _check_members(members: Sequence[Entry]) -> None:
    """Refuse members that are not plain LoRA of one rank."""
    first = members[0]
    for member in members:
        if member.has_extras or member.invocation:
            reason = (
                "it is more than plain LoRA (DoRA, biases, saved modules, tokens or activation)"
            )
        elif member.task_head is not None:
            reason = "it is a classifier or an embedding, and generates no text"
        elif member.rank != first.rank:
            reason = f'its rank is {member.rank}, and that of "{first.name}" is {first.rank}'
        else:
            continue
        raise AdapterError(f'adapter "{member.name}" cannot be merged: {reason}.')
