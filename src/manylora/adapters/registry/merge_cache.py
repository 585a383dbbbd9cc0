"""The merged adapters that requests use now, and the few that were used last."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakValueDictionary

from manylora.adapters.canonical import Adapter
from manylora.adapters.merging import Method, Recipe, merge
from manylora.adapters.registry.entries import Entry, Holds
from manylora.adapters.registry.loader import Reader
from manylora.spec.errors import AdapterError

MAX_IDLE = 32  # merges that no request uses
_AT_ONCE = 2  # merges being made, each of which has all its members in memory


class Merges:
    """A merge does not hold its members. Its requests do, and only they can need it made again."""

    def __init__(
        self,
        holds: Holds,
        fetch: Callable[[str], Awaitable[Adapter]],
        admit: Callable[[str, Reader], Awaitable[Entry]],
    ) -> None:
        self.entries: dict[str, Entry] = {}  # by name; the one used last comes last
        self._holds, self._fetch, self._admit = holds, fetch, admit
        self._users: Counter[str] = Counter()
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._making = asyncio.Semaphore(_AT_ONCE)

    @asynccontextmanager
    async def hold(self, members: Sequence[Entry], method: Method) -> AsyncIterator[str]:
        """The merge's name. The caller holds the members for at least as long."""
        _check(members)
        recipe = Recipe(tuple(member.digest for member in members), method)
        name = f"<merge {recipe.key}>"
        self._users[name] += 1
        try:
            async with self._turns.setdefault(name, asyncio.Lock()):
                if name not in self.entries:
                    await self._make(name, recipe)
            self.entries[name] = self.entries.pop(name)
            yield name
        finally:
            self._users -= Counter([name])
            idle = [each for each in self.entries if each not in self._users]
            for oldest in idle[:-MAX_IDLE]:
                self._holds.release(self.entries.pop(oldest))

    async def reader(self, recipe: Recipe) -> Reader:
        return partial(merge, recipe, [await self._fetch(each) for each in recipe.digests])

    async def _make(self, name: str, recipe: Recipe) -> None:
        async with self._making:
            try:
                entry = await self._admit(name, await self.reader(recipe))
            except AdapterError as error:
                raise AdapterError(f"cannot merge these adapters: {error}") from error
        self._holds.settle(entry, recipe)
        self.entries[name] = entry


def _check(members: Sequence[Entry]) -> None:
    first = members[0]
    for member in members:
        if member.special or member.invocation:
            reason = (
                "it is more than plain LoRA (DoRA, biases, saved modules, tokens or activation)"
            )
        elif member.rank != first.rank:
            reason = f'its rank is {member.rank}, and that of "{first.name}" is {first.rank}'
        else:
            continue
        raise AdapterError(f'adapter "{member.name}" cannot be merged: {reason}.')
