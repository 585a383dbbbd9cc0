"""Looks up, allocates, publishes and frees the KV cache's blocks on the scheduler's behalf.

A model's layers fall into cache groups (see `spec.cache`), and a running sequence has a block table
in each. If some layers are recurrent, it has a state too (see `recurrent_state.py`). The scheduler
thinks in tokens and pages, and never asks what kind a group is.

To *publish* a block is to enter it in the prefix cache, and to *withdraw* it is to take it out. A
*snapshot* is a recurrent state that is cached at one position; without one, such a model cannot
skip a prefix. A *chunk* is the tokens of one sequence in one step.
"""

from functools import lru_cache, partial

from manylora.scheduler.cache.block_table import BlockTable
from manylora.scheduler.cache.pool import EvictionPriority, Pool
from manylora.scheduler.cache.prefix_lookup import CachedPrefix, Find, PrefixLookup, block_key
from manylora.scheduler.cache.recurrent_state import RecurrentState
from manylora.scheduler.cache.snapshot_positions import add_position, initial_positions
from manylora.scheduler.sequence import Sequence
from manylora.spec.cache import BLOCK_TOKENS, CacheGroup, blocks_for, longest_sequence, pages_held
from manylora.spec.plan import Chunk


class KVCacheManager:
    def __init__(
        self,
        pools: list[Pool],
        groups: tuple[CacheGroup, ...],
        state_pages: int,
        prefix_caching: bool,
    ) -> None:
        """There is one pool, or with data-parallel attention one for each DP group of ranks."""
        self.pools = pools
        self.groups = groups
        self.state_pages = state_pages  # that one recurrent state takes; 0 without such layers
        self.caches_prefixes = prefix_caching
        #: Whether a prefix is a hit only where a sequence has stopped to take a snapshot.
        self.takes_snapshots = state_pages > 0 and prefix_caching
        self._has_windows = any(group.window for group in groups)
        #: The most tokens that one sequence can reach with so many pages.
        self.longest_sequence = lru_cache(256)(
            partial(longest_sequence, groups, state_pages=state_pages)
        )

    def kv_pages(self, length: int) -> int:
        """The pages that the KV of `length` tokens holds, if none of it is shared."""
        return pages_held(self.groups, length)

    # Starting a sequence

    def find_prefix(
        self, sequence: Sequence, dp_group: int, find: Find | None = None
    ) -> CachedPrefix:
        """Find the longest cached prefix in a DP group's pool, or wherever `find` looks.

        `host_prefixes.py` passes a `find` that also sees the blocks in host memory.
        """
        length = sequence.skippable_tokens // BLOCK_TOKENS if self.caches_prefixes else 0
        lookup = PrefixLookup(sequence, self.groups, find or self.pools[dp_group].find)
        return lookup.longest(dp_group, length, needs_snapshot=self.state_pages > 0)

    def pages_to_start(self, sequence: Sequence, prefix: CachedPrefix, step_tokens: int) -> int:
        """The available pages that a sequence would use up to compute `step_tokens` at a time."""
        shared = [block for blocks in prefix.blocks for block in blocks if block.users > 0]
        needed = pages_held(self.groups, sequence.num_tokens, step_tokens)
        # Besides its own states there is a snapshot: the one that it starts from, or its first.
        needed += (_own_states(sequence) + 1) * self.state_pages
        if prefix.snapshot is not None and prefix.snapshot.users > 0:
            shared.append(prefix.snapshot)
        return needed - sum(len(block.pages) for block in shared)

    def hold_prefix(self, sequence: Sequence, prefix: CachedPrefix) -> None:
        """Give a sequence its block tables, with the cached blocks in them.

        Call it before anything is allocated, which could evict those blocks.
        """
        sequence.dp_group = prefix.dp_group
        sequence.num_computed = prefix.tokens
        sequence.num_committed = prefix.tokens
        for group, blocks in zip(self.groups, prefix.blocks, strict=True):
            for block in blocks:
                self.pools[prefix.dp_group].hold(block)
            table = BlockTable(group, group.first_block(prefix.tokens))
            table.extend(blocks)
            sequence.block_tables.append(table)
        if self.state_pages > 0:
            sequence.state = self._start_state(sequence, prefix)

    def allocate_prompt(self, sequence: Sequence) -> None:
        """Allocate the least with which a sequence that has just started can finish its prompt.

        That is all of the prompt's blocks with full attention, and one window's otherwise.
        """
        for table in sequence.block_tables:
            held = table.group.blocks_held(sequence.num_tokens, sequence.needed_step_tokens)
            self._extend(sequence, table, min(table.first + held, blocks_for(sequence.num_tokens)))
        sequence.num_allocated = BLOCK_TOKENS * min(table.end for table in sequence.block_tables)
        if sequence.state is not None:
            for _ in range(_own_states(sequence)):
                sequence.state.add_spare()

    # While it runs

    def pages_to_reach(self, sequence: Sequence, length: int, step_tokens: int) -> int:
        """How many more pages a running sequence will hold on its way to `length` tokens.

        Admission reserves them before it starts another sequence. `step_tokens` is how many tokens
        are computed together, which a sliding window must hold besides its own.
        """
        pages = 0
        for table in sequence.block_tables:
            missing = table.group.blocks_held(length, step_tokens) - len(table.blocks)
            if missing > 0:
                pages += missing * table.group.pages_per_block
        if sequence.state is not None and sequence.state.wanted_snapshots:
            pages += self.state_pages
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

    def plan_chunk(
        self, sequence: Sequence, start: int, end: int, samples: bool
    ) -> tuple[tuple[bytes, ...], bytes]:
        """Return the pages of a chunk: a block table for each cache group, and those of its state.

        A recurrent state moves on to `end`. If the chunk `samples` a token and may be paused, the
        state before it is kept for `roll_back`.
        """
        block_tables = tuple([table.pages_for(start, end) for table in sequence.block_tables])
        state_pages = b""
        if sequence.state is not None:
            state_pages = sequence.state.advance(end, keep_source=samples and sequence.may_pause)
        return block_tables, state_pages

    def plan_drafts(self, sequence: Sequence, chunk: Chunk, drafts: list[int]) -> None:
        """Add guessed tokens to the chunk that was just planned, as many as there are pages for.

        The KV of a draft that is not accepted is simply overwritten later.
        """
        first = chunk.start + 1
        end = first + len(drafts)
        if self.takes_snapshots:  # A snapshot is taken where a chunk starts, at a block's border.
            end = min(end, blocks_for(first) * BLOCK_TOKENS)
        self.allocate(sequence, end)
        end = min(end, sequence.num_allocated)
        if sequence.state is not None:
            chunk.draft_state_pages = sequence.state.add_drafts(end - first)
            end = first + len(chunk.draft_state_pages)
        chunk.drafts = tuple(drafts[: end - first])
        tables = sequence.block_tables
        chunk.block_tables = tuple([table.pages_for(chunk.start, end) for table in tables])

    def keep_drafts(self, sequence: Sequence, accepted: int) -> None:
        """Go on from the recurrent state after so many drafts of the step that has just ended."""
        assert sequence.state is not None
        sequence.state.keep_drafts(accepted)

    def ask_for_snapshot(self, sequence: Sequence, position: int) -> int:
        """Have a running sequence take a snapshot at a position or just before. Returns where.

        It is for a waiting sequence that shares the prompt up to there, and will start from it.
        """
        assert sequence.state is not None
        return add_position(sequence.state.wanted_snapshots, position, sequence.num_computed)

    def roll_back(self, sequence: Sequence) -> None:
        """Prepare to compute the last planned token again. Its KV is simply overwritten.

        The scheduler calls this when it pauses a sequence whose grammar mask is late.
        """
        if sequence.state is not None:
            sequence.state.roll_back()

    def commit(self, sequence: Sequence, start: int, length: int) -> None:
        """Note that a chunk from `start` has ended, and that the first `length` tokens are final.

        Full blocks enter the prefix cache, and blocks that no later token reads are released.
        """
        pool = self.pools[sequence.dp_group]
        if self.caches_prefixes:
            for index in range(sequence.num_committed // BLOCK_TOKENS, length // BLOCK_TOKENS):
                for number, table in enumerate(sequence.block_tables):
                    pool.publish(table[index], block_key(sequence, index, number))
        sequence.num_committed = length
        if sequence.state is not None:
            sequence.state.commit(start)
        if self._has_windows:
            for table in sequence.block_tables:
                first_needed = table.group.first_block(length)
                if first_needed > table.first:
                    for block in table.remove_before(first_needed):
                        pool.release(block)

    def releases_on_commit(self, sequence: Sequence) -> bool:
        """Whether the sequence will release blocks when its steps in flight are committed.

        If so, a scheduler that is short of pages waits for them instead of preempting.
        """
        if sequence.state is not None and sequence.state.releases_on_commit:
            return True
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
        if sequence.state is not None:
            sequence.state.free()
            sequence.state = None

    def _start_state(self, sequence: Sequence, prefix: CachedPrefix) -> RecurrentState:
        pool = self.pools[prefix.dp_group]
        state = RecurrentState(
            pool, self.state_pages, prefix.snapshot, prefix.tokens, sequence.block_hashes
        )
        if self.takes_snapshots:
            request = sequence.request
            state.wanted_snapshots = initial_positions(request, prefix.tokens, prefix.kv_tokens)
            state.answer_start = len(request.prompt)
        return state

    def _extend(self, sequence: Sequence, table: BlockTable, end: int) -> None:
        pool = self.pools[sequence.dp_group]
        pages = table.group.pages_per_block
        table.extend([pool.allocate(pages, EvictionPriority.PREFIX) for _ in range(table.end, end)])


def _own_states(sequence: Sequence) -> int:
    """How many recurrent states a sequence writes to.

    One that may be paused for a late grammar mask alternates between two, to take a token back.
    """
    return 2 if sequence.may_pause else 1
