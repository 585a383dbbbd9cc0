"""The stages of a layer of experts: route, sort, grouped product, and combine.

A *pair* is a row and one of its experts; pair p belongs to row p // per_token. Products keep their
outputs in that order, so nothing is ever permuted in memory.
"""

import triton
import triton.language as tl

from manylora.ops.cuda.common import Value, follow
from manylora.ops.cuda.matmul import Matrix, multiply

SHUT = tl.constexpr(float("-inf"))


@triton.jit
def _best_groups(
    merits: Value, e: Value, E: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr,
    BEST: tl.constexpr, BG: tl.constexpr,
) -> Value:  # fmt: skip
    g = tl.arange(0, BG)
    member = (e // (E // GROUPS))[None, :] == g[:, None]
    grouped = tl.where(member, merits[None, :], SHUT)
    scores, first = tl.max(grouped, 1, return_indices=True)
    if BEST == 2:
        scores += tl.max(tl.where(e[None, :] == first[:, None], SHUT, grouped), 1)
    ours, theirs = scores[:, None], scores[None, :]
    ahead = (theirs > ours) | ((theirs == ours) & (g[None, :] < g[:, None]))
    kept = tl.sum(ahead.to(tl.int32), 1) < KEPT
    return tl.max(tl.where(kept[:, None], grouped, SHUT), 0)


@triton.jit
def route(
    logits: Value, bias: Value, cells: Value, experts: Value, weights: Value, scale: Value,
    E: tl.constexpr, K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZED: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr,
    BE: tl.constexpr, BK: tl.constexpr, BG: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, e, k = tl.program_id(0), tl.arange(0, BE), tl.arange(0, BK)
    real = tl.load(cells + row) >= 0
    follow(EARLY)
    x = tl.load(logits + row * E + e, e < E, SHUT).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    merits = scores if bias is None else scores + tl.load(bias + e, e < E, 0.0)
    # A NaN must still choose experts that differ; it reaches the output through the weights.
    merits = tl.where(e < E, tl.where(merits == merits, merits, 0.0), SHUT)
    if GROUPS > 1:
        merits = _best_groups(merits, e, E, GROUPS, KEPT, BEST, BG)
    chosen = tl.zeros((BK,), tl.int32)
    for i in tl.static_range(K):
        best = tl.argmax(merits, 0)
        chosen, merits = tl.where(k == i, best, chosen), tl.where(e == best, SHUT, merits)
    theirs = tl.sum(
        tl.where((chosen[:, None] == e[None, :]) & (k < K)[:, None], scores[None, :], 0.0), 1
    )
    if NORMALIZED:
        theirs /= tl.sum(theirs) + 1e-20
    tl.store(experts + row * K + k, tl.where(real, chosen, -1), k < K)
    tl.store(weights + row * K + k, theirs * scale, k < K)


@triton.jit(do_not_specialize=["rows", "first"])
def sort(
    experts: Value, pairs: Value, counts: Value, rows: Value, first: Value,
    K: tl.constexpr, BP: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program lists one expert's pairs, in order. It has at most one of each row."""
    follow(EARLY)
    expert, count = tl.program_id(0), 0
    for p0 in range(0, rows * K, BP):
        p = p0 + tl.arange(0, BP)
        mine = (tl.load(experts + p, p < rows * K, -1) == first + expert).to(tl.int32)
        tl.store(pairs + expert * rows + count + tl.cumsum(mine, 0) - 1, p, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows"])
def grouped(
    x: Value, x_scales: Value, w: Matrix, pairs: Value, counts: Value, out: Value, rows: Value,
    F: tl.constexpr, E: tl.constexpr, PER_ROW: tl.constexpr, BE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """`w` is the E experts' matrices, one under the other. PER_ROW pairs share a row of x."""
    follow(EARLY)
    N: tl.constexpr = F.outputs // E
    e, tile = tl.arange(0, BE), tl.program_id(1)
    sizes = tl.load(counts + e, e < E, 0)
    tiles = tl.cdiv(sizes, BM)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= E:
        return
    place = (tile - tl.sum(tl.where(before, tiles, 0))) * BM + tl.arange(0, BM)
    live = place < tl.load(counts + expert)
    pair = tl.load(pairs + expert * rows + place, live, 0).to(tl.int64)
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    lines = expert * N + (tl.minimum(n, N - 1) if N % BN else n)
    acc = multiply(x, x_scales, pair // PER_ROW, live, w, F, lines, 0, BK, 1, STAGES)
    tl.store(out + pair[None, :] * N + n[:, None], acc, live[None, :] & (n < N)[:, None])


@triton.jit(do_not_specialize=["first", "end"])
def combine(
    y: Value, experts: Value, weights: Value, out: Value, first: Value, end: Value,
    N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The weighted sum of each row's pairs, of those with this rank's experts."""
    follow(EARLY)
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    acc = tl.zeros((BN,), tl.float32)
    for k in tl.static_range(K):
        expert, weight = tl.load(experts + row * K + k), tl.load(weights + row * K + k)
        mine = (expert >= first) & (expert < end)
        acc += weight * tl.load(y + (row * K + k) * N + n, mine & (n < N), 0.0).to(tl.float32)
    tl.store(out + row * N + n, acc, n < N)
