"""Holds a request back while a running sequence computes the prefix that the two have in common.

The `n` samples of a prompt arrive together, and so do many requests with the same system prompt.
Each would compute all of it, since a block enters the prefix cache only when its step is committed.

With recurrent layers, a prefix can be reused only at a *snapshot*, which is those layers' state at
one position. So the running sequence is also asked for a snapshot where the two prompts part.
"""

from bisect import bisect_left
from collections.abc import Iterable

from manylora.scheduler.cache.kv_cache_manager import KVCacheManager
from manylora.scheduler.sequence import Sequence
from manylora.spec.cache import BLOCK_TOKENS

# The tokens that waiting must spare a request. Fewer will do if they are all that can be shared:
# it is then likely one of several samples, and each of them is spared as much.
_WORTH_WAITING = 64


def waits_for_prefix(
    sequence: Sequence, running: Iterable[Sequence], kv_cache: KVCacheManager
) -> bool:
    """Whether a waiting request should be passed over for now. It may ask for a snapshot.

    `sequence.prefix_source` keeps, for later calls, the running sequence that it waits for and
    the number of tokens that one must commit.
    """
    if not kv_cache.caches_prefixes or sequence.skippable_tokens < BLOCK_TOKENS:
        return False
    if sequence.prefix_source is not None:
        other, length = sequence.prefix_source
        if other.is_running and other.num_committed < length:
            return True
        sequence.prefix_source = None

    for other in running:
        if other.num_committed >= len(other.request.prompt):
            continue
        shared = _shared_tokens(sequence, other)
        shares_all = sequence.skippable_tokens - shared < BLOCK_TOKENS
        worth_waiting = BLOCK_TOKENS if shares_all else _WORTH_WAITING
        if shared < max(other.num_committed, worth_waiting):
            continue
        cached = kv_cache.find_prefix(sequence, other.dp_group).tokens
        if shared - cached >= worth_waiting:
            if kv_cache.takes_snapshots:
                # A snapshot enters the cache when the chunk that starts from it is committed.
                shared = kv_cache.ask_for_snapshot(other, shared) + 1
            sequence.prefix_source = (other, shared)
            return True
    return False


def _shared_tokens(sequence: Sequence, other: Sequence) -> int:
    """The tokens in the whole blocks that both begin with. Each one's last token is left out."""
    blocks = min(sequence.skippable_tokens, len(other.request.prompt) - 1) // BLOCK_TOKENS

    def differs(block: int) -> bool:
        return sequence.block_hashes[block] != other.block_hashes[block]

    if blocks == 0 or differs(0):  # the usual case, which needs no further hashing
        return 0
    return bisect_left(range(blocks), True, key=differs) * BLOCK_TOKENS
