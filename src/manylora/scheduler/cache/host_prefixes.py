"""Keeps in the host cache the KV and the recurrent states that the pool evicts.

The *pool* is the device's pages, and a *block* is some of them that are used together. An *idle*
block is cached but not in use. To *save* one is to copy it to the host and then to evict it, and to
*restore* one is to copy it back. With data-parallel attention, each *DP group* has its own pool.

No step ever waits for a copy. Blocks are saved a little before their pages are needed, and a
request that needs more pages than are free, or needs blocks back, waits before it starts. On the
host, a prefix never pushes out an adapter. This class only keeps the books; the runner copies.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from manylora.scheduler.cache.kv_cache_manager import KVCacheManager
from manylora.scheduler.cache.pool import Block, EvictionPriority, HostPool, Key, Pool
from manylora.scheduler.cache.prefix_lookup import CachedPrefix
from manylora.scheduler.sequence import Sequence
from manylora.spec.plan import Limits, PrefixCopy

_FREE_SHARE = 8  # one page in so many is kept free, for the sequences that are running


class _Pair(NamedTuple):
    """One block in both places."""

    key: bytes
    in_pool: Block
    on_host: Block


@dataclass
class _Copy:
    dp_group: int
    pairs: list[_Pair]
    held: list[Block] = field(default_factory=list)  # the part of a prefix that was in the pool
    name: str = ""


class HostPrefixes:
    def __init__(self, limits: Limits, kv_cache: KVCacheManager, host: HostPool) -> None:
        self.restored_tokens = 0  # a running total, for the engine's metrics
        self._limits = limits
        self._kv_cache = kv_cache
        self._pools = kv_cache.pools
        self._host = host
        # One copy in each direction at a time, so that an adapter soon finds the host's pages idle.
        self._saving: _Copy | None = None
        self._restoring: _Copy | None = None
        self._numbers = count()
        self._new_copies: list[PrefixCopy] = []

    @property
    def is_restoring(self) -> bool:
        """Whether a restore holds pages. The scheduler then waits for them and does not preempt."""
        return self._restoring is not None

    def prepare(self, sequence: Sequence, prefix: CachedPrefix) -> bool:
        """Return whether a request that fits can start now. If not, a copy is under way.

        `prefix` is what the pool has of it.
        """
        if self.is_restoring:
            return False
        pool = self._pools[prefix.dp_group]
        find = partial(self._find_anywhere, prefix.dp_group)
        longest = self._kv_cache.find_prefix(sequence, prefix.dp_group, find)

        # What the request will use is held while room is made for the rest.
        wanted = [*prefix.all_blocks(), *longest.all_blocks()]
        wanted += filter(None, map(pool.find, sequence.digests))
        holds = [(pool if _is_in(pool, block) else self._host, block) for block in wanted]
        for place, block in holds:
            place.hold(block)
        pages = self._kv_cache.pages_to_start(sequence, prefix, self._limits.tokens)
        has_room = self._make_room(prefix.dp_group, pages)
        for place, block in holds:
            place.release(block)

        if has_room and longest.tokens > prefix.tokens and self._restore(longest):
            self.restored_tokens += longest.tokens - prefix.tokens
            return False
        return has_room

    def keep_pages_free(self) -> None:
        """Save idle blocks early, at every step. Running sequences would evict them unsaved."""
        for dp_group, pool in enumerate(self._pools):
            self._make_room(dp_group, pool.size // _FREE_SHARE)

    def take_copies(self) -> list[PrefixCopy]:
        """Hand over the copies planned since the last call, for the runner to start."""
        copies = self._new_copies
        self._new_copies = []
        return copies

    def copied(self, name: str) -> bool:
        """The copy of this name has ended on every rank. Returns whether it was a prefix's."""
        if self._saving is not None and self._saving.name == name:
            self._finish_save(self._saving)
            self._saving = None
            return True
        if self._restoring is not None and self._restoring.name == name:
            self._finish_restore(self._restoring)
            self._restoring = None
            return True
        return False

    # To the host

    def _make_room(self, dp_group: int, pages: int) -> bool:
        """Work towards so many free pages. Returns False if a save has to end first."""
        pool = self._pools[dp_group]
        if pool.free >= pages:
            return True
        if self._saving is not None:
            return False
        pairs = []
        for block in pool.next_to_evict(pages - pool.free):
            if not isinstance(block.key, bytes) or self._host.find(_on_host(block.key, dp_group)):
                pool.evict(block)  # an adapter, or a block that was restored before
                continue
            on_host = self._host.allocate_prefix(len(block.pages))
            if on_host is None:
                break  # the rest stays cached in the pool for as long as it can
            pairs.append(_Pair(block.key, block, on_host))
        if pairs:
            self._saving = self._start(_Copy(dp_group, pairs), to_host=True)
        return not pairs

    def _finish_save(self, copy: _Copy) -> None:
        pool = self._pools[copy.dp_group]
        for key, in_pool, on_host in copy.pairs:
            # Nothing held the block meanwhile. If it was evicted, a step may have overwritten it.
            if in_pool.key is not None:
                self._host.publish(on_host, _on_host(key, copy.dp_group))
                if in_pool.users == 0:
                    pool.evict(in_pool)
            self._host.release(on_host)

    # Back to the pool

    def _restore(self, prefix: CachedPrefix) -> bool:
        """Start to copy those of a prefix's blocks that are on the host, if they fit the pool."""
        pool = self._pools[prefix.dp_group]
        in_pool = [block for block in prefix.all_blocks() if _is_in(pool, block)]
        on_host = [block for block in prefix.all_blocks() if not _is_in(pool, block)]
        idle = [block for block in in_pool if block.users == 0]
        if sum(len(block.pages) for block in idle + on_host) > pool.available:
            return False
        for block in in_pool:
            pool.hold(block)
        pairs = []
        for block in on_host:
            assert isinstance(block.key, bytes)
            self._host.hold(block)
            target = pool.allocate(len(block.pages), EvictionPriority.REUSED_PREFIX)
            pairs.append(_Pair(block.key[1:], target, block))
        self._restoring = self._start(_Copy(prefix.dp_group, pairs, in_pool), to_host=False)
        return True

    def _finish_restore(self, copy: _Copy) -> None:
        pool = self._pools[copy.dp_group]
        for key, in_pool, on_host in copy.pairs:
            pool.publish(in_pool, key)
            pool.release(in_pool)
            self._host.release(on_host)
        for block in copy.held:
            pool.release(block)

    def _start(self, copy: _Copy, to_host: bool) -> _Copy:
        copy.name = f"prefix {next(self._numbers)}"
        pool_pages = [page for pair in copy.pairs for page in pair.in_pool.pages]
        host_pages = [page for pair in copy.pairs for page in pair.on_host.pages]
        planned = PrefixCopy(copy.name, to_host, copy.dp_group, pool_pages, host_pages)
        self._new_copies.append(planned)
        return copy

    def _find_anywhere(self, dp_group: int, key: bytes) -> Block | None:
        return self._pools[dp_group].find(key) or self._host.find(_on_host(key, dp_group))


def _on_host(key: bytes, dp_group: int) -> Key:
    """A block's key on the host. Only the ranks of its own DP group have its content."""
    return bytes([dp_group]) + key


def _is_in(pool: Pool, block: Block) -> bool:
    return block.key is not None and pool.find(block.key) is block
