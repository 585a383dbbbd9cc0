"""Causal attention over the paged cache.

A program takes one KV head and a tile of queries: some tokens of one sequence, each with all the
heads that share that KV head. Decoding is the case of one token, where a long context is split
over several programs.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from manylora.ops.cuda import work
from manylora.ops.cuda.common import Value, dot, follow, last_to_arrive
from manylora.spec import pages

PAGE_TOKENS, QUERY_WORDS = tl.constexpr(pages.PAGE_TOKENS), tl.constexpr(work.QUERY_WORDS)
UNSEEN = tl.constexpr(-1e30)  # finite, so that a row that has seen nothing yet makes no NaN


@dataclass(frozen=True)
class Cache:
    """The constexpr `C` of each kernel."""

    dim: int
    # In latent attention: so many first dimensions are the key's alone, the rest are the value too,
    # and every KV head is the same one. Those first dimensions of the output are not written.
    lead: int
    lead_block: int
    page_items: int
    window: int
    scale: float


@triton.jit
def _scan(
    top: Value, total: Value, acc: Value, q: Value, q_lead: Value, positions: Value, kv: Value,
    table: Value, oldest: Value, low: Value, high: Value,
    C: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """Fold the keys from `low` up to `high` into a running softmax, kept in base 2.

    `oldest` is the first key that any of the queries sees.
    """
    d, scale = tl.arange(0, BD)[None, :], C.scale * 1.4426950408889634
    for n0 in range(low, high, BN):
        n = tl.multiple_of(n0, PAGE_TOKENS) + tl.arange(0, BN)
        # Cells past the end hold anything, NaN too, so they are not even read.
        there = n < high if MASKED else tl.full((BN,), True, tl.int1)
        if MASKED and C.window:
            there &= n >= oldest  # the pages of earlier tokens have been freed
        page = tl.load(table + n // PAGE_TOKENS, there, 0).to(tl.int64)
        cells = kv + (page * C.page_items + n % PAGE_TOKENS * C.dim)[:, None]
        ok = there[:, None] & (d < C.dim - C.lead) if C.dim - C.lead != BD else there[:, None]
        keys = tl.load(cells + C.lead + d, ok, 0.0).to(q.dtype)
        scores = dot(q, tl.trans(keys), None)
        if C.lead:
            i = tl.arange(0, C.lead_block)[None, :]
            leads = tl.load(cells + i, there[:, None] & (i < C.lead), 0.0).to(q.dtype)
            scores = dot(q_lead, tl.trans(leads), scores)
        if MASKED:
            back = positions[:, None] - n[None, :]
            seen = (back >= 0) & there[None, :]
            scores = tl.where(seen & (back < C.window) if C.window else seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, kept = tl.exp2(scores * scale - higher[:, None]), tl.exp2(top - higher)
        values = keys if C.lead else tl.load(cells + PAGE_TOKENS * C.dim + d, ok, 0.0).to(q.dtype)
        acc = dot(weights.to(q.dtype), values, acc * kept[:, None])
        top, total = higher, total * kept + tl.sum(weights, 1)
    return top, total, acc


@triton.jit
def _join(
    partial: Value, parts: Value, stride: Value,
    BG: tl.constexpr, BD: tl.constexpr, JOIN: tl.constexpr,
) -> Value:  # fmt: skip
    """Weigh each part's result by the log-sum that follows it."""
    g, d = tl.arange(0, BG)[None, :], tl.arange(0, BD)[None, None, :]
    top, total = tl.full((BG,), UNSEEN, tl.float32), tl.zeros((BG,), tl.float32)
    acc = tl.zeros((BG, BD), tl.float32)
    for p0 in range(0, parts, JOIN):
        p = (p0 + tl.arange(0, JOIN))[:, None]
        at, there = partial + p * stride + g * (BD + 4), (p < parts) & (g < BG)
        sums = tl.load(at + BD, there, UNSEEN, cache_modifier=".cg")
        results = tl.load(at[:, :, None] + d, there[:, :, None], 0.0, cache_modifier=".cg")
        higher = tl.maximum(top, tl.max(sums, 0))
        weights, kept = tl.exp2(sums - higher[None, :]), tl.exp2(top - higher)
        acc = acc * kept[:, None] + tl.sum(results * weights[:, :, None], 0)
        top, total = higher, total * kept + tl.sum(weights, 0)
    return acc / total[:, None]


@triton.jit
def attend(
    queries: Value, kv: Value, tables: Value, table_starts: Value, tiles: Value, out: Value,
    partial: Value, arrived: Value,
    C: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr, JOIN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """`kv` points at this layer in page 0. `partial` is None for prefill tiles."""
    index, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    tile = tiles + index * QUERY_WORDS
    row, size, start = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    table = tables + tl.load(table_starts + tl.load(tile + 3))
    part, parts = tl.load(tile + 4), tl.load(tile + 5)
    follow(EARLY)
    if size == 0:
        return
    D: tl.constexpr = C.dim
    WINDOW: tl.constexpr = C.window
    m, d = tl.arange(0, BM), tl.arange(0, BD)[None, :]
    line = ((((row + m // GROUP) * KV_HEADS + head) * GROUP + m % GROUP) * D)[:, None]
    at, live = line + C.lead + d, (m // GROUP < size)[:, None] & (C.lead + d < D)
    q, positions = tl.load(queries + at, live, 0.0), start + m // GROUP
    if C.lead:
        i = tl.arange(0, C.lead_block)[None, :]
        lead = tl.load(queries + line + i, (m // GROUP < size)[:, None] & (i < C.lead), 0.0)
    else:
        lead, kv = q, kv + head * (2 * PAGE_TOKENS * D)
    if kv.dtype.element_ty == tl.float8e4nv and q.dtype == tl.bfloat16:
        # One instruction makes two FP8 values float16. Bfloat16 takes three more, two of them slow.
        q, lead = q.to(tl.float16), lead.to(tl.float16)
    top, total = tl.full((BM,), UNSEEN, tl.float32), tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, BD), tl.float32)
    oldest = tl.maximum(start + 1 - WINDOW, 0) if WINDOW else 0
    low, high = oldest // BN * BN, start + size

    if partial is None:
        # Only the window's edge and the diagonal need masks.
        diagonal = start // BN * BN
        if WINDOW:
            edge = tl.minimum(tl.cdiv(tl.maximum(high - WINDOW, 0), BN) * BN, diagonal)
            top, total, acc = _scan(
                top, total, acc, q, lead, positions, kv, table, oldest, low, edge, C, BN, BD, True
            )
            low = edge
        top, total, acc = _scan(
            top, total, acc, q, lead, positions, kv, table, oldest, low, diagonal, C, BN, BD, False
        )
        low = diagonal
    else:
        share = tl.cdiv(tl.cdiv(high - low, parts), BN) * BN
        low += part * share
        high = tl.minimum(low + share, high)
    top, total, acc = _scan(
        top, total, acc, q, lead, positions, kv, table, oldest, low, high, C, BN, BD, True
    )

    result = acc / tl.maximum(total, 1e-30)[:, None]
    if partial is None or parts == 1:
        tl.store(out + at, result, live)
    else:
        record: tl.constexpr = BG * (BD + 4)
        mine = partial + tl.program_id(0) * record + m * (BD + 4)
        tl.store(mine[:, None] + d, result, (m < BG)[:, None])
        tl.store(mine + BD, top + tl.log2(tl.maximum(total, 1e-30)), m < BG)
        leader = tl.program_id(0) - part * KV_HEADS
        if last_to_arrive(arrived + leader, parts):
            joined = _join(partial + leader * record, parts, KV_HEADS * record, BG, BD, JOIN)
            g = tl.arange(0, BG)[:, None]
            heads = (row * KV_HEADS + head) * GROUP + g
            tl.store(out + heads * D + C.lead + d, joined, (g < GROUP) & (C.lead + d < D))
