"""The stages of a mixture of experts: route, sort, grouped GEMM and combine.

A *pair* is a row (a token) and one of its TOP_K experts; pair p belongs to row p // TOP_K. The
grouped GEMMs keep their outputs in the order of the pairs, so nothing is ever permuted in memory.
"""

import triton
import triton.language as tl

from manylora.ops.cuda.kernels.common import Value, wait_for_previous_kernel
from manylora.ops.cuda.kernels.dequantize import WeightPointers
from manylora.ops.cuda.kernels.matmul import matmul_tile, store_split_sum

NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def _keep_best_groups(
    scores: Value,  # [BLOCK_E]
    e: Value,  # [BLOCK_E], the experts' numbers
    NUM_EXPERTS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
) -> Value:
    """Set the scores of all experts outside the best groups to -inf, as DeepSeek's router does."""
    g = tl.arange(0, BLOCK_G)
    in_group = (e // (NUM_EXPERTS // NUM_GROUPS))[None, :] == g[:, None]  # [BLOCK_G, BLOCK_E]
    by_group = tl.where(in_group, scores[None, :], NEG_INF)
    group_scores, best_expert = tl.max(by_group, 1, return_indices=True)
    if GROUP_TOP_K == 2:
        group_scores += tl.max(tl.where(e[None, :] == best_expert[:, None], NEG_INF, by_group), 1)

    # A group is kept if fewer than KEPT_GROUPS others beat it. The lower number wins a tie.
    this = group_scores[:, None]
    other = group_scores[None, :]
    beaten_by = (other > this) | ((other == this) & (g[None, :] < g[:, None]))
    kept = tl.sum(beaten_by.to(tl.int32), 1) < KEPT_GROUPS
    return tl.max(tl.where(kept[:, None], by_group, NEG_INF), 0)


@triton.jit
def route(
    logits: Value,  # [rows, NUM_EXPERTS]
    bias: Value,  # [NUM_EXPERTS], added to the scores to choose and not to weigh; or None
    slot_mapping: Value,  # [rows], negative for padding rows
    experts: Value,  # output: [rows, TOP_K]; -1 for padding rows
    weights: Value,  # output: [rows, TOP_K]
    scale: Value,  # multiplies the weights
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,  # else the scores are a softmax
    NORMALIZE: tl.constexpr,  # whether the chosen scores are divided by their sum
    NUM_GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,  # a group's score is the sum of so many of its best: 1 or 2
    BLOCK_E: tl.constexpr,  # NUM_EXPERTS, TOP_K and NUM_GROUPS, rounded up to powers of two
    BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Choose a row's experts and their weights. One program a row."""
    row = tl.program_id(0)
    e = tl.arange(0, BLOCK_E)
    k = tl.arange(0, BLOCK_K)
    is_token = tl.load(slot_mapping + row) >= 0
    wait_for_previous_kernel(PDL)

    x = tl.load(logits + row * NUM_EXPERTS + e, e < NUM_EXPERTS, NEG_INF).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    ranking = scores if bias is None else scores + tl.load(bias + e, e < NUM_EXPERTS, 0.0)
    # A row of NaNs must still choose distinct experts. Its NaN reaches the output by the weights.
    ranking = tl.where(e < NUM_EXPERTS, tl.where(ranking == ranking, ranking, 0.0), NEG_INF)
    if NUM_GROUPS > 1:
        ranking = _keep_best_groups(
            ranking, e, NUM_EXPERTS, NUM_GROUPS, KEPT_GROUPS, GROUP_TOP_K, BLOCK_G
        )

    chosen = tl.zeros((BLOCK_K,), tl.int32)
    for i in tl.static_range(TOP_K):
        best = tl.argmax(ranking, 0)
        chosen = tl.where(k == i, best, chosen)
        ranking = tl.where(e == best, NEG_INF, ranking)
    one_hot = (chosen[:, None] == e[None, :]) & (k < TOP_K)[:, None]  # [BLOCK_K, BLOCK_E]
    chosen_scores = tl.sum(tl.where(one_hot, scores[None, :], 0.0), 1)
    if NORMALIZE:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    tl.store(experts + row * TOP_K + k, tl.where(is_token, chosen, -1), k < TOP_K)
    tl.store(weights + row * TOP_K + k, chosen_scores * scale, k < TOP_K)


@triton.jit(do_not_specialize=["num_rows", "expert_start"])
def sort_pairs(
    experts: Value,  # [rows * TOP_K], each pair's expert
    pairs: Value,  # output: [local experts, rows]; an expert has at most one pair of each row
    counts: Value,  # output: [local experts], the length of each expert's list
    num_rows: Value,
    expert_start: Value,  # the first expert that this GPU holds
    TOP_K: tl.constexpr,
    BLOCK_P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """List the pairs of each local expert, in ascending order. One program an expert."""
    wait_for_previous_kernel(PDL)
    expert = tl.program_id(0)
    count = 0
    for p0 in range(0, num_rows * TOP_K, BLOCK_P):
        p = p0 + tl.arange(0, BLOCK_P)
        chosen = tl.load(experts + p, p < num_rows * TOP_K, -1)
        matches = (chosen == expert_start + expert).to(tl.int32)
        list_end = pairs + expert * num_rows + count
        tl.store(list_end + tl.cumsum(matches, 0) - 1, p, matches > 0)
        count += tl.sum(matches)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["num_pairs", "num_rows"])
def grouped_matmul(
    x: Value,  # [pairs / PAIRS_PER_INPUT, inputs]
    x_scales: Value,  # if x is in FP8, or None
    w: WeightPointers,  # the local experts' matrices, one under the other
    bias: Value,  # [NUM_EXPERTS, one expert's outputs], or None
    pairs: Value,  # from `sort_pairs`
    counts: Value,
    out: Value,  # [pairs, one expert's outputs]; pairs of other GPUs' experts are not written
    partials: Value,  # split-K scratch, [SPLIT_K, pairs, outputs] in float32; or None
    counters: Value,  # split-K arrival counters, one for each tile and block of outputs
    num_pairs: Value,
    num_rows: Value,
    FORMAT: tl.constexpr,  # a `WeightFormat`
    NUM_EXPERTS: tl.constexpr,  # local ones
    PAIRS_PER_INPUT: tl.constexpr,  # TOP_K if x has a row for each token, 1 if for each pair
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    WARP_SPLITS: tl.constexpr,  # 1, or the number of warps if each takes its own part of BLOCK_K
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply each pair's input by its expert. The grid is (blocks of outputs, tiles, SPLIT_K).

    Each expert's list is cut into tiles of BLOCK_M pairs, and the tiles are numbered through all
    experts. The grid is sized for the worst case, so its last programs have no tile.
    """
    wait_for_previous_kernel(PDL)
    N: tl.constexpr = FORMAT.outputs // NUM_EXPERTS
    e = tl.arange(0, BLOCK_E)
    tile = tl.program_id(1)
    tile_counts = tl.cdiv(tl.load(counts + e, e < NUM_EXPERTS, 0), BLOCK_M)  # [BLOCK_E]
    is_earlier = tl.cumsum(tile_counts, 0) <= tile  # the experts whose tiles all precede this one
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= NUM_EXPERTS:
        return

    tile_in_expert = tile - tl.sum(tl.where(is_earlier, tile_counts, 0))
    list_index = tile_in_expert * BLOCK_M + tl.arange(0, BLOCK_M)
    pair_mask = list_index < tl.load(counts + expert)
    pair = tl.load(pairs + expert * num_rows + list_index, pair_mask, 0).to(tl.int64)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    w_rows = expert * N + (tl.minimum(n, N - 1) if N % BLOCK_N else n)
    x_rows = pair // PAIRS_PER_INPUT
    split = tl.program_id(2)
    acc = matmul_tile(
        x, x_scales, x_rows, pair_mask, w, FORMAT, w_rows, split,
        BLOCK_K, SPLIT_K, WARP_SPLITS, STAGES,
    )  # fmt: skip
    if bias is not None:
        acc += tl.load(bias + w_rows, split == 0, 0.0).to(tl.float32)[:, None]
    offsets = pair[None, :] * N + n[:, None]
    mask = pair_mask[None, :] & (n < N)[:, None]
    counter = counters + tile * tl.num_programs(0) + tl.program_id(0)
    store_split_sum(acc, offsets, mask, out, partials, num_pairs * N, split, counter, SPLIT_K)


@triton.jit(do_not_specialize=["expert_start", "expert_end"])
def combine(
    y: Value,  # [pairs, N]
    experts: Value,  # [rows, TOP_K]
    weights: Value,  # [rows, TOP_K]
    out: Value,  # [rows, N]
    expert_start: Value,  # the range of experts that this GPU holds
    expert_end: Value,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute the weighted sum of a row's pairs, over those whose expert is local."""
    wait_for_previous_kernel(PDL)
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for k in tl.static_range(TOP_K):
        expert = tl.load(experts + row * TOP_K + k)
        weight = tl.load(weights + row * TOP_K + k)
        is_local = (expert >= expert_start) & (expert < expert_end)
        values = tl.load(y + (row * TOP_K + k) * N + n, is_local & (n < N), 0.0)
        acc += weight * values.to(tl.float32)
    tl.store(out + row * N + n, acc, n < N)
