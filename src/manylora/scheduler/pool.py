"""Pages, handed out in blocks. A block with a key outlives its users until its pages are needed."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from enum import IntEnum

import msgspec


class Worth(IntEnum):
    """How slowly an idle block ages. The one that is oldest by that measure is reclaimed first."""

    PREFIX = 1  # most are never asked for again
    ADAPTER = 4  # likely to be, but only a copy away
    REUSED_PREFIX = 8  # likely to be, and computing a page takes several times as long as a copy


class Block(msgspec.Struct, eq=False, gc=False):
    """One page of KV, or all pages of an adapter.

    The garbage collector skips these: walking a full pool's would stop the loop for several steps.
    """

    pages: tuple[int, ...]
    worth: Worth
    users: int = 1
    key: bytes | str | None = None  # a prefix's hash, or an adapter's digest
    twins: tuple["Block", ...] = ()  # an adapter's in the other attention groups' pools


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.available = size  # pages that are free, or in idle blocks
        self.on_eviction: Callable[[str], None] = lambda digest: None
        self._untouched = 0  # pages from here on were never used, and may have no memory yet
        self._free: list[int] = []
        self._keyed: dict[bytes | str, Block] = {}
        self._idle: dict[Worth, OrderedDict[Block, int]] = {worth: OrderedDict() for worth in Worth}
        self._clock = 0  # counts pages that went idle

    @property
    def free(self) -> int:
        return len(self._free) + self.size - self._untouched

    def idle(self) -> Iterator[Block]:
        for blocks in self._idle.values():
            yield from blocks

    def find(self, key: bytes | str) -> Block | None:
        return self._keyed.get(key)

    def allocate(self, count: int, worth: Worth) -> Block:
        """A block with one user. The caller has checked `available`."""
        assert count <= self.available
        while self.free < count:
            self._reclaim()
        self.available -= count
        pages = [self._free.pop() for _ in range(min(count, len(self._free)))]
        first, self._untouched = self._untouched, self._untouched + count - len(pages)
        return Block((*pages, *range(first, self._untouched)), worth)

    def hold(self, block: Block) -> None:
        if not block.users:
            del self._idle[block.worth][block]
            self.available -= len(block.pages)
        if block.worth is Worth.PREFIX:
            block.worth = Worth.REUSED_PREFIX
        block.users += 1

    def release(self, block: Block) -> None:
        block.users -= 1
        if not block.users:
            self.available += len(block.pages)
            if block.key is None:
                self._free += block.pages
            else:
                self._clock += len(block.pages)
                self._idle[block.worth][block] = self._clock

    def publish(self, block: Block, key: bytes | str) -> None:
        """Let others find a held block. If two hold the same content, the first one stays."""
        if self._keyed.setdefault(key, block) is block:
            block.key = key

    def withdraw(self, block: Block) -> None:
        """Hide a block from others, and free it once it has no users."""
        if block.key is not None:
            del self._keyed[block.key]
            block.key = None
            if not block.users:
                del self._idle[block.worth][block]
                self._free += block.pages

    def drop_prefixes(self) -> None:
        for block in [*self._idle[Worth.PREFIX], *self._idle[Worth.REUSED_PREFIX]]:
            self.withdraw(block)

    def _reclaim(self) -> None:
        oldest = (next(iter(blocks.items())) for blocks in self._idle.values() if blocks)
        block, _ = max(oldest, key=lambda entry: (self._clock - entry[1] + 1) / entry[0].worth)
        if isinstance(block.key, str):
            self.on_eviction(block.key)
        self.withdraw(block)
