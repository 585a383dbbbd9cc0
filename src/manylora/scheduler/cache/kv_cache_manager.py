"""Looks up, allocates, publishes and frees the KV cache's blocks on the scheduler's behalf.

A model's layers fall into cache groups (see `spec.cache`), and a running sequence has a block table
in each. The scheduler thinks in tokens and pages, and never asks what kind a group is.
"""

from dataclasses import dataclass
from functools import lru_cache, partial

from manylora.scheduler.cache.block_table import BlockTable
from manylora.scheduler.cache.pool import Block, EvictionPriority, Pool
from manylora.scheduler.sequence import Sequence
from manylora.spec.cache import BLOCK_TOKENS, CacheGroup, blocks_for, longest_sequence, pages_held


@dataclass(frozen=True)
class CachedPrefix:
    """The start of a sequence that need not be computed, as found in one DP group's pool."""

    dp_group: int
    tokens: int
    blocks: list[list[Block]]  # for each cache group, the blocks that the next token reads


class KVCacheManager:
    def __init__(
        self, pools: list[Pool], groups: tuple[CacheGroup, ...], prefix_caching: bool
    ) -> None:
        """There is one pool, or with data-parallel attention one for each DP group of ranks."""
        self.pools = pools
        self.groups = groups
        self._prefix_caching = prefix_caching
        self._has_windows = any(group.window for group in groups)
        #: The most tokens that one sequence can reach with so many pages.
        self.longest_sequence = lru_cache(256)(partial(longest_sequence, groups))

    # Starting a sequence

    def find_prefix(self, sequence: Sequence, dp_group: int) -> CachedPrefix:
        """Find the longest prefix after which every group has what the next token reads."""
        # The last token is always computed, for its logits. So is a prompt that is being scored.
        length = (sequence.num_tokens - 1) // BLOCK_TOKENS
        if sequence.prompt_logprobs is not None or not self._prefix_caching:
            length = 0
        found: list[list[Block]] = []
        while len(found) < len(self.groups):
            number = len(found)
            first = self.groups[number].first_block(length * BLOCK_TOKENS)
            blocks = self._find_run(sequence, dp_group, number, range(first, length))
            if first + len(blocks) == length:
                found.append(blocks)
            else:
                # Every longer prefix reads the missing block too. A shorter one has its windows
                # further back, so all groups are looked up again.
                length = first + len(blocks)
                found = []
        return CachedPrefix(dp_group, length * BLOCK_TOKENS, found)

    def pages_to_start(self, sequence: Sequence, prefix: CachedPrefix, step_tokens: int) -> int:
        """The available pages that a sequence would use up to compute `step_tokens` at a time."""
        shared = [block for blocks in prefix.blocks for block in blocks if block.users > 0]
        needed = pages_held(self.groups, sequence.num_tokens, step_tokens)
        return needed - sum(len(block.pages) for block in shared)

    def hold_prefix(self, sequence: Sequence, prefix: CachedPrefix) -> None:
        """Give a sequence its block tables, with the cached blocks in them.

        Call it before anything is allocated, which could evict those blocks.
        """
        sequence.dp_group = prefix.dp_group
        sequence.num_computed = prefix.tokens
        sequence.num_published_blocks = prefix.tokens // BLOCK_TOKENS
        for group, blocks in zip(self.groups, prefix.blocks, strict=True):
            for block in blocks:
                self.pools[prefix.dp_group].hold(block)
            table = BlockTable(group, group.first_block(prefix.tokens))
            table.extend(blocks)
            sequence.block_tables.append(table)

    def allocate_prompt(self, sequence: Sequence) -> None:
        """Allocate the least with which a sequence that has just started can finish its prompt.

        That is all of the prompt's blocks with full attention, and one window's otherwise.
        """
        for table in sequence.block_tables:
            wanted = table.first + table.group.blocks_held(sequence.num_tokens)
            self._extend(sequence, table, min(wanted, blocks_for(sequence.num_tokens)))
        sequence.num_allocated = BLOCK_TOKENS * min(table.end for table in sequence.block_tables)

    # While it runs

    def pages_to_reach(self, sequence: Sequence, length: int, step_tokens: int) -> int:
        """How many more pages a running sequence will hold on its way to `length` tokens."""
        pages = 0
        for table in sequence.block_tables:
            missing = table.group.blocks_held(length, step_tokens) - len(table.blocks)
            if missing > 0:
                pages += missing * table.group.pages_per_block
        return pages

    def allocate(self, sequence: Sequence, length: int) -> bool:
        """Add blocks towards `length` tokens while pages last. Returns whether they got there."""
        while sequence.num_allocated < length:
            end = sequence.num_allocated // BLOCK_TOKENS + 1
            short = [table for table in sequence.block_tables if table.end < end]
            pages = sum(table.group.pages_per_block for table in short)
            if pages > self.pools[sequence.dp_group].available:
                return False
            for table in short:
                self._extend(sequence, table, end)
            sequence.num_allocated = end * BLOCK_TOKENS
        return True

    def commit(self, sequence: Sequence, length: int) -> None:
        """Note that the KV of the first `length` tokens is final.

        Full blocks enter the prefix cache, and blocks that no later token reads are released.
        """
        pool = self.pools[sequence.dp_group]
        while self._prefix_caching and sequence.num_published_blocks < length // BLOCK_TOKENS:
            index = sequence.num_published_blocks
            for number, table in enumerate(sequence.block_tables):
                pool.publish(table[index], _key(sequence, index, number))
            sequence.num_published_blocks += 1
        if self._has_windows:
            for table in sequence.block_tables:
                first_needed = table.group.first_block(length)
                if first_needed > table.first:
                    for block in table.remove_before(first_needed):
                        pool.release(block)

    def releases_on_commit(self, sequence: Sequence) -> bool:
        """Whether blocks will leave a window when the sequence's steps in flight are committed."""
        return any(
            table.group.first_block(sequence.num_computed) > table.first
            for table in sequence.block_tables
        )

    # Ending it

    def withdraw(self, sequence: Sequence) -> None:
        """Take a sequence's blocks out of the prefix cache, because they may hold NaN."""
        for table in sequence.block_tables:
            for block in table.blocks:
                self.pools[sequence.dp_group].withdraw(block)

    def free(self, sequence: Sequence) -> None:
        """Release all of a sequence's blocks. The published ones stay cached until evicted."""
        pool = self.pools[sequence.dp_group]
        tables = sequence.block_tables
        # The block that is released first is evicted first. Going backwards through all groups
        # together means that a prefix shrinks from its end, and that the rest is still a hit.
        first = min(table.first for table in tables)
        for index in reversed(range(first, max(table.end for table in tables))):
            for table in tables:
                if table.first <= index < table.end:
                    pool.release(table[index])
        sequence.block_tables = []
        sequence.num_allocated = 0

    def _find_run(
        self, sequence: Sequence, dp_group: int, group_number: int, indices: range
    ) -> list[Block]:
        """One group's cached blocks at these indices, up to the first that is missing."""
        blocks = []
        for index in indices:
            block = self.pools[dp_group].find(_key(sequence, index, group_number))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _extend(self, sequence: Sequence, table: BlockTable, end: int) -> None:
        pool = self.pools[sequence.dp_group]
        pages = table.group.pages_per_block
        table.extend([pool.allocate(pages, EvictionPriority.PREFIX) for _ in range(table.end, end)])


def _key(sequence: Sequence, index: int, group_number: int) -> bytes:
    """Each cache group has a block of its own for the same tokens."""
    return sequence.block_hashes[index] + bytes([group_number])
