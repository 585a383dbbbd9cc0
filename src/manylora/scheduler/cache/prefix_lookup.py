"""Finds how much of a sequence need not be computed.

A *block* is 16 tokens of KV in one *cache group*, which is the layers that keep the same tokens. A
*snapshot* is a recurrent state that is cached at one position; without one, such a model cannot
skip a prefix. With data-parallel attention, each *DP group* of ranks has a cache of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

from manylora.scheduler.cache.pool import Block
from manylora.scheduler.cache.recurrent_state import snapshot_key
from manylora.scheduler.sequence import Sequence
from manylora.spec.cache import BLOCK_TOKENS, CacheGroup

Find = Callable[[bytes], Block | None]  # the cached block with this key


@dataclass(frozen=True)
class CachedPrefix:
    """The start of a sequence that need not be computed, as found in one DP group's cache."""

    dp_group: int
    tokens: int
    blocks: list[list[Block]]  # for each cache group, the blocks that the next token reads
    snapshot: Block | None  # the recurrent state after those tokens
    # How far the KV is cached. If that is beyond `tokens`, another prompt parts from this there.
    kv_tokens: int

    def all_blocks(self) -> list[Block]:
        """From the prefix's end to its start, which is the order in which to evict them."""
        kv_blocks = [block for blocks in self.blocks for block in reversed(blocks)]
        return kv_blocks if self.snapshot is None else [self.snapshot, *kv_blocks]


def block_key(sequence: Sequence, index: int, group_number: int) -> bytes:
    """Each cache group has a block of its own for the same tokens."""
    return sequence.block_hashes[index] + bytes([group_number])


@dataclass(frozen=True)
class PrefixLookup:
    """One sequence's search in one cache. Lengths are in blocks."""

    sequence: Sequence
    groups: tuple[CacheGroup, ...]
    find: Find

    def longest(self, dp_group: int, length: int, needs_snapshot: bool) -> CachedPrefix:
        """The longest prefix, up to `length`, that has all that the next token reads."""
        length, blocks = self._find_kv(length)
        kv_length = length
        snapshot = None
        while needs_snapshot and length > 0:
            snapshot_length, snapshot = self._find_snapshot(length)
            length, blocks = self._find_kv(snapshot_length)
            if length == snapshot_length:
                break
            snapshot = None  # the KV of a window before it is gone, so an earlier one is needed
        return CachedPrefix(
            dp_group, length * BLOCK_TOKENS, blocks, snapshot, kv_length * BLOCK_TOKENS
        )

    def _find_kv(self, length: int) -> tuple[int, list[list[Block]]]:
        """The longest prefix of at most `length` blocks whose KV is cached, and its blocks."""
        found: list[list[Block]] = []
        while len(found) < len(self.groups):
            cut = self.sequence.cut_at_or_before(length * BLOCK_TOKENS)
            if cut < length * BLOCK_TOKENS:  # It would end inside an image that is computed whole.
                length = cut // BLOCK_TOKENS
                continue
            number = len(found)
            first = self.groups[number].first_block(length * BLOCK_TOKENS)
            blocks = self._find_run(number, range(first, length))
            if first + len(blocks) == length:
                found.append(blocks)
            else:
                # Every longer prefix reads the missing block too. A shorter one has its windows
                # further back, so all groups are looked up again.
                length = first + len(blocks)
                found = []
        return length, found

    def _find_snapshot(self, length: int) -> tuple[int, Block | None]:
        """The longest prefix of at most `length` blocks that has a snapshot, and that snapshot."""
        for blocks in range(length, 0, -1):
            snapshot = self.find(snapshot_key(self.sequence.block_hashes, blocks * BLOCK_TOKENS))
            if snapshot is not None:
                return blocks, snapshot
        return 0, None

    def _find_run(self, group_number: int, indices: range) -> list[Block]:
        """One group's cached blocks at these indices, up to the first that is missing."""
        blocks = []
        for index in indices:
            block = self.find(block_key(self.sequence, index, group_number))
            if block is None:
                break
            blocks.append(block)
        return blocks
