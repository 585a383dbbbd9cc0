"""The pools of all attention groups, as adapters see them.

Experts work on every group's tokens, so an adapter is in all pools or in none.
"""

from collections.abc import Callable, Iterator

from manylora.scheduler.pool import Block, Pool, Worth


class Mirror:
    """It takes the calls of a `Pool`. Its blocks are the first pool's, and name their twins."""

    def __init__(self, pools: list[Pool], on_eviction: Callable[[str], None]) -> None:
        self._pools, self._on_eviction = pools, on_eviction
        self.size, self.find = pools[0].size, pools[0].find
        for pool in pools:
            pool.on_eviction = self._evict

    @property
    def available(self) -> int:
        return min(pool.available for pool in self._pools)

    def allocate(self, count: int, worth: Worth) -> Block:
        first, *twins = [pool.allocate(count, worth) for pool in self._pools]
        first.twins = tuple(twins)
        return first

    def hold(self, block: Block) -> None:
        for pool, each in self._each(block):
            pool.hold(each)

    def release(self, block: Block) -> None:
        for pool, each in self._each(block):
            pool.release(each)

    def publish(self, block: Block, key: str) -> None:
        for pool, each in self._each(block):
            pool.publish(each, key)

    def withdraw(self, block: Block) -> None:
        for pool, each in self._each(block):
            pool.withdraw(each)

    def _evict(self, digest: str) -> None:
        if block := self.find(digest):
            self.withdraw(block)
        self._on_eviction(digest)

    def _each(self, block: Block) -> Iterator[tuple[Pool, Block]]:
        return zip(self._pools, (block, *block.twins), strict=True)
