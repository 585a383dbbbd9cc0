"""Puts one server's changes to each name in the order of their calls."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from manylora.adapters.names.rules import check_name, naming_errors


class NameLocks:
    def __init__(self, reserved: Collection[str]) -> None:
        """`reserved` are the base model's names."""
        self._reserved = reserved
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def lock(self, name: str) -> asyncio.Lock:
        """The lock alone, for removing a name, which need not pass the checks of `changing`."""
        return self._locks.setdefault(name, asyncio.Lock())

    @asynccontextmanager
    async def changing(self, name: str) -> AsyncIterator[None]:
        """Check a name, wait for earlier changes to it, and mention it in errors."""
        check_name(name, self._reserved)
        async with self.lock(name):
            with naming_errors(name):
                yield
