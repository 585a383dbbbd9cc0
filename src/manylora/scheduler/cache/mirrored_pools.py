"""Several pools that hold the same adapters.

With data-parallel attention, each DP group of ranks has a pool of its own for its sequences. The
experts on every rank work on the tokens of all groups, so an adapter must be in all pools or in
none. Without data-parallel attention there is one pool, and this class only passes calls on.

A *pool* is the device's pages. An adapter is one *block* of them, which is found by its *digest*,
the hash of its content.
"""

from collections.abc import Callable, Iterator

from manylora.scheduler.cache.pool import Block, EvictionPriority, Pool


class MirroredPools:
    """Has the methods of `Pool`, and applies each to every pool.

    The blocks that it takes and returns are the first pool's. Their `copies` are the others'.
    """

    def __init__(self, pools: list[Pool], on_eviction: Callable[[str], None]) -> None:
        """`on_eviction` gets the digest of each evicted adapter, once for all pools."""
        self._pools = pools
        self._on_eviction = on_eviction
        self.size = pools[0].size
        self.find = pools[0].find
        for pool in pools:
            pool.on_adapter_eviction = self._evict_everywhere

    @property
    def available(self) -> int:
        return min(pool.available for pool in self._pools)

    def allocate(self, count: int, priority: EvictionPriority) -> Block:
        first, *copies = [pool.allocate(count, priority) for pool in self._pools]
        first.copies = tuple(copies)
        return first

    def hold(self, block: Block) -> None:
        for pool, copy in self._in_each_pool(block):
            pool.hold(copy)

    def release(self, block: Block) -> None:
        for pool, copy in self._in_each_pool(block):
            pool.release(copy)

    def publish(self, block: Block, digest: str) -> None:
        for pool, copy in self._in_each_pool(block):
            pool.publish(copy, digest)

    def withdraw(self, block: Block) -> None:
        for pool, copy in self._in_each_pool(block):
            pool.withdraw(copy)

    def _evict_everywhere(self, digest: str) -> None:
        """One pool is about to evict this adapter, which makes the other copies useless."""
        block = self.find(digest)
        if block is not None:
            self.withdraw(block)
        self._on_eviction(digest)

    def _in_each_pool(self, block: Block) -> Iterator[tuple[Pool, Block]]:
        return zip(self._pools, (block, *block.copies), strict=True)
