"""Cache groups: the layers that keep the same tokens, and how many pages that takes.

A *block* is what one group keeps for 16 consecutive tokens of one sequence. It takes one page of
the pool, or several if the group has more layers than a page holds. A sequence has a *block table*
in each group, which lists the pages of the blocks that it still needs.

The *pool* is the paged device memory that the KV cache and adapters share.
"""

from bisect import bisect_right
from collections.abc import Sequence

import msgspec

BLOCK_TOKENS = 16
#: In a model with recurrent layers, the most states that a sequence needs at once: the snapshot
#: that it starts from, its own, and one to roll back to.
MOST_STATES = 3
_MOST_BLOCKS = 2**27  # a sequence's positions are int32


class CacheSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What one layer keeps of each token. Layers with equal specs form a cache group."""

    window: int | None  # the tokens that a token sees, itself included; None for all
    kv_heads: int  # on all ranks together
    head_dim: int
    planes: int  # 2 for a key and a value, or 1 where the key is the value too


class CacheGroup(msgspec.Struct, frozen=True, kw_only=True):
    """Layers whose blocks are allocated, cached and freed together.

    A kind of cache is defined by which earlier blocks a token reads: `first_block` and
    `blocks_held`. Prefix hits, freeing and the longest sequence all follow from those two.
    """

    window: int | None = None  # the tokens that a token sees, itself included; None for all
    pages_per_block: int = 1
    layers: tuple[int, ...] = (0,)

    def first_block(self, position: int) -> int:
        """The earliest block that the token at this position reads."""
        if self.window is None:
            return 0
        return max(position + 1 - self.window, 0) // BLOCK_TOKENS

    def blocks_held(self, length: int, step_tokens: int = 1) -> int:
        """The most blocks that a sequence holds at once on its way to `length` tokens.

        `step_tokens` is how many of its tokens are computed together.
        """
        all_blocks = blocks_for(length)
        if self.window is None:
            return all_blocks
        # The visible tokens may start on the last position of a block.
        visible = self.window - 1 + step_tokens
        return min(all_blocks, blocks_for(visible + BLOCK_TOKENS - 1))


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def pages_held(groups: Sequence[CacheGroup], length: int, step_tokens: int = 1) -> int:
    """The pages that a sequence needs in all groups together to reach `length` tokens."""
    return sum(group.blocks_held(length, step_tokens) * group.pages_per_block for group in groups)


def longest_sequence(
    groups: Sequence[CacheGroup], pages: int, state_pages: int = 0, step_tokens: int = 1
) -> int:
    """The most tokens that one sequence can reach with this many pages.

    If every group has a window and the windows fit, that is more than any model's context.
    `state_pages` is the size of one recurrent state, and `step_tokens` is how many tokens must be
    computed together.
    """
    pages -= MOST_STATES * state_pages
    block_counts = range(1, _MOST_BLOCKS)
    fitting = bisect_right(
        block_counts, pages, key=lambda n: pages_held(groups, n * BLOCK_TOKENS, step_tokens)
    )
    return fitting * BLOCK_TOKENS
