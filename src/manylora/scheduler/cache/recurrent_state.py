"""The state of one sequence's recurrent layers, and the snapshots that it leaves in the cache.

A state sums up all tokens so far, and takes one block of the pool. Each chunk reads a *source*
state and writes a *destination*, which are usually the same block. A prefix can be skipped only if
there is a *snapshot*: a state at exactly that position, which no chunk writes any more. Taking one
copies nothing. A chunk just ends there, and the next one is given another destination.

A state can be as large as the KV of a thousand tokens, so snapshots are taken only where they pay:
at a few places in a prompt (see `snapshot_positions.py`), and at an answer's latest block border.

A *chunk* is the tokens of one sequence in one step. It is *committed* when that step's result is
in.
"""

from array import array
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from manylora.scheduler.cache.block_hashes import BlockHashes
from manylora.scheduler.cache.pool import Block, EvictionPriority, Pool
from manylora.spec.cache import BLOCK_TOKENS


def snapshot_key(hashes: BlockHashes, position: int) -> bytes:
    """The key of the state after `position` tokens, which must be a whole number of blocks."""
    return hashes[position // BLOCK_TOKENS - 1] + b"state"


class _Source(NamedTuple):
    position: int  # the tokens that it sums up
    block: Block | None  # None at position 0, where the state is zeros
    is_snapshot: bool


class RecurrentState:
    """It lasts from a sequence's start until it ends or is preempted."""

    def __init__(
        self, pool: Pool, pages: int, snapshot: Block | None, position: int, hashes: BlockHashes
    ) -> None:
        """The sequence starts from a `snapshot` of `position` tokens, which this holds."""
        if snapshot is not None:
            pool.hold(snapshot)
        self._pool = pool
        self._pages = pages
        self._hashes = hashes
        #: The positions in the prompt at which a chunk is to end, for a snapshot.
        self.wanted_snapshots: set[int] = set()
        #: From this position on, the latest block border has a snapshot. None means that none does.
        self.answer_start: int | None = None

        self._current = _Source(position, snapshot, is_snapshot=snapshot is not None)
        self._previous = self._current  # the source of the latest chunk
        self._spares: list[Block] = []  # blocks that hold nothing, for the next destinations
        self._after_drafts: list[Block] = []  # the state after each guessed token of a step
        self._being_read: deque[_Source] = deque()  # snapshots that chunks in flight start from
        self._answer_snapshot: Block | None = None  # in the cache, and not held
        self._in_place_pages = b""  # what `advance` returns while it updates the state in place

    def add_spare(self) -> None:
        """Allocate a destination. A sequence needs one, and two if it can be rolled back."""
        self._spares.append(self._pool.allocate(self._pages, EvictionPriority.PREFIX))

    @property
    def releases_on_commit(self) -> bool:
        """Whether a chunk in flight reads a snapshot, which its commit will release.

        A scheduler that is short of pages then waits for that, and preempts nothing yet.
        """
        return bool(self._being_read)

    def blocks(self) -> list[Block]:
        """One entry for each hold that this has on a block."""
        sources = [self._current, *self._being_read]
        in_use = [source.block for source in sources if source.block is not None]
        return in_use + self._spares + self._after_drafts

    def advance(self, end: int, keep_source: bool) -> bytes:
        """Plan a chunk that reaches up to `end`, and return its `Chunk.state_pages`.

        With `keep_source`, the chunk can be taken back by `roll_back`.
        """
        source = self._current
        if self._wants_snapshot(source) and self._pool.available >= self._pages:
            self.add_spare()
            source = source._replace(is_snapshot=True)
        self.wanted_snapshots.discard(source.position)
        self._previous = source

        if source.block is not None and not source.is_snapshot and not keep_source:
            self._current = _Source(end, source.block, is_snapshot=False)
            return self._in_place_pages

        destination = self._spares.pop()
        self._current = _Source(end, destination, is_snapshot=False)
        if source.is_snapshot:
            self._being_read.append(source)
        elif source.block is not None:
            # Steps run in order, so a later chunk may overwrite it without waiting for a commit.
            self._spares.append(source.block)
        source_pages = (-1,) * self._pages if source.block is None else source.block.pages
        self._in_place_pages = array("i", destination.pages * 2).tobytes()
        return array("i", source_pages + destination.pages).tobytes()

    def add_drafts(self, count: int) -> tuple[bytes, ...]:
        """Plan up to `count` guessed tokens after the latest chunk, and return their pages.

        Any of them may be the last to be accepted, so each leaves its state in a block of its own.
        """
        assert self._current.block is not None
        for _ in range(min(count, self._pool.available // self._pages)):
            self._after_drafts.append(self._pool.allocate(self._pages, EvictionPriority.PREFIX))
        steps = pairwise([self._current.block, *self._after_drafts])
        return tuple(array("i", before.pages + after.pages).tobytes() for before, after in steps)

    def keep_drafts(self, accepted: int) -> None:
        """Their step has ended. Keep the state after so many drafts, and release the others."""
        unused = self._after_drafts
        self._after_drafts = []
        if accepted > 0:
            assert self._current.block is not None
            kept = unused.pop(accepted - 1)
            unused.append(self._current.block)
            self._current = _Source(self._current.position + accepted, kept, is_snapshot=False)
            self._in_place_pages = array("i", kept.pages * 2).tobytes()
        for block in unused:
            self._pool.release(block)

    def roll_back(self) -> None:
        """Take back the latest chunk, which kept its source, so that it can run again.

        This happens when the chunk cannot sample because its grammar's mask is late.
        """
        source = self._previous
        assert self._current.block is not None and self._current.block is not source.block
        self._spares.append(self._current.block)
        if source.block is not None and source.is_snapshot:
            self._pool.hold(source.block)  # the chunk's own hold ends when it is committed
        elif source.block is not None:
            self._spares.remove(source.block)
            self._in_place_pages = array("i", source.block.pages * 2).tobytes()
        self._current = source

    def commit(self, start: int) -> None:
        """A chunk from this position has ended. If it read a snapshot, leave that to the cache."""
        if not self._being_read or self._being_read[0].position != start:
            return
        snapshot = self._being_read.popleft().block
        assert snapshot is not None
        self._pool.publish(snapshot, snapshot_key(self._hashes, start))
        self._pool.release(snapshot)
        if self.answer_start is not None and start >= self.answer_start:
            # An answer keeps only its latest snapshot, unless another request has used the last.
            last = self._answer_snapshot
            if last not in (None, snapshot) and last.priority is EvictionPriority.PREFIX:
                self._pool.withdraw(last)
            self._answer_snapshot = snapshot

    def free(self) -> None:
        for block in self.blocks():
            self._pool.release(block)

    def _wants_snapshot(self, source: _Source) -> bool:
        if source.position % BLOCK_TOKENS != 0 or source.block is None or source.is_snapshot:
            return False
        in_answer = self.answer_start is not None and source.position >= self.answer_start
        return in_answer or source.position in self.wanted_snapshots
