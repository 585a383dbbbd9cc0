"""Causal attention over the paged KV cache, with an online softmax as in FlashAttention.

Threads run `attend` once for each *task*: a KV head and a *tile*, a few rows of one sequence.
Arguments are raw pointers; `load` and `store` move a SIMD vector of up to LANES elements.
"""

import math

from numba import float32, int64

from manylora.ops.cpu.kernels.arguments import RECORD_WORDS, Floats, Items, Words
from manylora.ops.cpu.kernels.tiles import DOT_ROWS, TILE_ROWS, add_weighted_rows, dot_rows
from manylora.ops.cpu.kernels.vectors import (
    LANES,
    Pointer,
    exp,
    jit,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    stack_array,
    store,
)
from manylora.spec.cache import BLOCK_TOKENS

QUERY_TILE_ROWS = 16  # the most tokens in one task
_BLOCK_KEYS = 64  # taken at a time; they stay in the L1 cache for all of a task's tokens
_OFFSETS_SIZE = _BLOCK_KEYS + DOT_ROWS  # `dot_rows` reads past the last key, to a whole DOT_ROWS
_SCORES_STRIDE = _BLOCK_KEYS + 16  # leaves space to fill up the last vector, of at most 16 lanes
_SCORES_SIZE = TILE_ROWS * _SCORES_STRIDE


@jit
def _scale(x: Pointer, width: int, factor: float) -> None:
    for i in range(0, width, LANES):
        store(x + i, width - i, load(x + i, width - i) * splat(factor))


@jit
def _soft_cap(scores: Pointer, count: int, cap: float) -> None:
    """Turn each score s into `cap * tanh(s / cap)`, where tanh(x) is 1 - 2 / (e ** 2x + 1)."""
    for i in range(0, count, LANES):
        powers = exp(load(scores + i, count - i) * splat(2 / cap))
        store(scores + i, count - i, splat(cap) - splat(2 * cap) / (powers + splat(1)))


@jit
def _softmax_step(
    scores: Pointer, count: int, state: Pointer, acc: Pointer, dim: int, scale: float
) -> None:
    """Turn one head's scores for a block of keys into weights, in place.

    `state` is the maximum score and the sum of weights so far. It is updated, and the weighted sum
    of the earlier values, `acc`, is rescaled to the new maximum.
    """
    store(scores + count, LANES, splat(-math.inf))
    maxima = splat(state[0])
    for i in range(0, count, LANES):
        maxima = maximum(load(scores + i, LANES), maxima)
    new_max = reduce_max(maxima)
    sums = splat(0)
    for i in range(0, count, LANES):
        weights = exp((load(scores + i, LANES) - splat(new_max)) * splat(scale))
        store(scores + i, LANES, weights)
        sums += weights
    # All lanes are equal, so the reduction only takes one of them out.
    rescale = reduce_max(exp(splat(state[0] - new_max) * splat(scale)))
    _scale(acc, dim, rescale)
    state[0] = new_max
    state[1] = state[1] * rescale + reduce_sum(sums)


@jit
def attend(
    task: int,
    out: Floats,  # [rows, heads, dim]
    queries: Floats,  # [rows, heads, dim]
    states: Floats,  # scratch for the online softmax, [rows, heads, (maximum, sum)]
    pool: Items,  # all pages of the KV cache
    block_tables: Words,  # the page numbers of all sequences
    table_starts: Words,  # [sequences], where in `block_tables` each one's block 0 is
    tiles: Words,  # [tiles, (row, size, position, sequence)]
    layer_offset: int,  # where in a page this layer's [kv_heads, planes, BLOCK_TOKENS, dim] starts
    page_stride: int,
    heads: int,
    kv_heads: int,
    planes: int,  # 2 for key and value; 1 with MLA, whose key is its value too
    dim: int,
    window: int,  # how many tokens a token sees, itself included
    scale: float,
    soft_cap: float,  # bounds the scaled scores; 0 for none
    sinks: Floats,  # [heads], one more scaled score in each softmax, whose value is zero
    has_sinks: int,
    lookahead: Words,  # [rows], how many later tokens each token sees, as in an image
    has_lookahead: int,
) -> None:
    """Attend for a few tokens of one sequence, with all query heads that share one KV head (GQA).

    Each token takes exactly the keys that it sees, so no mask has to hide what lies beside them.
    """
    tile = tiles + task // kv_heads * RECORD_WORDS
    kv_head = task % kv_heads
    group_size = heads // kv_heads
    row = tile[0]
    size = tile[1]
    start = tile[2]
    if not size:  # The list of tiles is padded with empty ones.
        return
    block_table = block_tables + table_starts[tile[3]]
    keys = pool + (layer_offset + kv_head * planes * BLOCK_TOKENS * dim)
    values = keys + (planes - 1) * BLOCK_TOKENS * dim
    offsets = stack_array(int64, _OFFSETS_SIZE)  # of each token of a block, from `keys` or `values`
    scores = stack_array(float32, _SCORES_SIZE)  # [TILE_ROWS heads, _SCORES_STRIDE]
    end = start + size
    oldest_key = max(start + 1 - window, 0)
    newest_keys = stack_array(int64, QUERY_TILE_ROWS)  # the last key that each token sees
    key_end = end
    for i in range(size):
        newest_keys[i] = start + i + (lookahead[row + i] if has_lookahead else 0)
        key_end = max(key_end, newest_keys[i] + 1)

    for block_start in range(oldest_key // _BLOCK_KEYS * _BLOCK_KEYS, key_end, _BLOCK_KEYS):
        block_end = block_start + _BLOCK_KEYS
        for i in range(_OFFSETS_SIZE):
            key = min(max(block_start + i, oldest_key), key_end - 1)  # other keys may have no page
            offsets[i] = block_table[key // BLOCK_TOKENS] * page_stride + key % BLOCK_TOKENS * dim

        for position in range(start, end):
            newest_key = newest_keys[position - start]
            window_start = max(position + 1 - window, 0)
            first_key = max(window_start, block_start)
            num_keys = min(newest_key + 1, block_end) - first_key
            if num_keys <= 0:
                continue
            key_offsets = offsets + (first_key - block_start)
            for first_head in range(0, group_size, TILE_ROWS):
                num_heads = min(TILE_ROWS, group_size - first_head)
                head = (row + position - start) * heads + kv_head * group_size + first_head
                acc = out + head * dim  # [num_heads, dim]
                # The last argument prefetches the values, which lie that far behind their keys.
                # The product with the values below therefore prefetches nothing.
                dot_rows(
                    scores, _SCORES_STRIDE, queries + head * dim, dim, num_heads,
                    keys, key_offsets, num_keys, dim, BLOCK_TOKENS * dim,
                )  # fmt: skip
                for m in range(num_heads):
                    state = states + 2 * (head + m)
                    if first_key == window_start:  # This is the token's first block of keys.
                        if has_sinks:  # The state's maximum is of scores before their scaling.
                            state[0] = sinks[(head + m) % heads] / scale
                            state[1] = 1
                        else:
                            state[0] = -math.inf
                            state[1] = 0
                        for i in range(0, dim, LANES):
                            store(acc + (m * dim + i), dim - i, splat(0))
                    head_scores = scores + m * _SCORES_STRIDE
                    if soft_cap:
                        _soft_cap(head_scores, num_keys, soft_cap / scale)
                    _softmax_step(head_scores, num_keys, state, acc + m * dim, dim, scale)
                add_weighted_rows(
                    acc, dim, scores, _SCORES_STRIDE, num_heads,
                    values, key_offsets, num_keys, dim, 0,
                )  # fmt: skip
                if newest_key < block_end:  # This is its last block, so divide by the sum.
                    for m in range(num_heads):
                        _scale(acc + m * dim, dim, 1 / states[2 * (head + m) + 1])
