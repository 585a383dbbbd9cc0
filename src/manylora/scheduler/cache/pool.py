"""A pool of equal pages, handed out in reference-counted blocks.

The KV cache and the adapters draw on the same pool. A block that has been *published* under a key
can be found by others. When its last user releases it, it stays *idle* with its content until its
pages are needed for something else. A block without a key is freed at once.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator
from enum import IntEnum

import msgspec

Key = bytes | str  # the hash of a prefix, or an adapter's digest (the hash of its content)


class EvictionPriority(IntEnum):
    """An idle block's age is divided by this, and the block that is then oldest is evicted."""

    PREFIX = 1  # most prefixes are never asked for again
    ADAPTER = 4  # an adapter is likely to be used again, but takes only a copy to bring back
    REUSED_PREFIX = 8  # also likely, and computing a page takes several times as long as a copy


class Block(msgspec.Struct, eq=False, gc=False):
    """Pages that are used and freed together: 16 tokens of one cache group, or a whole adapter.

    The garbage collector skips blocks: walking a full pool's would stop the loop for several steps.
    """

    pages: tuple[int, ...]
    priority: EvictionPriority
    users: int = 1
    key: Key | None = None
    # With data-parallel attention, the same adapter's blocks in the other pools.
    copies: tuple["Block", ...] = ()


class Pool:
    """Keeps the books only. The pages themselves are on the device, or in the host cache."""

    def __init__(self, size: int) -> None:
        self.size = size
        #: The pages that `allocate` can hand out: the free ones, and those of idle blocks.
        self.available = size
        #: Called with an adapter's digest just before that adapter is evicted.
        self.on_adapter_eviction: Callable[[str], None] = lambda digest: None
        # Pages from this one on were never used. They go last, as they may have no memory yet.
        self._first_untouched = 0
        self._free: list[int] = []
        self._published: dict[Key, Block] = {}
        # For each priority, the idle blocks from the oldest on, with the time that they went idle.
        self._idle: dict[EvictionPriority, OrderedDict[Block, int]] = {
            priority: OrderedDict() for priority in EvictionPriority
        }
        self._clock = 0  # time is counted in pages that have gone idle

    @property
    def free(self) -> int:
        """The pages that hold nothing."""
        return len(self._free) + self.size - self._first_untouched

    def idle(self) -> Iterator[Block]:
        """All idle blocks, for the statistics and for emptying the pool."""
        for blocks in self._idle.values():
            yield from blocks

    def find(self, key: Key) -> Block | None:
        return self._published.get(key)

    def allocate(self, count: int, priority: EvictionPriority) -> Block:
        """Make a block with one user, evicting if need be. The caller has checked `available`."""
        assert count <= self.available
        while self.free < count:
            self.evict(self._oldest())
        self.available -= count
        reused = [self._free.pop() for _ in range(min(count, len(self._free)))]
        untouched = range(self._first_untouched, self._first_untouched + count - len(reused))
        self._first_untouched = untouched.stop
        return Block((*reused, *untouched), priority)

    def hold(self, block: Block) -> None:
        """Add a user to a block, which keeps it from being evicted.

        A block's first user comes from `allocate`. So a prefix that is held here is being reused.
        """
        if block.users == 0:
            del self._idle[block.priority][block]
            self.available -= len(block.pages)
        if block.priority is EvictionPriority.PREFIX:
            block.priority = EvictionPriority.REUSED_PREFIX
        block.users += 1

    def release(self, block: Block) -> None:
        """Remove a user. After the last one, a published block goes idle and any other is freed."""
        block.users -= 1
        if block.users > 0:
            return
        self.available += len(block.pages)
        if block.key is None:
            self._free += block.pages
        else:
            self._clock += len(block.pages)
            self._idle[block.priority][block] = self._clock

    def publish(self, block: Block, key: Key) -> None:
        """Let others find a held block. If another block has this key already, that one stays."""
        if self._published.setdefault(key, block) is block:
            block.key = key

    def withdraw(self, block: Block) -> None:
        """Undo `publish`: nobody finds the block any more, and it is freed once it has no users.

        This is for content that is of no more use, such as an unloaded adapter or KV with NaN.
        """
        if block.key is None:
            return
        del self._published[block.key]
        block.key = None
        if block.users == 0:
            del self._idle[block.priority][block]
            self._free += block.pages

    def drop_prefixes(self) -> None:
        """Free all idle blocks of the KV cache."""
        for priority in (EvictionPriority.PREFIX, EvictionPriority.REUSED_PREFIX):
            for block in list(self._idle[priority]):
                self.withdraw(block)

    def next_to_evict(self, pages: int) -> list[Block]:
        """The idle blocks whose eviction would free so many pages, or all if they have fewer.

        It evicts nothing, so that the caller can first save their prefixes to the host cache.
        """
        blocks = []
        for block in heapq.merge(*self._idle.values(), key=self._weighted_age, reverse=True):
            if pages <= 0:
                break
            blocks.append(block)
            pages -= len(block.pages)
        return blocks

    def evict(self, block: Block) -> None:
        """Free an idle block."""
        if isinstance(block.key, str):
            self.on_adapter_eviction(block.key)
        self.withdraw(block)

    def _oldest(self) -> Block:
        return max(self._oldest_of_each_priority(), key=self._weighted_age)

    def _oldest_of_each_priority(self) -> list[Block]:
        return [next(iter(blocks)) for blocks in self._idle.values() if blocks]

    def _weighted_age(self, block: Block) -> float:
        idle_since = self._idle[block.priority][block]
        return (self._clock - idle_since + 1) / block.priority


class HostPool(Pool):
    """The host cache's pages. Here every prefix is evicted before any adapter.

    An adapter that leaves the host has to be read from its source again, which takes far longer.
    """

    def allocate_prefix(self, count: int) -> Block | None:
        """Make a block for a prefix, or return None if it could only push out an adapter."""
        while self.free < count:
            if self.available < count or self._oldest().priority is EvictionPriority.ADAPTER:
                return None
            self.evict(self._oldest())
        return self.allocate(count, EvictionPriority.PREFIX)

    def _oldest(self) -> Block:
        oldest = self._oldest_of_each_priority()
        prefixes = [block for block in oldest if block.priority is not EvictionPriority.ADAPTER]
        return max(prefixes or oldest, key=self._weighted_age)
