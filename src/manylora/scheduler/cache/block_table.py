"""The blocks that one sequence holds in one cache group.

A *cache group* is layers that keep the same tokens. A *block* is 16 tokens of their KV, in one page
of device memory or several.
"""

from array import array

from manylora.scheduler.cache.pool import Block
from manylora.spec.cache import CacheGroup, blocks_for


class BlockTable:
    """Block i holds the tokens from 16 * i on. The table has the blocks from `first` up to `end`.

    With full attention `first` stays 0. With a sliding window it follows the window.
    """

    __slots__ = ("_pages", "blocks", "first", "group")

    def __init__(self, group: CacheGroup, first: int) -> None:
        self.group = group
        self.first = first
        self.blocks: list[Block] = []
        self._pages = b""  # the blocks' page numbers as int32, ready to be sent to the device

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def __getitem__(self, index: int) -> Block:
        return self.blocks[index - self.first]

    def extend(self, blocks: list[Block]) -> None:
        self.blocks += blocks
        self._pages += array("i", [page for block in blocks for page in block.pages]).tobytes()

    def remove_before(self, index: int) -> list[Block]:
        """Take the blocks before this one out of the table, and return them."""
        removed = self.blocks[: index - self.first]
        del self.blocks[: index - self.first]
        self._pages = self._pages[self._byte_offset(index) :]
        self.first = index
        return removed

    def pages_for(self, start: int, end: int) -> bytes:
        """The table for a chunk of the tokens from `start` up to `end`, as `Chunk` takes it."""
        if self.group.window is None:
            return self._pages
        first_read = self.group.first_block(start)
        return self._pages[self._byte_offset(first_read) : self._byte_offset(blocks_for(end))]

    def _byte_offset(self, index: int) -> int:
        return 4 * self.group.pages_per_block * (index - self.first)
